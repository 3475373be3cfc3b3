"""The update rules, one module per method, and the pieces that they share."""
