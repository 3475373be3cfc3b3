"""What every rule stands on: trees, dtypes, devices, checks and in-place writes."""
