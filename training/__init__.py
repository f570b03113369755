"""The training step, its optimisers and its checkpoints."""
