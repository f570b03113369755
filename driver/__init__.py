"""The one way from an imported model to an executable."""
