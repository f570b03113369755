"""Inferring a placement for every tensor from a few annotations."""
