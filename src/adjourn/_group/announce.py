"""Tells the launcher what a rank passes to `init_process_group`, and when that call returns.

Ranks that disagree on their numbers or their store never meet, and so cannot find that out from
each other. Only the launchers can compare the arguments across ranks. This runs on the thread that
calls init, with or without a guard, except for `_watch_first_collective`.
"""

import contextlib
import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlparse

import torch

from adjourn._control import variables
from adjourn._control.variables import RankConfig
from adjourn._group import connect, exceptions, launcher_client
from adjourn._group.launcher_client import LauncherClient
from adjourn._group.rank_info import RankInfo, locate_if_valid
from adjourn._model.rank_status import LAUNCHERS_STORE, Init
from adjourn._os import frames, internals, network, source_code, sync, threads
from adjourn._torch import waits, world
from adjourn._torch.device_queue import DeviceQueue

_SETS_PORT = re.compile(r"""setdefault\(\s*.MASTER_PORT|MASTER_PORT.\]\s*=[^=]""")
_LOOK_SECONDS = 0.5


def uses_launchers_rank_and_store(info: RankInfo, config: RankConfig) -> bool:
    """Whether an init is for the rank number and the store that the launcher gave this process."""
    return info.rank == config.rank and connect.names_launchers_store(info, config)


def for_library(arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Returns `opening` for an init by `process_group()` or `attempts()`.

    A wrapper that is itself Python may hold the rank's place. A process below it takes that place
    over if it opens the job's own group.
    """
    config, is_jobs = variables.own_config(), False
    if config and launcher_client.is_below_rank():
        if info := locate_if_valid(arguments, os.environ):
            is_jobs = uses_launchers_rank_and_store(info, config) and info.size == config.size
    return opening(launcher_client.find(displaces=is_jobs), arguments)


@contextlib.contextmanager
def opening(launcher: LauncherClient | None, arguments: dict[str, Any]) -> Iterator[None]:
    """Reports an init to the launcher. Put it around everything that the init waits for.

    Whoever closes the group must call `launcher_client.record_group_closed`.
    """
    is_real = str(arguments.get("backend")).lower() not in ("fake", "mpi")
    if launcher is None or not is_real or world.default() is not None:
        yield
        return
    config, init = launcher.config, _describe_init(arguments, launcher.config)
    is_odd = init is not None and (init.rank, init.size) != (config.rank, config.size)
    queue = DeviceQueue(fresh=True) if is_odd else None
    launcher.set_init(init)
    try:
        yield
    except BaseException as error:
        launcher.set_init(None)
        if arguments.get("world_size", -1) not in (-1, None, config.size):
            passed = f"world_size={arguments['world_size']}"
            exceptions.add_hint(error, f"It passed {passed}, but {config.size} ranks were started.")
        raise
    if init and launcher.init:
        launcher.set_init(init := replace(init, is_opening=False))
        if queue and init.size > 1 and world.on_device(world.groups()):
            on_error = threads.warn("watching the first collective", "its wait is not explained")
            with contextlib.suppress(threads.ThreadStartError):  # then the wait is not explained
                threads.background(lambda: _watch_first_collective(launcher, init, queue), on_error)


def _describe_init(arguments: dict[str, Any], config: RankConfig) -> Init | None:
    """Returns the record for the launcher, or None if the arguments are invalid.

    A world that is larger than the job is a mistake only if no outside process can join it. So
    `admits_others` stays True unless we can rule that out.
    """
    if (info := locate_if_valid(arguments, os.environ)) is None:
        return None
    stack, store, admits_others = frames.here(), _store_name(info, arguments, config), True
    if info.size > config.size and info.scheme in ("env", "tcp") and not _has_other_threads():
        if connect.names_launchers_store(info, config):
            admits_others = _reads_port(stack)
        elif info.host and info.port and _no_rank_serves(info):
            admits_others = not network.is_ours(info.host) or network.accepts(info.host, info.port)
    return Init(info.rank, info.size, store, frames.location(stack), admits_others=admits_others)


def _no_rank_serves(info: RankInfo) -> bool:
    """Whether torch will start no TCPStore at this address, as TORCHELASTIC_USE_AGENT_STORE is set.

    Before torch 2.14 that holds for any address, and since then only for the environment's.
    """
    named = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    is_named = named == (info.host, str(info.port))
    return connect.is_agents_store() and (is_named or torch.__version__ < "2.14")


def _store_name(info: RankInfo, arguments: dict[str, Any], config: RankConfig) -> str:
    """Returns a name by which ranks' stores are compared, or "" if the store cannot be named.

    A file's path or a loopback address may mean another store on each node, so those name the node.
    """
    node = f" on node {os.environ.get('GROUP_RANK')}"
    if info.scheme == "file":
        return urlparse(arguments["init_method"]).path + node
    if info.scheme not in ("env", "tcp") or not info.host:
        return ""
    if connect.names_launchers_store(info, config):
        return LAUNCHERS_STORE
    return f"{info.host}:{info.port}{node if network.is_loopback(info.host) else ''}"


def _has_other_threads() -> bool:
    """Whether the program has another active thread, which may yet start a process that joins."""
    ours = {threads.own_id(), *threads.ours.copy()}
    return waits.could_issue(
        {n: f for n, f in internals.frames_by_thread().items() if n not in ours}
    )


def _reads_port(stack: frames.Stack) -> bool:
    """Whether the program's source uses MASTER_PORT other than to set it.

    If it does, it may have told another process where the launcher's store is.
    """
    texts = [text.decode(errors="replace") for text in source_code.texts.copy().values()]
    texts += ["".join(linecache.getlines(frame.file)) for frame in frames.user_frames(stack)]
    return any("MASTER_PORT" in _SETS_PORT.sub("", text) for text in texts)


def _watch_first_collective(launcher: LauncherClient, opened: Init, queue: DeviceQueue) -> None:
    """Reports the init as unfinished while the main thread waits in the group's first collective.

    NCCL's init returns at once. The ranks meet in their first collective, before the flight
    recorder lists it, so that is where wrong numbers hang. This runs on a thread of its own.
    """
    connecting = replace(opened, is_opening=True)

    def is_same_group() -> bool:
        return launcher.init is opened or launcher.init is connecting

    while is_same_group() and queue.has_recorders() and not queue.status():
        is_in_call = waits.is_with_peers(waits.call(frames.of_thread(threads.main_id())))
        launcher.set_init(connecting if is_in_call else opened, unless_closed=True)
        sync.sleep(_LOOK_SECONDS)
    if is_same_group():
        launcher.set_init(opened, unless_closed=True)
