"""Loops over time: PyTorch's scans, and Python loops that are traced for one step only."""
