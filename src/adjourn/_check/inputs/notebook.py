"""The Python in a Jupyter notebook."""

import json
import re
from typing import Any

from adjourn._check.findings import Unreadable
from adjourn._check.inputs import syntax

# A shell command, a line magic (either may be assigned), or a request for help.
_ESCAPE = re.compile(r"([ \t]*)(?:(?:[\w., ]+=\s*)?(?:!(?!=)|%[a-zA-Z%])|\?|[\w.]+\?+\s*$)")
_BARE_MAGIC = re.compile(r"( *)(?:pip|conda|cd|ls|cat|env|load_ext|matplotlib|run) +[^\s=(]")
_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "debug", "px", "python", "python3")


def _without_magics(lines: list[str]) -> list[str]:
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("%%") and first[2:].split(" ")[0] not in _PYTHON_CELL_MAGICS:
        return [""] * len(lines)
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


def cells(data: bytes) -> dict[int, list[str]]:
    """The lines of each code cell, by the cell's number among all cells."""
    try:
        notebook = json.loads(data)
        return {
            number: _without_magics(re.split(r"\r\n|\r|\n", "".join(cell["source"])))
            for number, cell in enumerate(notebook["cells"], 1)
            if cell["cell_type"] == "code" and _is_python(notebook)
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Unreadable(
            "not a notebook of format 4. Save it again from Jupyter, or exclude it."
        ) from error
