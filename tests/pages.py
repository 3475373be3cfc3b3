"""The code blocks of the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MANUAL = sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", *MANUAL]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(text):
    """Each fenced block's language and content."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def code(text, language="python"):
    return "\n".join(block for kind, block in blocks(text) if kind == language)


def sections(*pages):
    """The code under each heading of the pages."""
    parts = (part for page in pages for part in re.split("\n##+ ", read(page))[1:])
    return {part.split("\n")[0]: code(part) for part in parts}
