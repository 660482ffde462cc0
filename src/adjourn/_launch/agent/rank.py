"""One rank of an attempt on this machine: stopping it, and reading its stack."""

import math
import signal
import socket
from dataclasses import dataclass, field
from typing import NamedTuple

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._control.variables import STACK_SIGNAL
from adjourn._launch.agent.rank_activity import RankActivity
from adjourn._model import blame
from adjourn._model.cause import Cause, interrupted
from adjourn._model.log_entries import NO_GENERATION
from adjourn._model.rank_status import Init, RankStatus
from adjourn._model.stragglers import Activity, StepsReply
from adjourn._model.timeouts import CLEAN_UP_SECONDS, Timeouts
from adjourn._os import clock, frames, processes
from adjourn._os.processes import Process
from adjourn._os.writers import CleanUpAllowance
from adjourn._torch import waits

_CORE_DUMP_SECONDS = 30.0  # as long as torchrun waits before it kills
_ANSWERS_KEPT = 8  # for probes that run side by side


class Holder(NamedTuple):
    """A process that is the rank for us."""

    channel: Channel | None
    process: Process
    main_thread: int
    stack_file: str


@dataclass
class Rank:
    number: int
    timeouts: Timeouts
    process: Process | None = None  # the one that we started
    connected: Process | None = None  # the one that talks to us: the same, or one under a wrapper
    channel: Channel | None = None
    main_thread: int = 0
    stack_file: str = ""
    generation: int = NO_GENERATION
    hold: float = 0.0  # the bound of its `uninterrupted()` block
    displaced: list[Holder] = field(default_factory=list)  # each by a process below it
    init: Init | None = None
    init_since: float = 0.0  # on `clock`
    is_guarded: bool = False  # in that init
    has_called_init: bool = False
    closed_cleanly: bool = False
    gone: bool = False
    killed: bool = False
    killed_for: tuple[Cause, int] | None = None  # a stall, and its generation
    stopped_at: float = math.inf
    allowed: float = 0.0  # seconds from `stopped_at` until it is killed
    is_cleaning_up: bool = False
    allowance: CleanUpAllowance | None = None  # from `stopped_at` on
    flag: str = "--close-timeout"  # that sets `allowed`
    may_extend: bool = False
    answers: dict[int, RankStatus] = field(default_factory=dict)
    activity: RankActivity = field(default_factory=RankActivity)

    @property
    def due(self) -> float:
        """On `clock`."""
        if self.gone or self.killed:
            return math.inf
        due = self.stopped_at + self.allowed + self.hold
        if self.allowance and self.may_extend and not self.timeouts.is_exact:
            return max(due, self.allowance.due + self.timeouts.kill - self.timeouts.close)
        return due

    def note(self, message: object) -> None:
        """Keep what the rank says of itself."""
        match message:
            case messages.GroupOpened(generation, close_timeout, is_exact):
                self.generation, self.is_cleaning_up = generation, False
                self.timeouts, self.is_guarded = Timeouts(close_timeout, is_exact=is_exact), True
            case messages.CleaningUp():
                self._begin_clean_up()
            case messages.InitChanged(init):
                self.is_guarded &= init is not None and not init.is_opening
                self.init, self.init_since, self.has_called_init = init, clock.now(), True
            case messages.ClosedCleanly():
                self.closed_cleanly = True
            case Activity() if message.generation == self.generation:  # of its innermost group
                self.activity.note(message)
            case StepsReply():
                self.activity.steps = message
            case messages.Holding(seconds):
                self._set_hold(seconds)
            case messages.RankStatusReply(request, snapshot):
                recent = list(self.answers.items())[-_ANSWERS_KEPT:]
                self.answers = {**dict(recent), request: snapshot}

    @property
    def is_in_init(self) -> bool:
        return self.init is not None and self.init.is_opening and not self.gone

    @property
    def is_paused(self) -> bool:
        """As by SIGSTOP."""
        return self.connected is not None and self.connected.state() == "T"

    def give_to(self, holder: Holder) -> None:
        self.channel, self.connected, self.main_thread, self.stack_file = holder

    def disconnect(self, channel: Channel) -> bool:
        """True if the process that was displaced is the rank again."""
        self.displaced = [holder for holder in self.displaced if holder.channel is not channel]
        if channel is not self.channel:
            return False
        self.channel = self.init = None
        if self.displaced:
            self.give_to(self.displaced.pop())
        return self.channel is not None

    def _set_hold(self, seconds: float) -> None:
        if self.hold and not seconds and self.stopped_at < math.inf:
            self.allowed += min(clock.now() - self.stopped_at, self.hold)
        self.hold = seconds

    def _begin_clean_up(self) -> None:
        self.is_cleaning_up = True
        if self.allowance:
            self.allowance.begin()

    def _allow(self, seconds: float, flag: str, may_extend: bool) -> None:
        if self.stopped_at < math.inf:
            return
        self.stopped_at, self.allowed = clock.now(), seconds
        self.flag, self.may_extend = flag, may_extend
        if process := self.connected or self.process:
            self.allowance = CleanUpAllowance(process.pid)
        if self.is_cleaning_up:
            self._begin_clean_up()

    def is_overdue(self) -> bool:
        """A rank that is writing a core dump gets more time, since SIGKILL would cut that short."""
        now = clock.now()
        if self.allowance and not self.gone and now > self.stopped_at + 1:
            self.allowance.update()
        if now >= self.due and now < self.stopped_at + _CORE_DUMP_SECONDS:
            if any(each.is_dumping_core() for each in (self.connected, self.process) if each):
                self.allowed += now - self.due + 0.5
        return now >= self.due

    def signal_tree(self, number: int) -> None:
        if self.process and self.process.is_alive():
            for process in self.process, *processes.descendants(self.process.pid):
                process.send(number)

    def end(self, cause: Cause) -> None:
        """Not by SIGTERM where we can help it: a script's handler may try to reach the dead."""
        asked = self.stopped_at < math.inf
        self._allow(self.timeouts.kill, "--close-timeout", may_extend=True)
        if self.channel:
            self.channel.send(messages.End(cause))
        elif not asked:
            self._begin_clean_up()  # in a handler, or it ends at once
            self.signal_tree(signal.SIGTERM)

    def stop(self, number: int, chosen: float | None) -> None:
        """Pass on a signal. If it would kill the rank outright, raise an exception instead.

        `chosen` is the user's `--shutdown-timeout`.
        """
        seconds = CLEAN_UP_SECONDS if chosen is None else chosen
        if not (self.channel and self.connected):
            self._allow(seconds, "--shutdown-timeout", may_extend=False)
            self.signal_tree(number)
            return
        forwarded = self.connected.catches(number)
        if forwarded is not False or (chosen is not None and not self.timeouts.is_exact):
            self._allow(seconds, "--shutdown-timeout", may_extend=False)
        else:
            self._allow(min(seconds, self.timeouts.kill), "--close-timeout", may_extend=True)
        self.channel.send(messages.Stop(number, seconds, forwarded))
        if forwarded:
            self.connected.send(number)
        elif forwarded is False:
            self.end(interrupted(number))
        # A wrapper that the signal would kill must outlive the program's clean-up.
        for wrapper in self._wrappers() if number != signal.SIGINT else ():
            if wrapper.catches(number):
                wrapper.send(number)

    def _wrappers(self) -> list[Process]:
        """Those above the program that do not talk to us."""
        if not (self.process and self.connected) or self.process == self.connected:
            return []
        tree = {self.process, *processes.descendants(self.process.pid)}
        tree -= {holder.process for holder in self.displaced}
        return [each for each in tree if processes.descends_from(self.connected, each)]

    def kill(self) -> None:
        self.killed, above = True, [holder.process for holder in self.displaced]
        for process in filter(None, (self.process, self.connected, *above)):
            process.send(signal.SIGKILL)

    def request_stack(self) -> int | None:
        """Have the stack written by a handler that needs no GIL. Gives where it will start."""
        if not (self.connected and self.stack_file and STACK_SIGNAL):
            return None
        if (start := frames.dump_size(self.stack_file)) is None:
            return None
        # The handler is gone once the interpreter shuts down, and after an exec.
        catches = self.connected.catches(STACK_SIGNAL)
        if catches or (catches is None and self.channel and not self.closed_cleanly):
            self.connected.send_to_main_thread(STACK_SIGNAL)
        return start

    def silent_snapshot(self, start: int | None, seconds: float) -> RankStatus:
        """For a rank that does not answer. `start` is what `request_stack` gave."""
        process = self.connected or self.process
        pid = process.pid if process else None
        blank = RankStatus(self.number, blame.SILENT, socket.gethostname(), pid)
        if start is None:
            return blank
        stack = frames.wait_for_dump(self.stack_file, start, seconds)
        return waits.placed(blank, stack)
