"""`adjourn.spawn()`, which calls a function on several ranks. This runs in the caller.

The first call starts a launcher process, which later calls reuse so that torch is imported only
once. Each call has a temporary folder. The caller writes the pickled function there, and the ranks
write their output and their results or exceptions. Calls from several threads run one at a time.
"""

import atexit
import codecs
import contextlib
import io
import linecache
import marshal
import math
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from adjourn._control.channel import Channel
from adjourn._control.messages import SpawnCall, SpawnCallEnded
from adjourn._launch.script import command as commands
from adjourn._model import render
from adjourn._model.cause import AdjournError, Cause, PeerFailed
from adjourn._os import debug, processes
from adjourn._torch import preload

T = TypeVar("T")

CALL, STREAMS = "call", ("stdout", "stderr")
_STOP_SECONDS = 20.0


class RanksFailed(PeerFailed):
    """The failure of a call's ranks, as the caller sees it.

    Its text is the whole failure message, because the launcher behind `spawn()` does not print
    that.
    """

    def __str__(self) -> str:
        return render.printable(render.failure(self.cause))


class _OutputCopier:
    """Copies the ranks' output from its two files to the caller's `sys.stdout` and `sys.stderr`.

    The streams are looked up at each copy, since a notebook or pytest may have replaced them.
    """

    def __init__(self, folder: str, stack: contextlib.ExitStack) -> None:
        self._files = [
            stack.enter_context(open(os.path.join(folder, name), "w+b")) for name in STREAMS
        ]
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in STREAMS]

    def copy(self) -> None:
        for name, file, decoder in zip(STREAMS, self._files, self._decoders, strict=True):
            if text := decoder.decode(file.read()):
                print(text, end="", file=getattr(sys, name), flush=True)


class _WarmLauncher:
    """The launcher process that serves this caller, and the channel to it."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-u", commands.ENTRY, "spawner", str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.channel = Channel(ours, SpawnCallEnded)

    def wait(self, output: _OutputCopier, seconds: float = math.inf) -> Cause | None:
        """Copies output until the call ends, and returns its cause of failure, or None on success.

        If the launcher dies, or about `seconds` pass first, it returns a cause of the kind "lost".
        """
        poller = select.poll()
        poller.register(self.channel.socket, select.POLLIN)
        due = time.monotonic() + seconds
        while time.monotonic() < due:
            ready = poller.poll(50)
            output.copy()
            if ready and (messages := self.channel.read()) is None:
                break
            if ready and messages and isinstance(messages[0], SpawnCallEnded):
                return messages[0].cause
        return Cause("lost", (), "the launcher behind spawn() has ended")

    def close(self) -> None:
        """Hangs up, which makes the launcher exit, and kills it if that takes too long."""
        self.channel.hang_up()
        self.channel.close()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()  # its keeper then ends the rest


_launcher: _WarmLauncher | None = None
_one_at_a_time = threading.Lock()


def warm_up() -> _WarmLauncher:
    """Returns the launcher, and first starts one if none is running."""
    global _launcher
    if _launcher and _launcher.process.poll() is not None:
        _close()
    if _launcher is None:
        processes.require_own_proc()
        _launcher = _WarmLauncher()
        atexit.register(_close)
    return _launcher


def _close() -> None:
    global _launcher
    atexit.unregister(_close)
    launcher, _launcher = _launcher, None
    if launcher:
        launcher.close()


def _on_fork() -> None:
    """Makes a forked child forget its parent's launcher, so that it neither uses nor ends it."""
    global _launcher, _one_at_a_time
    if _launcher:
        _launcher.channel.close()
        _launcher.process.returncode = 0  # it is not this process's child, so never wait for it
    _launcher, _one_at_a_time = None, threading.Lock()


os.register_at_fork(after_in_child=_on_fork)


def pickled(thing: object, what: str) -> bytes:
    """Serialises `thing` with cloudpickle, or raises an `AdjournError` that calls it `what`."""
    import cloudpickle

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        """A cloudpickle pickler that sends code objects whole."""

        def reducer_override(self, part: object) -> Any:
            if isinstance(part, types.CodeType):  # some versions drop its file name
                return marshal.loads, (marshal.dumps(part),)
            return super().reducer_override(part)

    try:
        Pickler(buffer := io.BytesIO()).dump(thing)
        return buffer.getvalue()
    except Exception as error:
        raise AdjournError(f"{what} cannot be sent to another process: {error}") from error


def spawn(fn: Callable[..., T], nprocs: int, args: Sequence[Any] = (), **options: Any) -> list[T]:
    """Call `fn(rank, *args)` on `nprocs` ranks, inside an open group, and return their results.

    The results are in the order of the ranks. `options` are passed to `process_group`.

    If the first failure is an exception in a rank, it is raised here, chained from a `PeerFailed`
    that has its rank and traceback. For any other failure, or an exception that cannot be pickled,
    that `PeerFailed` is raised itself.
    """
    if not callable(fn):
        raise TypeError(f"spawn() takes the function to call, not {fn!r}")
    file = getattr(getattr(fn, "__code__", None), "co_filename", "")
    work = pickled((fn, tuple(args), options), "the function, or one of its arguments,")
    return call(work, nprocs, preload.worth_preloading(file))


def call(work: bytes, nprocs: int, modules: Iterable[str]) -> list[Any]:
    """Runs `work`, a pickled `(function, args, options)`, on `nprocs` ranks, as `spawn` describes.

    `modules` are imported in the fork server before the ranks are forked. The ranks get the
    caller's present working directory, `sys.path` and environment, which may have changed since the
    launcher started.
    """
    __tracebackhide__ = True
    if not isinstance(nprocs, int) or isinstance(nprocs, bool) or nprocs < 1:
        raise ValueError(f"the number of ranks must be a whole number from 1, not {nprocs!r}")
    with _one_at_a_time, contextlib.ExitStack() as stack:
        launcher = warm_up()
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="adjourn-"))
        # Notebook cells have no file, and live in the line cache with no modification time.
        cells = {name: e for name, e in linecache.cache.items() if len(e) == 4 and e[1] is None}
        names = launcher.environment.keys() | os.environ.keys()
        changes = {
            n: os.environ.get(n) for n in names if os.environ.get(n) != launcher.environment.get(n)
        }
        with open(os.path.join(folder, CALL), "wb") as file:
            pickle.dump((os.getcwd(), sys.path, changes, cells, work), file)
        output = _OutputCopier(folder, stack)
        try:
            launcher.channel.send(SpawnCall(folder, nprocs, tuple(modules)))
            cause = launcher.wait(output)
        except BaseException:
            try:
                launcher.process.send_signal(signal.SIGINT)
                launcher.wait(output, _STOP_SECONDS)
            finally:
                _close()
            raise
        if cause is None:
            return [_load(folder, f"result.{rank}") for rank in range(nprocs)]
        error = None
        try:
            error = _load(folder, f"error.{cause.ranks[0]}") if cause.kind == "exception" else None
        except Exception:  # unpickling runs the class's own code; the cause has the traceback
            debug.log("cannot unpickle the rank's exception", exc_info=True)
        if isinstance(error, Exception):
            raise error from RanksFailed(cause)
        raise RanksFailed(cause)


def _load(folder: str, name: str) -> Any:
    """Unpickles a file that a rank has written, or returns None if there is no such file."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return pickle.load(file)
    except FileNotFoundError:
        return None  # the rank left by sys.exit(0)
