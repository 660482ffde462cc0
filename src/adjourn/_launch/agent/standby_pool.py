"""Starts, follows, releases and ends this machine's standbys, on the launcher's main thread.

A standby is a process that has run the script's imports and is paused, ready to become a rank of
the next attempt. At its turn it checks that it is still fit, and is then released as that rank.
`standby_schedule.py` decides when standbys start, and `_launch/standby/` is the code inside them.

Whatever goes wrong with a standby, the launcher does without it, so that costs only time.
"""

import collections
import contextlib
import itertools
import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import psutil

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._control.messages import GaveUp, RankSpec
from adjourn._control.variables import RANK_VARIABLE, UNKNOWN, Caller, StandbyConfig
from adjourn._launch import registry
from adjourn._launch.agent.output import HeldOutput
from adjourn._launch.event_queue import Disconnected, LauncherEvent
from adjourn._launch.start import keeper
from adjourn._launch.start.keeper_client import KeeperClient
from adjourn._model import render
from adjourn._model.cause import died
from adjourn._model.codec import Message
from adjourn._os import clock, console, memory, processes
from adjourn._os.processes import Process
from adjourn._os.threads import poll
from adjourn._torch.preload import CompilerSetting

# The features that can be disabled, from the one whose loss costs least.
COMPILER = "compiler"  # importing torch's compiler early
CALL = "call"  # running as far as `adjourn.standby()`
STANDBYS = "standbys"

_CONSEQUENCES = {
    CALL: "restarts will repeat the code above adjourn.standby(), which a standby could not run",
    STANDBYS: "restarts will repeat the imports, since there are no standbys",
}


class DisabledFeatures:
    """Remembers which features of standbys have failed, and tells the user once of each."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._for_job: set[str] = set()
        self._for_attempt: set[str] = set()

    def begin_attempt(self, code_has_changed: bool) -> None:
        """Enables what was disabled for the last attempt, or all features if code has changed."""
        self._for_attempt.clear()
        if code_has_changed:
            self._for_job.clear()

    def allow(self, feature: str) -> bool:
        return feature not in self._for_job | self._for_attempt

    def drop(self, feature: str, reason: str, for_job: bool) -> None:
        """Disables a feature for the rest of the job or, without `for_job`, of this attempt."""
        (self._for_job if for_job else self._for_attempt).add(feature)
        if feature in _CONSEQUENCES:
            self.say_once(feature, f"{_CONSEQUENCES[feature]}: {render.first_line(reason)}")

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            console.say(text)


@dataclass(eq=False)
class StandbyHandle:
    """The launcher's record of one standby.

    `route` is the chain of calls that leads to `adjourn.standby()`, if the standby is to run that
    far.
    """

    key: str
    spec: RankSpec
    route: tuple[Caller, ...]
    output: HeldOutput
    process: Process | None = None
    channel: Channel | None = None
    has_connected: bool = False
    exit_code: int | None = None
    exited_at: float = 0.0  # when the launcher learned of it
    is_paused: bool = False
    location: str = ""  # of the pause
    reason: str = ""  # for that pause, such as "lab writes to train.log"
    is_at_call: bool = False
    modules: frozenset[str] = frozenset()
    mentions_call: bool = False  # `adjourn.standby()` stands somewhere in its source
    children: list[Process] = field(default_factory=list)
    is_checked: bool = False  # at its turn, it has found itself fit to be a rank
    _requests: set[type] = field(default_factory=set)

    @property
    def rank(self) -> int:
        """The rank that it is going to be or, on a spare node, its local rank."""
        number = self.spec.environment["RANK"]
        return self.spec.local_rank if number == UNKNOWN else int(number)

    @property
    def has_more_to_say(self) -> bool:
        """Whether messages may still come from a standby whose exit the keeper has reported.

        That report can overtake all of the standby's own messages, even its greeting. A standby
        that gives up says why and exits with status 0, so after that status its greeting is awaited
        for a moment. None comes if the interpreter has exited before our code could run.
        """
        if self.has_connected:
            return self.channel is not None
        return self.exit_code == 0 and clock.now() < self.exited_at + _GREETING_SECONDS

    def is_subject_of(self, event: LauncherEvent) -> bool:
        """Returns whether the event comes from this standby, or is the keeper's news of it."""
        match event.message:
            case messages.ProcessStarted(key) | messages.StartFailed(key):
                return key == self.key
            case messages.StandbyHello(key):
                return key == self.key and self.channel is None
            case messages.Exited(pid):
                return self.process is not None and pid == self.process.pid
        return self.channel is not None and event.channel is self.channel

    def fits(self, spec: RankSpec) -> bool:
        """Returns whether this standby can become the rank that `spec` describes.

        The specs may differ only in what `release` sets again. That is the `late` variables, and
        adjourn's own variable, whose count includes attempts within the processes and so cannot be
        foreseen.
        """
        own = self.spec
        # Its children have copies of the variables, and we cannot tell what they have read.
        late = () if self.children else own.late
        kept = {name: own.environment[name] for name in (RANK_VARIABLE, *late)}
        outputs = own.outputs if late else spec.outputs  # the folder has the attempt's number
        return own == replace(
            spec, environment=spec.environment | kept, outputs=outputs, late=own.late
        )

    def _late_values(self, spec: RankSpec) -> dict[str, str]:
        return {name: spec.environment[name] for name in self.spec.late}

    def _request_once(self, request: Message) -> bool:
        """Sends a paused standby each type of request once. Returns whether this one was sent."""
        if not (self.is_paused and self.channel) or type(request) in self._requests:
            return False
        self._requests.add(type(request))
        self.channel.send(request)
        return True

    def import_compiler(self, setting: CompilerSetting) -> None:
        if self._request_once(messages.ImportCompiler(setting)):
            self.is_paused = False

    def forget_check(self) -> None:
        """Discards the standby's check, so that it has to pass another before it is released."""
        self.is_checked = False
        self._requests.discard(messages.Check)

    def ask_to_check(self, spec: RankSpec) -> None:
        """Asks the standby to check that it is still fit to become the rank of `spec`."""
        if self._request_once(messages.Check(self._late_values(spec))) and self.process:
            self.process.send(signal.SIGCONT)

    def children_among(self, candidates: list[Process]) -> list[Process]:
        """Returns those of `candidates` that the standby has started, even detached ones."""
        others = [each for each in candidates if each != self.process]
        below = processes.descendants(self.process.pid) if others and self.process else []
        return [each for each in others if each in below or self._marks(each)]

    def _marks(self, process: Process) -> bool:
        """Returns whether the process has inherited this standby's environment."""
        with contextlib.suppress(psutil.Error):  # it has exited
            found = psutil.Process(process.pid).environ().get(RANK_VARIABLE)
            return self.process is not None and found == self.spec.environment[RANK_VARIABLE]
        return False

    def has_reached_the_store(self) -> bool:
        """Returns whether the standby has a TCP connection to MASTER_PORT.

        That makes it useless: the store there is the running attempt's, and will be gone at the
        standby's turn.
        """
        port = self.spec.environment["MASTER_PORT"]
        with contextlib.suppress(psutil.Error):  # it has exited
            sockets = (
                psutil.Process(self.process.pid).net_connections("tcp") if self.process else []
            )
            return any(each.raddr and str(each.raddr.port) == port for each in sockets)
        return False

    def release(self, spec: RankSpec) -> Process:
        """Makes the standby the rank that `spec` describes, and returns its process."""
        assert self.process and self.channel
        for process in self.process, *self.children:
            memory.undo_kill_first(process)
        self.output.send_to(spec.outputs)
        self.output.pass_on()
        if self.children:
            self.output.follow()
        self.channel.send(
            messages.Release(spec.environment[RANK_VARIABLE], spec.outputs, self._late_values(spec))
        )
        return self.process

    def ask_to_exit(self) -> None:
        """Hangs up on the standby, upon which it exits. One that has not connected is killed."""
        if self.channel:
            self.channel.hang_up()
        if self.process:
            self.process.send(signal.SIGCONT if self.channel else signal.SIGKILL)


_KEY_PREFIX = "standby"
_EXIT_SECONDS = 1.0
_GREETING_SECONDS = 1.0
_STRIKES = 2  # one change of a file only costs a new standby; after two, they pause before it
_MOST_AVOIDED = 200  # they travel in an environment variable


class StandbyPool:
    """This machine's standbys, at most one for each local rank."""

    def __init__(self, folder: str, client: KeeperClient, disabled: DisabledFeatures) -> None:
        self._signals = client.signals
        self._folder, self._keeper, self._disabled = folder, client, disabled
        self._by_rank: dict[int, StandbyHandle] = {}  # by local rank
        self._released: list[HeldOutput] = []
        self._numbers = itertools.count()
        self._published: tuple[registry.StandbyRecord, ...] = ()
        # For each local rank, how often each path or address has made its standby unfit.
        self._strikes: dict[int, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        self._were_late = False  # in the last restart that had standbys
        self.dead: set[int] = set()  # the local ranks whose standby was killed, or crashed

    def __iter__(self) -> Iterator[StandbyHandle]:
        return iter(list(self._by_rank.values()))

    def get(self, local_rank: int) -> StandbyHandle | None:
        return self._by_rank.get(local_rank)

    def start(self, spec: RankSpec, route: tuple[Caller, ...]) -> None:
        """Asks the keeper for a standby, unless standbys are disabled or the keeper has gone."""
        if self._keeper.is_lost or not self._disabled.allow(STANDBYS):
            return
        key = f"{_KEY_PREFIX}{next(self._numbers)}"
        try:
            output = HeldOutput(os.path.join(self._folder, key), spec.outputs)
        except OSError as error:
            return self.drop_all(f"their output cannot be kept ({error.strerror})")
        self._by_rank[spec.local_rank] = StandbyHandle(key, spec, route, output)
        strikes = self._strikes[spec.local_rank].most_common(_MOST_AVOIDED)
        avoided = tuple(name for name, count in strikes if count >= _STRIKES)
        config = StandbyConfig(key, self._signals, route, spec.late, avoided)
        self._keeper.start_standby(key, replace(spec, outputs=output.paths), config)

    def on_event(self, event: LauncherEvent) -> None:
        """Updates the standby that the event concerns, if there is one."""
        message, channel = event
        each = next((each for each in self if each.is_subject_of(event)), None)
        if each is None:
            if isinstance(message, messages.StandbyHello) and channel:
                channel.hang_up()  # it was dismissed while it started
            return
        match message:
            case messages.ProcessStarted(_, pid, start_time):
                each.process = Process(pid, start_time)
                memory.kill_first(each.process)
            case messages.StartFailed(_, reason):
                self.drop_all(f"one could not be started ({reason})")
            case messages.StandbyHello():
                each.channel, each.has_connected = channel, True
            case messages.Paused():
                self._on_paused(each, message)
            case messages.Checked():
                each.is_checked = True
            case GaveUp():
                self._on_gave_up(each, message)
            case messages.Exited(_, code):
                each.exit_code, each.exited_at, each.is_checked = code, clock.now(), False
            case Disconnected():
                each.channel, each.is_checked = None, False
        self.dismiss_exited()

    def dismiss_exited(self) -> None:
        """Reports and forgets each standby that has exited, once no message can come from it."""
        for each in self:
            if each.exit_code is not None and not each.has_more_to_say:
                self._on_death(each, each.exit_code)

    def _on_paused(self, each: StandbyHandle, message: messages.Paused) -> None:
        each.is_paused, each.location = True, message.location
        each.reason, each.is_at_call = message.reason, message.is_at_call
        each.modules, each.mentions_call = frozenset(message.modules), message.mentions_call
        each.children = each.children_among(self._keeper.processes())
        if each.has_reached_the_store():
            self.drop(each, "it connects to the job's store")

    def _on_gave_up(self, each: StandbyHandle, message: GaveUp) -> None:
        """Dismisses a standby that has found itself unfit, and disables what would fail again."""
        kind, reason, strikes = message.kind, message.reason, self._strikes[each.spec.local_rank]
        strikes.update(message.to_avoid)
        # If it was told to pause before a path and has not, native code has used that path.
        is_hopeless = any(strikes[name] > _STRIKES for name in message.to_avoid)
        if kind == GaveUp.COMPILER_SHOWS:
            self._disabled.drop(COMPILER, reason, for_job=True)
        elif kind != GaveUp.STALE or is_hopeless:
            self.drop(each, reason, for_job=kind == GaveUp.OPENED_GPU)
        self.dismiss([each])
        for peer in self:  # it has removed the files that it made, which they may rely on
            peer.forget_check()

    def _on_death(self, each: StandbyHandle, code: int) -> None:
        self.dead.add(each.spec.local_rank)
        self.dismiss([each])
        if -code not in self._signals:  # such a signal means that the whole job is stopping
            what = died(each.rank, code, "", 0).message
            text = f"the standby of rank {each.rank} {what}, so the next restart will be slower"
            self._disabled.say_once("death", text)

    def drop(self, each: StandbyHandle, reason: str, for_job: bool = True) -> None:
        """Dismisses a standby that has failed, and disables what it has tried.

        If it ran towards `adjourn.standby()`, later standbys run only the imports. Otherwise all
        standbys are dismissed and disabled.
        """
        if each.route:
            self.dismiss([each])
            self._disabled.drop(CALL, reason, for_job)
        else:
            self.dismiss(self)
            self._disabled.drop(STANDBYS, reason, for_job)

    def drop_all(self, reason: str) -> None:
        """Ends all standbys at once, since memory may be short, and starts none in this attempt."""
        self.dismiss(self, seconds=0.05)
        self._disabled.drop(STANDBYS, reason, for_job=False)

    def dismiss_late(self) -> None:
        """Gives up on the standbys when some have not passed their check in time for a restart.

        The first time, the machine may just have been busy. The second time in a row counts as
        their failure.
        """
        late = [each for each in self if not each.is_checked]
        if self._were_late:
            for each in late:
                self.drop(each, "one was not ready at its turn in two restarts in a row")
        elif late:
            self._were_late = True
            self.dismiss(self)
            text = "a standby was not ready at its turn, so this restart uses new processes"
            self._disabled.say_once("late", text)

    def dismiss(self, victims: Iterable[StandbyHandle], seconds: float = _EXIT_SECONDS) -> None:
        """Ends these standbys and their children. Each has `seconds` to exit before its SIGKILL."""
        if not (victims := [each for each in victims if each in self]):
            return
        everything = self._keeper.processes()
        children = [child for each in victims for child in each.children_among(everything)]
        own = [each.process for each in victims if each.process]
        for each in victims:
            del self._by_rank[each.spec.local_rank]
            each.ask_to_exit()
        poll(lambda: not any(map(Process.is_alive, own)), seconds, 0.005)
        processes.end_all(lambda: filter(Process.is_alive, own), grace=0)
        processes.end_all(lambda: filter(Process.is_alive, children), keeper.GRACE_SECONDS)
        for each in victims:
            each.output.close()

    def release(self, spec: RankSpec) -> Process:
        """Turns the standby of that local rank into a rank, and returns its process."""
        self._were_late = False
        each = self._by_rank.pop(spec.local_rank)
        self._released.append(each.output)
        return each.release(spec)

    def close_released(self) -> None:
        """Closes the held output of the standbys that became ranks. Call it after their attempt."""
        while self._released:
            self._released.pop().close()

    def without_ours(self, found: list[Process]) -> list[Process]:
        """Returns those of the processes that are neither standbys nor children of one."""
        others = [process for process in found if all(process != each.process for each in self)]
        children = {child for each in self for child in each.children_among(others)}
        return [process for process in others if process not in children]

    def publish(self) -> None:
        """Keeps a list of the standbys up to date in the job's folder, for `adjourn status`."""
        listed = tuple(
            registry.StandbyRecord(each.process, each.rank, each.is_paused, each.location)
            for each in self
            if each.process
        )
        if listed != self._published:
            self._published = listed
            registry.write_standbys(self._folder, listed)
