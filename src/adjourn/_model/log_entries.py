"""The entries of the logs through which ranks and launchers agree.

Such a log is a sequence of keys in a store (`StoreLog`), so all readers see its entries in one
order. The ranks of a process group share one that holds `GroupEntry` records. The launchers of an
attempt share one that holds `LauncherEntry` records, some of which they pass on for their ranks.
"""

from dataclasses import dataclass

from adjourn._model.cause import Cause
from adjourn._model.codec import Message

LAUNCHER = -1  # stands in place of a rank's number
# A generation numbers the default process groups that the same processes open one after another.
NO_GENERATION = -1

# Why a probe is made.
FIRST_PROBE = "first"  # a rank seems stuck
SECOND_PROBE = "second"  # to confirm a deadlock, with the stacks of the GPU's collectives
LONG_WAIT_PROBE = "long wait"
FAILURE_PROBE = "failure"  # running ranks report their last collectives too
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
    """Asks every rank for its `RankStatus`."""

    purpose: str
    token: str  # makes it differ from every other probe


@dataclass(frozen=True)
class RankFinished(Message):
    """A rank has finished. Waiting ranks should probe again, since they may be waiting for it."""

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
    """The ranks have agreed on the call of `should_stop()` at which they all stop."""

    call: int  # the first at which `should_stop()` is true


@dataclass(frozen=True)
class Notice(Message):
    """A message for the user that does not end the job."""

    text: str
    once: bool = False  # print it only once, however many ranks send it


@dataclass(frozen=True)
class RestoreNotice(Message):
    """`keep()` has restored the training's state.

    Every rank tells its launcher, and rank 0's launcher passes it on to all launchers.
    """

    text: str
    step: int
    repeated: int = 0  # committed steps that have to be run again
    generation: int = NO_GENERATION  # of the group; the launcher fills it in


@dataclass(frozen=True)
class Straggler(Message):
    """A report of ranks that the others keep waiting for."""

    text: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    lost_share: float  # of the job's time
    place: str


@dataclass(frozen=True)
class GroupFailure(Message):
    """A process group has failed, but its processes may go on and open another."""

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
    """A launcher posts this to wake its own thread that reads the log, so that the thread ends."""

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
