"""The error that the command line shows without a traceback."""


class BenchError(Exception):
    """Something that the user can mend. The message says what, and how."""
