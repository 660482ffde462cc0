"""Defines the messages on a job's Unix sockets, grouped by who sends them to whom.

They are frozen records, which `channel.py` sends as JSON. The unions at the end say which messages
each kind of process accepts, and include some that are defined in `_model`.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from adjourn._control.variables import Caller, StandbyConfig
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.log_entries import HookFailure, Notice, Outcome, RestoreNotice, StopRequest
from adjourn._model.program import Program
from adjourn._model.rank_status import Init, RankStatus
from adjourn._model.stragglers import Activity, StepsReply, StepsRequest
from adjourn._os.source_code import Stamp
from adjourn._torch.preload import CompilerSetting

# From a rank to its launcher


@dataclass(frozen=True)
class Hello(Message):
    """The first message of a process that says it is this rank. The answer is `Welcome`."""

    rank: int
    attempt: int
    main_thread: int
    stack_file: str  # in the job's folder; empty if it could not be made
    displaces: bool = False  # take the place from a process above it that has no open group


@dataclass(frozen=True)
class GroupOpened(Message):
    """Names the rank's innermost group, as that opens or as one inside it closes."""

    generation: int
    close_timeout: float
    is_user_set: bool = False


@dataclass(frozen=True)
class InitChanged(Message):
    """Tells what the rank has passed to `init_process_group`, and whether that has returned."""

    init: Init | None  # None once that group is closed


@dataclass(frozen=True)
class Holding(Message):
    """The rank holds failures back, as in `uninterrupted()`, so it needs more time to stop."""

    seconds: float  # the bound of `uninterrupted()`, or 0 once the rank has left it


@dataclass(frozen=True)
class CleaningUp(Message):
    """After a failure, the program's own `finally` blocks or hooks are running."""


@dataclass(frozen=True)
class ClosedCleanly(Message):
    """The rank has closed its groups, and its peers know that it has finished."""


@dataclass(frozen=True)
class RankStatusReply(Message):
    """Answers the `RankStatusRequest` whose number is `request`."""

    request: int
    status: RankStatus


@dataclass(frozen=True)
class ImportsBegan(Message):
    """The rank's main thread has begun a run of imports."""

    pass


@dataclass(frozen=True)
class ImportsEnded(Message):
    """That run of imports is over, and has taken this long."""

    seconds: dict[str, float]  # by module


@dataclass(frozen=True)
class SourceRead(Message):
    """The rank runs this version of one of the user's files."""

    stamp: Stamp


@dataclass(frozen=True)
class CompilerImported(Message):
    """The rank has imported torch's compiler, under this setting."""

    setting: CompilerSetting


@dataclass(frozen=True)
class ReachedStandbyCall(Message):
    """The rank has called `adjourn.standby()` through these frames, so a standby may run as far."""

    route: tuple[Caller, ...]


@dataclass(frozen=True)
class TrainingName:
    """Names the kept state of one call of `keep()`."""

    name: str
    folder: str  # as it was passed, or empty


@dataclass(frozen=True)
class Keeping(Message):
    """The rank's `keep()` has started, or the gap in what it protects from has changed."""

    training: TrainingName
    directory: str  # where in its folder it is written
    launcher: str  # its name in the record there
    step: int  # the step that it is at
    gap: str  # a fault that the state is not protected from, or empty


@dataclass(frozen=True)
class TrainerFound(Message):
    """The rank has imported a framework's trainer."""

    is_declined: bool = False  # `--keep` has said why it cannot keep that one


@dataclass(frozen=True)
class WriteFolder(Message):
    """The rank has taken a snapshot, which is held until the launcher has written it."""

    training: TrainingName


@dataclass(frozen=True)
class SecondCopyChanged(Message):
    """The rank's state has lost its copy on another node, or has one again."""

    text: str
    is_missing: bool


# From `keep()` to the launcher, on a connection of its own


@dataclass(frozen=True)
class OpenSlot(Message):
    """Asks for the descriptor of a slot, a file in memory that the launcher holds for `keep()`."""

    training: TrainingName
    name: str


@dataclass(frozen=True)
class ListSlots(Message):
    """Asks for the descriptor of a file that lists the headers of this training's slots."""

    training: TrainingName


@dataclass(frozen=True)
class FreeSlots(Message):
    """Has the launcher free this training's slots."""

    training: TrainingName


# From the launcher to a rank


@dataclass(frozen=True)
class Welcome(Message):
    """Answers `Hello`: whether the launcher takes this process for the rank."""

    is_refused: bool = False  # another process is that rank
    # It seals the attempt's store. It is not in the environment, which scripts write to their logs.
    key: str = field(default="", repr=False)


@dataclass(frozen=True)
class RankStatusRequest(Message):
    """Asks the rank where it is and what it waits for."""

    number: int
    thorough: bool


@dataclass(frozen=True)
class Stop(Message):
    """Asks the rank to stop, because the launcher has had a signal."""

    signal: int
    seconds: float  # until SIGKILL
    # The signal itself comes too, because the script has a handler for it. With None the launcher
    # cannot tell, and the rank does what it would have done.
    forwarded: bool | None


@dataclass(frozen=True)
class End(Message):
    """The attempt is over for this cause, and the rank must exit."""

    cause: Cause


# Between the launcher and a standby


@dataclass(frozen=True)
class StandbyHello(Message):
    """A standby's first message, with the key under which it was started."""

    key: str


@dataclass(frozen=True)
class Paused(Message):
    """The standby has run as far as it may, and waits at `location` for its turn."""

    location: str
    modules: tuple[str, ...]
    mentions_call: bool  # `adjourn.standby()` stands somewhere in its source
    reason: str = ""  # such as "lab writes to train.log", if the line alone does not show it
    is_at_call: bool = False


@dataclass(frozen=True)
class ImportCompiler(Message):
    """Has a paused standby import torch's compiler ahead of its turn."""

    setting: CompilerSetting  # what the running rank had at that import


@dataclass(frozen=True)
class Check(Message):
    """Asks a standby whose turn has come whether it is fit. It answers `Checked` or `GaveUp`."""

    late: dict[str, str]  # the values of those variables that could change


@dataclass(frozen=True)
class Checked(Message):
    """The standby is fit to become a rank, and waits for `Release`."""

    pass


@dataclass(frozen=True)
class GaveUp(Message):
    """The standby cannot become a rank. `kind` is one of the constants below."""

    FAILED: ClassVar[str] = "failed"
    OPENED_GPU: ClassVar[str] = "gpu"
    COMPILER_SHOWS: ClassVar[str] = "compiler"  # the script could tell that it was imported early
    STALE: ClassVar[str] = "stale"  # a file has changed, or it cannot wait as it is

    kind: str
    reason: str
    to_avoid: tuple[str, ...] = ()  # paths that have changed, locks that it held, open downloads


@dataclass(frozen=True)
class Release(Message):
    """Makes the standby a rank, which goes on from where it has paused."""

    config: str  # the new value of `ADJOURN_RANK`
    outputs: tuple[str, ...]
    late: dict[str, str]


# Between the launcher and the keeper or the fork server


@dataclass(frozen=True)
class RankSpec:
    """How to start one rank."""

    local_rank: int
    command: tuple[str, ...]
    environment: dict[str, str]  # beyond the launcher's own
    outputs: tuple[str, ...]  # files for stdout and stderr, or empty for the console
    cpus: tuple[int, ...]  # empty for all
    late: tuple[str, ...] = ()  # of a standby: the variables that may change until its turn


@dataclass(frozen=True)
class StartRank(Message):
    """Has the keeper or the fork server start a rank or a standby. The answer repeats `key`."""

    key: str
    spec: RankSpec
    default_signals: tuple[int, ...]  # whose handlers to reset
    modules: tuple[str, ...] = ()  # for the fork server to import first
    standby: StandbyConfig | None = None


@dataclass(frozen=True)
class StartForkServer(Message):
    """Has the keeper start the fork server, which imports `modules`."""

    key: str
    program: Program
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Detach(Message):
    """Has the keeper exit, and leave its descendants running."""


@dataclass(frozen=True)
class ForkServerReady(Message):
    """The fork server has done its imports, and takes `StartRank` on this connection."""

    pass


@dataclass(frozen=True)
class ProcessStarted(Message):
    """The process that was asked for under `key` has started."""

    key: str
    pid: int
    start_time: int


@dataclass(frozen=True)
class StartFailed(Message):
    """The process that was asked for under `key` could not be started."""

    key: str
    reason: str


@dataclass(frozen=True)
class Exited(Message):
    """A child of the keeper or of the fork server has ended."""

    pid: int
    code: int  # negative for a signal


# Between `spawn()` and its launcher


@dataclass(frozen=True)
class SpawnCall(Message):
    """Has the launcher run one call of `spawn()`, whose files are in `folder`."""

    folder: str
    ranks: int
    modules: tuple[str, ...]


@dataclass(frozen=True)
class SpawnCallEnded(Message):
    """That call is over. `cause` is None if it has succeeded."""

    cause: Cause | None = None


# Between `adjourn status` and a launcher. A job may outlive an upgrade, so no field may go.


@dataclass(frozen=True)
class StatusRequest(Message):
    """Asks a launcher for the state of its job."""

    TYPE = "status"


@dataclass(frozen=True)
class StatusReply(Message):
    """The state of a job, for `adjourn status` to print."""

    TYPE = "status"

    restarts: int
    size: int
    ranks: tuple[str, ...]  # encoded statuses
    spares: tuple[str, ...] = ()  # their hosts
    kept_step: int | None = None  # of the last commit; None without `keep()`
    kept_gap: str = ""


FromRank = (
    Hello
    | GroupOpened
    | InitChanged
    | Holding
    | CleaningUp
    | ClosedCleanly
    | RankStatusReply
    | ImportsBegan
    | ImportsEnded
    | SourceRead
    | CompilerImported
    | ReachedStandbyCall
    | Outcome
    | Notice
    | RestoreNotice
    | Keeping
    | TrainerFound
    | WriteFolder
    | SecondCopyChanged
    | Activity
    | StepsReply
    | StopRequest
    | HookFailure
)
FromStandby = StandbyHello | Paused | Checked | GaveUp
FromParent = ProcessStarted | StartFailed | Exited  # the keeper or the fork server
KeepRequest = OpenSlot | ListSlots | FreeSlots
ToLauncher = FromRank | FromStandby | FromParent | KeepRequest | ForkServerReady | StatusRequest
ToRank = Welcome | RankStatusRequest | StepsRequest | Stop | End
ToStandby = ImportCompiler | Check | Release
ToKeeper = StartRank | StartForkServer | Detach
