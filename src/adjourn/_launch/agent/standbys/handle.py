"""The launcher's handle on one standby."""

import contextlib
import signal
from dataclasses import dataclass, field, replace

import psutil

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._control.messages import RankSpec
from adjourn._control.variables import RANK_VARIABLE, UNKNOWN, Caller
from adjourn._launch.agent.standbys.held_output import HeldOutput
from adjourn._launch.event_queue import Event
from adjourn._model.codec import Message
from adjourn._os import memory, processes
from adjourn._os.processes import Process
from adjourn._torch.preload import CompilerSetting


@dataclass(eq=False)
class StandbyHandle:
    key: str
    spec: RankSpec
    route: tuple[Caller, ...]
    output: HeldOutput
    process: Process | None = None
    channel: Channel | None = None
    exit_code: int | None = None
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
        """On a spare node, its local rank."""
        number = self.spec.environment["RANK"]
        return self.spec.local_rank if number == UNKNOWN else int(number)

    def is_subject_of(self, event: Event) -> bool:
        match event.message:
            case messages.ProcessStarted(key) | messages.StartFailed(key):
                return key == self.key
            case messages.StandbyHello(key):
                return key == self.key and self.channel is None
            case messages.Exited(pid):
                return self.process is not None and pid == self.process.pid
        return self.channel is not None and event.channel is self.channel

    def fits(self, spec: RankSpec) -> bool:
        """Our own variable counts attempts in the process too, so it is set again at release."""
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
        if not (self.is_paused and self.channel) or type(request) in self._requests:
            return False
        self._requests.add(type(request))
        self.channel.send(request)
        return True

    def import_compiler(self, setting: CompilerSetting) -> None:
        if self._request_once(messages.ImportCompiler(setting)):
            self.is_paused = False

    def forget_check(self) -> None:
        self.is_checked = False
        self._requests.discard(messages.Check)

    def ask_to_check(self, spec: RankSpec) -> None:
        if self._request_once(messages.Check(self._late_values(spec))) and self.process:
            self.process.send(signal.SIGCONT)

    def children_among(self, candidates: list[Process]) -> list[Process]:
        """Those that it has started, even if they have detached themselves since."""
        others = [each for each in candidates if each != self.process]
        below = processes.descendants(self.process.pid) if others and self.process else []
        return [each for each in others if each in below or self._marks(each)]

    def _marks(self, process: Process) -> bool:
        with contextlib.suppress(psutil.Error):  # it has exited
            found = psutil.Process(process.pid).environ().get(RANK_VARIABLE)
            return self.process is not None and found == self.spec.environment[RANK_VARIABLE]
        return False

    def has_reached_the_store(self) -> bool:
        """That store is the running attempt's, and will be gone when the standby's turn comes."""
        port = self.spec.environment["MASTER_PORT"]
        with contextlib.suppress(psutil.Error):  # it has exited
            sockets = (
                psutil.Process(self.process.pid).net_connections("tcp") if self.process else []
            )
            return any(each.raddr and str(each.raddr.port) == port for each in sockets)
        return False

    def release(self, spec: RankSpec) -> Process:
        """Make it the rank that `spec` describes."""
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
        if self.channel:
            self.channel.hang_up()
        if self.process:
            self.process.send(signal.SIGCONT if self.channel else signal.SIGKILL)
