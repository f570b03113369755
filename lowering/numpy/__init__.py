"""From tir to NumPy source, the reference target."""
