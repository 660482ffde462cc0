"""Decides how far a standby runs, with a trace function that sees each line before it runs.

This runs on the standby's main thread. Ranks use only `callers`, to report their way to
`adjourn.standby()`. The user's code itself is not changed, and no tracing is left once the standby
has become a rank. Until the pause, tracing and the audit hook nearly double the CPU time of
imports.

We do not look for `adjourn.standby()` in the source, since a call that is never reached would let a
standby run the whole job. The standby must take the way to the call that a running rank has taken.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from adjourn._control.variables import Caller
from adjourn._group import exceptions
from adjourn._launch.standby import audit, safe_statements
from adjourn._launch.standby.audit import Tracer
from adjourn._os import debug, frames, internals, source_code
from adjourn._torch import gpu_context

# These are judged as part of the statement that holds them.
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


def callers(frame: FrameType | None) -> tuple[Caller, ...]:
    """Returns the user's frames on the stack, from the outermost to `frame`."""
    return tuple(
        Caller(stamp.path, stamp.checksum, each.f_code.co_firstlineno, each.f_lineno)
        for each in reversed(list(frames.outwards(frame)))
        if (stamp := source_code.stamps.get(each.f_code.co_filename))
    )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def place(frame: FrameType | None) -> tuple[str, str]:
    """Returns the user's own innermost line, and the package that this line has called, or "".

    The user's own code is the program's package, and the modules beside its main file or in the
    working directory. An installed file is in `source_code.stamps` only if it is the program's.
    """
    main = vars(sys.modules["__main__"])
    home = os.path.dirname(os.path.realpath(str(main.get("__file__"))))
    packages: list[str] = []
    for each in frames.outwards(frame):
        file, package = each.f_code.co_filename, _package(each)
        beside = tuple(os.path.join(folder, package) for folder in (home, os.getcwd()))
        is_program = package in ("__main__", str(main.get("__package__")).partition(".")[0])
        is_own = is_program or file.startswith(beside) or frames.installed_name(file)
        if file in source_code.stamps and is_own:
            line = frames.Frame(file, each.f_lineno, "").location
            if packages and packages[0] != packages[-1]:
                return line, f"{packages[-1]} (through {packages[0]})"
            return line, "".join(packages[:1])
        if frames.owner_of(file) not in (frames.PYTHON, frames.OURS) and not file.startswith("<"):
            packages.append(package)
    return "", "".join(packages[:1])


def describe(error: BaseException) -> str:
    """Returns words for an exception: where it was raised, and its message."""
    cause = exceptions.describe(error, rank=0)
    return f"{cause.location or 'it'} raised {cause.message}"


def _is_users(file: str) -> bool:
    generated = file.startswith("<")
    return file in source_code.texts or (not generated and frames.owner_of(file) == frames.USER)


def _is_in_library_import(frame: FrameType) -> bool:
    """True if the frame runs as part of the import of torch or another installed library.

    What a library imports is a library too, even from a folder that is only on PYTHONPATH.
    """
    return any(
        each.f_code.co_name == "<module>"
        and each.f_code.co_filename not in source_code.texts
        and frames.owner_of(each.f_code.co_filename) in (frames.FRAMEWORK, frames.TORCH)
        and frames.import_depth(each)
        for each in frames.outwards(frame)
    )


@functools.cache
def _statements(file: str) -> dict[int, list[safe_statements.Statement]]:
    return safe_statements.by_line(source_code.texts[file])


class PausePoint:
    """Traces the script, and calls `pause` before the first line that is not known to be safe.

    `route` holds the frames through which the running rank reached `adjourn.standby()`. If there is
    one, every line may run, and this only calls `give_up` if the script gets past that call.

    In any code, it pauses before torch opens a CUDA context, and calls `opened_gpu` if one is open
    all the same. It tells `on_event` of the calls that may give a path to native code.
    """

    def __init__(
        self,
        route: tuple[Caller, ...],
        pause: Callable[[FrameType, str], None],
        on_event: audit.Listener,
        give_up: Callable[[str], NoReturn],
        opened_gpu: Callable[[FrameType], NoReturn],
    ) -> None:
        self._route, self._pause, self._on_event = route, pause, on_event
        self._plain: set[tuple[object, int]] = set()  # libraries' functions, by file and first line
        self._gpu_queries: contextlib.ExitStack | None = None
        self._give_up, self._opened_gpu = give_up, opened_gpu
        self._on_route: list[FrameType] = []
        self._gettrace = sys.gettrace
        self._installed: weakref.ref[Tracer] | None = None

    def start(self) -> None:
        """Installs the trace function in the calling thread."""
        tracer = self._on_call
        # If anything replaces the trace function, Python drops it. The script would then run on
        # unwatched, beside the job that it was to follow.
        self._installed = weakref.ref(tracer, lambda _: self._give_up("tracing was switched off"))
        # Hide the trace function. Some scripts take one for a debugger, and then start no
        # DataLoader workers.
        sys.gettrace = lambda: None if self._installed else self._gettrace()
        sys.settrace(tracer)

    def stop(self) -> None:
        """Removes the trace function, also from the frames that are running."""
        if self._installed:
            self._installed = None
            self._on_route.clear()
            self._plain.clear()
            sys.settrace(None)
            sys.gettrace = self._gettrace
            for frame in frames.outwards(internals.frame()):
                frame.f_trace = None
            _statements.cache_clear()
            if self._gpu_queries:
                self._gpu_queries.close()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        """The global trace function, which returns the tracer for a new frame's lines, or None.

        It runs for every call of the main thread, so functions of no interest are remembered and
        passed over quickly.
        """
        # Reading `f_code` raises an audit event, which would double the time of an import.
        file = frame.f_globals.get("__file__")
        if (function := (file, frame.f_lineno)) in self._plain:
            return None
        code = frame.f_code
        name = code.co_name
        is_users, tracer = _is_users(code.co_filename), None
        if is_users and name not in _COMPREHENSIONS and not _is_in_library_import(frame):
            tracer = self._follow_route(frame) if self._route else self._judge_lines(frame)
        elif name == "<module>" and frame.f_globals is vars(sys.modules["__main__"]):
            tracer = None if self._route else self._judge_lines(frame)  # wherever it is installed
        elif name == "<module>":
            frame.f_trace_lines, tracer = False, self._check_gpu_after_import
        elif name == "_lazy_init" and gpu_context.is_lazy_init(code):
            self._before_gpu_use(frame)
        elif audit.may_take_a_path(code):
            audit.announce_paths(frame, self._on_event)
        elif not is_users and (code.co_filename == file or code.co_filename.startswith("<frozen")):
            self._plain.add(function)
        if (is_users or name == "<module>") and self._installed and audit.opens_natively(code):
            return audit.after_native_opens(frame, tracer, self._on_event)
        return tracer

    def _before_gpu_use(self, frame: FrameType) -> None:
        """Pauses in torch's `_lazy_init`, unless its caller is a query that opens no context."""
        if not gpu_context.is_query(frame.f_back):
            self._pause(frame, "opens a CUDA context")
        elif not self._gpu_queries:
            self._gpu_queries = contextlib.ExitStack()
            self._gpu_queries.enter_context(gpu_context.still_announcing())

    def _check_gpu_after_import(self, frame: FrameType, event: str, argument: Any) -> None:
        """Traces a frame, and calls `opened_gpu` if it returns with a CUDA context open."""
        if event == "return" and gpu_context.is_open():
            self._opened_gpu(frame)

    def _judge_lines(self, frame: FrameType) -> Tracer | None:
        """Returns a trace function that pauses before the first unsafe line of this frame.

        It pauses at once for a lambda, and for a file whose source was not recorded.
        """
        file = frame.f_code.co_filename
        if file not in source_code.texts or frame.f_code.co_name == "<lambda>":
            self._pause(frame, "")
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
                self._pause(frame, "")

        return on_event

    def _follow_route(self, frame: FrameType) -> Tracer | None:
        """Returns a trace function if this frame is the next one on the route, or else None.

        That function gives up if the frame returns, or moves past the line that leads on to
        `adjourn.standby()`.
        """
        depth, code = len(self._on_route), frame.f_code
        if depth == len(self._route) or code.co_filename != self._route[depth].file:
            return None
        caller = self._route[depth]
        if source_code.stamps[caller.file].checksum != caller.checksum:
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
