"""What a launcher carries from one attempt to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field

from adjourn._launch.agent.kept_state import KeptState
from adjourn._launch.reporting import EventLog
from adjourn._model.restarts import Signature


@dataclass(frozen=True)
class AcrossAttempts:
    log: EventLog
    kept: KeptState = field(default_factory=KeptState)
    spares: Callable[[], list[str]] = list  # their hosts
    printed: set[Signature] = field(default_factory=set)  # what is shown in full only once
    stragglers: set[tuple[int, str]] = field(default_factory=set)  # each rank with its host
