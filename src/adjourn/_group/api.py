"""`process_group()` and the handle that it gives. Torch is imported on the first call."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from adjourn._group import process
from adjourn._group.signals import async_raise
from adjourn._model.cause import AdjournError, Cause

if TYPE_CHECKING:
    import torch

    from adjourn._group.guard import Guard

Hook = TypeVar("Hook", bound=Callable[[], object])

HOLD_SECONDS = 30.0


def check_seconds(**values: float | None) -> None:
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
        self._hooks: list[Callable[[], object]] = [] if nested else guard.hooks
        self._closed = False
        self._before = sys.exc_info()[1]
        self.rank: int = guard.rank
        self.local_rank: int = guard.meeting.local_rank
        self.world_size: int = guard.meeting.size
        self.is_main: bool = guard.rank == 0
        self.device: torch.device = guard.device
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        earlier = guard.link.orders.attempt if guard.link else int(restarts.isdigit() and restarts)
        self.attempt: int = earlier + retries
        self.last_cause: Cause | None = last_cause

    def __repr__(self) -> str:
        state = ", closed" if self._is_closed else ""
        return f"<adjourn.Group rank {self.rank} of {self.world_size} on {self.device}{state}>"

    @property
    def _is_closed(self) -> bool:
        return self._closed or self._guard.tearing_down

    def _require_open(self, method: str) -> None:
        if self._is_closed:
            raise AdjournError(f"{method}() was called after close. Call it inside the block.")

    def on_close(self, hook: Hook) -> Hook:
        """Call `hook()` on every way out, last in first out, while the group still exists."""
        self._require_open("on_close")
        if not callable(hook):
            raise TypeError(f"on_close takes the function to call later, not {hook!r}")
        self._hooks.append(hook)
        return hook

    def should_stop(self) -> bool:
        """True at the same call on every rank, once SIGTERM or SIGUSR1 has reached any."""
        self._require_open("should_stop")
        return self._guard.stop.should_stop()

    @contextlib.contextmanager
    def uninterrupted(self, timeout: float = HOLD_SECONDS) -> Iterator[None]:
        """Hold back signals and peers' failures until the block ends, or for `timeout` seconds."""
        self._require_open("uninterrupted")
        check_seconds(timeout=timeout)
        guard, hold = self._guard, async_raise.hold
        with contextlib.ExitStack() as stack:
            stack.enter_context(guard.signals.others_held_back())
            if guard.link:
                send = guard.link.send
                stack.callback(lambda: send("hold", seconds=hold.bound))
                send("hold", seconds=max(hold.bound, timeout))
            with hold.changed:
                if guard.ending.cause and not hold.bound:
                    raise guard.ending.error()
                stack.enter_context(hold.taken(timeout))
            yield
        guard.signals.raise_deferred()
        if guard.ending.cause and not hold.bound:
            raise guard.ending.error()

    @async_raise.protected
    def close(self) -> None:
        """End the group as leaving its `with` block would. Closing twice does nothing."""
        error = sys.exc_info()[1]
        self.__exit__(None, None if error is self._before else error, None)

    @async_raise.protected
    def __enter__(self) -> "Group":
        self._require_open("__enter__")
        ending = self._guard.ending
        # If a peer has failed already, the block still gets a moment to enter its `try`.
        ending.reachable_at = min(ending.reachable_at, time.monotonic() + 0.02 * bool(ending.cause))
        return self

    @async_raise.protected
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        outcome = self._close(error)
        try:
            if outcome is not None and outcome is not error:
                raise outcome from outcome.__cause__
        finally:
            del outcome, error  # a cycle through this frame would keep the user's model alive

    def _close(self, error: BaseException | None) -> BaseException | None:
        from adjourn._group import exits

        guard = self._guard
        if self._closed or guard.closing:
            return error
        self._before = None
        if self._nested:
            guard.run_hooks(self._hooks)
            self._closed = True
            return error
        try:
            return guard.close(error)
        finally:
            exits.closed(guard)


def innermost_block() -> "Guard | None":
    """The library's open guard, after closing any whose world somebody else has destroyed."""
    guard = process.guards[-1] if process.guards else None
    if guard is None or guard.for_script:
        return None
    if guard.world_is_gone and not guard.closing:
        Group(guard).close()
        return innermost_block()
    return guard


def start(guard: "Guard", arguments: dict[str, Any]) -> BaseException | None:
    """Init under a new guard. If that fails, close it and give what should be raised."""
    from adjourn._group import exits

    exits.opened()
    try:
        guard.init(arguments)
    except BaseException as error:
        return guard.close(error)
    finally:
        if guard.closing:
            exits.closed(guard)
    return None


@async_raise.protected
def process_group(
    *args: Any, close_timeout: float | None = None, hang_timeout: float | None = None, **kwargs: Any
) -> Group:
    """Open a process group now. End it with `with`, or with `close()`.

    Takes the arguments of `torch.distributed.init_process_group`. A group that exists already is
    borrowed, and left alive. `close_timeout` (10 s) bounds the ending once its outcome is known.
    `hang_timeout` makes a wait for other ranks fail after that many seconds.
    """
    from adjourn._group.guard import open_guard
    from adjourn._torch import world

    check_seconds(close_timeout=close_timeout, hang_timeout=hang_timeout)
    arguments = world.init_arguments(*args, **kwargs)
    if outer := innermost_block():
        return Group(outer, outer.retries, nested=True)
    guard = open_guard(arguments, close_timeout, hang_timeout)
    if error := start(guard, arguments):
        try:
            raise error from error.__cause__
        finally:
            del error
    # Until `with` has taken over, an exception would leave the group open.
    guard.ending.reachable_at = time.monotonic() + 0.1
    return Group(guard)
