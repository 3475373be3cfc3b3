"""The previous params and gradients: their record, differences and sketches."""
