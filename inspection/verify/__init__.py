"""Comparing a compiled program with its reference."""
