"""What the user asked the launcher for, as frozen records.

`adjourn run` builds a `Job` from its flags, and the launcher behind `spawn()` builds its own.
`run_command` is for the commands that start `adjourn run` in another process.
"""

import sys
from dataclasses import dataclass, field

from adjourn._control.variables import KeepConfig
from adjourn._model.program import Program
from adjourn._model.restarts import RestartPolicy
from adjourn._model.timeouts import Timeouts

# `python -m adjourn` would put the working directory on `sys.path`, where a user's `signal.py`
# would hide the real module. The entry is replaced and not removed, because the launcher itself
# removes the first entry before it forks ranks.
_MAIN = (
    "import sys; sys.path[0] = sys.path[0] or '/dev/null'; "
    "from adjourn._cli import main; sys.exit(main())"
)


def run_command(arguments: list[str]) -> list[str]:
    """Returns the command line that starts `adjourn run` in a new process of this interpreter."""
    return [sys.executable, "-c", _MAIN, "run", *arguments]


@dataclass(frozen=True)
class LogOptions:
    """Where the ranks' output goes: torchrun's `--log-dir`, `--redirects`, `--tee` and the like."""

    folder: str | None = None
    redirects: str = "0"
    tee: str = "0"
    shown_ranks: frozenset[int] | None = None
    specs: str | None = None
    prefix: str | None = None
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()

    @property
    def has_plug_in(self) -> bool:
        """True if `--logs-specs` names a layout other than torchrun's default."""
        return self.specs not in (None, "default")


@dataclass(frozen=True)
class Reporting:
    """Where the job's events go, apart from the console. See `reporting.py`."""

    events: str | None = None  # an absolute path
    metrics: str | None = None
    handler: str | None = None  # the name of one of torch elastic's event handlers
    on_failure: str | None = None


@dataclass(frozen=True)
class Rendezvous:
    """Where and how the nodes of a job meet. The defaults describe a job on one machine."""

    backend: str = "static"
    host: str | None = None
    port: int = 0  # 0: any that is free
    run_id: str = "none"
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int = 0
    local_addr: str | None = None
    endpoint: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    node_timeout: float = 20.0


@dataclass(frozen=True)
class Job:
    """All settings of one launcher. Most fields are named after their flag of `adjourn run`."""

    program: Program
    processes: int | str = 1  # per node, or the kind of device to count, such as "gpu"
    rendezvous: Rendezvous = Rendezvous()
    logs: LogOptions = LogOptions()
    max_restarts: int = 0
    role: str = "default"
    signals: tuple[int, ...] = ()
    shutdown_timeout: float | None = None  # here and below, None lets a save take longer
    close_timeout: float | None = None
    hang_timeout: float | None = None
    progress_timeout: float | None = None
    health_check: str | None = None
    ports: tuple[int, ...] = ()  # the first and the last; if empty, any free port will do
    report: str | None = None
    reporting: Reporting = Reporting()
    restart_policy: RestartPolicy = field(default_factory=RestartPolicy)
    cold: bool = False  # no standbys
    fork_server: bool = False
    keep_children: bool = False
    keep: KeepConfig | None = None
    virtual_local_rank: bool = False
    numa_binding: str | None = None
    for_caller: bool = False  # spawn(): the cause is raised rather than printed

    @property
    def timeouts(self) -> Timeouts:
        """The job's timeouts, with defaults filled in. A job on one node has no node timeout."""
        node = self.rendezvous.node_timeout if self.rendezvous.max_nodes > 1 else 0.0
        is_user_set = self.close_timeout is not None
        return Timeouts(self.close_timeout or Timeouts.close, self.hang_timeout, node, is_user_set)
