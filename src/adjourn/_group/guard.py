"""The one guard around the life of a process group, for the library and the launcher alike."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from adjourn._group import exceptions, process, teardown
from adjourn._group.connect import store as stores
from adjourn._group.connect.store import Meeting
from adjourn._group.ending import STORE_SECONDS, AttemptResult
from adjourn._group.monitor.snapshots import Witness
from adjourn._group.monitor.watchdog import Watcher, store_lost
from adjourn._group.signals import async_raise
from adjourn._group.signals.handlers import Signals
from adjourn._group.signals.preemption import Stop
from adjourn._model import codec, event
from adjourn._model.cause import PeerFailed
from adjourn._model.event import Event
from adjourn._os import console, frames
from adjourn._os.threads import bounded, poll
from adjourn._torch import devices, world
from adjourn._torch.group_tracker import GroupTracker
from adjourn._torch.wait_detector import WaitDetector

DEFAULT_CLOSE_TIMEOUT = 10.0


class Guard:
    """`for_script` marks the guard behind an unchanged script's own init and destroy.

    There, an exception that passes by may yet be handled, so only an uncaught one is a failure,
    and that ends the processes. Nor does destroy wait for the other ranks.
    """

    def __init__(
        self,
        met: Meeting,
        close_timeout: float | None,
        hang_timeout: float | None,
        for_script: bool,
    ) -> None:
        self.meeting, self.rank, self.board, self.link = met, met.rank, met.board, met.link
        orders = met.link and met.link.orders
        self.close_timeout = close_timeout or (
            orders.close_timeout if orders else DEFAULT_CLOSE_TIMEOUT
        )
        self.hang_timeout = hang_timeout or (orders.hang_timeout if orders else None)
        # A pause of the store's machine is for the launchers to judge.
        self.store_timeout = self.close_timeout + (orders.node_timeout if orders else 0)
        self.for_script = for_script
        self.borrowed = met.store is None
        self.device = torch.device("cpu")
        self.gpu: torch.device | None = None
        self.opened_at = frames.here()
        self.hooks: list[Callable[[], object]] = []
        self.closing = self.tearing_down = self.released = self.hands_off = False
        self.retries = 0
        self.will_reopen = False
        self._older = set(world.groups())
        self._world = world.default()
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(async_raise.installed())
        self.tracker = GroupTracker(self.rank, self._refuse_after_failure)
        self.observer = WaitDetector(self.rank, self.tracker, fresh=not self.borrowed)
        self.witness = Witness(self)
        self.ending = AttemptResult(self)
        self.signals = Signals(self)
        self.stop = Stop(self)
        self.watcher = Watcher(self)
        process.guards.append(self)
        process.has_opened = True
        if not for_script:
            self.signals.install()
        if self.link:
            self.link.send("opened", generation=self.board.generation, seconds=self.close_timeout)
            if self.link.cause:
                self.ending.propose(self.link.cause)

    def init(self, arguments: dict[str, Any]) -> None:
        """Torch's own init, on this generation's keys."""
        if self.borrowed:
            self.device = devices.of_world()
        else:
            if not self.for_script:
                arguments = self._bound(arguments)
            place = {
                "store": self.meeting.store,
                "rank": self.rank,
                "world_size": self.meeting.size,
            }
            world.init({**arguments, **place, "init_method": None})
            self._world = world.default()
            world.keep_backends([self._world])
            process.destroyed_at = ""
            if self.ending.stood_in:
                raise self.ending.error()
        self.meeting = replace(self.meeting, store=None)
        world.let_go()
        self.gpu = self.device if self.device.type == "cuda" else None

    def _bound(self, arguments: dict[str, Any]) -> dict[str, Any]:
        backend = arguments.get("backend") or devices.default_backend(arguments.get("device_id"))
        self.device = devices.bind(backend, arguments.get("device_id"), self.meeting.local_rank)
        device_id = None if self.device.type == "cpu" else self.device
        return {**arguments, "backend": backend, "device_id": device_id}

    def _refuse_after_failure(self) -> None:
        if self.ending.cause and not async_raise.hold.bound:
            raise self.ending.error()

    @property
    def world_is_gone(self) -> bool:
        return self._world is not None and self._world is not world.default()

    def own_groups(self) -> list[Any]:
        """What is ours to end. If a framework destroyed our world, a later one is not."""
        if self.hands_off or self.world_is_gone:
            return []
        return [group for group in world.groups() if group not in self._older]

    def own_subgroups(self) -> list[Any]:
        return [group for group in self.own_groups() if group is not self._world]

    def groups_in_wait(self) -> list[Any]:
        names = {op.group for op in self.observer.snapshot().ops if op.awaited}
        return [group for group, name in world.groups().items() if name in names or not names]

    def fail(self, error: BaseException) -> None:
        """Record the failure. The verdict, whoever's it is, then starts the abort."""
        if self.ending.verdict:
            return
        self.witness.note_failure(error)
        if cause := self.witness.explain(error):
            self.ending.propose(cause)

    def announce(self, text: str) -> None:
        """Tell the user, through every launcher if there are any."""
        if self.link:
            self.link.pass_on(Event(event.NOTICE, self.rank, text=text))
        else:
            console.say(text)

    def run_hooks(self, hooks: list[Callable[[], object]]) -> None:
        while hooks:
            try:
                hooks.pop()()
            except BaseException as error:
                trace = "".join(traceback.format_exception(error, chain=False))
                console.say(f"an on_close hook of rank {self.rank} raised; closing goes on")
                console.go_on(trace.splitlines())

    @async_raise.protected
    def close(self, error: BaseException | None) -> BaseException | None:
        """End the group, on the way that all ranks take. Gives what should be raised now."""
        if self.closing:
            return error
        self.closing = True
        try:
            if error is not None and exceptions.is_failure(error):
                self.fail(error)
            self.run_hooks(self.hooks)
            if not self.ending.verdict:
                error = self._finish() or error
            teardown.run(self)
        finally:
            self._release()
        error = self._outcome(error)
        if error is not None and self.ending.cause:
            exceptions.mark_told(error, self.ending.cause)
        return error

    def _finish(self) -> BaseException | None:
        try:
            if world.has_nccl():
                devices.drain(self.gpu or devices.current())
        except RuntimeError as error:
            self.fail(error)
            return error
        self.depart()
        if not self.for_script:
            self.ending.wait(self.ending.decided)
        return None

    def depart(self, error: BaseException | None = None) -> None:
        """Say that this rank will issue nothing more. The last to say so declares success."""
        line = codec.encode(self.witness.note_departure(error))
        try:
            count = bounded(lambda: self.board.enlist("departed", [line]), self.store_timeout)
        except (TimeoutError, RuntimeError):
            if not self.for_script:
                self.ending.begin_alone(store_lost("it does not answer"))
            return
        if count == self.board.size:
            self.ending.propose(None)
        else:
            self.watcher.departed()

    @async_raise.protected
    def script_destroys(self, error: BaseException | None) -> None:
        """The script's own destroy. With an exception in flight, its peers may never come."""
        self.closing = True
        failing = error is not self.witness.before and exceptions.is_failure(error)
        try:
            if not self.ending.verdict and world.has_nccl():
                devices.drain(devices.current())
            if not self.ending.verdict:
                self.depart(error if failing else None)
            teardown.run(self, failing)
        finally:
            self._release()
        # From an exit hook, an exception would only be printed.
        if self.ending.cause and not failing and not (self.link and self.link.script_over):
            raise self.ending.error()

    def _release(self) -> None:
        self.tearing_down = True
        try:
            self.tracker.close()
            self.hands_off = True
            self._world, self._older = None, set()
            self.meeting = replace(self.meeting, store=None)
            if not (self.ending.verdict and self.ending.verdict.fatal):
                world.let_go(wait=not (self.will_reopen and self.ending.cause))
            if self.ending.verdict:
                self._sign_off(0 if self.ending.cause else self.ending.deadline.remaining() / 2)
        finally:
            self._stop_watching()

    def leave_open(self) -> None:
        """At exit: let the peers finish, and stop our threads, without touching a device."""
        self.closing = self.hands_off = True
        if (uncaught := getattr(sys, "last_value", None)) and not console.is_interactive():
            self.fail(uncaught)
        if not self.ending.verdict:
            self.depart()
        if self.meeting.hosts_store:
            self.ending.wait(self.ending.decided)
        self._sign_off(STORE_SECONDS)
        self._stop_watching()

    def _sign_off(self, seconds: float) -> None:
        """The process that serves the store stays until the others are done with it."""

        def sign() -> None:
            self.board.store.add("closed", 1)
            if self.meeting.hosts_store:
                poll(lambda: self.board.store.add("closed", 0) >= self.board.size, seconds)

        if not self.link:
            with contextlib.suppress(TimeoutError, RuntimeError):
                bounded(sign, seconds + 0.5)

    def _stop_watching(self) -> None:
        self.signals.restore()
        self.watcher.close(min(self.ending.deadline.remaining(STORE_SECONDS) / 2, STORE_SECONDS))
        self.ending.finish()
        self._exits.close()
        self.released = True
        process.guards.remove(self)
        if self.link and process.guards:
            outer = process.guards[-1]
            self.link.send("opened", generation=outer.board.generation, seconds=outer.close_timeout)

    def _outcome(self, error: BaseException | None) -> BaseException | None:
        if exceptions.is_interrupt(error):
            return error
        cause = self.ending.cause
        own = exceptions.own(error, self.witness.before)
        if cause and cause.kind in ("exception", "exit") and self.rank in cause.ranks:
            own = own or error  # even a broken connection, if nobody else was to blame
        elif own is not error:
            own = None  # it was being handled when the peer's failure struck
        if (
            self.signals.deferred
            and self.signals.ending_signal
            and not (own or self.witness.broken)
        ):
            return exceptions.for_signal(self.signals.ending_signal)
        if cause is None or own is not None:
            return own or error
        return error if isinstance(error, PeerFailed) else self.ending.error()

    def disown(self) -> None:
        """In a forked child, where a signal must not be taken for the parent's."""
        self.closing = self.released = True
        self.tracker.close()
        self.signals.restore()


@async_raise.protected
def open_guard(
    arguments: dict[str, Any],
    close_timeout: float | None = None,
    hang_timeout: float | None = None,
    for_script: bool = False,
) -> Guard:
    """A guard that is watching, but whose `init` has yet to be called."""
    world.let_go(wait=False)
    if world.default() is None:
        return Guard(stores.for_new_group(arguments), close_timeout, hang_timeout, for_script)
    return Guard(stores.for_borrowed_group(), close_timeout, hang_timeout, for_script)
