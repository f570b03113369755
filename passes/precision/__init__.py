"""Passes that choose element types."""
