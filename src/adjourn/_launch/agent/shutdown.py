"""A request to stop, from a signal to any launcher or rank, and its way to this machine's ranks."""

from collections.abc import Iterable
from dataclasses import replace

from adjourn._launch.agent.failures import FailurePrinter
from adjourn._launch.agent.ranks import Rank, Ranks
from adjourn._model import cause as causes
from adjourn._model.cause import Cause
from adjourn._model.log_entries import LauncherSignal, StopRequest
from adjourn._model.rank_status import RankStatus


class Shutdown:
    def __init__(self, ranks: Ranks, printer: FailurePrinter, seconds: float | None) -> None:
        self._ranks, self._printer, self._seconds = ranks, printer, seconds
        self.number: int | None = None  # of the signal, once this launcher acts on it
        self.came_first = True  # before any failure
        self._agreed: Cause | None = None
        self._under_way = False

    @property
    def cause(self) -> Cause | None:
        """What all launchers have read, or our own signal if the store never heard of it."""
        return self._agreed or (causes.interrupted(self.number) if self.number else None)

    def on_entry(self, entry: StopRequest | LauncherSignal, before_outcome: bool) -> None:
        if self._agreed:
            return
        self.came_first = before_outcome
        if isinstance(entry, LauncherSignal):
            cause = causes.interrupted(entry.signal)
            self._agreed = replace(cause, message=entry.reason or cause.message)
            return
        self._agreed = causes.interrupted(entry.signal, entry.rank)
        if self.number is None:
            self._printer.say(f"{self._agreed.headline}; the ranks will stop together")

    def explains(self, cause: Cause) -> bool:
        return bool(self.cause) and (cause.kind in ("interrupt", "exit") or cause.status > 128)

    def go_ahead(self, statuses: list[RankStatus]) -> None:
        """The ranks are left alone until we have seen where the signal found them."""
        assert self.cause
        self._printer.print_signal(self.cause, statuses)
        self._under_way = True
        self.pass_on(self._ranks)

    def pass_on(self, ranks: Iterable[Rank], number: int | None = None) -> None:
        if self._under_way and (number := number or self.number):
            for rank in ranks:
                rank.stop(number, self._seconds)
