"""Works out what each fault has cost, and what the user can do about a wrong recovery.

This is pure, and called by `adjourn drill`. The differences themselves come from `compare.py`.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from adjourn._drill import compare
from adjourn._drill.compare import Comparison, Difference, Noise
from adjourn._drill.history import Stretch
from adjourn._probe import records
from adjourn._probe.records import Fault

FAILS, HANGS = "the restart fails", "the restart hangs"
ANEW, END = "the job begins anew", "the job's end"

_SAVE_BOTH = "Put {0}.state_dict() into the checkpoint, and call {0}.load_state_dict() with it."
_ATOMIC = "Save under a temporary name, and give the file its real one with os.replace()."
_GENERATORS = (
    "Save each rank's random generators with the checkpoint, and set them just before the first "
    "step, or seed them from the step. That includes any Generator of your own."
)
_FIXES = {
    compare.PLACE: "Load the checkpoint on every rank.",
    compare.PARAMETERS: "Freeze and thaw the same layers after a restart as at that step before.",
    records.WEIGHTS: "Save all of the model's weights, in full precision, and load them. "
    "Let only one rank write each file.",
    records.STATE: _SAVE_BOTH.format("optimizer"),
    records.SCALE: _SAVE_BOTH.format("scaler"),
    records.BUFFERS: "Save model.state_dict(), which has the buffers, and not only the parameters.",
    records.RATE: _SAVE_BOTH.format("scheduler") + " Check that the step's number is restored too.",
    records.SETTINGS: _SAVE_BOTH.format("scheduler"),
    records.BATCH: "Save the epoch and the place in it. After a restart, call "
    "sampler.set_epoch() with that epoch, and skip the batches that were done.",
    records.DRAWS: _GENERATORS,
    records.GRADIENTS: "The loss depends on something else that changes, such as the labels, a "
    "Generator of your own, a counter or a second model. Save and load that too.",
    compare.UPDATE: "The optimizer depends on something outside its state_dict(). Save that too.",
    compare.EVALUATION: "Save and load every model that is evaluated, such as an average.",
    compare.FILE: "Restore all that goes into this file or decides on its save, such as the best "
    "loss so far or an average. Write the checkpoint that you resume from last.",
    FAILS: "Mend that error. `--verbose` shows the job's output.",
    HANGS: "Check that all ranks take the same way through the resume. `--verbose` shows where.",
    ANEW: "Load the newest checkpoint at the start if there is one, or use --keep or keep().",
    END: "Restore the number of the step, and count on from it.",
}
_FIX_UNDER_KEEP = (
    "Pass what is missing to keep(), or give it a state_dict(). If keep() has not warned of "
    "this, please report it."
)


@dataclass(frozen=True)
class FaultOutcome:
    """What followed one fault: the steps repeated, the seconds lost, and any difference."""

    fault: Fault  # with the step at which it really came
    repeated: int | None = None  # this and `seconds` are None if the job never resumed
    seconds: float | None = None
    resumed: int | None = None  # the step at which the job went on
    difference: Difference | None = None
    fix: str = ""
    is_compared: bool = False


@dataclass(frozen=True)
class Cost:
    """What `keep()` costs, in seconds: its time per step, the whole step, and one snapshot."""

    keeping: float
    step: float
    snapshot: float | None


def cost(reference: Stretch) -> Cost | None:
    """Returns the median costs on the rank where `keep()` takes longest, or None without it."""
    costs = []
    for rank in reference.resumed:
        own = (e for e in reference.updates if e.rank == rank and e.is_kept)
        steps = [list(some) for _, some in itertools.groupby(own, lambda each: each.done)]
        pairs = [(now[-1].time - last[-1].time, now) for last, now in itertools.pairwise(steps)]
        snapshots = [sum(each.snapshot for each in now) for _, now in pairs]
        if all(snapshots):  # then they are part of what a step costs
            snapshots = [0.0] * len(pairs)
        plain = [pair for pair, seconds in zip(pairs, snapshots, strict=True) if not seconds]
        if plain:
            keeping = statistics.median(sum(e.keeping for e in now) for _, now in plain)
            step = statistics.median(s - sum(e.probing for e in now) for s, now in plain)
            taken = list(filter(None, snapshots))
            costs.append(Cost(keeping, step, statistics.median(taken) if taken else None))
    return max(costs, key=lambda each: each.keeping, default=None)


def _fix(difference: Difference, fault: Fault, is_kept: bool) -> str:
    """Returns the advice that is most likely to mend a difference."""
    things = difference.things
    if things[0] in (FAILS, ANEW) and fault.kind == records.SAVE:
        return f"The kill has left half a checkpoint. {_ATOMIC}"
    if is_kept and things[0] not in (FAILS, HANGS):
        return _FIX_UNDER_KEEP
    if difference.is_on_some_ranks:
        return _FIXES[compare.PLACE]
    fixes = [_FIXES[each] for each in things]
    if difference.generators and {records.BATCH, records.GRADIENTS} & {*things}:
        # A batch that the job has had at another step shows a wrong place, and not a wrong draw.
        is_drawn = records.DRAWS in things or "that of step" not in difference.detail
        fixes = [each for each in fixes if each != _FIXES[records.GRADIENTS]]
        fixes.insert(0 if is_drawn else len(fixes), _GENERATORS)
    return " ".join(dict.fromkeys(fixes))


class Judge:
    """Turns the stretches of a run with faults into one outcome for each fault."""

    def __init__(
        self, reference: Stretch, noise: Noise, faults: Sequence[Fault], stretches: list[Stretch]
    ) -> None:
        self._reference, self._faults, self._stretches = reference, faults, stretches
        self.comparison = Comparison(reference, noise, stretches)
        self.is_kept = any(each.is_kept for each in reference.updates)
        self.has_resumed = any(min(each.resumed.values(), default=0) for each in stretches[1:])

    def outcomes(self, problem: Difference | None) -> list[FaultOutcome]:
        """Returns the outcome of each fault that was made.

        `problem` is how the run ended, if that was not as the undisturbed run did. It is blamed on
        the last fault, unless that has a difference of its own.
        """
        found = [self._outcome(index) for index in range(1, len(self._stretches))]
        # Two faults in one step share the recovery that follows the second.
        for index in reversed(range(len(found) - 1)):
            if not self._stretches[index + 1].updates:
                found[index] = replace(found[index + 1], fault=found[index].fault)
        if problem and found and not found[-1].difference:
            found[-1] = replace(found[-1], difference=problem, is_compared=True)
        return [
            replace(each, fix=_fix(each.difference, each.fault, self.is_kept))
            if each.difference
            else each
            for each in found
        ]

    def _outcome(self, index: int) -> FaultOutcome:
        """Returns the outcome of the fault that came just before the stretch `index`."""
        before, stretch = self._stretches[index - 1 : index + 1]
        strike = before.strike
        assert strike
        fault = self._faults[index - 1]
        fault = fault if strike.done is None else replace(fault, done=strike.done)
        difference, is_compared = self.comparison.first_difference(index)
        if not stretch.resumed:
            return FaultOutcome(fault, difference=difference)
        resumed = min(stretch.resumed.values())
        if not (difference or resumed) and self._should_have_resumed(index):
            difference, is_compared = (
                Difference(0, (ANEW,), (), "though it has saved a checkpoint"),
                True,
            )
        own = [each.done + 1 for each in before.all_updates.values() if each.rank == fault.rank]
        reached = max([fault.done, *own])
        seconds = None
        times = self._reference.finished
        past = [done for done in stretch.finished if done > reached and done in times]
        if past and fault.done in times:
            undisturbed = times[min(past)] - times[fault.done]
            seconds = max(stretch.finished[min(past)] - strike.step_began - undisturbed, 0.0)
        return FaultOutcome(
            fault, max(reached - resumed, 0), seconds, resumed, difference, "", is_compared
        )

    def _should_have_resumed(self, index: int) -> bool:
        """True if it is a mistake that the stretch `index` began at step 0.

        It is one if the job has resumed before or, in a job that never resumes, has saved before.
        It is none under `keep()`, which without a folder does not promise to outlast a pre-emption.
        """
        earlier = self._stretches[:index]
        if self.is_kept:
            return False
        if self.has_resumed:
            return any(min(each.resumed.values(), default=0) for each in earlier)
        return any(save.done for each in earlier for save in each.saves)
