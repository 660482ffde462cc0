"""Following one rank's training steps: its notes, its commits, and whether its state is whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from adjourn._group.signals import async_raise
from adjourn._keep import notes, pickling, trees
from adjourn._keep.backward import Backward
from adjourn._keep.entries import BACKWARD, COMMIT, Entry, Refused
from adjourn._keep.large import Large
from adjourn._keep.notes import Notes
from adjourn._keep.update import Update
from adjourn._keep.writer import Writer
from adjourn._model.cause import AdjournError
from adjourn._os import threads
from adjourn._os.errors import is_from_signal_handler

_FINGERPRINT_STEPS = 64


class Steps:
    def __init__(
        self,
        large: Large,
        small: Notes,
        backward: Backward,
        writer: Writer,
        warn: Callable[[str], None],
        start: Entry,
        run: int,
        every: int | None,
    ) -> None:
        """`start` describes the state now, which an earlier run may have committed."""
        self._large, self._notes, self.backward, self._writer = large, small, backward, writer
        self._warn, self._run, self._every = warn, run, every
        self.update = Update(large.devices)
        self.committed, self._first_step = start, start.step
        self._versions = large.versions()
        self._sample: list[Any] = []
        self._has_state = False  # that is worth saving
        self._sees_updates, self._has_seen_optimizer = True, False
        self._spoiled_by = ""
        self.is_off = False

    def begin(self, restored_note: bytes | None, takes_snapshot: bool) -> None:
        """After a restore, what a lost node held is written and sent again."""
        with self._never_failing():
            self._writer.open()
            if restored_note:
                self._has_state, self._sample = True, self._large.sample()
                self._writer.pin(self.committed, restored_note)
            if restored_note and takes_snapshot:
                self._writer.snapshot(self.committed)
                self._writer.wait_for_mirror()

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, AdjournError) or is_from_signal_handler(error):
                raise
            self.is_off = True
            is_expected = isinstance(error, Refused | OSError)
            reason = str(error) if is_expected else threads.describe("keep()", error)
            self._warn(f"the state is no longer kept, and training goes on: {reason}")

    def _next(self, kind: str) -> Entry:
        return self.committed._replace(kind=kind, run=self._run, step=self.committed.step + 1)

    def _note_order(self) -> None:
        if self.backward.order and notes.ORDER not in self._notes.constants:
            self._notes.constants[notes.ORDER] = pickling.dumps(self.backward.order)

    @async_raise.protected
    def on_last_gradient(self) -> None:
        if self.is_off:
            return
        with self._never_failing():
            self._note_order()
            data = self._notes.make(self._warn)
            self.update.raise_if_aborted()
            self._writer.note(self._next(BACKWARD), data)

    def on_update(self) -> None:
        if self.backward.has_failed():
            self._spoiled_by = "an update has followed a backward that had failed"
        if self._has_state and self._versions != self._large.versions():
            self._warn(
                "parameters change between commit() and the next optimizer.step(), and a failure "
                "there loses steps. Call commit() after the last change."
            )

    @async_raise.protected
    def commit(self) -> None:
        update = self.update
        if self.is_off:
            self._advance(self._next(COMMIT))
            return update.release()
        had_collectives = update.has_had_collectives()
        if had_collectives or not update.is_open:
            update.wait_for_gradients()
        if had_collectives and not self._every:
            self._warn(
                "a collective runs between optimizer.step() and commit(), and a failure there "
                "loses all steps. Log after commit(), or pass every=N."
            )
        try:
            update.protect()
            entry, data = self._next(COMMIT), b""
            if not self._spoiled_by:
                with self._never_failing():
                    entry, data = self._write_note(entry)
            self._advance(entry)
            if data and self._every:
                with self._never_failing():
                    self._snapshot(entry, data, self._every)
        finally:
            update.release()

    def _write_note(self, entry: Entry) -> tuple[Entry, bytes]:
        self._writer.wait_for_mirror()
        count = entry.step - self._first_step
        if entry.size > 1 and (count & (count - 1) == 0 or count % _FINGERPRINT_STEPS == 0):
            entry = entry._replace(checked_at=entry.step, fingerprint=self._large.fingerprint())
        is_accumulating = self.backward.has_run and not self.update.is_open
        is_accumulating &= not self._notes.has_scaler and self._versions == self._large.versions()
        self._note_order()
        self._sample = self._large.sample()
        data = self._notes.make(self._warn, "commit() came before an update" * is_accumulating)
        self.update.raise_if_aborted()
        self._writer.note(entry, data)
        return entry, data

    def _advance(self, entry: Entry) -> None:
        update, versions = self.update, self._large.versions()
        self._has_seen_optimizer |= update.is_open
        was_skipped = self.backward.has_run and self._has_seen_optimizer
        self._sees_updates = update.is_open or was_skipped or versions != self._versions
        self.backward.end_step()
        with update.lock:
            self.committed, self._versions, self._has_state = entry, versions, True
            update.is_open = False

    def _snapshot(self, entry: Entry, data: bytes, every: int) -> None:
        if entry.step % every == 0:
            self._writer.pin(entry, data)
            self._writer.snapshot(entry)
            if every == 1:  # a peer's next commit overwrites the snapshot before this one
                self._writer.wait_for_mirror()

    def why_unfit(self) -> str | None:
        """Why the parameters may not be those of the last commit. Empty if nobody need be told."""
        if self.is_off or not self._has_state or self.update.is_open:
            return ""
        if not self._sees_updates:
            return "its updates cannot be seen. Pass the optimizer to keep(), or every=N"
        if self._spoiled_by:
            return self._spoiled_by
        is_same = self._versions == self._large.versions()
        if not (is_same and trees.equal(self._sample, self._large.sample())):
            return "its parameters have changed since commit()"
        return None

    def close(self) -> None:
        self.backward.close()
        self._writer.close()
        self.update.close()
