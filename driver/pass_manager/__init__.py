"""Which passes run, in what order and with what options."""
