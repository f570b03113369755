"""The pass that merges kernels, and the analysis of their structure."""
