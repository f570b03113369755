"""The rows of `run_cpu.py`, and how they are measured."""
