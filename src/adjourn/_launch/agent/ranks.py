"""The launcher's record of this machine's ranks in one attempt.

A `Rank` holds what is known of one rank, asks it to stop, and says when it has to be killed.
`Ranks` is the collection, which accepts connections and probes the ranks. The event loop calls most
of this, and probes run on other threads.

A rank may be several processes. The launcher may have started a wrapper, such as a shell script,
below which a Python process connects. If a process further down then opens the job's group, it
displaces the connected one, until it disconnects.
"""

import collections
import itertools
import math
import os
import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._control.variables import STACK_SIGNAL
from adjourn._model import blame, log_entries, stragglers
from adjourn._model.cause import Cause, interrupted
from adjourn._model.log_entries import NO_GENERATION
from adjourn._model.rank_status import FINISHED, WAITING, Init, RankStatus
from adjourn._model.stragglers import REPORT_SECONDS, WINDOW_SECONDS, Activity, StepsReply, Tally
from adjourn._model.timeouts import CLEAN_UP_SECONDS, Timeouts
from adjourn._os import clock, frames, processes
from adjourn._os.processes import Process
from adjourn._os.threads import never, poll
from adjourn._os.writers import CleanUpAllowance
from adjourn._torch import waits


class RankActivity:
    """A rank's latest `Activity` reports, for the watches on progress and on stragglers."""

    def __init__(self) -> None:
        self.last = Activity(NO_GENERATION, idle=None)
        self._heard_at = 0.0
        self.tallies: collections.deque[Tally] = collections.deque()  # of the window
        self.steps: StepsReply | None = None

    def record(self, message: Activity) -> None:
        if message.generation != self.last.generation:
            self.tallies.clear()
        self.last, self._heard_at = message, clock.now()
        if message.tally.samples and message.tally.seconds > 0:
            self.tallies.append(message.tally)
        while len(self.tallies) > WINDOW_SECONDS / REPORT_SECONDS:
            self.tallies.popleft()

    def idle(self, grace: float) -> float | None:
        """Returns the seconds since the rank's last collective, or None if it has no open group.

        The first `grace` seconds after its last report do not count, since it may have made a
        collective that it has not reported yet.
        """
        if self.last.idle is None or self.last.is_uncounted:
            return self.last.idle
        return self.last.idle + max(clock.now() - self._heard_at - grace, 0)

    @property
    def wait_share(self) -> float | None:
        """The fraction of the window in which the rank has waited for others, if it is known."""
        whole = stragglers.total([*self.tallies.copy()])
        return round(whole.share(whole.waiting), 3) if whole.samples else None


_CORE_DUMP_SECONDS = 30.0  # as long as torchrun waits before it kills
_ANSWERS_KEPT = 8  # for probes that run side by side


class RankProcess(NamedTuple):
    """A process that speaks for a rank, with its connection and its file for stack dumps."""

    channel: Channel | None
    process: Process
    main_thread: int
    stack_file: str


@dataclass
class Rank:
    """One rank of this machine: its processes, what it has reported, and its deadline."""

    number: int
    timeouts: Timeouts
    process: Process | None = None  # the one that we started
    connected: Process | None = None  # the one that talks to us: the same, or one under a wrapper
    channel: Channel | None = None
    main_thread: int = 0
    stack_file: str = ""
    generation: int = NO_GENERATION
    restored_in: int = NO_GENERATION  # the generation in which its `keep()` last restored a state
    hold: float = 0.0  # the time limit of its `uninterrupted()` block, while it is in one
    displaced: list[RankProcess] = field(default_factory=list)  # each gave way to a descendant
    init: Init | None = None
    init_since: float = 0.0  # on `clock`
    is_guarded: bool = False  # a guard has taken charge of that init
    has_called_init: bool = False
    closed_cleanly: bool = False
    gone: bool = False
    killed: bool = False
    killed_for: tuple[Cause, int] | None = None  # a stall, and its generation
    stopped_at: float = math.inf  # when it was told to stop, on `clock`
    allowed: float = 0.0  # seconds from `stopped_at` until it is killed
    is_cleaning_up: bool = False
    allowance: CleanUpAllowance | None = None  # from `stopped_at` on
    flag: str = "--close-timeout"  # the option that sets `allowed`, for the message
    may_extend: bool = False
    answers: dict[int, RankStatus] = field(default_factory=dict)
    activity: RankActivity = field(default_factory=RankActivity)

    @property
    def due(self) -> float:
        """The time on `clock` at which to kill the rank; infinite until it is told to stop."""
        if self.gone or self.killed:
            return math.inf
        due = self.stopped_at + self.allowed + self.hold
        if self.allowance and self.may_extend and not self.timeouts.is_user_set:
            return max(due, self.allowance.due + self.timeouts.kill - self.timeouts.close)
        return due

    def record(self, message: object) -> None:
        """Updates the record from one of the rank's messages."""
        match message:
            case messages.GroupOpened(generation, close_timeout, is_user_set):
                self.generation, self.is_cleaning_up = generation, False
                self.timeouts, self.is_guarded = (
                    Timeouts(close_timeout, is_user_set=is_user_set),
                    True,
                )
            case messages.CleaningUp():
                self._begin_clean_up()
            case messages.InitChanged(init):
                self.is_guarded &= init is not None and not init.is_opening
                self.init, self.init_since, self.has_called_init = init, clock.now(), True
            case messages.ClosedCleanly():
                self.closed_cleanly = True
            case Activity() if message.generation == self.generation:  # of its innermost group
                self.activity.record(message)
            case log_entries.RestoreNotice():
                self.restored_in = self.generation
            case StepsReply():
                self.activity.steps = message
            case messages.Holding(seconds):
                self._set_hold(seconds)
            case messages.RankStatusReply(request, status):
                recent = list(self.answers.items())[-_ANSWERS_KEPT:]
                self.answers = {**dict(recent), request: status}

    @property
    def is_in_init(self) -> bool:
        return self.init is not None and self.init.is_opening and not self.gone

    @property
    def is_paused(self) -> bool:
        """Whether the connected process is stopped, as by SIGSTOP."""
        return self.connected is not None and self.connected.state() == "T"

    def give_to(self, holder: RankProcess) -> None:
        """Makes `holder` the process that speaks for this rank."""
        self.channel, self.connected, self.main_thread, self.stack_file = holder

    def disconnect(self, channel: Channel) -> bool:
        """Forgets a closed channel. Returns True if a displaced process gets the rank back."""
        self.displaced = [holder for holder in self.displaced if holder.channel is not channel]
        if channel is not self.channel:
            return False
        self.channel = self.init = None
        if self.displaced:
            self.give_to(self.displaced.pop())
        return self.channel is not None

    def _set_hold(self, seconds: float) -> None:
        """Records the start or, with 0, the end of an `uninterrupted()` block.

        The time that the rank has spent in it since it was told to stop is added to its deadline.
        """
        if self.hold and not seconds and self.stopped_at < math.inf:
            self.allowed += min(clock.now() - self.stopped_at, self.hold)
        self.hold = seconds

    def _begin_clean_up(self) -> None:
        self.is_cleaning_up = True
        if self.allowance:
            self.allowance.begin()

    def _allow(self, seconds: float, flag: str, may_extend: bool) -> None:
        """Starts the countdown to the kill, unless it has been started already.

        `flag` is the option that sets `seconds`. With `may_extend`, the rank's own clean-up gets
        more time.
        """
        if self.stopped_at < math.inf:
            return
        self.stopped_at, self.allowed = clock.now(), seconds
        self.flag, self.may_extend = flag, may_extend
        if process := self.connected or self.process:
            self.allowance = CleanUpAllowance(process.pid)
        if self.is_cleaning_up:
            self._begin_clean_up()

    def is_overdue(self) -> bool:
        """Returns whether the rank has to be killed.

        It first extends the deadline for a file or a core dump that is being written, which SIGKILL
        would cut short.
        """
        now = clock.now()
        if self.allowance and not self.gone and now > self.stopped_at + 1:
            self.allowance.update()
        if now >= self.due and now < self.stopped_at + _CORE_DUMP_SECONDS:
            if any(each.is_dumping_core() for each in (self.connected, self.process) if each):
                self.allowed += now - self.due + 0.5
        return now >= self.due

    def signal_tree(self, number: int) -> None:
        """Sends a signal to the process that we started, and to all its descendants."""
        if self.process and self.process.is_alive():
            for process in self.process, *processes.descendants(self.process.pid):
                process.send(number)

    def end(self, cause: Cause) -> None:
        """Tells the rank to end because of `cause`, and starts its deadline.

        Only a rank with no connection gets SIGTERM, since a script's handler for it may try to
        reach peers that are dead.
        """
        asked = self.stopped_at < math.inf
        self._allow(self.timeouts.kill, "--close-timeout", may_extend=True)
        if self.channel:
            self.channel.send(messages.End(cause))
        elif not asked:
            self._begin_clean_up()  # SIGTERM either ends it at once, or runs its handler
            self.signal_tree(signal.SIGTERM)

    def stop(self, number: int, chosen: float | None) -> None:
        """Passes a signal on to the rank, and starts its deadline.

        If the signal would kill the rank outright, the rank is told to raise an exception instead.
        `chosen` is the user's `--shutdown-timeout`.
        """
        seconds = CLEAN_UP_SECONDS if chosen is None else chosen
        if not (self.channel and self.connected):
            self._allow(seconds, "--shutdown-timeout", may_extend=False)
            self.signal_tree(number)
            return
        forwarded = self.connected.catches(number)
        if forwarded is not False or (chosen is not None and not self.timeouts.is_user_set):
            self._allow(seconds, "--shutdown-timeout", may_extend=False)
        else:
            self._allow(min(seconds, self.timeouts.kill), "--close-timeout", may_extend=True)
        self.channel.send(messages.Stop(number, seconds, forwarded))
        if forwarded:
            self.connected.send(number)
        elif forwarded is False:
            self.end(interrupted(number))
        # Only wrappers with a handler get the signal. Others would die before the program is done.
        for wrapper in self._wrappers() if number != signal.SIGINT else ():
            if wrapper.catches(number):
                wrapper.send(number)

    def _wrappers(self) -> list[Process]:
        """Returns the rank's processes above the connected one, apart from the displaced ones."""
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
        """Signals the rank to dump its stack, with a handler that needs no GIL.

        Returns the offset in `stack_file` at which the dump will start, or None if there can be no
        dump.
        """
        if not (self.connected and self.stack_file and STACK_SIGNAL):
            return None
        if (start := frames.dump_size(self.stack_file)) is None:
            return None
        # The handler is gone once the interpreter shuts down, and after an exec.
        catches = self.connected.catches(STACK_SIGNAL)
        if catches or (catches is None and self.channel and not self.closed_cleanly):
            self.connected.send_to_main_thread(STACK_SIGNAL)
        return start

    def silent_status(self, start: int | None, seconds: float) -> RankStatus:
        """Returns a status for a rank that does not answer, from its stack dump if that comes.

        `start` is what `request_stack` has returned, and `seconds` is how long to wait for the
        dump.
        """
        process = self.connected or self.process
        pid = process.pid if process else None
        blank = RankStatus(self.number, blame.SILENT, socket.gethostname(), pid)
        if start is None:
            return blank
        stack = frames.wait_for_dump(self.stack_file, start, seconds)
        return waits.placed(blank, stack)


_ANSWER_SECONDS = 0.3
_numbers = itertools.count()


class Ranks:
    """This machine's ranks in one attempt. The keeper knows each by its key in `by_key`."""

    def __init__(
        self,
        numbers: Iterable[int],
        folder: str,
        timeouts: Timeouts,
        others_may_join: Callable[[], bool] = never,
    ) -> None:
        """`others_may_join` says whether a process that is no rank may know where the store is."""
        self.folder, self._others_may_join = folder, others_may_join
        # A key is never used twice, since a late message about the last attempt's ranks may come.
        self.by_key = {str(next(_numbers)): Rank(n, timeouts) for n in numbers}

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.by_key.values())

    def on(self, channel: Channel) -> Rank | None:
        """Returns the rank to which this channel belongs, also if its process was displaced."""
        for rank in self:
            if rank.channel is channel or any(h.channel is channel for h in rank.displaced):
                return rank
        return None

    def with_pid(self, pid: int) -> Rank | None:
        return next((r for r in self if r.process and r.process.pid == pid and not r.gone), None)

    def idle(self, grace: float = REPORT_SECONDS + 0.5) -> float | None:
        """Returns the seconds since any rank's last collective, or None if no group is open."""
        known = (rank.activity.idle(grace) for rank in self if rank.channel and not rank.gone)
        return min((seconds for seconds in known if seconds is not None), default=None)

    def greet(
        self, hello: messages.Hello, channel: Channel, is_member: Callable[[Process], bool]
    ) -> Rank | None:
        """Accepts the sender of `hello` as the rank that it names. Returns None if it is refused.

        We are going to signal that process, so it must belong to the job.
        """
        rank = next((rank for rank in self if rank.number == hello.rank), None)
        if rank is None:
            return None
        pid, process = channel.peer_pid(), rank.process
        if not (process and process.pid == pid):  # ours is trusted even if it has exited since
            process = Process.find(pid)
            if not (process and is_member(process)):
                return None
        # A helper that the rank has started inherits its environment, but not its place.
        if (above := rank.connected) and above != process and above.is_alive():
            if not hello.displaces or rank.init or not processes.descends_from(process, above):
                return None
            rank.displaced.append(
                RankProcess(rank.channel, above, rank.main_thread, rank.stack_file)
            )
        name = os.path.basename(hello.stack_file)
        path = name and os.path.join(self.folder, name)
        rank.give_to(RankProcess(channel, process, hello.main_thread, path))
        return rank

    def probe(self, purpose: str) -> list[RankStatus]:
        """Asks each rank where it is, and returns a status for each, also if it does not answer.

        It blocks while the event loop receives the answers, so call it on another thread.
        """
        number, with_stacks = next(_numbers), purpose != log_entries.FIRST_PROBE
        asked = []
        for rank in self:
            if (channel := rank.channel) and not rank.gone:
                if channel.has_room():  # or questions would pile up for a rank that reads none
                    channel.send(messages.RankStatusRequest(number, with_stacks))
                asked.append(rank)
        poll(lambda: all(number in rank.answers for rank in asked), _ANSWER_SECONDS, 0.005)
        answers = {rank.number: rank.answers.pop(number, None) for rank in self}
        silent = [rank for rank in asked if with_stacks and not answers[rank.number]]
        starts = {rank.number: rank.request_stack() for rank in silent if not rank.is_paused}
        due = clock.now() + 0.1
        others_may_join = purpose == log_entries.INIT_PROBE and self._others_may_join()

        def status(rank: Rank) -> RankStatus:
            if rank.gone:
                return RankStatus(rank.number, FINISHED)
            start = starts.get(rank.number)
            found = answers[rank.number] or rank.silent_status(start, due - clock.now())
            if rank.is_in_init and not (rank.is_guarded or rank.is_paused):  # no guard reports it
                found = replace(found, state=WAITING, waited=clock.now() - rank.init_since)
            if purpose != log_entries.INIT_PROBE:
                return replace(found, wait_share=rank.activity.wait_share)
            if (init := rank.init) and others_may_join:
                init = replace(init, admits_others=True)
            return replace(found, rank=rank.number, init=init)

        return [status(rank) for rank in self]
