"""Extracts the Python code of a Jupyter notebook, for `adjourn check`. This is pure."""

import json
import re
from typing import Any

from adjourn._check.findings import Unreadable
from adjourn._check.inputs import syntax

# A shell command, a line magic (either may be assigned), or a request for help.
_ESCAPE = re.compile(r"([ \t]*)(?:(?:[\w., ]+=\s*)?(?:!(?!=)|%[a-zA-Z%])|\?|[\w.]+\?+\s*$)")
_BARE_MAGIC = re.compile(r"( *)(?:pip|conda|cd|ls|cat|env|load_ext|matplotlib|run) +[^\s=(]")
_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "debug", "px", "python", "python3")

# As Python objects, a long log or a plot's points take twenty times their size in the file.
_NOT_CODE = re.compile(rb'"(?:outputs|attachments|widgets)"\s*:\s*(?=[\[{])')
# The count is bounded because `re` keeps some memory for each repeat of a group.
_UP_TO_A_BRACKET = re.compile(rb'(?:[^][{}"]*"[^"]*"){0,1000}[^][{}"]*(?:([\[{])|([]}]))?')
_MAX_VALUES = 1_000_000  # outside the outputs; each line of a cell is one


def _is_another_language(lines: list[str]) -> bool:
    """True if a cell begins with a cell magic whose body is not Python, such as `%%bash`.

    Colab allows comments, such as `#@title`, above a cell magic.
    """
    for line in map(str.strip, lines):
        if line.startswith("%%"):
            if line.split()[0][2:] not in _PYTHON_CELL_MAGICS:
                return True
        elif line and not line.startswith("#"):
            break
    return False


def without_magics(cell: str) -> list[str]:
    """Returns a cell's lines, with IPython's own syntax replaced by `pass` or by blank lines."""
    lines = re.split(r"\r\n|\r|\n", cell)
    if _is_another_language(lines):
        return [""] * len(lines)
    # IPython takes the first line's indent off every line.
    first = next((line for line in lines if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip())]
    lines = [line.removeprefix(indent) for line in lines]
    result: list[str] = []
    start, continued = 0, False
    for line in lines:
        escape = _ESCAPE.match(line) or _BARE_MAGIC.match(line)
        if continued or (escape and syntax.is_complete("\n".join(result[start:]))):
            result.append(f"{escape[1]}pass" if escape and not continued else "")
            start, continued = len(result), line.endswith("\\")
        else:
            result.append(line)
    return result


def _is_python(notebook: Any) -> bool:
    metadata = notebook.get("metadata", {})
    language = metadata.get("language_info", {}).get("name")
    return (
        "python" in (language or metadata.get("kernelspec", {}).get("language", "python")).lower()
    )


def _end_of_value(masked: bytes, at: int) -> int:
    """Returns the offset just after the JSON list or object that begins at `at`."""
    depth = 0
    while (found := _UP_TO_A_BRACKET.match(masked, at)) and found.end() > at:
        at, depth = found.end(), depth + bool(found[1]) - bool(found[2])
        if depth == 0:
            return at
    raise ValueError("a bracket is never closed")


def _without_outputs(data: bytes) -> bytes:
    """Replaces outputs, attachments and widgets with `null`, so that they are never parsed."""
    # With the escapes overwritten, every quote begins or ends a string.
    masked = data.replace(rb"\\", b"__").replace(rb"\"", b"__")
    kept, at = [], 0
    while found := _NOT_CODE.search(masked, at):
        kept += [data[at : found.end()], b"null"]
        at = _end_of_value(masked, found.end())
    return b"".join([*kept, data[at:]])


def cells(data: bytes) -> dict[int, str]:
    """Returns the text of each code cell, by the cell's number among all cells, counted from 1.

    A notebook in another language has none. Raises `Unreadable` for a malformed or huge notebook.
    """
    try:
        data = _without_outputs(data)
        if data.count(b",") > _MAX_VALUES:
            raise Unreadable(
                f"has over {_MAX_VALUES:,} lines or values besides its outputs. "
                "Split it, or exclude it."
            )
        notebook = json.loads(data)
        return {
            number: "".join(cell["source"])
            for number, cell in enumerate(notebook["cells"], 1)
            if cell["cell_type"] == "code" and _is_python(notebook)
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Unreadable(
            "not a notebook of format 4. Save it again from Jupyter, or exclude it."
        ) from error
