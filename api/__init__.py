"""Meshloom."""
