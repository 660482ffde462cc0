"""Our own lines on standard error."""

import contextlib
import os
import sys

from adjourn._model.render import printable


def say(text: str) -> None:
    """Print `adjourn: text`. A closed or full stream never ends a job."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        name = "\x1b[1;35madjourn:\x1b[0m" if colour else "adjourn:"
        sys.stderr.write(f"{name} {printable(text)}\n")
        sys.stderr.flush()


def go_on(lines: list[str]) -> None:
    """Continue what `say` began."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"  {printable(line)}\n" for line in lines))
        sys.stderr.flush()


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel.zmqshell" in sys.modules
