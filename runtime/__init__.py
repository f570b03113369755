"""Runs executables on workers. Imports no compiler code."""
