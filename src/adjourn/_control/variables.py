"""What a process of a job is told in its environment, and where it finds the launcher."""

import os
import signal
from dataclasses import dataclass

from adjourn._model import codec
from adjourn._model.timeouts import Timeouts

JOB_VARIABLE = "ADJOURN_JOB"  # the job's folder
RANK_VARIABLE = "ADJOURN_RANK"
STANDBY_VARIABLE = "ADJOURN_STANDBY"
KEEP_VARIABLE = "ADJOURN_KEEP"
AS_TORCHRUN_VARIABLE = "ADJOURN_AS_TORCHRUN"  # the flags of that command, as JSON
DRILL_VARIABLE = "ADJOURN_DRILL"
CALL_VARIABLE = "ADJOURN_CALL"  # the folder of one call of `spawn()`

UNKNOWN = "not-known-on-a-spare-node"  # the value of RANK and its like, until the spare's turn

# The modules whose `Trainer` `--keep` knows, each with the method that trains.
TRAINERS = {
    "transformers.trainer": "train",
    "lightning.pytorch.trainer.trainer": "fit",
    "pytorch_lightning.trainer.trainer": "fit",
}

STACK_FILE_PREFIX = "stack."  # in the job's folder
# Makes a rank write its stack without the GIL. Without real-time signals we do without.
STACK_SIGNAL: int | None = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else None


def loaded_path(folder: str) -> str:
    """Exists once a process below a rank has loaded adjourn, and has opened a group without it."""
    return os.path.join(folder, "loaded")


def saving_path(folder: str) -> str:
    """Ranks lock it while they hold a state that they would save if their launcher were killed."""
    return os.path.join(folder, "saving")


def socket_path(folder: str) -> str:
    return os.path.join(folder, "control")


@dataclass(frozen=True)
class RankConfig:
    """In `ADJOURN_RANK`."""

    rank: int
    size: int
    host: str  # of this attempt's store
    port: int
    run_id: str
    attempt: int
    timeouts: Timeouts
    may_restart: bool = False
    master_addr: str = ""  # as the launcher has set it; it may be another name for `host`
    may_resize: bool = False  # a request to stop may be followed by another attempt


def inherited_config() -> RankConfig | None:
    """That of the rank which this process is, or is below."""
    return codec.decode(RankConfig, os.environ.get(RANK_VARIABLE, ""))


def own_config() -> RankConfig | None:
    """The same, unless another launcher below that rank has given this process other numbers."""
    config = inherited_config()
    seen = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")]
    return (
        config if config and seen == [str(config.rank), str(config.size), config.run_id] else None
    )


@dataclass(frozen=True)
class KeepConfig:
    """In `ADJOURN_KEEP`."""

    every: int | None = None
    folder: str = ""  # an absolute path


def keep_config() -> KeepConfig | None:
    """None without `--keep`."""
    return codec.decode(KeepConfig, os.environ.get(KEEP_VARIABLE, ""))


@dataclass(frozen=True)
class Caller:
    """One of the user's frames on a rank's way to `adjourn.standby()`."""

    file: str
    checksum: int | None
    first_line: int  # of the function
    line: int


@dataclass(frozen=True)
class StandbyConfig:
    """In `ADJOURN_STANDBY`."""

    key: str
    signals: tuple[int, ...]  # those that stop a job
    route: tuple[Caller, ...] = ()
    late: tuple[str, ...] = ()  # the variables that may change until its turn
    avoided: tuple[str, ...] = ()  # the paths and addresses before whose use it pauses
    consoles: tuple[int, ...] = ()  # the descriptors to which the keeper moved stdout and stderr
