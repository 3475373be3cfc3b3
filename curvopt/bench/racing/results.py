"""Result files: JSON that a long run saves as it goes, and resumes from."""

import functools
import json
import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import jax

import curvopt
from curvopt.bench.errors import BenchError

FORMAT = 1
NUMBER = int | float


@functools.cache
def environment() -> dict[str, Any]:
    """The versions and hardware that figures are measured on."""
    return {
        "python": platform.python_version(),
        "curvopt-jax": curvopt.__version__,
        **{
            name: next((d.version for d in metadata.distributions(name=name)), None)
            for name in ("jax", "jaxlib", "optax", "flax")
        },
        "device": jax.devices()[0].device_kind,
        "cpu": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": os.cpu_count(),
    }


def load(path: Path, advice: str) -> dict[str, Any]:
    """A result file's content. `advice` ends the message if it is not one."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise BenchError(f"{path} is not JSON ({error}). {advice}") from error
    match content:
        case {"format": version, "setup": {}, "records": {}} if version == FORMAT:
            return content
    raise BenchError(f"{path} is not a result file of format {FORMAT}. {advice}")


def checked(value: Any, form: Any, place: str, advice: str) -> Any:
    """The parts of a stored value that `form` names, or an error that says where.

    A form is a type, or a dict or list of forms. In a list, `...` lets the form
    before it occur any number of times.
    """
    nested = isinstance(form, (dict, list))
    if not isinstance(value, type(form) if nested else form):
        found = "missing" if value is ... else f"{json.dumps(value):.40}"
        raise BenchError(f"{place} is {found}, so the file is damaged. {advice}")
    if isinstance(form, list):
        if form[-1] is ...:
            form = form[:-2] + form[-2:-1] * (len(value) - len(form) + 2)
        items = checked(dict(enumerate(value)), dict(enumerate(form)), place, advice)
        return list(items.values())
    if not nested:
        return value
    return {
        key: checked(value.get(key, ...), part, f"{place}[{key!r}]", advice)
        for key, part in form.items()
    }


class Results:
    """One result file, resumed if it exists.

    Args:
      path: The file, or None to keep the records in memory.
      resume: If false, an earlier result file there is replaced.
      flag: How the user names the folder.
      setup: Whatever else the records depend on. Records made with other
        settings, versions or hardware are neither mixed in nor overwritten.
    """

    def __init__(
        self, path: Path | None, resume: bool = True, flag: str = "--out", **setup: Any
    ) -> None:
        self.path, self._setup = path, environment() | setup
        self._advice = advice = f"Move it away, or name another folder with {flag}."
        # Each record is encoded once, since the whole file is written after each.
        self._records: dict[str, str] = {}
        if not (path and path.exists() and (saved := load(path, advice)) and resume):
            return
        for key in saved["setup"] | self._setup:
            if (old := saved["setup"].get(key)) != (new := self._setup.get(key)):
                raise BenchError(
                    f"{path} was made with {key} {old}, not {new}. {advice}"
                )
        self._records = {k: json.dumps(v) for k, v in saved["records"].items()}

    def recall(self, key: str, measure: Callable[[], Any], form: Any) -> Any:
        """The saved record, `checked`, or else a new one, which is saved at once."""
        if key not in self._records:
            self.record(key, measure())
        place = f"In {self.path}, records[{key!r}]"
        return checked(json.loads(self._records[key]), form, place, self._advice)

    def record(self, key: str, value: Any) -> None:
        """Saves a record. JSON has no NaN or infinity, so those become null."""
        finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
        self._records[key] = json.dumps(finite)
        if self.path:
            write(self.path, self.text())

    def text(self) -> str:
        """The file's content, with a line for each record."""
        header = f'"format": {FORMAT}, "setup": {json.dumps(self._setup)}'
        lines = ",\n".join(f"{json.dumps(k)}: {v}" for k, v in self._records.items())
        return f'{{{header}, "records": {{\n{lines}\n}}}}\n'


def write(path: Path, text: str) -> None:
    """Replaces a file at once, so that an interruption cannot leave half of it."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
