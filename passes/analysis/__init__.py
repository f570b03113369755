"""Analyses of kernels that several passes share."""
