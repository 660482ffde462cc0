"""A rank that was started early: it runs the top of the script, pauses, and waits for its turn.

A standby that cannot become a rank exits at once. It never raises in the script and runs no exit
hook, since the script's clean-up could touch the files of the job that is running.
"""

import contextlib
import gc
import importlib
import os
import queue
import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._control.messages import GaveUp
from adjourn._control.variables import StandbyConfig
from adjourn._group import launcher_client
from adjourn._launch.standby import isolation, pause_point
from adjourn._launch.standby.import_watcher import Imports
from adjourn._launch.standby.late_variables import LateVariables
from adjourn._launch.standby.pause_point import PausePoint
from adjourn._model import codec
from adjourn._model.codec import Message
from adjourn._os import frames, internals, sources, threads
from adjourn._torch import compiler, gpu_context, preload

_IMPORTABLE = (".py", ".so", ".dist-info")


def _importable(folder: str) -> set[str]:
    """This changes when a package is installed, or a module is added."""
    try:
        return {name for name in os.listdir(folder or ".") if name.endswith(_IMPORTABLE)}
    except OSError:
        return set()


class Standby:
    def __init__(
        self, config: StandbyConfig, imports: Imports, on_release: Callable[[], object]
    ) -> None:
        self._config, self._imports, self._on_release = config, imports, on_release
        self._folder = os.environ[variables.JOB_VARIABLE]
        self._channel = Channel.connect(variables.socket_path(self._folder), messages.ToStandby)
        self._channel.send(messages.StandbyHello(config.key))
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._streams = isolation.Streams(config.consoles)
        self._handlers = isolation.Handlers(config.signals)
        self._point = PausePoint(config.route, self.pause, self._fail, self._opened_gpu)
        self._late = LateVariables(config.late, self.pause)
        self._listings: dict[str, set[str]] = {}
        self.is_waiting = True
        imports.libraries = []
        launcher_client.instead_of_connecting = lambda: self._fail("it opens a process group")
        os.register_at_fork(after_in_child=self._on_fork)
        threads.background(self._listen, lambda error: self._fail(threads.describe("it", error)))

    def start(self) -> None:
        """Call this just before the script."""
        self._list_folders()
        if sys.gettrace():  # a debugger or a coverage tool was there first
            self.pause(None)
        else:
            self._point.start()

    def finish(self, error: BaseException | None) -> None:
        """The script is over, and has had no reason to pause."""
        if error is not None and not isinstance(error, SystemExit):
            self._fail(pause_point.describe(error))
        if self._config.route:
            self._fail("it did not reach that call")
        self.pause(None)

    def pause(self, frame: FrameType | None) -> None:
        """Returns when this process is a rank."""
        self._point.stop()
        self._late.pause = None
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, (ImportError, SystemExit)):
            self._fail(pause_point.describe(error))  # a new process may well not have this error
        try:
            release = self._wait(frame)
        except BaseException as raised:  # from a timer's signal handler, for one
            self._fail(pause_point.describe(raised))
        self.is_waiting = False
        self._streams.restore(release.outputs)
        self._handlers.restore()
        self._late.stop()
        self._late.set(release.late)
        os.environ[variables.RANK_VARIABLE] = release.config
        launcher_client.instead_of_connecting = None
        if config := codec.decode(variables.RankConfig, release.config):
            launcher_client.connect(self._folder, config)
        self._on_release()

    def _wait(self, frame: FrameType | None) -> messages.Release:
        if "torch.distributed" in sys.modules:
            with contextlib.suppress(ImportError):  # we may be in the middle of torch's import
                for name in preload.OURS:
                    importlib.import_module(name)
        self._say_paused(frame)
        while True:
            match request := self._requests.get():
                case messages.Release():
                    return request
                case messages.Check(late):
                    self._check(frame)
                    if not self._late.allow(late):
                        self._give_up(GaveUp.STALE, "")
                    self._channel.send(messages.Checked())
                case messages.ImportCompiler(setting):
                    source = b"".join(sources.texts.values())
                    # A `.env` file that the script has yet to read may set anything by then.
                    may_load = self._config.route or b"dotenv" not in source
                    if may_load and not compiler.load_early(setting, source):
                        self._give_up(GaveUp.COMPILER_SHOWS, "")
                    self._say_paused(frame)

    def _say_paused(self, frame: FrameType | None) -> None:
        self._list_folders()
        self._check(frame)
        gc.collect()  # or a full collection could fall into the first step
        mentions_call = any(b"standby(" in text for text in sources.texts.values())
        location, modules = pause_point.users_line(frame), tuple(sys.modules.copy())
        self._channel.send(messages.Paused(location, modules, mentions_call))

    def _list_folders(self) -> None:
        for folder in map(str, sys.path):
            if folder not in self._listings:
                self._listings[folder] = _importable(folder)

    def _check(self, frame: FrameType | None) -> None:
        if gpu_context.is_open():
            self._opened_gpu(frame)
        stamps = [*sources.stamps.values(), *(self._imports.libraries or ())]
        if any(stamp.has_changed() for stamp in stamps) or any(
            _importable(folder) != names for folder, names in self._listings.items()
        ):
            self._give_up(GaveUp.STALE, "")

    def _listen(self) -> None:
        with contextlib.closing(self._channel):
            for request in self._channel:
                self._requests.put(request)
                if isinstance(request, messages.Release):
                    return
        _exit()

    def _opened_gpu(self, frame: FrameType | None) -> NoReturn:
        who = pause_point.users_line(frame) or "the script"
        for each in frames.outwards(frame):
            if each.f_code.co_filename in sources.texts:
                break
            if each.f_code.co_name == "<module>":
                who = f"the import of {each.f_globals.get('__name__')} at {who}"
                break
        self._give_up(GaveUp.OPENED_GPU, f"{who} opens a CUDA context")

    def _fail(self, reason: str) -> NoReturn:
        self._give_up(GaveUp.FAILED, reason)

    def _give_up(self, kind: str, reason: str) -> NoReturn:
        self._channel.send(GaveUp(kind, reason))
        _exit()

    def _on_fork(self) -> None:
        """A process that the script forks is not a standby."""
        if self.is_waiting:
            self.is_waiting = False
            self._point.stop()
            self._late.stop()
            self._handlers.restore()
            self._channel.close()
            launcher_client.instead_of_connecting = lambda: None


def _exit() -> NoReturn:
    """Of all that Python does at exit, only remove the temporary folders."""
    try:
        internals.remove_temporary_folders()
    finally:
        os._exit(0)
