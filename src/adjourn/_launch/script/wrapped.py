"""A Python process below a rank: behind a wrapper, or started by the script.

If it opens the job's group, it takes the rank's place and gets the guard. We are not beneath its
program, so we learn of its end from hooks. Its failure is printed at once, but it ends the attempt
only through the rank's exit status, since a wrapper may get over it.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from adjourn._control import messages, variables
from adjourn._control.connections import StoreError
from adjourn._group import async_raise, exceptions, launcher_client, process
from adjourn._group.launcher_client import LauncherClient
from adjourn._group.rank_info import RankInfo
from adjourn._model.guard_state import BlockExit
from adjourn._model.log_entries import Outcome
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS
from adjourn._os import console, network
from adjourn._torch import patch

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

_IF_TORCHRUN = " If it uses torchrun, start it with `adjourn as-torchrun` instead."

_for_good = contextlib.ExitStack()
_launcher: LauncherClient | None = None
_last_exit: SystemExit | None = None


def take_place(info: RankInfo) -> LauncherClient | None:
    """None if that group is not the job's, or if another process is this rank."""
    import multiprocessing

    from adjourn._group import announce

    global _launcher
    config = variables.own_config()
    if config is None:
        return None
    is_plain = announce.is_plain(info, config)
    if multiprocessing.parent_process():
        is_jobs = is_plain and info.size == config.size
    else:  # a size that is too large may be a mistake, which the launcher has to hear of
        is_jobs = info.size == config.size or (is_plain and info.size > config.size)
    if not is_jobs:
        return None
    if _launcher := launcher_client.ask_for_place(config, displaces=is_plain):
        _launcher.is_wrapped = True
        _for_good.enter_context(async_raise.installed())
        _for_good.enter_context(patch.wrapped(sys, "exit", _record_exit))
        watch_exit()
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _on_uncaught
        if multiprocessing.parent_process():  # which catches every exception of its target
            from multiprocessing.util import Finalize  # its import registers an exit hook

            Finalize(None, lambda: _report(sys.exc_info()[1]), exitpriority=0)
    return _launcher


def record_loaded() -> None:
    """For a group that we leave unguarded, so that the launcher does not ask to install adjourn."""
    with contextlib.suppress(KeyError, OSError):  # the folder is out of this process's reach
        Path(variables.loaded_path(os.environ[variables.JOB_VARIABLE])).touch()


@contextlib.contextmanager
def as_own_rank(info: RankInfo) -> Iterator[None]:
    """Around the init of a rank that the script has started.

    It has inherited the variable which tells torch that a launcher serves the store. At an address
    of the script's own nobody does, so the first of these ranks must, as without a launcher.
    """
    config = variables.inherited_config()
    record_loaded()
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


@functools.cache
def watch_exit() -> None:
    """The earlier this is called, the more of the program's own exit hooks run before ours."""
    atexit.register(_at_exit)


def _record_exit(original: Callable[..., Any], *args: Any) -> None:
    global _last_exit
    try:
        original(*args)
    except SystemExit as error:
        _last_exit = error if exceptions.is_failure(error) else None
        raise


def _has_ended_program(error: BaseException) -> bool:
    """As opposed to being caught: the last frame that it reached has stopped where it left."""
    if (trace := error.__traceback__) is None:
        return False
    # Python 3.10 adds frames to the error's traceback only when a handler sees it.
    is_unseen = trace.tb_frame.f_code is _record_exit.__code__
    return is_unseen or trace.tb_frame.f_lasti == trace.tb_lasti


@async_raise.protected
def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if console.is_interactive() or not _report(error):
        sys.__excepthook__(kind, error, trace)


@async_raise.protected
def _report(error: BaseException | None) -> bool:
    """True if the launcher prints this error, or the cause behind it."""
    guard = process.last_script_guard
    if not (_launcher and guard and error and exceptions.is_failure(error)):
        return False
    _launcher.script_is_over.set()
    guard.status_source.uncaught = error
    if _launcher.cause or guard.state.cause or exceptions.reported_cause(error):
        return True
    log = guard.connection.log.with_timeout(STORE_AFTER_FAILURE_SECONDS)
    try:
        if log.first_failure() is None and (cause := guard.agreement.explain(error)):
            if log.first_failure(cause) == cause and log.store.claim("printing"):
                _launcher.send(Outcome(cause, guard.rank, generation=log.generation))
    except StoreError:
        return False
    return True


@async_raise.protected
def _at_exit() -> None:
    """An exit hook, so it talks to the store and never to a device."""
    if not (_launcher and (guard := process.last_script_guard)):
        return
    from adjourn._group import exit_hooks
    from adjourn._torch import world

    _launcher.script_is_over.set()
    _launcher.send(messages.CleaningUp())
    if guard.status_source.uncaught is None and not console.is_interactive():
        errors = filter(None, [_last_exit, getattr(sys, "last_value", None)])
        _report(next(filter(_has_ended_program, errors), None))
    guard.close(None, BlockExit.INTERPRETER_EXIT)
    world.never_free()
    if not (guard.status_source.uncaught or guard.state.cause):
        exit_hooks.after_script(guard)
    guard.connection.close()
