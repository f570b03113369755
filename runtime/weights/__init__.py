"""Checkpoints, and the loader that turns them into shards."""
