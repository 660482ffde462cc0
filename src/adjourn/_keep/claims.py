"""Claims a training's directory in `folder=`, and lets a restart do without it during an outage.

This runs in each rank, inside `keep()`. `ownership.py` has the rules for whose a folder is, and
this module applies them with a time limit. What the job's claim has found is also recorded in
memory. A restart that cannot reach the folder goes by that record, as long as the state that it
needs is in memory too.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from adjourn._keep import folder, folder_saves, ownership, restore
from adjourn._keep.catalog import CLAIM, Header
from adjourn._keep.context import RankContext
from adjourn._keep.slots import Memory
from adjourn._model.cause import AdjournError
from adjourn._model.timeouts import FOLDER_STALL_SECONDS
from adjourn._os.errors import is_from_signal_handler, reason_of

T = TypeVar("T")

_RESTART_SECONDS = 10.0  # for an answer, if the state may be in memory


@dataclass
class Claim:
    """What this training knows of its directory. Without `folder=`, all fields are empty."""

    folder: str = ""
    directory: str = ""
    first_run: int = 0  # the states from before it are another experiment's
    had_state: bool = False  # it held a state when this job began
    has_gone_on: bool = False  # an earlier attempt or job had finished this training
    is_known: bool = False  # an earlier attempt has recorded its claim in memory
    outage: str = ""  # why the folder cannot be used now
    record: ownership.OwnerRecord | None = None  # only rank 0 has it

    def _reach(self, work: Callable[[folder_saves.Progress], T]) -> T | None:
        """Returns the result of `work`, which uses the folder, or None during an outage.

        It sets `outage` if the file system fails or does not answer.
        """
        seconds = _RESTART_SECONDS if self.is_known else 2 * FOLDER_STALL_SECONDS
        try:
            return None if self.outage else folder_saves.watched(work, lambda: seconds)
        except OSError as error:
            if is_from_signal_handler(error):
                raise
            self.outage = reason_of(error)
            return None

    def inventory(self) -> dict[str, Any]:
        """Returns the folder's part of the inventory, or the outage. Rank 0 calls this."""
        if not self.directory:
            return {}
        found = self._reach(
            lambda tick: restore.folder_inventory(self.directory, self.first_run, tick)
        )
        return found or {"outage": self.outage}

    def go_on_despite(self, outage: str, is_restored: bool, job: RankContext) -> None:
        """Warns of an outage, or raises if the job would go on without the folder's state."""
        if outage and self.had_state and not is_restored:
            raise AdjournError(
                f"keep() cannot read its state in {self.directory}: {outage}. Start the job again "
                "once that folder is back."
            )
        if outage and job.rank == 0:
            job.warn(
                f"{self.folder} cannot be used now ({outage}). Training goes on, and the state is "
                "written there once it is back."
            )

    def confirm(self, job: RankContext) -> None:
        """Writes the owner's record on rank 0 and shares the lock, once `keep()` has succeeded."""

        def write(progress: folder_saves.Progress) -> None:
            assert self.record
            ownership.write(self.directory, self.record)
            ownership.hold(self.folder)

        if self.record and not self.outage:
            self._reach(write)
            self.go_on_despite(self.outage, True, job)

    def record_gone_on(self) -> None:
        """Records in the folder that the script has left this training for its next.

        A later job that runs this training again must not overwrite the next one's files.
        """
        if self.record:
            record, self.outage = replace(self.record, has_gone_on=True), ""
            self._reach(lambda progress: ownership.write(self.directory, record))


def make(
    path: str,
    wanted: ownership.OwnerRecord,
    has_statements: Callable[[list[str]], bool],
    memory: Memory,
    gather: Callable[[Any], list[Any]],
    job: RankContext,
) -> Claim:
    """Returns this training's claim, or raises on all ranks if the folder cannot be had.

    This is a collective. Every rank checks that it can write there, and rank 0 makes the claim.
    """
    notes = gather([memory.read(each).decode() for each in memory.held(CLAIM, 0)])
    known = next((json.loads(text) for texts in notes for text in texts), None)
    claim, found, problem = Claim(path, is_known=bool(known)), None, ""

    def work(progress: folder_saves.Progress) -> list[Any] | None:
        folder.prepare(path)
        if job.rank:
            return None
        directory, claim.record, notice = ownership.claim(path, wanted, has_statements)
        if notice:
            job.say_once(notice)
        has_state = ownership.has_state(directory, claim.record)
        return [directory, claim.record.first_run, has_state, claim.record.has_gone_on]

    try:
        found = claim._reach(work)
    except AdjournError as error:
        problem = str(error)
    if claim.outage and not known:
        problem = f"keep() cannot write in {path}: {claim.outage}. Give another folder=."
    founds, problems, outages = zip(*gather([found, problem, claim.outage]), strict=True)
    if problem := next(filter(None, problems), ""):
        raise AdjournError(problem)
    facts: Any = founds[0] or known
    claim.directory, claim.first_run, claim.had_state, claim.has_gone_on = facts
    claim.outage = next(filter(None, outages), "")
    memory.put(Header(CLAIM, 0, job.size, 0, 0), json.dumps(facts).encode())
    return claim
