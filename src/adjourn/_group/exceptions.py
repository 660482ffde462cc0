"""Turns a rank's exception into a `Cause`, and a cause into the exception that a rank raises.

An exception is *secondary* if another rank's failure has led to it: ours for a peer's failure, or
torch's for a broken connection. Only a rank's *own* exception may be blamed on it. Many functions
take `before`, the exception that was already being handled when the group opened, which is no part
of this failure.

Any thread of a rank may call these functions, and so may a signal handler. It imports no torch.
"""

import os
import re
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace

from adjourn._model import cause as causes
from adjourn._model.cause import Cause, PeerFailed
from adjourn._model.render import shorten
from adjourn._os import frames, internals, source_code, threads
from adjourn._torch import errors, waits

_MAX_MESSAGE = 2000
_MAX_TRACEBACK = 30_000

destroyed_at = ""  # the line that closed the last group, for the error of a call after that
has_used_library = False
device_wait: frames.Instruction | None = None  # where a failure found the host behind a collective

_IMPORTS_US = re.compile(rb"\bfrom\s+adjourn\b|\bimport\s[\w\s.,]*?\badjourn\b")


class Stopped(SystemExit):
    """Raised for a peer's failure in a script that has not imported adjourn.

    It is a SystemExit, so that an `except Exception` which was not written for it does not catch
    it.
    """

    def __init__(self, cause: Cause) -> None:
        super().__init__(1)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.cause)


PEER_FAILURES = PeerFailed, Stopped


class Terminated(SystemExit):
    """What SIGTERM raises, so that `finally` blocks and hooks run."""

    def __init__(self, number: int) -> None:
        super().__init__(causes.interrupt_status(number))
        self.number = number


def for_signal(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)


def program_knows_us() -> bool:
    """Whether the program has imported adjourn. `sys.modules` cannot tell, since we have too."""
    stack = frames.outwards(internals.frames_by_thread().get(threads.main_id()))
    return (
        has_used_library
        or any(map(_IMPORTS_US.search, source_code.texts.copy().values()))
        or any(
            name in frame.f_globals or name in frame.f_code.co_names
            for frame in stack
            if frames.owner_of(frame.f_code.co_filename) == frames.FRAMEWORK
            and frame.f_globals.get("__name__") != "__main__"
            for name in ("adjourn", "PeerFailed")
        )
    )


def for_cause(cause: Cause) -> BaseException:
    """Returns the exception to raise on this thread for a peer's failure.

    A program that has imported adjourn gets `PeerFailed`. So does a thread in a collective, since
    that is a RuntimeError as torch's own would be. Any other gets `Stopped`.
    """
    error, call = sys.exc_info()[1], waits.call(frames.here())
    has_broken = error is not None and errors.is_broken_connection(error)
    is_in_call = waits.is_with_peers(call)
    waits_for_device = device_wait in frames.positions(internals.frame())
    if has_broken or is_in_call or waits_for_device or program_knows_us():
        return PeerFailed(cause)
    return Stopped(cause)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, and then each exception behind it by `__cause__` or `__context__`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _exit_status(error: SystemExit) -> int:
    """Returns the status that Python would exit with. The code may be any object at all."""
    if isinstance(error.code, int):
        return int(error.code) % 256 if abs(error.code) <= sys.maxsize else 255
    return 0 if error.code is None else 1


def is_failure(error: BaseException | None) -> bool:
    """Whether `error` is an exception other than a GeneratorExit or an exit with status 0."""
    if isinstance(error, SystemExit):
        return _exit_status(error) != 0
    return error is not None and not isinstance(error, GeneratorExit)


def is_secondary(error: BaseException | None, before: BaseException | None = None) -> bool:
    """Whether another rank's failure led to `error`. What was in flight `before` does not count."""
    for link in chain(error):
        if link is before:
            break
        if isinstance(link, PEER_FAILURES) or errors.is_broken_connection(link):
            return True
    return False


def is_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, (KeyboardInterrupt, Terminated))


def own(error: BaseException | None, before: BaseException | None = None) -> BaseException | None:
    """Returns the rank's own failure in the chain, which secondary errors may have covered."""
    for link in chain(error):
        if link is before:
            break
        if not is_secondary(link, before):
            return link if is_failure(link) else None
    return None


def mark_reported(error: BaseException, cause: Cause) -> None:
    """Notes on `error` that its cause has been printed, so that our excepthook prints no more."""
    vars(error)["_adjourn_cause"] = cause


def add_hint(error: BaseException, text: str) -> None:
    """Attaches a line for our failure message. The exception's own text stays as it is."""
    vars(error)["_adjourn_hint"] = text


def reported_cause(error: BaseException) -> Cause | None:
    """Returns the cause that has already been printed for this exception, if there is one."""
    found: Cause | None = (vars(behind_exit(error)) | vars(error)).get("_adjourn_cause")
    return error.cause if isinstance(error, PEER_FAILURES) else found


def behind_exit(error: BaseException, before: BaseException | None = None) -> BaseException:
    """Returns the exception whose handler has called `sys.exit`, or else `error` itself."""
    handled = error.__context__
    is_exit = isinstance(error, SystemExit) and not is_interrupt(error) and is_failure(error)
    if is_exit and isinstance(handled, Exception) and handled is not before:
        return error if is_secondary(error, before) else handled
    return error


def describe(error: BaseException, rank: int, before: BaseException | None = None) -> Cause:
    """Returns a cause that blames `rank` for this exception, with its line and its traceback."""
    location = frames.location(frames.of_traceback(error.__traceback__)) or None
    if isinstance(error, SystemExit) and (handled := behind_exit(error, before)) is not error:
        return _describe_handled(handled, rank, _exit_status(error))
    if isinstance(error, SyntaxError) and error.filename and not location:
        location = frames.Frame(error.filename, error.lineno or 0, "").location
    host, pid = socket.gethostname(), os.getpid()
    if is_interrupt(error):
        cause = causes.interrupted(getattr(error, "number", signal.SIGINT), rank)
    elif isinstance(error, SystemExit) and isinstance(error.code, int):
        cause = causes.died(rank, _exit_status(error), host, pid)
    elif isinstance(error, SystemExit):
        cause = Cause("exit", (rank,), "exited with status 1", detail=_text(error.code))
    else:
        message = ": ".join(filter(None, [type(error).__name__, _text(error)]))
        cause = Cause("exception", (rank,), message, detail=_traceback(error))
    return replace(cause, location=location, host=host, pid=pid)


def _describe_handled(error: BaseException, rank: int, status: int) -> Cause:
    """Returns the cause for an exception whose handler has exited with `status`.

    Such a handler has usually printed the traceback, so a short stack will do.
    """
    cause, stack = describe(error, rank), frames.of_traceback(error.__traceback__)
    ending = f"The program caught it, and exited with status {status}."
    lines = [*frames.summary_lines(stack), cause.message, ending]
    return replace(cause, status=status, detail="\n".join(lines))


def _text(thing: object) -> str:
    try:
        return shorten(str(thing), _MAX_MESSAGE)
    except Exception:
        return "<str() failed>"


def _traceback(error: BaseException) -> str:
    try:
        source_code.quote_what_ran()
        summary = traceback.TracebackException.from_exception(error)
        stack = summary.stack
        while stack and frames.owner_of(stack[0].filename) in (frames.OURS, frames.PYTHON):
            del stack[0]  # the frames that started the script
        text = "".join(shorten(part, 2 * _MAX_MESSAGE) for part in summary.format())
    except Exception:
        text = f"{type(error).__name__}: {_text(error)}"
    text = shorten(text, _MAX_TRACEBACK).rstrip()
    if destroyed_at and errors.is_missing_group(error):
        text += f"\nThe process group was destroyed at {destroyed_at}."
    return "\n".join(filter(None, [text, vars(error).get("_adjourn_hint")]))
