"""These launchers start a program's ranks with or without adjourn, forked or as new interpreters.

A launcher takes over the process that calls it. Forked ranks exit by a SystemExit that passes
through the caller's frames, so no `with` or `finally` may enclose that call.
"""

import ctypes
import gc
import importlib
import io
import os
import socket
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

Launcher = Callable[[int, str], NoReturn]  # takes the number of ranks and the script


def preload(*modules: str) -> None:
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # or the collector would copy every page in each fork
    gc.enable()


def shorten_exits() -> None:
    """Forks still shut the interpreter down, but do not free what has been imported so far.

    Collecting torch's modules and running its C++ static destructors would be most of a run.
    Exit handlers run in reverse order, so this `_exit` precedes torch's.
    """
    gc.unfreeze = lambda: None
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def detach(folder: Path | str, stdout: str, stderr: str) -> None:
    """This forked launcher gets a session, a working folder and output files of its own."""
    os.setsid()
    os.chdir(folder)
    for number, path in enumerate([os.devnull, stdout, stderr]):
        with open(path, "a+") as file:
            os.dup2(file.fileno(), number)


def run_script(script: str) -> NoReturn:
    """As `python -u script` would, up to and including the interpreter's shutdown."""
    sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
    sys.argv, sys.path[0] = [script], os.path.dirname(script)
    sys.modules["__main__"] = types.ModuleType("__main__")
    names = vars(sys.modules["__main__"])
    names["__file__"] = script
    exec(compile(Path(script).read_text(), script, "exec"), names)
    sys.exit()


def forked_plain(ranks: int, script: str) -> NoReturn:
    """What torchrun does for one attempt on one machine."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    for rank in range(ranks):
        if os.fork() == 0:
            listener.close()
            os.setsid()
            values = dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], rank)
            values |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], ranks)
            values |= {"MASTER_ADDR": host, "MASTER_PORT": port, "ROLE_NAME": "default"}
            values |= {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "none"}
            values |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
            values |= {"TORCHELASTIC_USE_AGENT_STORE": True}
            os.environ.update({name: str(value) for name, value in values.items()})
            run_script(script)
    _store = TCPStore(host, port, None, True, master_listen_fd=listener.detach())
    for _ in range(ranks):
        if code := os.waitstatus_to_exitcode(os.wait()[1]):
            print(f"a rank ended with status {code}", file=sys.stderr, flush=True)
            os._exit(1)
    os._exit(0)


def flags(ranks: int, script: str) -> list[str]:
    return ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script]


def forked_adjourn(ranks: int, script: str) -> NoReturn:
    from adjourn._cli import main

    sys.exit(main(["run", "--start-method=forkserver", *flags(ranks, script)]))


def fresh(*command: str) -> Launcher:
    python = sys.executable
    return lambda ranks, script: os.execv(python, [python, "-m", *command, *flags(ranks, script)])


FORKED: dict[str, Launcher] = {"plain": forked_plain, "adjourn": forked_adjourn}
FRESH = {
    "plain": fresh("torch.distributed.run", "--max-restarts=1"),
    "adjourn": fresh("adjourn", "run", "--max-restarts=1"),  # so that it has standbys
}
