"""Pipelines: a function for each stage, microbatches, and the sends between them."""
