"""What takes the place of parts of a model's code while it is surveyed or exported."""
