"""Defines what `adjourn check` reports: findings, problems with files, and each rule's advice."""

from dataclasses import dataclass
from pathlib import Path

ADVICE = {
    "ADJ001": "Call destroy_process_group() on every rank after the work, "
    "or use `with adjourn.process_group():`.",
    "ADJ002": "Destroy it on every rank that opened it.",
    "ADJ003": "Move the call to the end of the `try` body, or use `with adjourn.process_group():`.",
    "ADJ004": "Move the call to a close() method that every rank calls.",
    "ADJ005": "Make the call on every rank, and keep only the local work under the condition.",
    "ADJ006": "Move the call before the destroy, or keep its result from earlier.",
    "ADJ007": "Put state.resume() outermost in the head of every loop around commit().",
}
_AT_AN_EXIT = "Let all ranks leave together, or make the call before any of them leaves."


class CheckError(Exception):
    """The whole check cannot be carried out. The text names the cause and the next step."""


@dataclass(frozen=True, order=True)
class Problem:
    """An error that kept one file or folder from being checked or fixed."""

    path: Path
    line: int
    column: int
    message: str


class Unreadable(Exception):
    """One file cannot be checked or written. The others still can."""

    def __init__(self, reason: str, line: int = 1, column: int = 1) -> None:
        super().__init__(reason)
        self._line, self._column = line, column

    def at(self, path: Path) -> Problem:
        """Returns this error as a `Problem` of the file at `path`."""
        return Problem(path, self._line, self._column, str(self))


@dataclass(frozen=True, order=True)
class Insertion:
    """Text to add at an offset into a file's decoded text."""

    offset: int
    text: str


@dataclass(frozen=True, order=True)
class Finding:
    """One mistake in the user's code, with its safe fix if there is one."""

    path: Path
    cell: int  # 0 outside notebooks
    line: int
    column: int
    code: str
    message: str
    fix: tuple[Insertion, ...] = ()
    is_at_an_exit: bool = False

    @property
    def advice(self) -> str:
        return _AT_AN_EXIT if self.is_at_an_exit else ADVICE[self.code]
