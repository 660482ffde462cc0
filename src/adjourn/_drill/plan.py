"""Chooses the step and the rank of each fault, from what the undisturbed run did.

This is pure, and called by `adjourn drill`. A fault in a save or an evaluation must go where the
job makes one, so those two are placed first. The other kinds are spread over the remaining steps.
"""

import collections
import itertools
from dataclasses import replace

from adjourn._drill.history import Stretch
from adjourn._probe import records
from adjourn._probe.records import Evaluation, Fault, Save

FIRST = 3  # steps before any fault, which show whether the job is deterministic
LAST = 2  # steps after the last, in which its recovery is seen
KINDS = (
    records.FORWARD,
    records.BACKWARD,
    records.BEFORE_UPDATE,
    records.AFTER_UPDATE,
    records.EVALUATION,
    records.SAVE,
    records.EXCEPTION,
    records.PREEMPTION,
)
_MAY_FINISH_THE_STEP = records.BACKWARD, records.BEFORE_UPDATE, records.PREEMPTION
_MORE_STEPS = "there are too few steps. Raise --steps."
_NONE_SEEN = "the job made none between steps {} and {}. Raise --steps, or make them more often."


def _evaluations(reference: Stretch, steps: range) -> list[Evaluation]:
    """Returns one evaluation for each step after which a fault could interrupt one.

    Steps with more evaluations than usual are preferred, since a model such as a teacher is called
    without gradients in every step.
    """
    counts = collections.Counter(each.done for each in reference.evaluations)
    usual = min(counts[done] for done in steps)
    chosen = [d for d in steps if counts[d] > usual] or [d for d in steps if counts[d]]
    by_rank = sorted(reference.evaluations, key=lambda each: each.rank)
    return [next(each for each in by_rank if each.done == done) for done in chosen]


def _saves(reference: Stretch, steps: range) -> list[Save]:
    """Returns the first save after each step, of the checkpoints with tensors if there are any."""
    found = [each for each in reference.all_saves if each.done in steps]
    found = [each for each in found if each.parts] or found
    return sorted({e.done: e for e in reversed(found)}.values(), key=lambda each: each.time)


def _placed(kinds: list[str], steps: range, taken: list[int], start: int, gap: int) -> list[int]:
    """Returns a step for as many of these kinds as fit, from `start` on and at least `gap` apart.

    The steps in `taken` are avoided. A restarted rank learns its step at its first update, so an
    update must come between two faults.
    """
    chosen, done = [], start
    for kind in kinds:
        width = 1 + (kind in _MAY_FINISH_THE_STEP)
        while any(done <= each < done + width for each in taken):
            done += 1
        if done in steps:
            chosen.append(done)
        done += max(width, gap)
    return chosen


def make(reference: Stretch) -> tuple[list[Fault], dict[str, str]]:
    """Returns the faults in their order, and for each kind that cannot be made the reason."""
    steps = range(FIRST, reference.steps - LAST + 1)
    if not steps:
        return [], dict.fromkeys(KINDS, _MORE_STEPS)
    none_seen = _NONE_SEEN.format(steps[0], steps[-1])
    skipped = dict.fromkeys([records.EVALUATION, records.SAVE], none_seen)
    fixed: list[tuple[float, Fault]] = []
    saves = _saves(reference, steps)
    # The second save, so that there is a whole checkpoint which it could spoil.
    for save in saves[1:2] or saves:
        fixed.append((save.time, Fault(records.SAVE, save.done or 0, save.rank, bool(save.parts))))
    saved = min((each.done or 0 for each in saves), default=0)
    taken = [fault.done for _, fault in fixed]
    evaluations = _evaluations(reference, steps)
    evaluations.sort(key=lambda each: ((each.done or 0) <= saved, each.done in taken))
    for each in evaluations[:1]:
        fixed.append((each.time, Fault(records.EVALUATION, each.done or 0, each.rank)))
    faults = [fault for _, fault in sorted(fixed, key=lambda each: each[0])]
    if len(faults) == 2 and faults[0].done == faults[1].done:
        faults[1] = replace(faults[1], is_at_once=True)

    kinds = [kind for kind in KINDS if kind not in skipped]
    if not any(each.has_backward for each in reference.updates):
        unseen = "the drill cannot see the model's calls, as when the whole step is compiled."
        skipped |= dict.fromkeys([records.FORWARD, records.BACKWARD], unseen)
        kinds = [kind for kind in kinds if kind not in skipped]
    # A fault before the first checkpoint would test nothing of the script's resume.
    starts = range(max(saved + 1, FIRST), FIRST - 1, -1)
    gaps = range(max(len(steps) // len(KINDS), 1), 0, -1)
    taken = [fault.done for fault in faults]
    for start, gap in itertools.product(starts, gaps):
        if len(chosen := _placed(kinds, steps, taken, start, gap)) == len(kinds):
            break
    skipped |= dict.fromkeys(kinds[len(chosen) :], _MORE_STEPS)
    ranks = sorted(reference.resumed)
    for number, done in enumerate(chosen):
        faults.append(Fault(kinds[number], done, ranks[-1] if number % 2 == 0 else ranks[0]))
    planned = {fault.kind for fault in faults}
    faults.sort(key=lambda fault: fault.done)
    return faults, {kind: why for kind, why in skipped.items() if kind not in planned}
