"""Defines what the drill tells the ranks, and the records that they write for it.

The `adjourn drill` command and its ranks both use this, so it imports no torch. Each rank appends
lines of JSON to a file of its own for each life. `done` always counts the steps that were complete
before the thing that is recorded, so it is also the number of the step under way.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from adjourn._model import codec

FORWARD, BACKWARD = "a kill in forward", "a kill in backward"
BEFORE_UPDATE, AFTER_UPDATE = "a kill before the update", "a kill after the update"
EVALUATION, SAVE = "a kill in an evaluation", "a kill in a save"
EXCEPTION, PREEMPTION = "an exception", "a pre-emption"

# The facts of an update, in the words that the user reads.
WEIGHTS, STATE = "the weights", "the optimizer's state"
RATE, SETTINGS = "the learning rate", "the optimizer's settings"
SCALE, BUFFERS = "the loss scaler", "the model's buffers"
BATCH, GRADIENTS = "the batch", "the gradients"
DRAWS = "the random numbers"  # that the model draws, as for dropout
SCHEDULE, KEPT_STEP = "the scheduler's count", "the step of keep()"
TORCH, PYTHON, NUMPY = "torch's generator", "Python's `random`", "NumPy's generator"


@dataclass(frozen=True)
class Fault:
    """One fault of the drill's plan."""

    kind: str
    done: int  # it strikes at the first such moment once this many steps are complete
    rank: int
    needs_tensors: bool = False  # only a save whose tensors we have seen will do
    is_at_once: bool = False  # it shares its step with the fault before, so no update comes first


@dataclass(frozen=True)
class DrillConfig:
    """The drill's instructions to its ranks, which they get in the variable `ADJOURN_DRILL`."""

    folder: str  # where the ranks write their records
    steps: int | None = None  # after which the ranks stand still, until the drill kills them
    faults: tuple[Fault, ...] = ()
    start: int = 0  # how many launchers have come before this one
    standby_seconds: float = 0.0  # for which a fault may wait until the standbys are ready
    snapshot_steps: int = 0  # between the snapshots of `keep()`, in place of its 1% of the time


@dataclass(frozen=True)
class DrillRecord(codec.Message):
    """The fields that all records have.

    `life` is the number of the launcher's start, of its attempt, and of the retry in that.
    """

    life: tuple[int, ...]
    rank: int
    time: float  # on the machine's monotonic clock
    done: int | None  # None before the life's first update, which tells where it has resumed


@dataclass(frozen=True)
class Update(DrillRecord):
    """One call of an optimizer's `step()`. Each optimizer counts its own."""

    done: int
    optimizer: str  # its class and shapes, then `#` and a number
    before: dict[str, str]  # the facts
    after: dict[str, str]  # the weights and the optimizer's state
    gradient_size: float | None = None  # None unless it is finite
    has_backward: bool = False
    has_ddp: bool = False
    has_plateau: bool = False  # a scheduler that reads a metric
    is_kept: bool = False
    # The seconds since the update before that went into these:
    probing: float = 0.0
    keeping: float = 0.0
    snapshot: float = 0.0


@dataclass(frozen=True)
class Evaluation(DrillRecord):
    """A call of a model without gradients, with digests of its inputs and of its result."""

    given: str
    result: str


@dataclass(frozen=True)
class Save(DrillRecord):
    """A checkpoint that the script has written, or renamed."""

    path: str
    parts: dict[str, str]  # by the checkpoint's top keys; empty if we cannot see into it
    renamed_from: str = ""


@dataclass(frozen=True)
class Strike(DrillRecord):
    """Says that the next fault of the plan is being made."""

    step_began: float  # after the last update, and any wait for the standbys


@dataclass(frozen=True)
class Unseen(DrillRecord):
    """Says that the job trains without any `torch.optim` optimizer that the drill can see."""


def append(folder: str, record: DrillRecord) -> None:
    name = ".".join(map(str, [*record.life, record.rank]))
    with open(os.path.join(folder, f"{name}.jsonl"), "a") as file:
        file.write(codec.encode_message(record) + "\n")


class Reader:
    """Reads the records in a folder whose files are still growing."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._offsets: dict[Path, int] = {}
        self._records: list[DrillRecord] = []

    def read(self) -> list[DrillRecord]:
        """Returns all records that are complete so far, oldest first."""
        for path in self._folder.glob("*.jsonl"):
            with open(path, "rb") as file:
                offset = file.seek(self._offsets.get(path, 0))
                data = file.read()
            self._offsets[path] = offset + data.rfind(b"\n") + 1
            for line in data.split(b"\n")[:-1]:
                kinds = Update | Evaluation | Save | Strike | Unseen
                if isinstance(record := codec.decode_message(kinds, line, len(line)), DrillRecord):
                    self._records.append(record)
        self._records.sort(key=lambda each: each.time)
        return self._records.copy()


def locate(
    earlier: Sequence[Update], shapes: str, facts: Mapping[str, str], saved: int | None = None
) -> tuple[str, int]:
    """Returns the name of a restarted optimizer, and how many updates it has behind it.

    A script does not tell us its step, but its state does: we look for the earlier update that best
    matches `facts`. Any rank's updates count, since a rank may have been given its peer's weights.
    If the script has restored only a part of its state, that part decides, and a state that no step
    has had counts as that of the last save, `saved`. The name is empty if no such optimizer has
    stepped before.
    """
    alike = [each for each in earlier if each.optimizer.partition("#")[0] == shapes]
    if not alike:  # as when the script thaws layers at the very step where it goes on
        kept = facts.get(KEPT_STEP)
        steps = [each.done + 1 for each in earlier if kept and each.after.get(KEPT_STEP) == kept]
        return "", max(steps, default=saved or 0)
    first = {(each.optimizer, each.rank): each.before for each in reversed(alike)}
    is_untrained = any(facts[WEIGHTS] == each[WEIGHTS] for each in first.values())
    places = [(each.optimizer, each.done, each.before) for each in alike]
    places += [(each.optimizer, each.done + 1, each.after) for each in alike]
    may_be_trained = bool(facts[STATE]) or not any(each.after[STATE] for each in alike)

    def likeness(place: tuple[str, int, Mapping[str, str]]) -> tuple[int, ...]:
        _, done, known = place
        weights, state, kept, batch = (
            bool(facts.get(name)) and facts[name] == known.get(name)
            for name in (WEIGHTS, STATE, KEPT_STEP, BATCH)
        )
        has_trained = (weights and not is_untrained) or state
        return has_trained, weights, state, kept, batch, may_be_trained and done == saved, -done

    return max(places, key=likeness)[:2]
