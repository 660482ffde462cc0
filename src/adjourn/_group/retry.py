"""The public `attempts()`, which opens a fresh group after a failure, in the same processes.

All ranks must retry or none, so they vote twice in the store. The vote on "retry" comes as the
`with` block ends, and if it passes, each rank swallows its exception. The vote on "rejoin" comes as
the loop asks for the next attempt. If a rank has left the loop in between, that vote fails and the
swallowed exceptions are raised after all, so that a failure never passes for success.

All of this runs on the thread that runs the loop.
"""

import contextlib
import gc
import os
import weakref
from collections.abc import Generator, Iterator
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from adjourn._control.connections import StoreError
from adjourn._group import api, async_raise, exceptions, process
from adjourn._group.api import Group
from adjourn._model import rank_sets
from adjourn._model.cause import AdjournError, Cause, PeerFailed
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS
from adjourn._os import console, frames, internals, source_code, sync
from adjourn._os.frames import Instruction

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


class Attempt:
    """One pass of the retry loop. `with attempt as group:` runs it."""

    def __init__(
        self, guard: "Guard", on: ExceptionTypes, last_cause: Cause | None, loop: list[Instruction]
    ) -> None:
        self._guard, self._on, self._last_cause, self._loop = guard, on, last_cause, loop
        self._group: Group | None = None
        self._swallowed: BaseException | None = None  # until all ranks are back for the retry
        self._loop_was_dropped = False
        self._settled = sync.Flag()  # the swallowed failure has been retried or raised
        self._watching = contextlib.ExitStack()

    @async_raise.protected
    def __enter__(self) -> Group:
        from adjourn._torch.modes import Modes

        if self._group is not None:
            raise AdjournError("an attempt runs once. Enter each with a single `with`.")
        self._modes = Modes()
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
        was_open = not self._guard.state.is_closing
        failure = self._group._close(error)
        try:
            # If the block called close() itself, what that raised is still this attempt's.
            if failure is None or not (was_open or exceptions.reported_cause(failure)):
                return False
            paths = source_code.loop_paths(self._loop, internals.frame(1))
            # A rank whose own block ran to its end takes the attempt for a success. If it could
            # act on that by leaving the loop, it must get the exception instead of a retry.
            is_leaving = paths and (not paths.may_continue or (paths.may_leave and error is None))
            if self._swallow(failure, is_able=not is_leaving):
                self._modes.restore()
                if paths is None or paths.may_leave:
                    self._raise_if_loop_is_left()
                return True
            if failure is not error:
                raise failure from failure.__cause__
            return False
        finally:
            del failure, error  # a cycle through this frame would keep the user's model alive

    def _swallow(self, error: BaseException, is_able: bool = True) -> bool:
        """Votes on a retry, and returns whether all ranks want one. If so, it keeps `error`."""
        from adjourn._torch import devices

        guard, state = self._guard, self._guard.state
        outcome, cause = state.outcome, state.cause
        if not (outcome and cause and guard.will_reopen):
            return False
        if outcome.fatal or cause.kind in ("interrupt", "lost", "repeat"):
            return False
        # Whether another rank's exception is covered is for that rank to say.
        is_peers = isinstance(error, PeerFailed) and cause.kind == "exception"
        is_stopping = (
            guard.preemption.is_requested or state.signal or exceptions.is_interrupt(error)
        )
        is_willing = is_able and (is_peers or isinstance(error, self._on)) and not is_stopping
        if is_willing and devices.sticky_error():
            console.say(
                f"rank {guard.rank}'s GPU context is broken, and only a new process fixes that"
            )
            is_willing = False
        # A rank that is not here by the time that it would be killed will never come.
        if not self._vote("retry", is_willing, guard.connection.timeouts.kill):
            return False
        self._swallowed = error
        return True

    def _vote(self, question: str, is_yes: bool, seconds: float) -> bool:
        """Returns whether all ranks have said yes within `seconds`.

        A rank that is in a hold or in its own clean-up is given longer.
        """
        guard, log = self._guard, self._guard.connection.log
        store = log.store.with_timeout(seconds + STORE_AFTER_FAILURE_SECONDS)
        try:
            vote = store.vote(
                question,
                guard.rank,
                log.size,
                is_yes,
                seconds,
                extra_seconds=lambda: max(store.numbers("holds"), default=0),
                is_cancelled=lambda: bool(guard.launcher and guard.launcher.cause),
                wait_longer=log.wait_while_peers_clean_up,
            )
        except StoreError:
            return False
        if vote.missing:
            missing = rank_sets.name(vote.missing)
            console.say(f"no retry in the process: {missing} did not come back")
        return vote.passed

    def _take_swallowed(self) -> BaseException | None:
        self._settled.set()
        self._watching.close()
        error, self._swallowed = self._swallowed, None
        return error

    def _rejoin(self, seconds: float) -> None:
        """Waits until all ranks are back for the retry. Raises the swallowed error if one is not.

        This needs a vote of its own, since code after the `with` may take any time or leave the
        loop.
        """
        error = self._take_swallowed()
        try:
            if error is not None and not self._vote("rejoin", True, seconds):
                raise error
        finally:
            del error

    def _raise_if_loop_is_left(self) -> None:
        """Has the swallowed error raised in the main thread, should the program leave the loop.

        Code after the `with` may yet `break` or `return`, and the failure must not be lost then.
        """

        def has_left(frame: FrameType | None) -> bool:
            if self._loop_was_dropped:
                return True
            paths = source_code.loop_paths(self._loop, frame)
            return not paths.may_continue if paths else was_known

        def give_up() -> BaseException:
            self._vote("rejoin", False, 0)
            error = self._take_swallowed()
            assert error
            return error

        was_known = source_code.loop_paths(self._loop, internals.frame(1)) is not None
        process.swallowed_error = self._swallowed
        self._watching.callback(setattr, process, "swallowed_error", None)
        self._watching.enter_context(async_raise.installed())
        async_raise.submit(async_raise.RaiseRequest(give_up, self._settled, is_ready=has_left))

    def _on_loop_dropped(self) -> None:
        """Closes an open group and votes against a retry, as the loop's generator is closed."""
        self._loop_was_dropped = True
        if not self._guard.state.is_closing:
            Group(self._guard).close()
        if self._swallowed is not None:
            self._vote("rejoin", False, 0)


def attempts(
    n: int,
    on: ExceptionTypes = Exception,
    *,
    close_timeout: float | None = None,
    hang_timeout: float | None = None,
    **arguments: Any,
) -> Iterator[Attempt]:
    """Yields up to `n` attempts, each with a fresh group, until one succeeds on every rank.

    An exception of a type in `on`, on any rank, is retried by all. The other arguments are those of
    `process_group`.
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
    """Raises if a default group exists, since a retry would have to destroy it."""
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
    on: ExceptionTypes,
    close_timeout: float | None,
    hang_timeout: float | None,
    arguments: dict[str, Any],
) -> Generator[Attempt, None, None]:
    """The generator behind `attempts()`, which is apart so that bad arguments raise at the call."""
    from adjourn._group import announce
    from adjourn._torch import backends, world

    timeout = arguments.get("timeout") or world.default_timeout(arguments.get("backend"))
    seconds = timeout.total_seconds()
    leaks, cause, is_polled = GroupLeakCheck(), None, False
    with contextlib.ExitStack() as settings:
        for backend in backends.KNOWN:
            settings.enter_context(backend.retry_settings())
        for index in range(n):
            _refuse_borrowing()
            with announce.for_library(arguments):
                guard = process.open_guard(arguments, close_timeout, hang_timeout)
                guard.retries, guard.will_reopen = index, index < n - 1
                guard.preemption.is_polled = is_polled
                attempt = Attempt(guard, on, cause, frames.positions(internals.frame().f_back))
                if index and guard.rank == 0:
                    text = f"retrying in the same processes (attempt {index + 1} of {n})"
                    guard.agreement.notify(text)
                error = api.start(guard)
            if error:
                if not attempt._swallow(error):
                    raise error
                del error
            else:
                try:
                    yield attempt
                except GeneratorExit:
                    attempt._on_loop_dropped()
                    raise
                if attempt._group is None:
                    _not_entered(guard)
            if attempt._swallowed is None:
                if index:
                    leaks.check()
                    world.free_closed()
                return
            world.wait_for_inductor()
            attempt._rejoin(max(seconds, guard.connection.timeouts.kill))
            cause, is_polled = guard.state.cause, guard.preemption.is_polled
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


class GroupLeakCheck:
    """Frees the groups of earlier attempts, and warns once if the program still refers to one."""

    def __init__(self) -> None:
        self._held_before: list[weakref.ref[Any]] = []
        self._has_warned = False

    def _is_old(self, held: list[weakref.ref[Any]]) -> bool:
        """Whether any of these groups was already held at the previous check.

        The newest group gets one attempt's grace, since variables such as `model` still hold it.
        """
        return any(group is before for group in held for before in self._held_before)

    def check(self) -> None:
        from adjourn._torch import world

        world.clear_caches()
        held = world.free_closed(wait=False)
        for young_generation in 0, 1:
            if held:
                gc.collect(young_generation)
                held = world.free_closed(wait=False)
        if self._is_old(held) and not self._has_warned:
            gc.collect()  # the last resort, since it takes longer than the whole retry
            held = world.free_closed(wait=False)
            self._has_warned = self._is_old(held)
            if self._has_warned and os.environ.get("LOCAL_RANK", "0") == "0":
                console.say(
                    "warning: something still holds the group of an earlier attempt, with its "
                    "threads. Build DDP models, meshes and subgroups inside the `with` block."
                )
        self._held_before = held
