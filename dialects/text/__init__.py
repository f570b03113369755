"""Textual IR: parsing, printing, diagnostics and limits."""
