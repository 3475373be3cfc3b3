"""One module per command: what it runs, and what it reports."""
