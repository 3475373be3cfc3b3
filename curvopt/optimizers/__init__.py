"""The update rules: one module or folder for each method."""
