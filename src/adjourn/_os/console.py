"""Our own lines on standard error."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from adjourn._model.render import printable
from adjourn._os import debug

# In a launcher, the event log. It knows of the lines that have a time in another way.
on_say: Callable[[str], object] | None = None
# In a launcher, which must not wait for the console: has another thread call the function.
hand_over: Callable[[Callable[[], object]], object] | None = None


def _ignore_broken_streams() -> contextlib.suppress:
    """The script may have closed them, or set them to None. That never ends a job."""
    return contextlib.suppress(OSError, ValueError, AttributeError)


def say(text: str) -> None:
    """Print `adjourn: text`."""
    if on_say:
        on_say(text)
    _print(text)


def say_with_time(text: str, at: float, before: str = "") -> None:
    """The time ends the first line, so that the line starts as any other of ours does."""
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
    """While ranks run: one of them may have left a progress bar on the last line."""
    say_with_time(text, at or time.time(), before="\n")


def go_on(lines: list[str]) -> None:
    """Continue what `say` began."""
    with _ignore_broken_streams():
        sys.stderr.write("".join(f"  {printable(line)}\n" for line in lines))
        sys.stderr.flush()


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with _ignore_broken_streams():
            stream.flush()


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel.zmqshell" in sys.modules
