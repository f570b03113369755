"""Passes that bring a graph to a simpler, canonical form."""
