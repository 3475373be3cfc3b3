"""What a command shows while it runs, and what it leaves behind."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from curvopt.bench.reports import tables


class Report(Progress):
    """Progress bars inside `with`, and tables and plots, also saved under `out`."""

    def __init__(self, out: Path = Path(), quiet: bool = False) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns, console = (
            (label, BarColumn(), TimeElapsedColumn()),
            tables.console(quiet=quiet),
        )
        super().__init__(*columns, console=console, transient=True, disable=quiet)
        out.mkdir(parents=True, exist_ok=True)
        self.out = out

    @contextlib.contextmanager
    def task(self, label: str, total: int | None = None) -> Iterator[TaskID]:
        """A bar that vanishes when the block ends."""
        yield (task := self.add_task(label, total=total))
        self.remove_task(task)

    def note(self, text: str) -> None:
        """Prints a line that stays, in a log as on a terminal."""
        self.console.print(text, soft_wrap=True)

    def table(self, name: str, title: str, rows: tables.Rows) -> None:
        """Prints a table, and saves it as `name`.md."""
        self.console.print(f"\n{title}", style="bold")
        self.console.print(tables.for_console(rows))
        (self.out / f"{name}.md").write_text(tables.markdown(title, rows), "utf-8")

    def plot(self, name: str, figure: Any) -> None:
        """Saves a figure as `name`.png."""
        figure.savefig(path := self.out / f"{name}.png", dpi=110)
        self.note(f"Saved {path}")
