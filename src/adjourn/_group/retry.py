"""`attempts()`: a fresh group after a failure, in the same processes."""

import gc
import os
import sys
import weakref
from collections.abc import Generator, Iterator
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from adjourn._group import api, exceptions, process
from adjourn._group.api import Group
from adjourn._group.signals import async_raise
from adjourn._model import rank_sets
from adjourn._model.cause import AdjournError, Cause, PeerFailed
from adjourn._os import console
from adjourn._os.threads import Task, poll

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

Kinds = type[BaseException] | tuple[type[BaseException], ...]

_YES, _NO = "yes", "no"


class Attempt:
    """One turn of the loop. `with attempt as group:` runs it."""

    def __init__(self, guard: "Guard", on: Kinds, is_last: bool, last_cause: Cause | None) -> None:
        self._guard, self._on, self._is_last = guard, on, is_last
        self._last_cause = last_cause
        self._group: Group | None = None
        self._error: BaseException | None = None  # swallowed, until we know that all come back

    @async_raise.protected
    def __enter__(self) -> Group:
        if self._group is not None:
            raise AdjournError("an attempt runs once. Enter each with a single `with`.")
        self._group = Group(self._guard, self._guard.retries, self._last_cause)
        return self._group.__enter__()

    @async_raise.protected
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        assert self._group is not None
        was_open = not self._guard.closing
        outcome = self._group._close(error)
        try:
            # If the block called close() itself, what that raised is still this attempt's.
            if outcome is not None and (was_open or exceptions.told(outcome)):
                if self._will_retry(outcome):
                    return True
                if outcome is not error:
                    raise outcome from outcome.__cause__
            return False
        finally:
            del outcome, error

    def _will_retry(self, error: BaseException) -> bool:
        from adjourn._group.signals.preemption import Stop
        from adjourn._torch import devices

        guard, verdict = self._guard, self._guard.ending.verdict
        cause = guard.ending.cause
        if (
            not verdict
            or not cause
            or self._is_last
            or verdict.fatal
            or cause.kind in ("interrupt", "lost")
        ):
            return False
        # Whether another rank's exception is covered is for that rank to say.
        covered = isinstance(error, self._on) or (
            isinstance(error, PeerFailed) and cause.kind == "exception"
        )
        stopping = guard.stop.heard or Stop.requested or guard.signals.ending_signal
        willing = covered and not stopping and not exceptions.is_interrupt(error)
        if willing and devices.is_poisoned():
            console.say(
                f"rank {guard.rank}'s CUDA context is broken, and only a new process mends that"
            )
            willing = False
        if not self._agree("retry", willing, guard.close_timeout + 1.5):
            return False
        self._error = error
        return True

    def _agree(self, question: str, willing: bool, seconds: float) -> bool:
        """Yes if every rank says yes in time. The first no, or the first to give up, settles it."""
        guard, board = self._guard, self._guard.board
        key = f"{question}/answer"

        def settled() -> bool:
            return board.store.check([key]) or bool(guard.link and guard.link.cause)

        def vote() -> bool:
            if not willing:
                board.settle(key, _NO)
            elif board.enlist(question, [str(guard.rank)]) == board.size:
                board.settle(key, _YES)
            elif not poll(settled, 0.05, 0.001) and not poll(settled, seconds):
                held.append(max(board.numbers("holds"), default=0))
                poll(settled, held[0])
            mine = f"{_NO} {guard.rank}"
            answer = board.settle(key, mine).decode(errors="replace")
            if answer == mine and not (guard.link and guard.link.cause):
                missing = set(range(board.size)) - set(board.numbers(question))
                console.say(f"no retry in the process: {rank_sets.name(missing)} did not come back")
            return answer == _YES

        held: list[int] = []  # for how much longer a rank may be in `uninterrupted()`
        try:
            task = Task(vote)
            return task.result(0 if task.wait(seconds + 2) else sum(held))
        except (TimeoutError, RuntimeError):
            return False

    def _rejoin(self, seconds: float) -> None:
        """Code after the `with` may take any time, and may leave the loop."""
        error, self._error = self._error, None
        try:
            if error is not None and not self._agree("rejoin", True, seconds):
                raise error
        finally:
            del error

    def _left_loop(self, caller: FrameType | None) -> None:
        """`break` or `return` went ahead after we swallowed a failure. That is no success."""
        error, self._error = self._error, None
        if not self._guard.closing:
            Group(self._guard).close()
        if error is not None:
            self._agree("rejoin", False, 0)
            _raise_at_next_step(caller, error)


def _raise_at_next_step(frame: FrameType | None, error: BaseException) -> None:
    """A generator that is being discarded cannot raise in its caller, but a trace function can."""

    def tracer(frame: FrameType, what: str, argument: Any) -> Any:
        if what != "exception":
            raise error  # which also switches tracing off again
        sys.settrace(None)

    if frame is not None and not sys.is_finalizing():
        frame.f_trace, frame.f_trace_opcodes = tracer, True
        sys.settrace(lambda *_: None)


class _Leaks:
    """Frees the groups of past attempts, and says so once if the program keeps one."""

    def __init__(self) -> None:
        self._seen: list[weakref.ref[Any]] = []
        self._warned = False

    def check(self) -> None:
        from adjourn._torch import world

        world.clear_caches()
        held = world.let_go(wait=False)
        # A full collection takes longer than the whole retry, so it is the last resort. The
        # newest group gets one attempt's grace: variables such as `model` still refer to it.
        for generation in (0, 1, 2) if not self._warned else (1,):
            overdue = [group for group in held if any(group is seen for seen in self._seen)]
            if overdue if generation == 2 else held:
                gc.collect(generation)
                held = world.let_go(wait=False)
        if not self._warned and any(group is seen for group in held for seen in self._seen):
            self._warned = True
            if os.environ.get("LOCAL_RANK", "0") == "0":
                console.say(
                    "warning: something still holds the group of an earlier attempt, with its "
                    "threads. Build DDP models, meshes and subgroups inside the `with` block."
                )
        self._seen = held


def attempts(
    n: int,
    on: Kinds = Exception,
    *,
    close_timeout: float | None = None,
    hang_timeout: float | None = None,
    **arguments: Any,
) -> Iterator[Attempt]:
    """Give up to `n` attempts, each with a fresh group, until one succeeds on every rank.

    An exception of a type in `on`, on any rank, is retried by all. The other arguments are those
    of `process_group`.
    """
    from adjourn._torch import world

    if not isinstance(n, int) or n < 1:
        raise ValueError(f"attempts() needs a count of at least 1, not {n!r}")
    kinds = on if isinstance(on, tuple) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"on= takes an exception class or a tuple of them, not {on!r}")
    api.check_seconds(close_timeout=close_timeout, hang_timeout=hang_timeout)
    arguments = world.init_arguments(**arguments)
    _refuse_borrowing()
    return _loop(n, on, close_timeout, hang_timeout, arguments)


def _refuse_borrowing() -> None:
    from adjourn._torch import world

    api.innermost_block()
    if world.default() is not None or process.guards:
        raise AdjournError(
            "attempts() must make its own process group, but one exists already and is not ours "
            "to destroy. Remove the init_process_group() or process_group() before the loop."
        )


@async_raise.protected
def _loop(
    n: int,
    on: Kinds,
    close_timeout: float | None,
    hang_timeout: float | None,
    arguments: dict[str, Any],
) -> Generator[Attempt, None, None]:
    from adjourn._group.guard import open_guard
    from adjourn._torch import devices, world

    timeout = (
        arguments.get("timeout") or world.default_timeout(arguments.get("backend"))
    ).total_seconds()
    leaks, cause, polled = _Leaks(), None, False
    with devices.retry_settings():
        for index in range(n):
            _refuse_borrowing()
            guard = open_guard(arguments, close_timeout, hang_timeout)
            guard.retries, guard.stop.polled = index, polled
            guard.will_reopen = index < n - 1
            attempt = Attempt(guard, on, index == n - 1, cause)
            if index and guard.rank == 0:
                guard.announce(f"retrying in the same processes (attempt {index + 1} of {n})")
            if error := api.start(guard, arguments):
                if not attempt._will_retry(error):
                    raise error
                del error
            else:
                # With its error handling off, NCCL's watchdog no longer enforces the timeout.
                if world.has_nccl() and os.environ.get(devices.ERROR_HANDLING) == "0":
                    guard.hang_timeout = guard.hang_timeout or timeout
                try:
                    yield attempt
                except GeneratorExit:
                    attempt._left_loop(sys._getframe().f_back)
                    raise
                if attempt._group is None:
                    _not_entered(guard)
            if attempt._error is None:
                if index:
                    leaks.check()
                    world.let_go()
                return
            attempt._rejoin(timeout)
            cause, polled = guard.ending.cause, guard.stop.polled
            world.reset_frameworks()
            leaks.check()


def _not_entered(guard: "Guard") -> NoReturn:
    try:
        raise AdjournError(
            "each attempt must be entered: write `with attempt as group:` in the loop."
        )
    except AdjournError as error:
        Group(guard)._close(error)
        raise
