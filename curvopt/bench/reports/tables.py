"""Tables for the terminal, Markdown and notebooks, from rows of cells by heading."""

import functools
import io
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

Rows = Sequence[Mapping[str, Any]]
console = functools.partial(Console, markup=False, highlight=False, emoji=False)
_ESCAPES = {ord(mark): f"\\{mark}" for mark in "\\|*`<["} | {ord("\n"): " "}


def median_and_range(values: Iterable[float], spec: str, missing: str = "–") -> str:
    """Formats as "median (least to greatest)", with `missing` for infinity."""
    ordered = sorted(values)
    median, least, greatest = (
        format(value, spec).removesuffix(".") if math.isfinite(value) else missing
        for value in (statistics.median(ordered), ordered[0], ordered[-1])
    )
    return median if least == greatest else f"{median} ({least} to {greatest})"


def significant(value: float) -> str:
    """To three digits, and with no exponent."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def for_console(rows: Rows, style: box.Box = box.SIMPLE_HEAD) -> Table:
    """A table with the first row's headings, whose long cells fold."""
    escapes = _ESCAPES if style is box.MARKDOWN else {}
    columns = (Column(name.translate(escapes), overflow="fold") for name in rows[0])
    table = Table(*columns, box=style)
    for row in rows:
        table.add_row(*(str(row.get(name, "")).translate(escapes) for name in rows[0]))
    return table


def plain(rows: Rows, style: box.Box = box.SIMPLE_HEAD) -> str:
    """A table as text, with no cell wrapped."""
    file = io.StringIO()
    writer = console(file=file, width=1000, color_system=None, force_jupyter=False)
    writer.print(for_console(rows, style))
    return "\n".join(map(str.rstrip, file.getvalue().splitlines())).strip("\n")


def markdown(title: str, rows: Rows) -> str:
    """A title and a table as Markdown."""
    return f"{title.translate(_ESCAPES)}\n\n{plain(rows, box.MARKDOWN)}\n"


def elements(tag: str, *texts: str) -> str:
    """An HTML element for each text."""
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def html(rows: Rows) -> str:
    """A table as HTML."""
    head = f"<thead><tr>{elements('th', *rows[0])}</tr></thead>"
    body = "".join(f"<tr>{elements('td', *row.values())}</tr>" for row in rows)
    return f"<table>{head}<tbody>{body}</tbody></table>"
