"""Passes that merge kernels and tile their loops."""
