"""What the processes above this one tell of how it was started."""

import os
from typing import NamedTuple

import psutil

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh"}


class Ancestor(NamedTuple):
    pid: int
    command: list[str]


def setter_of(variable: str) -> Ancestor | None:
    """The process that put `variable` in our environment, above any wrappers that passed it on."""
    try:
        below = psutil.Process()
        if variable not in below.environ():
            return None
        for parent in below.parents():
            if parent.environ().get(variable) != os.environ.get(variable):
                return Ancestor(parent.pid, parent.cmdline())
    except psutil.Error:  # it has exited, or is another user's
        pass
    return None


def is_interactive_shell(pid: str | None) -> bool:
    """Whether it is a shell that was given neither a script nor a command."""
    try:
        program, *arguments = psutil.Process(int(pid or "")).cmdline()
    except (psutil.Error, ValueError):
        return False
    is_shell = os.path.basename(program).lstrip("-") in _SHELLS
    return is_shell and all(word.startswith("-") for word in arguments)
