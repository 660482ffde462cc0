"""Runs `keep()` for a framework's training loop, on behalf of the two adapters.

Those are `lightning.py` and `transformers.py`, at the top of the package. Under `--keep`,
`_launch/script/import_hooks.py` hands them each trainer. An adapter names the objects to keep, and
calls `Adapter.commit` after each step. After a restart it puts its framework's loop at the kept
place itself, and calls `Adapter.arrive` there. This runs in a rank's main thread.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from adjourn._control.messages import TrainerFound
from adjourn._group import events, exceptions, launcher_client
from adjourn._keep import active, context, folder, restore, serialize, trackers
from adjourn._keep.active import ActiveState
from adjourn._keep.api import checked_options
from adjourn._keep.catalog import FOLDER, Located, Refused
from adjourn._keep.context import RankContext
from adjourn._keep.script import Owner, Script
from adjourn._keep.serialize import Note
from adjourn._keep.start import Options
from adjourn._keep.stateful import Stateful
from adjourn._keep.training import Training
from adjourn._model.cause import AdjournError
from adjourn._model.log_entries import Notice
from adjourn._os import console, threads
from adjourn._os.errors import is_from_signal_handler
from adjourn._torch import contract

_ROWS = "rows"


@dataclass(frozen=True)
class TrainerOptions:
    """The options with which the script, or `--keep`, has asked for a trainer to be kept."""

    every: int | None = None
    folder: str | os.PathLike[str] | None = None
    is_flag: bool = False  # `--keep` has asked, and not the script


class OtherStateRestored(Exception):
    """The state that can be restored is not the one that `peek` has shown. Nothing has begun."""

    def __init__(self, place: Any) -> None:
        super().__init__()
        self.place = place


def obstacle(world_size: int, request: TrainerOptions) -> str:
    """Returns why a trainer of so many ranks cannot be kept in any framework, or an empty text."""
    size = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE") or 1
    if world_size != int(size):
        return f"the trainer uses {world_size} of the job's {size} ranks"
    if Adapter.running is not None:
        return "it runs inside another training"
    if lack := contract.obstacle(contract.KEEP):
        return lack
    if not request.is_flag:
        return ""
    if isinstance(events.listener, ActiveState) and not events.listener.attributes:
        return "the script calls keep() itself"
    return "" if RankContext().launcher else "its process is not a rank of `adjourn run`"


def decline(reason: str, request: TrainerOptions) -> None:
    """Says that a trainer is not kept. Raises if the script has asked, but not under `--keep`."""
    if not request.is_flag:
        raise AdjournError(f"This trainer's state cannot be kept, since {reason}.")
    text = f"--keep: this trainer's state is not kept, since {reason}. Training goes on."
    if (launcher := launcher_client.find()) and launcher.is_accepted():
        launcher.send(TrainerFound(is_declined=True))
        launcher.send(Notice(text, once=True))
    elif os.environ.get("LOCAL_RANK", "0") == "0":
        console.say(text)


class Adapter:
    """Keeps the state of one training of a framework's trainer."""

    running: object = None  # the trainer that trains now

    def __init__(self, request: TrainerOptions, step: int, device: Any) -> None:
        """`step` is that of the script's own checkpoint."""
        every, path = checked_options(request.every, request.folder)
        self._options, self._request = Options({}, {}, step, every, path), request
        # Under the flag, the script's `except Exception` must not catch a peer's failure.
        exceptions.has_used_library |= not request.is_flag
        trackers.adopt(path)
        self._job, self._caller = RankContext(), Script()
        if request.is_flag and self._job.launcher and not self._job.launcher.runs_script:
            self._caller.process = trackers.process_name()
        self._gather = functools.partial(context.gather, device=device)
        self._training: Training | None = None
        self._state: ActiveState | None = None
        self._extract: Callable[[Note | None], Any] | None = None  # from `peek`
        self._expected: Any = None  # true once a kept state is in use
        self.rows = trackers.Rows(step)
        self.say = self._job.say_once
        self.is_stopping = self._job.is_stopping

    @property
    def is_on(self) -> bool:
        return bool(self._state and self._state.started)

    @property
    def step(self) -> int:
        return self._state.step if self._state else self._options.step

    @contextlib.contextmanager
    def during_training(self, trainer: object) -> Iterator[None]:
        """Marks the trainer as running, and then copies the trackers' record to the folder."""
        Adapter.running = trainer
        try:
            yield
        finally:
            Adapter.running = None
            if self._state:
                trackers.copy_to(self._options.folder)

    def peek(self, settings: object, extract: Callable[[Note | None], Any]) -> Any:
        """Returns the JSON value that `extract` makes of the kept note, or None without one.

        This is a collective, for a framework that must know its place before it has built the
        model. `start` later raises `OtherStateRestored` if the state that it can restore has
        another value.
        """
        job = self._job
        self._training = own = active.begin_training(
            self._options, settings, self._caller, self._gather, job
        )
        share = own.claim.inventory() if job.rank == 0 else {}
        share |= restore.memory_inventory(own.memory) if own.is_leader else {}
        inventory = restore.whole_inventory(self._gather(share))
        found, answer = restore.likely_note(inventory, job.size, self._options.step), None
        if found and job.rank == (0 if found.leader == FOLDER else found.leader):
            with contextlib.suppress(Refused, OSError, KeyError):  # the restore will say why
                answer = extract(_read(found, own))
        self._expected = next(filter(None, self._gather(answer)), None)
        self._extract = extract
        return self._expected

    def _check(self, note: Note | None) -> None:
        """Raises Elsewhere if the restored note is not the one that `peek` has shown."""
        expected = self._expected
        self._expected = self._extract(note) if self._extract else note is not None
        if self._extract and self._expected != expected:
            raise OtherStateRestored(self._expected)

    def start(self, objects: dict[str, Any], owners: dict[str, Owner]) -> bool:
        """Starts keeping, and returns whether a state was restored. This is a collective.

        The attributes of the `owners` are kept too. Under `--keep`, an unexpected error only turns
        keeping off, unless a kept state is in use already.
        """
        objects = {name: each for name, each in objects.items() if each is not None}
        objects[_ROWS] = Stateful(self.rows.get, self.rows.set, is_shared=True)
        self._caller.owners = owners
        options = replace(self._options, objects=objects, check_note=self._check)
        try:
            self._state = state = ActiveState(options, self._caller, self._training)
        except contract.MissingName as error:
            if self._expected:  # the loop is at the kept place already
                raise
            self.give_up(error.reason)
            return False
        except Exception as error:
            is_meant = isinstance(
                error, OtherStateRestored | AdjournError
            ) or is_from_signal_handler(error)
            # A state that was kept may be partly loaded, and the loop at its place.
            if is_meant or self._expected or not self._request.is_flag:
                raise
            self._job.raise_if_failed()
            self.give_up(f"of an {threads.describe('keep()', error)}")
            return False
        trackers.copy_to(options.folder)
        assert state.started
        self.rows.step, self.rows.is_muted = state.step, bool(state.started.arrive)
        return bool(state.started.arrive)

    def give_up(self, reason: str) -> None:
        """Ends the state and declines the trainer. Call it only before the first commit."""
        if self._state:
            self._state.close()
        decline(reason, self._request)

    def arrive(self) -> None:
        """Sets the restored state again at the kept place, over what the framework's hooks did."""
        assert self._state and self._state.started and self._state.started.arrive
        self._state.started.arrive()
        self.rows.is_muted = False

    def commit(self) -> None:
        if self._state and self._state.attributes and self.is_on:
            self._state.attributes.follow_large()
            self.rows.begin_step(self._state.step + 1)
            self._state.commit()

    def turn(self) -> None:
        """Marks a place after the commit. A restart goes on there if all ranks have reached it."""
        if self._state and (started := self._state.started):
            with self.rows.in_note():
                started.saver.steps.on_turn()

    def finish(self) -> None:
        """Saves and ends the state after the last step, so that the script can free the model.

        Without a launcher no memory outlives this process, so the state goes on being kept for a
        failure.
        """
        if self._state and self.is_on and self._job.launcher and not self._job.is_stopping():
            self._state.finish(may_fail_yet=True)
            self._caller.owners = {}


def _read(found: Located, own: Training) -> Note:
    """Reads a note from this rank's memory or from the folder."""
    if found.leader != FOLDER:
        return serialize.loads(own.memory.read(found.entry))
    file = folder.File(folder.path_for(own.claim.directory, found.entry))
    return serialize.loads(file.read(folder.NOTE))
