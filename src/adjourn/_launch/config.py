"""What the user asked the launcher for."""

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
        return self.specs not in (None, "default")


@dataclass(frozen=True)
class Reporting:
    events: str | None = None  # an absolute path
    metrics: str | None = None
    handler: str | None = None  # of torch elastic's events
    on_failure: str | None = None


@dataclass(frozen=True)
class Rendezvous:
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
    program: Program
    processes: int | str = 1  # or the kind of device to count
    rendezvous: Rendezvous = Rendezvous()
    logs: LogOptions = LogOptions()
    max_restarts: int = 0
    role: str = "default"
    signals: tuple[int, ...] = ()
    shutdown_timeout: float | None = None  # None, in both, lets a save take longer
    close_timeout: float | None = None
    hang_timeout: float | None = None
    progress_timeout: float | None = None
    health_check: str | None = None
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
        node = self.rendezvous.node_timeout if self.rendezvous.max_nodes > 1 else 0.0
        is_user_set = self.close_timeout is not None
        return Timeouts(self.close_timeout or Timeouts.close, self.hang_timeout, node, is_user_set)
