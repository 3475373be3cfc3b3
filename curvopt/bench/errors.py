"""The error that the command line shows without a traceback."""


class BenchError(ValueError):
    """Something that the user can fix. The message says what, and how."""
