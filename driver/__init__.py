"""The compiler driver: from a model and its options to an executable."""
