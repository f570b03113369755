"""What a call of a model does beside its tensor ops, of which a trace keeps no record."""
