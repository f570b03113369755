"""The pass that tiles kernels for a target."""
