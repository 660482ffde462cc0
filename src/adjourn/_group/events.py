"""What the guard tells `keep()`, which it knows nothing else of. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from adjourn._model.cause import Cause
from adjourn._os import threads


@dataclass(frozen=True)
class RankEnding:
    """The rank has failed or was asked to stop, and no collective blocks it any longer."""

    guard: object  # that is closing, or None at the end of the program
    cause: Cause | None = None
    error: BaseException | None = None
    may_call_device: bool = True
    grant: Callable[[float], object] = lambda seconds: None  # moves the guard's deadline


class GuardListener(Protocol):
    def on_cause(self, cause: Cause) -> None:
        """On any thread, before the cause is raised or a group is aborted. It may take a hold."""

    def on_closing(self, guard: object) -> None:
        """Every hold must end."""

    def on_ending(self, ending: RankEnding) -> None: ...


listener: GuardListener | None = None


def cause_known(cause: Cause | None) -> None:
    if cause:
        _tell(lambda current: current.on_cause(cause))


def closing(guard: object) -> None:
    _tell(lambda current: current.on_closing(guard))


def ending(facts: RankEnding) -> None:
    _tell(lambda current: current.on_ending(facts))


def _tell(event: Callable[[GuardListener], None]) -> None:
    if current := listener:
        try:
            event(current)
        except Exception as error:
            threads.warn("keep()", "this rank's state may be lost")(error)
