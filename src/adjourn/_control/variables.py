"""What a process of a job is told in its environment, and where it finds the launcher.

The launcher sets these variables, with the records below as JSON, and ranks and standbys read them.
Any process that a rank starts inherits them too.
"""

import os
import signal
from dataclasses import dataclass

from adjourn._model import codec
from adjourn._model.timeouts import Timeouts

JOB_VARIABLE = "ADJOURN_JOB"  # the job's folder
RANK_VARIABLE = "ADJOURN_RANK"
STANDBY_VARIABLE = "ADJOURN_STANDBY"
KEEP_VARIABLE = "ADJOURN_KEEP"
INTERFACE_VARIABLE = "ADJOURN_SOCKET_IFNAME"  # the user's choice, for kept state between nodes
SECRET_VARIABLE = "ADJOURN_SECRET"  # the user's, for a job on several nodes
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
# Makes a rank write its stack, even if it is stuck with the GIL. None without real-time signals.
STACK_SIGNAL: int | None = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else None


def unguarded_marker_path(folder: str) -> str:
    """Returns the path of a marker: a process below a rank has opened a group without a guard.

    It tells the launcher that adjourn is installed there, so that it does not ask the user for
    that.
    """
    return os.path.join(folder, "loaded")


def saving_path(folder: str) -> str:
    """Returns the path of a file that makes the keeper wait for saves if the launcher is killed.

    Ranks lock it while they hold a state that they would save then.
    """
    return os.path.join(folder, "saving")


def socket_path(folder: str) -> str:
    return os.path.join(folder, "control")


@dataclass(frozen=True)
class RankConfig:
    """What a rank is told of itself and of its attempt, in `ADJOURN_RANK`."""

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
    shutdown_timeout: float | None = None  # if the user has set it
    ports: tuple[int, ...] = ()  # the first and the last of `--ports`


def inherited_config() -> RankConfig | None:
    """Returns the config of the rank that this process is, or descends from."""
    return codec.decode(RankConfig, os.environ.get(RANK_VARIABLE, ""))


def own_config() -> RankConfig | None:
    """Returns that config, unless another launcher below the rank has given us other numbers."""
    config = inherited_config()
    seen = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")]
    return (
        config if config and seen == [str(config.rank), str(config.size), config.run_id] else None
    )


@dataclass(frozen=True)
class KeepConfig:
    """The settings of `--keep`, in `ADJOURN_KEEP`."""

    every: int | None = None
    folder: str = ""  # an absolute path


def keep_config() -> KeepConfig | None:
    """Returns the settings of `--keep`, or None without that flag."""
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
    """What a standby is told of how far it may run, in `ADJOURN_STANDBY`."""

    key: str
    signals: tuple[int, ...]  # those that stop a job
    route: tuple[Caller, ...] = ()
    late: tuple[str, ...] = ()  # the variables that may change until its turn
    avoided: tuple[str, ...] = ()  # the paths and addresses before whose use it pauses
    consoles: tuple[int, ...] = ()  # the descriptors to which the keeper moved stdout and stderr
