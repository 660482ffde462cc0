"""The life of a standby: it runs the top of the script, pauses, and waits to become a rank.

This runs in the standby. The main thread runs the script, and at the pause it serves the launcher's
requests from inside the script's stack. One background thread receives those requests, and another
looks for a script that is stuck before its pause.

A standby that cannot become a rank exits at once. It never raises in the script and runs no exit
hook, since the script's clean-up could touch the files of the job that is running.
"""

import contextlib
import gc
import importlib
import math
import mmap
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._control.messages import GaveUp
from adjourn._control.variables import StandbyConfig
from adjourn._group import launcher_client
from adjourn._launch.standby import audit, isolation, pause_point
from adjourn._launch.standby.effects import Effects, shown
from adjourn._launch.standby.footprint import Footprint
from adjourn._launch.standby.import_watcher import Imports
from adjourn._launch.standby.isolation import LateVariables
from adjourn._launch.standby.pause_point import PausePoint
from adjourn._model import codec
from adjourn._model.codec import Message
from adjourn._os import frames, internals, source_code, sync, threads
from adjourn._torch import gpu_context, preload

_IMPORTABLE = (".py", ".so", ".dist-info")
# A standby may pause while it handles one of these, since a new process would raise it too.
# The footprint covers the files that the last two depend on.
_REPEATABLE = ImportError, SystemExit, FileNotFoundError, FileExistsError
_STUCK_SECONDS, _STUCK_POLLS = 5.0, 20
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 1.0, 60.0
_MOST_TO_AVOID = 100


def _importable(folder: str) -> set[str]:
    """Returns a folder's module files and `.dist-info` names, which change with an install."""
    try:
        return {name for name in os.listdir(folder or ".") if name.endswith(_IMPORTABLE)}
    except OSError:
        return set()


def _unfinished_modules() -> set[str]:
    """Returns the names of the modules whose import is still under way."""
    return {name for name, each in sys.modules.copy().items() if internals.is_being_imported(each)}


class Standby:
    """Controls this process from before its script starts until it becomes a rank or exits.

    The constructor connects to the launcher and isolates the process. `on_release` is called once
    the process is a rank, just before the script goes on.
    """

    def __init__(
        self, config: StandbyConfig, imports: Imports, on_release: Callable[[], object]
    ) -> None:
        self._config, self._imports, self._on_release = config, imports, on_release
        self._folder = os.environ[variables.JOB_VARIABLE]
        self._channel = Channel.connect(variables.socket_path(self._folder), messages.ToStandby)
        self._channel.send(messages.StandbyHello(config.key))
        self._requests: sync.Queue[Message] = sync.Queue()
        self._streams = isolation.Streams(config.consoles)
        self._handlers = isolation.DeferredHandlers(config.signals)
        self._footprint = Footprint(os.path.join(self._folder, f"{config.key}.journal"))
        self._effects = Effects(self._footprint, bool(config.route), config.avoided)
        self._watching = contextlib.ExitStack()
        self._point = PausePoint(
            config.route, self.pause, self._on_event, self._fail, self._opened_gpu
        )
        self._has_had_turn = mmap.mmap(-1, 1)  # 1 once released; forked children share it
        self._is_paused = self._is_leaving = False
        self._leaving = sync.RLock()
        self._late = LateVariables(config.late, self.pause)
        self._listings: dict[str, set[str]] = {}
        self.is_waiting = True
        imports.libraries = []
        launcher_client.instead_of_connecting = lambda: self._fail("it opens a process group")
        os.register_at_fork(after_in_child=self._on_fork)
        threads.background(self._listen, self._on_error)

    def start(self) -> None:
        """Starts auditing and tracing. Call it just before the script runs."""
        self._list_folders()
        threads.background(self._watch_for_held_back, self._on_error)
        self._watching.enter_context(audit.listening(self._effects.events, self._on_event))
        self._watching.callback(threading.settrace, threading.gettrace())
        threading.settrace(self._trace_others)
        if sys.gettrace():  # a debugger or a coverage tool was there first
            self.pause(None)
        else:
            self._point.start()

    def finish(self, error: BaseException | None) -> None:
        """Handles a script that has ended without a pause, by raising `error` if that is set.

        The standby gives up if the script has failed or has missed its `adjourn.standby()`.
        Otherwise it pauses here.
        """
        if error is not None and not isinstance(error, SystemExit):
            self._fail(pause_point.describe(error))
        if self._config.route:
            self._fail("it did not reach that call")
        self.pause(None)

    def _on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Judges an audited call, and returns only once that call may be made."""
        if self._has_had_turn[0] or not (effect := self._effects.judge(event, arguments, frame)):
            return
        if not (self.is_waiting and threads.in_main_thread()) or self._is_leaving:
            # Only the main thread of the standby itself can pause, so the others wait for its turn.
            self._footprint.hold_back(f"{pause_point.place(frame)[1] or 'the script'} {effect}")
            threads.poll(lambda: self._has_had_turn[0], math.inf)
        elif self._is_paused:  # the script is paused, so our own early import made this call
            self._give_up(GaveUp.COMPILER_SHOWS, "")
        else:
            self.pause(frame, effect)

    def _trace_others(self, frame: FrameType, event: str, argument: Any) -> None:
        """Traces other threads and forked children, only to see paths that go to native code."""
        if self._has_had_turn[0]:
            sys.settrace(None)
        elif audit.may_take_a_path(frame.f_code):
            audit.announce_paths(frame, self._on_event)

    def _watch_for_held_back(self) -> None:
        """Gives up if the main thread stands still while another thread or a child is held back.

        It is probably waiting for that thread or child, and so would never get to its pause.
        """
        last, times = None, 0
        while not self._is_paused:
            sync.sleep(_STUCK_SECONDS / _STUCK_POLLS)
            self._footprint.read_journal()
            frame = internals.frames_by_thread().get(threads.main_id())
            position = self._footprint.held_back and frames.positions(frame)
            last, times = position, times + 1 if position and position == last else 0
            if times == _STUCK_POLLS and not self._is_paused:
                line, effect = pause_point.place(frame)[0], self._footprint.held_back
                self._fail(f"{line} waits for a thread or process of its own, in which {effect}")
            del frame

    def pause(self, frame: FrameType | None, effect: str = "", is_at_call: bool = False) -> None:
        """Blocks the main thread until the launcher releases it, and makes this process a rank.

        `frame` is where the script stands, and `effect` is what it was about to do. `is_at_call` is
        true in `adjourn.standby()`. If the standby cannot be used, the process exits in here.
        """
        self._point.stop()
        self._late.pause, self._is_paused = None, True
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, _REPEATABLE):
            self._fail(pause_point.describe(error))  # a new process may well not have this error
        location, package = pause_point.place(frame)
        reason = f"{package or 'the script'} {effect or 'runs code of its own'}"
        paused = messages.Paused(
            location, (), False, reason if effect or package else "", is_at_call
        )
        try:
            release = self._wait(frame, paused)
        except BaseException as raised:  # from a timer's signal handler, for one
            self._fail(pause_point.describe(raised))
        self.is_waiting = False
        self._watching.close()
        self._footprint.close()
        self._streams.restore(release.outputs)
        self._handlers.restore()
        self._late.stop()
        self._late.set(release.late)
        os.environ[variables.RANK_VARIABLE] = release.config
        launcher_client.instead_of_connecting = None
        if config := codec.decode(variables.RankConfig, release.config):
            launcher_client.connect(self._folder, config)
        self._on_release()
        self._has_had_turn[0] = 1

    def _wait(self, frame: FrameType | None, paused: messages.Paused) -> messages.Release:
        """Reports the pause, serves the launcher's requests, and returns the final `Release`."""
        unfinished = {name.partition(".")[0] for name in _unfinished_modules()}
        if "torch.distributed" in sys.modules and "torch" not in unfinished:
            for name in preload.OURS:
                importlib.import_module(name)
        self._say_paused(frame, paused)
        began = time.monotonic()
        while True:
            match request := self._next_request(began):
                case messages.Release():
                    return request
                case messages.Check(late):
                    self._check(frame)
                    if not self._late.allow(late):
                        self._give_up(GaveUp.STALE, "")
                    self._channel.send(messages.Checked())
                case messages.ImportCompiler(setting):
                    source = b"".join(source_code.texts.values())
                    # A `.env` file that the script has yet to read may set anything by then.
                    may_load = self._config.route or b"dotenv" not in source
                    if may_load and not preload.load_compiler_early(setting, source, unfinished):
                        self._give_up(GaveUp.COMPILER_SHOWS, "")
                    self._say_paused(frame, paused)

    def _next_request(self, paused_at: float) -> Message:
        """Waits for a request, and meanwhile polls the files that the standby has relied on.

        A stale standby is so replaced before a restart needs it. The polls get ever rarer, since
        thousands of standbys may share one file server.
        """
        seconds = _FIRST_POLL_SECONDS
        while True:
            with contextlib.suppress(queue.Empty):  # no request yet, so poll the files
                return self._requests.get(timeout=seconds)
            began = time.monotonic()
            self._give_up_if_any(self._footprint.changed(installed_too=False))
            by_age = min((began - paused_at) / 10, _LONGEST_POLL_SECONDS)
            seconds = max(_FIRST_POLL_SECONDS, by_age, 100 * (time.monotonic() - began))

    def _say_paused(self, frame: FrameType | None, paused: messages.Paused) -> None:
        """Tells the launcher that the standby is ready, or gives up if a last check fails."""
        self._list_folders()
        gc.collect()  # or a full collection could fall into the first step
        unfinished = self._effects.unfinished()
        self._footprint.record_pause()
        self._give_up_if_any(unfinished)
        self._check(frame)
        mentions_call = any(b"standby(" in text for text in source_code.texts.values())
        modules = tuple(sys.modules.copy().keys() - _unfinished_modules())
        self._channel.send(replace(paused, modules=modules, mentions_call=mentions_call))

    def _give_up_if_any(self, obstacles: list[str]) -> None:
        """Gives up if there are obstacles: paths or addresses that have changed or are in use.

        They are reported, since the next standby may do better if it pauses before them.
        """
        if obstacles:
            to_avoid = tuple(dict.fromkeys(obstacles))[:_MOST_TO_AVOID]
            reason = f"it uses {shown(obstacles[0])}, which it locks or the job changes"
            self._give_up(GaveUp.STALE, reason, to_avoid)

    def _list_folders(self) -> None:
        """Records what can be imported from each folder of `sys.path` that is not yet recorded."""
        for folder in map(str, sys.path):
            if folder not in self._listings:
                self._listings[folder] = _importable(folder)

    def _check(self, frame: FrameType | None) -> None:
        """Gives up if a CUDA context is open, or if a file or module that was used has changed."""
        if gpu_context.is_open():
            self._opened_gpu(frame)
        self._give_up_if_any(self._footprint.changed(installed_too=True))
        stamps = [*source_code.stamps.values(), *(self._imports.libraries or ())]
        if any(stamp.has_changed() for stamp in stamps) or any(
            _importable(folder) != names for folder, names in self._listings.items()
        ):
            self._give_up(GaveUp.STALE, "")

    def _listen(self) -> None:
        """Queues the launcher's requests until the release, or exits if the launcher hangs up."""
        with contextlib.closing(self._channel):
            for request in self._channel:
                self._requests.put(request)
                if isinstance(request, messages.Release):
                    return
        self._exit()

    def _on_error(self, error: BaseException) -> None:
        self._fail(threads.describe("it", error))

    def _opened_gpu(self, frame: FrameType | None) -> NoReturn:
        """Gives up because a CUDA context is open, and names the line or the import to blame."""
        who = pause_point.place(frame)[0] or "the script"
        for each in frames.outwards(frame):
            if each.f_code.co_filename in source_code.texts:
                break
            if each.f_code.co_name == "<module>":
                who = f"the import of {each.f_globals.get('__name__')} at {who}"
                break
        self._give_up(GaveUp.OPENED_GPU, f"{who} opens a CUDA context")

    def _fail(self, reason: str) -> NoReturn:
        self._give_up(GaveUp.FAILED, reason)

    def _give_up(self, kind: str, reason: str, to_avoid: tuple[str, ...] = ()) -> NoReturn:
        """Tells the launcher why this standby cannot be used, and exits."""
        self._channel.send(GaveUp(kind, reason, to_avoid))
        self._exit()

    def _exit(self) -> NoReturn:
        """Removes what the standby has made, and exits without Python's exit hooks or clean-up."""
        try:
            with self._leaving:  # the listener also gets here, once the launcher has hung up
                self._is_leaving = True
                self._footprint.undo()
        finally:
            os._exit(0)

    def _on_fork(self) -> None:
        """Turns a child that the script forks into a plain process, which is not a standby.

        Its calls are still judged, and one that the job could notice waits for the parent's
        release.
        """
        self._footprint.on_fork()
        self._effects.on_fork()
        if self.is_waiting:
            self.is_waiting = False
            self._point.stop()
            sys.settrace(self._trace_others)
            self._late.stop()
            self._handlers.restore()
            self._channel.close()
            launcher_client.instead_of_connecting = lambda: None
