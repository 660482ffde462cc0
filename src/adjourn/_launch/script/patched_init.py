"""The guard behind `init_process_group` and `destroy_process_group`, for an unchanged script."""

import os
import sys
from typing import Any

from adjourn._group import launcher_client as links
from adjourn._group import process
from adjourn._group.signals import async_raise
from adjourn._model.cause import AdjournError
from adjourn._torch import patch


def install() -> None:
    patch.replace({"init_process_group": _init, "destroy_process_group": _destroy})


def _spans_job(arguments: dict[str, Any]) -> bool:
    """A group of other processes than the job's, or a pretended one, is not ours to guard."""
    from adjourn._group.connect.rank_info import locate

    link = links.find()
    if link is None or str(arguments.get("backend")).lower() in ("fake", "mpi"):
        return False
    if arguments.get("store") is not None and arguments.get("init_method") is not None:
        return False
    try:
        return locate(arguments, os.environ).size == link.orders.size
    except (AdjournError, ValueError):
        return False  # torch has an error of its own for this


@async_raise.protected
def _guarded_init(arguments: dict[str, Any]) -> None:
    from adjourn._group.guard import open_guard

    if process.last_script_guard:
        process.last_script_guard.board.close()
    guard = process.last_script_guard = open_guard(arguments, for_script=True)
    try:
        guard.init(arguments)
    except BaseException as error:
        guard.script_destroys(error)
        raise
    guard.ending.reachable_at = 0.0


def _init(*args: Any, **kwargs: Any) -> None:
    from adjourn._torch import world

    arguments = world.init_arguments(*args, **kwargs)
    for guard in process.guards[-1:]:
        if guard.for_script and guard.world_is_gone:  # it was aborted behind our back
            guard.script_destroys(None)
    if world.default() is None and not process.guards and _spans_job(arguments):
        _guarded_init(arguments)
    else:
        patch.original("init_process_group")(*args, **kwargs)


def _destroy(group: Any = None) -> None:
    from adjourn._torch import world

    guard = process.guards[-1] if process.guards else None
    whole = group is None or group == world.default()
    if guard and guard.for_script and whole and not guard.closing and not guard.world_is_gone:
        guard.script_destroys(sys.exc_info()[1])
    else:
        patch.original("destroy_process_group")(group)
