"""The launcher's handle on one standby."""

import contextlib
import signal
from dataclasses import dataclass, field, replace

import psutil

from adjourn._control.channel import Channel, Message
from adjourn._group.launcher_client import RANK_VARIABLE
from adjourn._launch.agent.standbys.held_output import HeldOutput
from adjourn._launch.standby.pause_point import Caller
from adjourn._launch.start.keeper_client import RankSpec
from adjourn._os import memory, processes
from adjourn._os.processes import Process


@dataclass(eq=False)
class StandbyHandle:
    key: str
    order: RankSpec
    route: tuple[Caller, ...]
    output: HeldOutput
    process: Process | None = None
    channel: Channel | None = None
    exit_code: int | None = None
    is_paused: bool = False
    location: str = ""  # of the pause
    modules: frozenset[str] = frozenset()
    mentions_call: bool = False  # `adjourn.standby()` stands somewhere in its source
    children: list[Process] = field(default_factory=list)
    is_checked: bool = False  # at its turn, it has found itself fit to be a rank
    _requests: set[str] = field(default_factory=set)

    @property
    def rank(self) -> int:
        return int(self.order.environment["RANK"])

    def is_subject_of(self, message: Message) -> bool:
        if message["type"] in ("started", "standby"):
            return bool(message.get("key") == self.key)
        if message["type"] == "exited":
            return self.process is not None and message["pid"] == self.process.pid
        return self.channel is not None and message.get("from") is self.channel

    def fits(self, order: RankSpec) -> bool:
        """Our own variable counts attempts in the process too, so it is set again at release."""
        ours = {RANK_VARIABLE: self.order.environment[RANK_VARIABLE]}
        return self.order == replace(order, environment=order.environment | ours)

    def _request_once(self, kind: str, **fields: object) -> bool:
        if not (self.is_paused and self.channel) or kind in self._requests:
            return False
        self._requests.add(kind)
        self.channel.send(kind, **fields)
        return True

    def import_compiler(self, setting: str) -> None:
        if self._request_once("import_compiler", setting=setting):
            self.is_paused = False

    def forget_check(self) -> None:
        self.is_checked = False
        self._requests.discard("check")

    def ask_to_check(self) -> None:
        if self._request_once("check") and self.process:
            self.process.send(signal.SIGCONT)

    def children_among(self, candidates: list[Process]) -> list[Process]:
        """Those that it has started, even if they have detached themselves since."""
        others = [each for each in candidates if each != self.process]
        below = processes.descendants(self.process.pid) if others and self.process else []
        return [each for each in others if each in below or self._marks(each)]

    def _marks(self, process: Process) -> bool:
        with contextlib.suppress(psutil.Error):  # it has exited
            found = psutil.Process(process.pid).environ().get(RANK_VARIABLE)
            return self.process is not None and found == self.order.environment[RANK_VARIABLE]
        return False

    def has_reached_the_store(self) -> bool:
        """That store is the running attempt's, and will be gone when the standby's turn comes."""
        port = int(self.order.environment["MASTER_PORT"])
        with contextlib.suppress(psutil.Error):  # it has exited
            sockets = (
                psutil.Process(self.process.pid).net_connections("tcp") if self.process else []
            )
            return any(each.raddr and each.raddr.port == port for each in sockets)
        return False

    def release(self, order: RankSpec) -> Process:
        """Make it the rank that `order` describes."""
        assert self.process and self.channel
        for process in self.process, *self.children:
            memory.undo_kill_first(process)
        self.output.pass_on()
        if self.children:
            self.output.follow()
        self.channel.send("release", orders=order.environment[RANK_VARIABLE], outputs=order.outputs)
        return self.process

    def ask_to_exit(self) -> None:
        if self.channel:
            self.channel.hang_up()
        if self.process:
            self.process.send(signal.SIGCONT if self.channel else signal.SIGKILL)
