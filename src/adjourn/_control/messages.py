"""Every message on a job's sockets. The unions at the end say who may be sent which."""

from dataclasses import dataclass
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
    rank: int
    attempt: int
    main_thread: int
    stack_file: str  # in the job's folder; empty if it could not be made
    displaces: bool = False  # a process above it, if that one has no open group


@dataclass(frozen=True)
class GroupOpened(Message):
    """This is now the rank's innermost group."""

    generation: int
    close_timeout: float
    is_user_set: bool = False


@dataclass(frozen=True)
class InitChanged(Message):
    init: Init | None  # None once that group is closed


@dataclass(frozen=True)
class Holding(Message):
    seconds: float  # the bound of `uninterrupted()`, or 0 once the rank has left it


@dataclass(frozen=True)
class CleaningUp(Message):
    """After a failure, the program's own `finally` blocks or hooks are running."""


@dataclass(frozen=True)
class ClosedCleanly(Message):
    """The rank has closed its groups, and its peers know that it has finished."""


@dataclass(frozen=True)
class RankStatusReply(Message):
    request: int
    status: RankStatus


@dataclass(frozen=True)
class ImportsBegan(Message):
    pass


@dataclass(frozen=True)
class ImportsEnded(Message):
    seconds: dict[str, float]  # by module


@dataclass(frozen=True)
class SourceRead(Message):
    stamp: Stamp


@dataclass(frozen=True)
class CompilerImported(Message):
    setting: CompilerSetting


@dataclass(frozen=True)
class ReachedStandbyCall(Message):
    route: tuple[Caller, ...]


@dataclass(frozen=True)
class TrainingName:
    """Names the kept state of one call of `keep()`."""

    name: str
    folder: str  # as it was passed, or empty


@dataclass(frozen=True)
class Keeping(Message):
    training: TrainingName
    directory: str  # where in its folder it is written
    launcher: str  # its name in the record there
    step: int  # at which it begins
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
    training: TrainingName
    name: str


@dataclass(frozen=True)
class ListSlots(Message):
    training: TrainingName


@dataclass(frozen=True)
class FreeSlots(Message):
    training: TrainingName


# From the launcher to a rank


@dataclass(frozen=True)
class Welcome(Message):
    is_refused: bool = False  # another process is that rank


@dataclass(frozen=True)
class RankStatusRequest(Message):
    number: int
    thorough: bool


@dataclass(frozen=True)
class Stop(Message):
    """The launcher has had a signal."""

    signal: int
    seconds: float  # until SIGKILL
    # The signal itself comes too, because the script has a handler for it. With None the launcher
    # cannot tell, and the rank does what it would have done.
    forwarded: bool | None


@dataclass(frozen=True)
class End(Message):
    cause: Cause


# Between the launcher and a standby


@dataclass(frozen=True)
class StandbyHello(Message):
    key: str


@dataclass(frozen=True)
class Paused(Message):
    location: str
    modules: tuple[str, ...]
    mentions_call: bool  # `adjourn.standby()` stands somewhere in its source
    reason: str = ""  # such as "lab writes to train.log", if the line alone does not show it
    is_at_call: bool = False


@dataclass(frozen=True)
class ImportCompiler(Message):
    setting: CompilerSetting  # what the running rank had at that import


@dataclass(frozen=True)
class Check(Message):
    """Its turn has come. It answers with `Checked` or `GaveUp`."""

    late: dict[str, str]  # the values of those variables that could change


@dataclass(frozen=True)
class Checked(Message):
    pass


@dataclass(frozen=True)
class GaveUp(Message):
    FAILED: ClassVar[str] = "failed"
    OPENED_GPU: ClassVar[str] = "gpu"
    COMPILER_SHOWS: ClassVar[str] = "compiler"  # the script could tell that it was imported early
    STALE: ClassVar[str] = "stale"  # a file has changed, or it cannot wait as it is

    kind: str
    reason: str
    to_avoid: tuple[str, ...] = ()  # paths that have changed, locks that it held, open downloads


@dataclass(frozen=True)
class Release(Message):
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
    key: str
    spec: RankSpec
    default_signals: tuple[int, ...]  # whose handlers to reset
    modules: tuple[str, ...] = ()  # for the fork server to import first
    standby: StandbyConfig | None = None


@dataclass(frozen=True)
class StartForkServer(Message):
    key: str
    program: Program
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Detach(Message):
    """The keeper exits, and leaves its descendants running."""


@dataclass(frozen=True)
class ForkServerReady(Message):
    pass


@dataclass(frozen=True)
class ProcessStarted(Message):
    key: str
    pid: int
    start_time: int


@dataclass(frozen=True)
class StartFailed(Message):
    key: str
    reason: str


@dataclass(frozen=True)
class Exited(Message):
    pid: int
    code: int  # negative for a signal


# Between `spawn()` and its launcher


@dataclass(frozen=True)
class SpawnCall(Message):
    folder: str
    ranks: int
    modules: tuple[str, ...]


@dataclass(frozen=True)
class SpawnCallEnded(Message):
    cause: Cause | None = None


# Between `adjourn status` and a launcher. A job may outlive an upgrade, so no field may go.


@dataclass(frozen=True)
class StatusRequest(Message):
    TYPE = "status"


@dataclass(frozen=True)
class StatusReply(Message):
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
