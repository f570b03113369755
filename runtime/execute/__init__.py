"""A worker's side of a program: its memory, and the plans that it runs."""
