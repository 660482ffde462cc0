"""The events by which a guard tells `keep()` of a failure and of closing.

`keep()` sets `listener`, so this folder needs to know nothing else of it. Each event is delivered
on the thread that sends it. An error in the listener is only a warning, since the closing must go
on. This module imports no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from adjourn._model.cause import Cause
from adjourn._os import threads


@dataclass(frozen=True)
class RankEnding:
    """Says that the rank has failed or was asked to stop, and no collective blocks it any more."""

    guard: object  # the one that is closing, or None at the end of the program
    cause: Cause | None = None
    error: BaseException | None = None
    may_call_device: bool = True
    grant: Callable[[float], object] = lambda seconds: None  # moves the guard's deadline


class GuardListener(Protocol):
    """What `keep()` implements to receive the events."""

    def on_cause(self, cause: Cause) -> None:
        """Called on any thread, before the cause is raised or a group is aborted.

        It may take a hold.
        """

    def on_signal(self, number: int) -> None:
        """Called in a guard's signal handler, before that raises. It may take a hold."""

    def on_closing(self, guard: object) -> None:
        """Called as a guard begins to close, or with None as the script ends.

        The listener must end its holds.
        """

    def on_ending(self, ending: RankEnding) -> None:
        """Called when it is time to save the state, after a failure or a request to stop."""


listener: GuardListener | None = None


def cause_known(cause: Cause | None) -> None:
    if cause:
        _tell(lambda current: current.on_cause(cause))


def signalled(number: int) -> None:
    _tell(lambda current: current.on_signal(number))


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
