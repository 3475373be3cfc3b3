"""The `curvopt` command."""

import sys


def main() -> None:
    """Runs the command line, or says which extra it needs."""
    try:
        from curvopt.bench import cli

        cli.main()
    except ModuleNotFoundError as error:
        sys.exit(
            f"curvopt: The commands need the `bench` extra (missing: {error.name}). "
            'In a clone of curvopt, run: pip install ".[bench]"'
        )


if __name__ == "__main__":
    main()
