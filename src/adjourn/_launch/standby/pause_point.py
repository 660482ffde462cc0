"""How far a standby runs. A trace function sees each line of the user's code before it runs.

The code itself is not changed, and nothing of this is left once the standby has become a rank.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from adjourn._control.variables import Caller
from adjourn._group import exceptions
from adjourn._launch.standby import safe_statements
from adjourn._os import debug, frames, internals, sources
from adjourn._torch import gpu_context

# These are judged as part of the statement that holds them.
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}

Tracer = Callable[[FrameType, str, Any], Any]


def callers(frame: FrameType | None) -> tuple[Caller, ...]:
    """The user's frames from the outermost to this one."""
    return tuple(
        Caller(stamp.path, stamp.checksum, each.f_code.co_firstlineno, each.f_lineno)
        for each in reversed(list(frames.outwards(frame)))
        if (stamp := sources.stamps.get(each.f_code.co_filename))
    )


def users_line(frame: FrameType | None) -> str:
    found = callers(frame)
    return frames.Frame(found[-1].file, found[-1].line, "").location if found else ""


def describe(error: BaseException) -> str:
    cause = exceptions.describe(error, rank=0)
    return f"{cause.location or 'it'} raised {cause.message}"


def _is_users(file: str) -> bool:
    generated = file.startswith("<")
    return file in sources.texts or (not generated and frames.owner_of(file) == frames.USER)


@functools.cache
def _statements(file: str) -> dict[int, list[safe_statements.Statement]]:
    return safe_statements.by_line(sources.texts[file])


class PausePoint:
    """Calls `pause` before the first line that is not known to be safe.

    With `route`, the frames through which the running rank reached `adjourn.standby()`, it lets
    everything run. It then only makes sure that the script does not get past that call.
    """

    def __init__(
        self,
        route: tuple[Caller, ...],
        pause: Callable[[FrameType], None],
        give_up: Callable[[str], NoReturn],
        opened_gpu: Callable[[FrameType], NoReturn],
    ) -> None:
        self._route, self._pause = route, pause
        self._give_up, self._opened_gpu = give_up, opened_gpu
        self._on_route: list[FrameType] = []
        self._gettrace = sys.gettrace
        self._installed: weakref.ref[Tracer] | None = None

    def start(self) -> None:
        tracer = self._on_call
        # If anything replaces the trace function, Python drops it. The script would then run on
        # unwatched, beside the job that it was to follow.
        self._installed = weakref.ref(tracer, lambda _: self._give_up("tracing was switched off"))
        # Scripts take a trace function for a debugger, and then use no loader workers.
        sys.gettrace = lambda: None if self._installed else self._gettrace()
        sys.settrace(tracer)

    def stop(self) -> None:
        if self._installed:
            self._installed = None
            self._on_route.clear()
            sys.settrace(None)
            sys.gettrace = self._gettrace
            for frame in frames.outwards(internals.frame()):
                frame.f_trace = None
            _statements.cache_clear()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        """Runs for every call in the process, so the usual way through it is short."""
        code = frame.f_code
        name = code.co_name
        if _is_users(code.co_filename) and name not in _COMPREHENSIONS:
            return self._follow_route(frame) if self._route else self._judge_lines(frame)
        if name == "<module>" and frame.f_globals is vars(sys.modules["__main__"]):
            return None if self._route else self._judge_lines(frame)  # wherever it is installed
        if name == "<module>":
            frame.f_trace_lines = False
            return self._check_gpu_after_import
        if name == "_lazy_init" and gpu_context.is_opened_by(code):
            self._opened_gpu(frame)
        return None

    def _check_gpu_after_import(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return" and gpu_context.is_open():
            self._opened_gpu(frame)

    def _judge_lines(self, frame: FrameType) -> Tracer | None:
        file = frame.f_code.co_filename
        if file not in sources.texts or frame.f_code.co_name == "<lambda>":
            self._pause(frame)
            return None
        judged: list[safe_statements.Statement] = []

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal judged
            if event != "line":
                return self._check_gpu_after_import(frame, event, argument)
            try:
                statements = _statements(file).get(frame.f_lineno, [])
                safe = statements == judged or safe_statements.are_safe(
                    statements, {**frame.f_globals, **frame.f_locals}, _is_users
                )
                judged = statements
            except Exception:  # an error of ours must not be raised in the script
                debug.log("cannot judge %s:%s", file, frame.f_lineno, exc_info=True)
                safe = False
            if not safe:
                self._pause(frame)

        return on_event

    def _follow_route(self, frame: FrameType) -> Tracer | None:
        depth, code = len(self._on_route), frame.f_code
        if depth == len(self._route) or code.co_filename != self._route[depth].file:
            return None
        caller = self._route[depth]
        if sources.stamps[caller.file].checksum != caller.checksum:
            self._give_up(f"{caller.file} has been edited")
        if code.co_firstlineno != caller.first_line or callers(frame)[:-1] != self._route[:depth]:
            return None
        self._on_route.append(frame)
        by_line = _statements(caller.file)
        the_call = by_line.get(caller.line)
        error: BaseException | None = None

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal error
            if event == "exception":
                error = argument[1]
            elif event == "return" or (
                frame.f_lineno > caller.line and by_line.get(frame.f_lineno) != the_call
            ):
                # Also before a `finally` block, which may be one that saves the model.
                self._give_up(describe(error) if error else "it did not reach that call")
            else:
                error = None

        return on_event
