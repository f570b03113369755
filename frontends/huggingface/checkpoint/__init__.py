"""A model's files: finding them, the names of its weights, and the code that comes with it."""
