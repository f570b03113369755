"""Passes that decide what is held in memory, and where."""
