"""Prints adjourn's own lines on standard error, from any process and thread.

A stream that is closed or broken is ignored. A print can block if nobody reads the stream, so the
launcher sets `hand_over` to have another thread do the writing.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from adjourn._model.render import printable
from adjourn._os import debug

# In a launcher, adds each line of `say` to the event log. Lines with a time get there another way.
on_say: Callable[[str], object] | None = None
# In a launcher, which must not wait for the console, has another thread call the given function.
hand_over: Callable[[Callable[[], object]], object] | None = None


def _ignore_broken_streams() -> contextlib.suppress:
    """Suppresses the errors of a stream that the script has closed, or has set to None."""
    return contextlib.suppress(OSError, ValueError, AttributeError)


def say(text: str) -> None:
    """Prints `adjourn: text`."""
    if on_say:
        on_say(text)
    _print(text)


def say_with_time(text: str, at: float, before: str = "") -> None:
    """Prints as `say` does, with the time `at` at the end of the first line.

    The time comes last, so that the line starts as any other of ours does.
    """
    first, newline, rest = text.partition("\n")
    _print(
        f"{first} [{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))}]{newline}{rest}", before
    )


def _print(text: str, before: str = "") -> None:
    debug.log("printed: %s", text)

    def write() -> None:
        with _ignore_broken_streams():
            colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
            name = "\x1b[1;35madjourn:\x1b[0m" if colour else "adjourn:"
            sys.stderr.write(f"{before}{name} {printable(text)}\n")
            sys.stderr.flush()

    if hand_over:
        hand_over(write)
    else:
        write()


def announce(text: str, at: float | None = None) -> None:
    """Prints with the time and after a line break, since a rank may have left a progress bar."""
    say_with_time(text, at or time.time(), before="\n")


def say_more(lines: list[str]) -> None:
    """Prints indented lines that continue the last message."""
    with _ignore_broken_streams():
        sys.stderr.write("".join(f"  {printable(line)}\n" for line in lines))
        sys.stderr.flush()


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with _ignore_broken_streams():
            stream.flush()


def is_interactive() -> bool:
    """Whether this is a REPL, `python -i` or a Jupyter kernel."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel.zmqshell" in sys.modules
