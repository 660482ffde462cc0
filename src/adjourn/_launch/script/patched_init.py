"""Puts the guard behind an unchanged script's `init_process_group` and `destroy_process_group`.

This runs in a rank, and also in any Python process below a rank: one behind a wrapper, or one that
the script has started. If such a process opens the job's group, it asks the launcher for the rank's
place, and gets the guard. Any other group is left to torch's own functions.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adjourn._control import variables
from adjourn._control.connections import StoreError
from adjourn._group import async_raise, exits, launcher_client, process
from adjourn._group.launcher_client import LauncherClient
from adjourn._group.rank_info import RankInfo, locate, locate_if_valid
from adjourn._launch.script import import_hooks
from adjourn._model.guard_state import BlockExit
from adjourn._os import console, internals, network
from adjourn._os.threads import ThreadStartError
from adjourn._torch import patch

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

_GREEN_THREADS = "gevent or eventlet has replaced Python's threads"


def install() -> None:
    """Replaces torch's two functions, and installs the hooks of `--keep` and `adjourn drill`."""
    patch.replace({"init_process_group": _init, "destroy_process_group": _destroy})
    import_hooks.install_keep()
    import_hooks.install_drill()


def install_below_rank() -> None:
    """Calls `install` if this process is below a rank.

    It is called as torch is imported, in any process that has a rank's environment.
    """
    if launcher_client.is_below_rank():
        install()
        exits.hook_early()


def _locate(arguments: dict[str, Any]) -> RankInfo | None:
    """Returns the rank, the world size and the store that init's arguments ask for.

    Returns None for the fake and MPI backends, and for arguments that torch is going to reject with
    an error of its own.
    """
    if str(arguments.get("backend")).lower() in ("fake", "mpi"):
        return None
    if arguments.get("store") is not None and arguments.get("init_method") is not None:
        return None
    return locate_if_valid(arguments, os.environ)


@async_raise.protected
def _guarded_init(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Opens the group under a guard, and returns None.

    If there can be no guard, it instead returns the arguments with which to call torch's own init.
    """
    from adjourn._group.connect import NotTheJobsGroup

    if internals.has_green_threads():
        launcher_client.step_aside(_GREEN_THREADS)
        return arguments
    if process.last_script_guard:
        process.last_script_guard.connection.close()
    try:
        guard = process.last_script_guard = process.open_guard(arguments, is_implicit=True)
    except NotTheJobsGroup as other:
        place = locate(arguments, os.environ)
        numbers = {"rank": place.rank, "world_size": place.size}
        return {**arguments, **numbers, "store": other.store, "init_method": None}
    except (StoreError, ThreadStartError) as error:
        launcher_client.step_aside(f"it could not be set up ({error})")
        return arguments
    try:
        guard.init()
    except BaseException as error:
        _close(guard, error)
        raise
    guard.enter()
    return None


@async_raise.protected
def _close(guard: "Guard", in_flight: BaseException | None) -> None:
    """Closes the guard, and raises any error that results, unless that is `in_flight` already."""
    error = guard.close(in_flight, BlockExit.DESTROY_CALL)
    # From an exit hook, an exception would only be printed.
    in_exit_hook = guard.launcher and guard.launcher.script_is_over.is_set()
    try:
        if error is not None and error is not in_flight and not in_exit_hook:
            raise error
    finally:
        del error, in_flight  # a cycle through this frame would keep the user's model alive


def _init(*args: Any, **kwargs: Any) -> None:
    """Replaces `init_process_group`. A group gets a guard if it has the job's world size."""
    from adjourn._group import announce
    from adjourn._torch import world

    arguments = world.init_arguments(*args, **kwargs)
    for guard in process.guards[-1:]:
        if guard.state.mode.is_implicit and guard.groups.world_is_gone:  # by torch's own abort
            _close(guard, None)
    info = _locate(arguments) if world.default() is None and not process.guards else None
    if not launcher_client.is_below_rank():
        launcher = launcher_client.find()
    elif info is None:
        return _unguarded_init(arguments)
    elif internals.has_green_threads():  # patched before our import, so our threads cannot work
        _record_loaded()
        if info.rank == 0:
            launcher_client.step_aside(_GREEN_THREADS)
        return _unguarded_init(arguments)
    elif (launcher := _take_place(info)) is None:
        with _as_own_rank(info):
            return _unguarded_init(arguments)
    # A group with other members than the job's ranks is not ours to guard.
    spans_job = info and launcher and info.size == launcher.config.size
    with announce.opening(launcher, arguments):
        if (unguarded := _guarded_init(arguments) if spans_job else arguments) is not None:
            _unguarded_init(unguarded)


def _unguarded_init(arguments: dict[str, Any]) -> None:
    """Calls torch's own init, after undoing the launcher's choice of loopback for gloo."""
    # The launcher chose loopback for the job's own ranks. These members may be anywhere.
    if os.environ.pop("ADJOURN_GLOO_DEFAULT", None):
        if os.environ.get("GLOO_SOCKET_IFNAME") == network.loopback_interface():
            del os.environ["GLOO_SOCKET_IFNAME"]
    patch.original("init_process_group")(**arguments)


def _destroy(group: Any = None) -> None:
    """Replaces `destroy_process_group`. Destroying the script's default group closes its guard."""
    from adjourn._torch import world

    guard = process.guards[-1] if process.guards else None
    whole = group is None or group == world.default()
    is_scripts = guard and guard.state.mode.is_implicit and not guard.groups.world_is_gone
    if guard and is_scripts and whole and not guard.state.is_closing:
        _close(guard, sys.exc_info()[1])
    else:
        patch.original("destroy_process_group")(group)
        if whole:
            launcher_client.record_group_closed()


_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

_IF_TORCHRUN = " If it uses torchrun, start it with `adjourn as-torchrun` instead."


def _take_place(info: RankInfo) -> LauncherClient | None:
    """Asks the launcher to let this process, which is below a rank, speak for that rank.

    Returns the connection, or None if the group is not the job's or another process has the place.
    """
    import multiprocessing

    from adjourn._group import announce

    config = variables.own_config()
    if config is None:
        return None
    is_plain = announce.uses_launchers_rank_and_store(info, config)
    if multiprocessing.parent_process():
        is_jobs = is_plain and info.size == config.size
    else:  # a size that is too large may be a mistake, which the launcher has to hear of
        is_jobs = info.size == config.size or (is_plain and info.size > config.size)
    if not is_jobs:
        return None
    if launcher := launcher_client.ask_for_place(config, displaces=is_plain):
        launcher.is_wrapped = True
        exits.watch_wrapped(launcher)
    return launcher


def _record_loaded() -> None:
    """Leaves a file to show the launcher that adjourn was loaded, though there is no guard.

    Without it, the launcher would advise the user to install adjourn.
    """
    with contextlib.suppress(KeyError, OSError):  # the folder is out of this process's reach
        Path(variables.unguarded_marker_path(os.environ[variables.JOB_VARIABLE])).touch()


@contextlib.contextmanager
def _as_own_rank(info: RankInfo) -> Iterator[None]:
    """Surrounds the init of a process that the script has started as a rank of its own group.

    That process has inherited TORCHELASTIC_USE_AGENT_STORE, which tells torch that a launcher
    serves the store. Nobody does at an address that the script has chosen. So the variable is
    turned off for the group's rank 0, which then serves the store as it would without a launcher.
    """
    config = variables.inherited_config()
    _record_loaded()
    is_first = info.rank == 0 and info.scheme in ("env", "tcp")
    if not (config and is_first and info.host and info.port):
        yield
        return
    serves = os.environ.get(_AGENT_STORE) == "True" and not network.accepts(info.host, info.port)
    if info.size > 1 and (serves or config.size == 1) and not config.attempt:
        console.announce(
            f"note: the program has started {info.size} ranks of its own. They get restarts and "
            "clean-up, but are not watched, so their deadlocks go undiagnosed."
            + (_IF_TORCHRUN if os.environ.get("TORCHELASTIC_RUN_ID") != config.run_id else "")
        )
    if serves:
        os.environ[_AGENT_STORE] = "False"
    try:
        yield
    finally:
        if serves:
            os.environ[_AGENT_STORE] = "True"
