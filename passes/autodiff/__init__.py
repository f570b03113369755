"""Reverse-mode differentiation: the backward pass, derived from each op's kernel."""
