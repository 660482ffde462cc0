"""Raises an exception in a rank's main thread, at a moment when that does no harm.

A thread cannot raise in another without the C API, and that would not end a sleep. So any thread
may `submit` a request, and a helper thread then sends the main thread a spare signal again and
again. Its handler, `_handle`, runs on the main thread and decides each time whether to raise.

It does not raise in adjourn's own `protected` code, which would leave a group half open or half
closed. It also waits, within limits, for a `Hold`, an import, a save and the handler of another
exception. `force` does not wait for those four, and is for a call that is about to return garbage.

`signals_held_back` delays the program's own signal handlers for the length of a block. This module
imports no torch.
"""

import contextlib
import copy
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeVar

from adjourn._group import exceptions
from adjourn._group.saves import SaveWatch
from adjourn._model.cause import Cause
from adjourn._model.timeouts import Timeouts
from adjourn._os import frames, internals, sync, threads
from adjourn._os.frames import Instruction
from adjourn._os.writers import Writers
from adjourn._torch import errors

F = TypeVar("F", bound=Callable[..., Any])

_AGAIN_SECONDS = 1.0  # between two raises, since an `except Exception` may swallow the first
_LOOK_SECONDS = 0.25

_marks: dict[CodeType, bool] = {}  # True for protected, False for interruptible
_run_hooks: set[CodeType] = set()

# The signals by which a job is asked to stop.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP


def protected(function: F) -> F:
    """Marks a function that is not interrupted, nor its callees down to an `interruptible` one."""
    _marks[function.__code__] = True
    return function


def interruptible(function: F) -> F:
    """Marks a function that runs the user's code, where the protection of its callers ends."""
    _marks[function.__code__] = False
    return function


def runs_hooks(function: F) -> F:
    """Marks a function that runs the user's clean-up, which only `force` may interrupt."""
    _run_hooks.add(function.__code__)
    return function


def is_protected(frame: FrameType | None, from_force: bool = False) -> bool:
    """Whether nothing may be raised at this frame. The innermost marked function decides."""
    for each in frames.outwards(frame):
        if from_force and each.f_code in _run_hooks:
            return False
        if each.f_code in _marks:
            return _marks[each.f_code]
    return False


class Hold:
    """The stretches of the program, such as `uninterrupted()`, for which failures and signals wait.

    Holds can nest, and the process has one such object, `hold`. A hold's bound counts from the
    failure or the signal, and not from the start of its block.
    """

    def __init__(self) -> None:
        self._lock, self._changed = sync.RLock(), sync.Flag()
        self._bounds: list[float] = []
        self._is_cut_short = False

    @contextlib.contextmanager
    def taken(self, seconds: float) -> Iterator[None]:
        """Holds failures back until the block ends, but for no more than `seconds`."""
        self._bounds.append(seconds)
        try:
            yield
        finally:
            with self._lock:
                self._bounds.remove(seconds)
                self._is_cut_short &= bool(self._bounds)
                changed, self._changed = self._changed, sync.Flag()
            changed.set()

    @property
    def bound(self) -> float:
        """The longest bound among the holds that are taken, in seconds, or 0 if none is."""
        return max(self._bounds.copy(), default=0.0)

    def remaining(self, since: float) -> float:
        """Returns for how much longer something that happened at `since` is held back."""
        return 0.0 if self._is_cut_short else max(since + self.bound - time.perf_counter(), 0.0)

    def wait(self, since: float, is_doomed: Callable[[], bool]) -> None:
        """Blocks until something that happened at `since` is no longer held back.

        If `is_doomed` says that the block can never end by itself, the hold is cut short for
        everyone.
        """
        while self.remaining(since):
            is_over = is_doomed()
            with self._lock:
                self._is_cut_short, changed = is_over and bool(self._bounds), self._changed
            changed.wait(min(self.remaining(since), _LOOK_SECONDS))


hold = Hold()


def _anywhere(frame: FrameType | None) -> bool:
    return True


@dataclass(eq=False)
class RaiseRequest:
    """A standing request to raise in the main thread, with the conditions for doing so.

    It is raised again every second until `withdrawn` is set, in case the program swallows it.
    """

    make_error: Callable[[], BaseException]
    withdrawn: sync.Flag
    import_depth: int | None = None  # imports deeper than this are left to finish; None spares none
    is_ready: Callable[[FrameType | None], bool] = _anywhere  # a further test of the main thread
    # Called when the program's `finally` blocks begin, or it is finishing a save.
    on_clean_up: Callable[[], object] = threads.never
    for_import: float = math.inf  # how long to wait for an import
    for_handler: float = math.inf  # how long for another exception's handler, or an idle save
    spares_files: bool = False  # even the first exception waits for any file that is opened later
    writers: Writers = field(default_factory=Writers)
    save: SaveWatch = field(default_factory=SaveWatch)
    since: float = field(default_factory=time.perf_counter)
    raised_at: float = -math.inf
    raised_in: set[CodeType] = field(default_factory=set)  # all functions on the stack at a raise

    def timed_for(self, cause: Cause, rank: int, timeouts: Timeouts) -> "RaiseRequest":
        """Limits how long the request waits for an import or a handler, and returns the request.

        A rank whose own exception is the cause gets no limits. It is on its way out already, and
        its handlers are never cut short.
        """
        if not (cause.kind == "exception" and rank in cause.ranks):
            self.for_import, self.for_handler = timeouts.before_forced_raise, timeouts.for_handler
        return self


def has_taken_result(callers: Collection[Instruction]) -> Callable[[FrameType | None], bool]:
    """Returns an `is_ready` test: whether the program has left the call that opened a group.

    An exception between that call's return and the start of `with` would leave the group open.
    """

    def is_ready(frame: FrameType | None) -> bool:
        return frame is None or not (
            Instruction(frame.f_code, frame.f_lasti) in callers
            or frame.f_code is contextlib.ExitStack.enter_context.__code__
        )

    return is_ready


_requests: list[RaiseRequest] = []
_forced: list[tuple[Callable[[], BaseException], Callable[[], bool]]] = []


def installed() -> contextlib.AbstractContextManager[None]:
    """Installs the signal handler for the length of a block. It works only on the main thread."""
    return threads.handling_spare_signal(_handle)


def submit(request: RaiseRequest) -> None:
    """Has the request raised in the main thread at a good moment, until it is withdrawn.

    The first signal is pending when this returns, so the caller may then wake the main thread.
    """
    _requests.append(request)
    signal_main_thread()

    def repeat() -> None:
        has_begun = False
        while not request.withdrawn.wait(
            0.01 if time.perf_counter() < request.since + 0.2 else 0.1
        ):
            signal_main_thread()
            if not has_begun and _is_cleaning_up():
                has_begun = True
                request.on_clean_up()
        _requests.remove(request)

    on_error = threads.warn("stopping the main thread", "it may run until its deadline")
    with contextlib.suppress(threads.ThreadStartError):  # then one signal and the deadline must do
        threads.background(repeat, on_error)


def _is_cleaning_up() -> bool:
    """Whether the main thread handles an exception, or finishes a save, which gets as much time."""
    return bool(internals.exception_in_flight(threads.main_id())) or waits_for_save()


def waits_for_save() -> bool:
    """Whether a save is what keeps a request from being raised. Other threads may ask."""
    main = threads.main_id()
    frame = internals.frames_by_thread().get(main)
    # A watch remembers what it has seen, and only the main thread may change that.
    watches = (copy.copy(each.save) for each in _requests.copy())
    return not internals.exception_in_flight(main) and any(w.is_saving(frame) for w in watches)


def force(make_error: Callable[[], BaseException], withdrawn: sync.Flag) -> None:
    """Raises once, as the main thread's present call returns, even in a handler or a hook.

    It is dropped if the main thread is in `protected` code at that moment.
    """
    handled = id(internals.exception_in_flight(threads.main_id()))

    def is_due() -> bool:
        """False if the call has raised anyway, since that error's `finally` blocks must run."""
        return not withdrawn.is_set() and id(sys.exc_info()[1]) == handled

    _forced.append((make_error, is_due))
    signal_main_thread()


def has_interrupted(function: Callable[..., object]) -> bool:
    """Whether a request that still stands was raised in a call of this function."""
    code = getattr(function, "__code__", None)
    return any(code in each.raised_in and not each.withdrawn.is_set() for each in _requests.copy())


def is_installed() -> bool:
    """Whether our handler has a signal. The program may have taken the spare signals for itself."""
    return threads.spare_signal() is not None


def signal_main_thread() -> None:
    """Has `_handle` run on the main thread, if any request stands."""
    is_wanted = _forced or any(not request.withdrawn.is_set() for request in _requests.copy())
    if is_wanted and (number := threads.spare_signal()):
        signal.pthread_kill(threads.main_id(), number)


def _handle(number: int, frame: FrameType | None) -> None:
    """The signal handler. It raises if a forced exception is due, or any request finds it safe."""
    if any(each.f_code is _handle.__code__ for each in frames.outwards(frame)):
        return  # the signal has come again, and the first call has yet to look at `_forced`
    standing = (each for each in _requests.copy() if not each.withdrawn.is_set())
    makers = [each.make_error for each in standing if _is_good_moment(each, frame)]
    if _forced and not is_protected(frame, from_force=True):
        makers += [make_error for make_error, is_due in _forced if is_due()]
    _forced.clear()
    if makers:
        for each in _requests.copy():
            if each.raised_at == -math.inf and not each.withdrawn.is_set():
                each.on_clean_up()
            each.raised_at = time.perf_counter()
            each.raised_in.update(caller.f_code for caller in frames.outwards(frame))
        if any(each.f_code.co_name == "__del__" for each in frames.outwards(frame)):
            _mute_next_unraisable()
        raise makers[0]()


def _mute_next_unraisable() -> None:
    """Keeps Python from printing our exception, which is about to be raised inside a `__del__`.

    The exception cuts a slow destructor short, but Python then drops it with a warning.
    """
    before = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        sys.unraisablehook = before
        if not (
            exceptions.is_secondary(unraisable.exc_value)
            or exceptions.is_interrupt(unraisable.exc_value)
        ):
            before(unraisable)

    sys.unraisablehook = hook


def _is_good_moment(request: RaiseRequest, frame: FrameType | None) -> bool:
    """Whether the request may be raised at `frame`. It runs in the handler, on the main thread."""
    now = time.perf_counter()
    if now < request.raised_at + _AGAIN_SECONDS or hold.remaining(request.since):
        return False
    if is_protected(frame) or not request.is_ready(frame):
        return False
    error = sys.exc_info()[1]
    if error is None:
        if request.save.is_saving(frame):
            return _has_waited_enough(request)
        # A module that is cut off halfway often cannot be imported again.
        depth = request.import_depth
        if depth is not None and frames.import_depth(frame) > depth:
            if now < request.since + request.for_import:
                return False
        # The program may have caught the first exception, and be saving its work.
        is_first = request.raised_at == -math.inf and not request.spares_files
        return is_first or not request.writers.paths(only_new=True)
    if errors.is_broken_connection(error) and error.__traceback__:
        # While torch's error is inside torch, we can replace it before the user's code sees it.
        return frames.owner_of(error.__traceback__.tb_frame.f_code.co_filename) == frames.TORCH
    if exceptions.is_secondary(error) or not isinstance(error, Exception):
        return False  # the program is ending already, so leave its `finally` blocks alone
    return _has_waited_enough(request)


def _has_waited_enough(request: RaiseRequest) -> bool:
    """Whether a handler or a save has had its time. While it writes, only the deadline ends it."""
    return (
        time.perf_counter() >= request.since + request.for_handler and not request.writers.paths()
    )


protected(_handle)
os.register_at_fork(after_in_child=_requests.clear)


@contextlib.contextmanager
def signals_held_back(numbers: Iterable[int], seconds: float) -> Iterator[None]:
    """Delays these signals until the block ends, but each for no more than `seconds`.

    Only the main thread can change handlers, so on any other this does nothing. A signal that
    arrives several times meanwhile is delivered once.
    """
    found = {n: internals.get_handler(n) for n in numbers} if threads.in_main_thread() else {}
    handlers: dict[int, Any] = {n: h for n, h in found.items() if h not in (None, signal.SIG_IGN)}
    delayed: dict[int, bool] = {}  # whoever pops a number delivers it, so that happens once
    overdue: set[int] = set()
    ended, main_thread = sync.Flag(), threads.own_id()

    def deliver_late(number: int) -> None:
        if not ended.wait(seconds) and delayed.pop(number, False):
            overdue.add(number)
            signal.pthread_kill(main_thread, number)

    def delay(number: int, frame: FrameType | None) -> None:
        if ended.is_set() and callable(handler := found[number]):
            handler(number, frame)  # a handler that was installed in the block has called ours
        elif number in overdue:
            internals.set_handler(number, handlers.pop(number))
            signal.raise_signal(number)
        elif number not in delayed:
            delayed[number] = True
            on_error = threads.warn("delaying a signal", "it waits for the end of the block")
            with contextlib.suppress(threads.ThreadStartError):  # then it waits for the block's end
                threads.background(lambda: deliver_late(number), on_error)

    for number in list(handlers):
        internals.set_handler(number, delay)
    try:
        yield
    finally:
        ended.set()
        for number, handler in list(handlers.items()):
            if internals.get_handler(number) is delay and threads.in_main_thread():
                internals.set_handler(number, handler)
        for number in list(delayed):
            if delayed.pop(number, False):
                signal.raise_signal(number)
