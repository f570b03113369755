"""Passes that place tensors on a mesh and derive one worker's program."""
