"""The entries of a log that all ranks of a group, or all launchers of a job, read in one order."""

from dataclasses import dataclass

from adjourn._model.cause import Cause
from adjourn._model.codec import Message

LAUNCHER = -1  # in place of a rank
NO_GENERATION = -1

# Why a probe is made.
FIRST_PROBE = "first"  # a rank seems stuck
SECOND_PROBE = "second"  # to confirm a deadlock, with the stacks of the GPU's collectives
LONG_WAIT_PROBE = "long wait"
FAILURE_PROBE = "failure"  # with the last collectives of ranks that are running too
INIT_PROBE = "init"  # among launchers: what each rank has passed to init


@dataclass(frozen=True)
class Outcome(Message):
    """How a group or an attempt has ended. The first one that reaches the store stands."""

    cause: Cause | None = None  # None for success
    sender: int = LAUNCHER
    fatal: bool = False  # the processes end, and not just their group
    generation: int = NO_GENERATION


@dataclass(frozen=True)
class StatusProbe(Message):
    """Asks every rank for a status."""

    purpose: str
    token: str  # makes it differ from every other probe


@dataclass(frozen=True)
class RankFinished(Message):
    """Ranks that are waiting should probe again, since they may be waiting for this one."""

    rank: int


@dataclass(frozen=True)
class InDebugger(Message):
    """A rank is at a debugger's prompt, so no wait until now counts as a stall."""

    token: str


@dataclass(frozen=True)
class StopRequest(Message):
    """A signal has reached a rank that calls `should_stop()`."""

    rank: int
    signal: int


@dataclass(frozen=True)
class StopAt(Message):
    call: int  # the first at which `should_stop()` is true


@dataclass(frozen=True)
class Notice(Message):
    text: str  # for the user
    once: bool = False  # however many ranks send it


@dataclass(frozen=True)
class RestoreNotice(Message):
    """`keep()` has set the state."""

    text: str
    step: int
    repeated: int = 0  # committed steps


@dataclass(frozen=True)
class Straggler(Message):
    text: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    lost_share: float  # of the job's time
    place: str


@dataclass(frozen=True)
class GroupFailure(Message):
    """A group has failed, and its processes may go on."""

    cause: Cause
    generation: int


@dataclass(frozen=True)
class HookFailure(Message):
    """An `on_close` hook has raised. That does not change the outcome."""

    cause: Cause


@dataclass(frozen=True)
class LauncherSignal(Message):
    """A signal has reached a launcher, so all of them stop their ranks."""

    signal: int
    reason: str = ""  # replaces the usual message


@dataclass(frozen=True)
class LauncherDone(Message):
    """Wakes that launcher's own reader of the log, so that it can end."""

    node_rank: int


GroupEntry = Outcome | StatusProbe | RankFinished | InDebugger | StopRequest | StopAt
LauncherEntry = (
    Outcome
    | StatusProbe
    | StopRequest
    | Notice
    | RestoreNotice
    | Straggler
    | GroupFailure
    | HookFailure
    | LauncherSignal
    | LauncherDone
)
