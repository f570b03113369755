"""Checkpoints that are stored quantised: each scheme's tensors as one encoded weight."""
