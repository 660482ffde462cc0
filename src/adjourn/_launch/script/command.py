"""The command line of a rank that is a new interpreter."""

import os
import shutil
import sys
from dataclasses import replace

from adjourn._model.program import EXECUTABLE, SCRIPT, Program
from adjourn._os import frames

ENTRY = os.path.join(frames.PACKAGE, "_launch", "entry.py")


def interpreter() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def _own_interpreter(path: str) -> list[str] | None:
    """The Python that a console script names in its first lines, if adjourn can run on it."""
    with open(path, "rb") as file:
        lines = os.fsdecode(file.read(1024)).splitlines()
    if not lines or not lines[0].startswith("#!"):
        return None
    words = lines[0][2:].split()
    if len(lines) > 1 and lines[1].startswith("'''exec' "):  # pip's form for a long path
        words = [lines[1][9:].partition(' "$0"')[0].strip("\"'")]
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    found = words and shutil.which(words[0])
    if found and os.path.realpath(found) == os.path.realpath(sys.executable):
        return [found, *words[1:]]
    return None


def for_rank(program: Program) -> list[str]:
    python = [interpreter(), "-u"]
    if program.kind == EXECUTABLE:
        path = shutil.which(program.target) or program.target
        try:
            named = _own_interpreter(path)
        except OSError:
            named = None
        if named is None:
            return [program.target, *program.arguments]
        python, program = named, replace(program, kind=SCRIPT, target=path)
    return [*python, ENTRY, program.kind, program.target, *program.arguments]
