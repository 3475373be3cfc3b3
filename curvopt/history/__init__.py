"""Previous params and gradients: their precision, storage and norms."""
