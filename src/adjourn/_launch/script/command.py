"""Builds, in the launcher, the command line of a rank that is a new process.

A Python program is started through `entry.py`, so that adjourn is loaded before it.
"""

import os
import shutil
import sys
from dataclasses import replace

from adjourn._model.program import EXECUTABLE, SCRIPT, Program
from adjourn._os import frames

ENTRY = os.path.join(frames.PACKAGE, "_launch", "entry.py")


def interpreter() -> str:
    """Returns the Python that runs the ranks. As in torchrun, PYTHON_EXEC can choose it."""
    return os.environ.get("PYTHON_EXEC") or sys.executable


def _own_interpreter(path: str) -> list[str] | None:
    """Returns the interpreter and its options from a script's `#!` line, if that is our Python."""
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
    """Returns the command that runs the program.

    An executable is run as it is, unless it is a script for our own Python, as a console script may
    be. That is started through `entry.py` too.
    """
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
