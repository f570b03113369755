"""What the compiler and the runtime share, in plain Python."""
