"""Other libraries' optimizers, with their settings and the reason for each."""
