"""Importers from model formats to the relax dialect."""
