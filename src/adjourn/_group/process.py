"""What is global to a rank's process: its open guards, and what a fork does to them.

The threads that open and close groups change this state. This module imports no torch.
"""

import os
from typing import TYPE_CHECKING, Any

from adjourn._group import async_raise, events, exceptions, launcher_client

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

guards: list["Guard"] = []  # those that are open, outermost first
last_script_guard: "Guard | None" = None  # the latest implicit guard, even after it has closed
has_opened = False  # this process has had a guard
# A failure that a retry loop has swallowed, while the program might leave that loop.
swallowed_error: BaseException | None = None

# A forked child has copies of the groups but none of their threads. It must neither use nor
# free them, so they are kept here.
_inherited: list[object] = []


@async_raise.protected
def open_guard(
    arguments: dict[str, Any],
    close_timeout: float | None = None,
    hang_timeout: float | None = None,
    is_implicit: bool = False,
) -> "Guard":
    """Makes a guard and lists it in `guards` until it closes. It blocks for the rendezvous."""
    from adjourn._group.guard import Guard

    global has_opened
    guard = Guard(arguments, close_timeout, hang_timeout, is_implicit)
    has_opened = True
    exceptions.has_used_library |= not is_implicit
    guards.append(guard)
    guard.cleanup.callback(guards.remove, guard)
    if guard.state.mode.owns_world:
        guard.cleanup.callback(launcher_client.record_group_closed)
    return guard


def _on_fork() -> None:
    global last_script_guard, swallowed_error
    for guard in reversed(guards):
        guard.on_fork()
    _inherited.extend([*guards, last_script_guard, events.listener])
    guards.clear()
    last_script_guard = swallowed_error = events.listener = None


os.register_at_fork(after_in_child=_on_fork)
