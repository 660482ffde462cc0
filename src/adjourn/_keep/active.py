"""Owns the one state that a rank keeps at a time, from `keep()` until that state ends.

`ActiveState` stands behind the public `State`. It is also the listener in `_group/events.py`, which
is all that the guard knows of `keep()`. The guard tells it of a cause before raising that, of the
start of closing, and of the end of the abort, which is when the state is saved.

This runs on the thread that trains, except for `on_cause`, which any thread may call. If our code
is not beneath the script, as under torchrun or behind a wrapper, the hooks of `_watching_exit`
report the end of the program.
"""

import atexit
import contextlib
import dis
import fcntl
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

from adjourn._control import variables
from adjourn._control.messages import Keeping, WriteFolder
from adjourn._group import async_raise, events, exceptions
from adjourn._keep import folder_saves, ownership, start, training
from adjourn._keep.context import RankContext
from adjourn._keep.script import Script
from adjourn._keep.slots import Slot
from adjourn._model.cause import AdjournError, Cause
from adjourn._os import console, internals, threads

_TRACEBACK_SECONDS = 5.0


@contextlib.contextmanager
def _watching_exit(is_stopping: Callable[[], bool], takes_sigterm: bool) -> Iterator[None]:
    """Installs hooks that save the state when the program ends by a failure or a request to stop.

    They are needed if `adjourn run` is not beneath the script, since there may then be no guard
    that closes. With `takes_sigterm`, SIGTERM still ends the process, but only after the save. A
    handler of the script's own is left alone.
    """
    before, pid = sys.excepthook, os.getpid()

    def on_uncaught(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # Torch's hook points `sys.stderr` at a buffer, in which a save's lines would be lost.
        with async_raise.signals_held_back(
            [signal.SIGTERM] if takes_sigterm else [], _TRACEBACK_SECONDS
        ):
            before(kind, error, trace)
        if not console.is_interactive():
            events.ending(events.RankEnding(None, error=error))

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if os.getpid() == pid:
            events.ending(events.RankEnding(None, error=exceptions.Terminated(number)))
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def at_exit() -> None:
        if is_stopping():
            events.ending(events.RankEnding(None, may_call_device=False))

    sys.excepthook = on_uncaught
    atexit.register(at_exit)
    if takes_sigterm and threads.in_main_thread():
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        atexit.unregister(at_exit)
        if sys.excepthook is on_uncaught:
            sys.excepthook = before
        if (
            takes_sigterm
            and threads.in_main_thread()
            and signal.getsignal(signal.SIGTERM) is on_sigterm
        ):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _outliving_launcher(job_folder: str) -> Iterator[None]:
    """Holds a shared lock on a file in the job's folder, so that the keeper waits for our save.

    If the launcher is killed, its ranks write `folder=` from the slots that they have open. The
    keeper waits for that as long as they hold this lock and go on touching the file.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the job's folder is gone: no extra time to save
            path = variables.saving_path(job_folder)
            file = Slot(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            stack.callback(file.close)
            fcntl.lockf(file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def _finish_at_exit(own: training.Training) -> None:
    """Registers an exit hook that marks the folder as finished if the program ran to its last line.

    Rank 0 does this if there is no launcher to do it. A program that calls `sys.exit()`, or handles
    SIGTERM itself, may have stopped early, and so does not count as finished.
    """
    outermost, pid = internals.frame(), os.getpid()
    while outermost.f_back:
        outermost = outermost.f_back

    def finish() -> None:
        handler = signal.getsignal(signal.SIGTERM)
        if callable(handler) and not getattr(handler, "__module__", "").startswith("adjourn."):
            return
        has_returned = dis.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
        if has_returned and os.getpid() == pid and not (own.has_failed or own.job.is_stopping()):
            with contextlib.suppress(OSError):  # the next job then says that it resumes
                name = training.launcher_name(own.job)
                folder_saves.watched(lambda progress: ownership.finish(own.claim.directory, name))

    if threads.in_main_thread():
        atexit.register(finish)


def begin_training(
    options: start.Options,
    settings: object,
    caller: Script,
    gather: Callable[[Any], list[Any]],
    job: RankContext,
) -> training.Training:
    """Finishes the previous state, if there is one, and begins a training. This is a collective."""
    if isinstance(earlier := events.listener, ActiveState):
        earlier.finish()
    return training.begin(options, settings, caller, gather, job)


class ActiveState:
    """The state of one call of `keep()` in this rank.

    Constructing it is a collective, which finishes the previous state and restores this one.
    """

    def __init__(
        self, options: start.Options, caller: Script, own: training.Training | None = None
    ) -> None:
        """`own` is given if an adapter has begun the training already, in `Adapter.peek`."""
        self._job = job = own.job if own else RankContext()
        self._pid, self._values = os.getpid(), options.values
        contents = start.KeptObjects(options, caller)
        self.attributes = contents.attributes  # None unless an adapter has called
        own = own or begin_training(options, contents.settings, caller, contents.gather, job)
        self._training = own

        def write_folder() -> None:
            if job.launcher:
                job.launcher.send(WriteFolder(own.name))

        options = replace(options, folder=own.claim.directory)
        try:
            started = start.start(
                options, contents, caller, own.memory, own.claim, write_folder, job
            )
        except BaseException:
            own.abandon()
            raise
        self.started: start.StartedKeep | None = started  # None once the state has ended
        self.step, self._gap = started.saver.steps.step, ""
        self._watching = contextlib.ExitStack()
        if not (job.launcher and job.launcher.runs_script):
            takes_sigterm = bool(options.folder) and not job.launcher
            self._watching.enter_context(_watching_exit(job.is_stopping, takes_sigterm))
        if options.folder and job.launcher:
            self._watching.enter_context(_outliving_launcher(job.job_folder))
        elif own.claim.record:
            _finish_at_exit(own)
        events.listener = self
        own.confirm(started.repeat)
        self._tell_launcher(started.gap, is_news=True)
        started.saver.steps.on_gap = self._tell_launcher
        # An exit hook runs while modules can still be used. This one does nothing if the job is
        # stopping, since the state is then saved and closed by `on_ending`.
        atexit.register(self._at_exit)
        self._watching.callback(atexit.unregister, self._at_exit)

    def _tell_launcher(self, gap: str, is_news: bool = False) -> None:
        """Tells the launcher what is kept and its gap, if the gap is new or `is_news` is set."""
        own, launcher = self._training, self._job.launcher
        if launcher and (is_news or gap != self._gap):
            self._gap = gap
            launcher.send(Keeping(own.name, own.claim.directory, own.memory.name, self.step, gap))

    def _require_started(self, call: str) -> start.StartedKeep:
        if self.started is None:
            raise AdjournError(
                f"{call} was called on a state that has ended, by a failure or by a later keep(). "
                "Call keep() again, once, with all objects."
            )
        return self.started

    def commit(self) -> None:
        """Ends a step, and raises any signal or failure that was held back during the update."""
        steps = self._require_started("commit()").saver.steps
        try:
            steps.commit()
        finally:
            self.step = steps.step
        for guard in self._job.guards:
            if not guard.state.is_closing:
                guard.handlers.raise_deferred()
        self._job.raise_if_failed()

    def resume(self, iterable: Iterable[Any]) -> Iterable[Any]:
        follower = self._require_started("resume()").follower
        assert follower
        if isinstance(iterable, Iterator):
            follower.variables.resumed[id(iterable)] = type(iterable)
        return follower.loops.resume(iterable)

    def value(self, name: str) -> Any:
        """Returns a plain value that was passed to `keep()`."""
        follower = self.started and self.started.follower
        return follower.variables.passed_value(name) if follower else self._values[name]

    def set_value(self, name: str, value: Any) -> None:
        if follower := self.started and self.started.follower:
            follower.variables.unlink(name)
        self._values[name] = value

    def _is_ours(self, guard: object) -> bool:
        """Whether an event concerns this state: it is from one of our guards, or from the exit."""
        return guard is None or guard in self._job.guards

    def on_cause(self, cause: Cause) -> None:
        if started := self.started:
            started.saver.on_cause(cause)

    def on_signal(self, number: int) -> None:
        if started := self.started:
            started.saver.on_signal(number)

    def on_closing(self, guard: object) -> None:
        if self.started and self._is_ours(guard):
            self.started.saver.on_closing()

    def on_ending(self, facts: events.RankEnding) -> None:
        """Saves the state after a failure or a request to stop, and then ends it."""
        if (started := self.started) and self._is_ours(facts.guard):
            try:
                started.saver.on_closing()
                if way_back := started.saver.steps.way_back:
                    way_back.give_up(has_failed=True)
                self._training.on_failure()
                started.saver.save(facts)
            finally:
                self.close(has_failed=True)

    def on_dropped(self) -> None:
        """Ends the state once the script drops its `State`, so that the model can be freed."""
        if os.getpid() == self._pid and self.started and not self._job.is_stopping():
            self.close()
            self._tell_launcher("the script no longer holds the State that keep() gave it")

    def _at_exit(self) -> None:
        """Removes our hooks and stops our threads at an exit without a failure."""
        if os.getpid() == self._pid and not self._job.is_stopping():
            self._say_if_astray()
            self._watching.close()
            # A thread that is inside torch would abort interpreter shutdown.
            if self.started:
                self.started.saver.steps.stop_threads()
            if self.started and (saves := self.started.saver.folder):
                saves.stop()

    def finish(self, may_fail_yet: bool = False) -> None:
        """Ends the state, since the script calls `keep()` again or an adapter's training is over.

        The last state is saved if there is room, so that a restart need not train it again. With
        `may_fail_yet`, a job that takes snapshots saves it in any case.
        """
        if (started := self.started) and not self._job.has_failed():
            self._training.save_last_state(started.saver)
            if may_fail_yet and started.saver.steps.snapshots and not self._training.is_saved:
                started.saver.save_finished()  # into a snapshot's memory, until the next training
        self.close()

    def _say_if_astray(self) -> None:
        """Says so, and gives up the way back, if the script has not yet reached the kept place."""
        steps = self.started and self.started.saver.steps
        if steps and (way_back := steps.way_back):
            steps.way_back, steps.is_off = None, True
            way_back.give_up(has_failed=False)
            self._job.say_once(
                f"not exact: the script never came back to where step {steps.committed.step} was "
                "kept, so the code below that commit() has not run again"
            )

    def close(self, has_failed: bool = False) -> None:
        if not has_failed:
            self._say_if_astray()
        started, self.started = self.started, None
        if events.listener is self:
            events.listener = None
        self._watching.close()
        if started:
            started.saver.close()
