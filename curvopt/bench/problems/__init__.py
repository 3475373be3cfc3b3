"""What the commands minimise: networks, data sets and test problems."""
