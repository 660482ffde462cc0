"""The public `process_group()`, and the `Group` handle that it returns.

Both are a thin layer over `guard.py`, and run on the program's own thread. Calls that open or close
a group are `protected`, since an exception in the middle of one would leave the group half open.
Torch is imported on the first call.
"""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from adjourn._control.messages import Holding
from adjourn._group import async_raise, process
from adjourn._group.hooks import Hooks
from adjourn._model.cause import AdjournError, Cause
from adjourn._model.guard_state import Phase

if TYPE_CHECKING:
    import torch

    from adjourn._group.guard import Guard

Hook = TypeVar("Hook", bound=Callable[[], object])

HOLD_SECONDS = 30.0


def check_seconds(**values: float | None) -> None:
    """Raises ValueError unless each value is None or a positive, finite number."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, (int, float)) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


class Group:
    """An open process group. Made by `process_group()` and `attempts()`."""

    __module__ = "adjourn"

    def __init__(
        self,
        guard: "Guard",
        retries: int = 0,
        last_cause: Cause | None = None,
        nested: bool = False,
    ) -> None:
        self._guard = guard
        self._nested = nested
        self._hooks = Hooks(guard.rank, guard.launcher) if nested else guard.hooks
        self._closed = False
        self._earlier_error = sys.exc_info()[1]
        self.rank: int = guard.rank
        self.local_rank: int = guard.connection.local_rank
        self.world_size: int = guard.connection.size
        self.is_main: bool = guard.rank == 0
        self.device: torch.device = guard.groups.device
        self.attempt: int = _attempts_before_this_process(guard) + retries
        self.last_cause: Cause | None = last_cause

    def __repr__(self) -> str:
        state = ", closed" if self._is_closed else ""
        return f"<adjourn.Group rank {self.rank} of {self.world_size} on {self.device}{state}>"

    @property
    def _is_closed(self) -> bool:
        return self._closed or self._guard.state.phase >= Phase.TEARING_DOWN

    def _require_open(self, method: str) -> None:
        if self._is_closed:
            raise AdjournError(f"{method}() was called after close. Call it inside the block.")

    @property
    def failed(self) -> bool:
        """Whether this attempt is known to have failed, on any rank. For hooks that save."""
        return self._guard.state.cause is not None

    def on_close(self, hook: Hook) -> Hook:
        """Registers `hook()` to run on every way out, last in first out, while the group exists."""
        self._require_open("on_close")
        if not callable(hook):
            raise TypeError(f"on_close takes the function to call later, not {hook!r}")
        self._hooks.add(hook)
        return hook

    def should_stop(self) -> bool:
        """Returns True at the same call on every rank, once SIGTERM or SIGUSR1 has reached any."""
        self._require_open("should_stop")
        answer = self._guard.preemption.should_stop()
        if answer is None:
            raise self._guard.exception()
        return answer

    @contextlib.contextmanager
    def uninterrupted(self, timeout: float = HOLD_SECONDS) -> Iterator[None]:
        """Holds back signals and peers' failures until the block ends, or for `timeout` seconds.

        It first waits for the GPU, so that what the block keeps has really been computed.
        """
        from adjourn._group import accelerator

        self._require_open("uninterrupted")
        check_seconds(timeout=timeout)
        guard, hold = self._guard, async_raise.hold
        is_outermost = not hold.bound
        if is_outermost:
            guard.raise_if_failed()
        accelerator.drain_current_streams()
        with contextlib.ExitStack() as stack:
            stack.enter_context(guard.handlers.others_held_back(timeout))
            if launcher := guard.launcher:
                stack.callback(lambda: launcher.send(Holding(hold.bound)))
                launcher.send(Holding(max(hold.bound, timeout)))
            # We take the hold and then look for a cause. The thread that learns of a cause records
            # it and then looks for a hold. So either the abort waits for this block, or the block
            # does not start.
            stack.enter_context(hold.taken(timeout))
            if is_outermost and guard.state.cause:
                raise guard.exception()
            yield
        guard.handlers.raise_deferred()
        guard.raise_if_failed()

    @async_raise.protected
    def close(self) -> None:
        """Ends the group as leaving its `with` block would. Closing twice does nothing."""
        error = sys.exc_info()[1]
        self.__exit__(None, None if error is self._earlier_error else error, None)

    @async_raise.protected
    def __enter__(self) -> "Group":
        self._require_open("__enter__")
        self._guard.enter()
        return self

    @async_raise.protected
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        failure = self._close(error)
        try:
            if failure is not None and failure is not error:
                raise failure from failure.__cause__
        finally:
            del failure, error  # a cycle through this frame would keep the user's model alive

    def _close(self, error: BaseException | None) -> BaseException | None:
        """Closes the group, and returns the exception that should be in flight afterwards.

        A nested handle runs only its own hooks, and leaves the group to the outer block.
        """
        from adjourn._group import exits

        guard = self._guard
        if self._closed or guard.state.is_closing:
            return error
        self._earlier_error = None
        if self._nested:
            self._hooks.run()
            self._closed = True
            return error
        try:
            return guard.close(error)
        finally:
            exits.on_group_closed(guard)


def _attempts_before_this_process(guard: "Guard") -> int:
    if guard.launcher:
        return guard.launcher.config.attempt
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(restarts) if restarts.isdigit() else 0


def innermost_block() -> "Guard | None":
    """Returns the innermost open guard of `process_group()` or `attempts()`, if there is one.

    It first closes any whose default group somebody else has destroyed.
    """
    guard = process.guards[-1] if process.guards else None
    if guard is None or guard.state.mode.is_implicit:
        return None
    if guard.groups.world_is_gone and not guard.state.is_closing:
        Group(guard).close()
        return innermost_block()
    return guard


def start(guard: "Guard") -> BaseException | None:
    """Runs torch's init under a new guard. If that fails, closes it and returns what to raise."""
    from adjourn._group import exits

    exits.on_group_opened()
    try:
        guard.init()
    except BaseException as error:
        return guard.close(error)
    finally:
        if guard.state.is_closing:
            exits.on_group_closed(guard)
    return None


@async_raise.protected
def process_group(
    *args: Any, close_timeout: float | None = None, hang_timeout: float | None = None, **kwargs: Any
) -> Group:
    """Opens a process group now. End it with `with`, or with `close()`.

    Takes the arguments of `torch.distributed.init_process_group`. A group that exists already is
    borrowed, and left alive. `close_timeout` (10 s) bounds closing once the outcome is known.
    `hang_timeout` makes a wait for other ranks fail after that many seconds.
    """
    from adjourn._group import announce
    from adjourn._torch import world

    check_seconds(close_timeout=close_timeout, hang_timeout=hang_timeout)
    arguments = world.init_arguments(*args, **kwargs)
    if outer := innermost_block():
        return Group(outer, outer.retries, nested=True)
    with announce.for_library(arguments):
        guard = process.open_guard(arguments, close_timeout, hang_timeout)
        error = start(guard)
    if error:
        try:
            raise error from error.__cause__
        finally:
            del error
    guard.enter()  # the caller may use `close()`, and never enter a `with`
    return Group(guard)
