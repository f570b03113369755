"""The `cpu` target: LLVM kernels, compiled for this processor and run on a pool of threads."""
