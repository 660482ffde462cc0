"""What this process knows of its own groups. Imports no torch."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

guards: list["Guard"] = []  # those that are open, outermost first
last_script_guard: "Guard | None" = None
destroyed_at = ""
has_opened = False

# A forked child has copies of the groups but none of their threads. It must neither use nor
# free them, so they are parked here.
_inherited: list["Guard | None"] = []


def _disown() -> None:
    global last_script_guard
    for guard in reversed(guards):
        guard.disown()
    _inherited.extend([*guards, last_script_guard])
    guards.clear()
    last_script_guard = None


os.register_at_fork(after_in_child=_disown)
