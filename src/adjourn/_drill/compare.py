"""Finds the first thing in which a recovered job differs from an undisturbed one.

This is pure, and called by `adjourn drill`. The undisturbed run is the *reference*. A *fact* is one
thing that a rank records at each optimizer update, such as the weights, the batch or the rate.

A deterministic job is compared with the reference, bit for bit. Only effects count there: a random
generator in another state is named once the gradients differ, and is no fault before.

Any other job drifts away from the reference by itself. Its restored state is compared with what it
had before the fault, and its inputs with the reference's, as far as two undisturbed runs agree in
them.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from adjourn._drill.history import Stretch, key_of
from adjourn._probe import records
from adjourn._probe.records import (
    BATCH,
    BUFFERS,
    DRAWS,
    GRADIENTS,
    RATE,
    SCALE,
    SETTINGS,
    STATE,
    WEIGHTS,
    Save,
    Update,
)

PLACE, UPDATE = "the step at which the ranks go on", "the update"
PARAMETERS = "the parameters that are trained"
EVALUATION, FILE = "the evaluation's result", "a checkpoint file"
GENERATORS = records.TORCH, records.PYTHON, records.NUMPY
_RESTORED = WEIGHTS, STATE, SCALE, BUFFERS
_INPUTS = RATE, SETTINGS, BATCH, DRAWS
_EFFECTS = {*_RESTORED, RATE, SETTINGS, GRADIENTS}
# The order of blame: of several things that differ, the first is the likeliest cause.
_ORDER = PLACE, PARAMETERS, *_RESTORED, *_INPUTS, GRADIENTS, UPDATE, EVALUATION, FILE

_ROUNDING = 1e-3  # the largest relative change in the gradients' size that counts as rounding
# In a job that drifts, that size is wrong if it changes by more than this share, and by more than
# this multiple of the drift so far.
_LEAST_JUMP, _JUMP_OVER_DRIFT = 0.1, 20


@dataclass(frozen=True)
class Difference:
    """What went wrong in a recovery, on which ranks, and after how many steps (`done`)."""

    done: int
    things: tuple[str, ...]  # the likeliest cause first
    ranks: tuple[int, ...]
    detail: str = ""
    generators: tuple[str, ...] = ()  # the random generators that differ too
    is_on_some_ranks: bool = False  # rank 0 has restored its state, and these ranks have not


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    """Returns the keys that both mappings have, with different values."""
    return {name for name in one.keys() & other.keys() if one[name] != other[name]}


def _contrast(label: str, values: str, wanted: str) -> str:
    """Describes the first value in which two lists differ, such as the parameter groups' rates."""
    pairs = itertools.zip_longest(values.split(", "), wanted.split(", "), fillvalue="missing")
    now, then = next(pair for pair in pairs if pair[0] != pair[1])
    return f"{label} is {now}, and should be {then}"


def _gap(one: Update, other: Update) -> float:
    """Returns the difference between two updates' gradient sizes, as a share of the larger."""
    sizes = one.gradient_size or 0.0, other.gradient_size or 0.0
    return (max(sizes) - min(sizes)) / max(*sizes, 1e-30)


def _pairs(stretch: Stretch, other: Stretch) -> Iterator[tuple[Update, Update]]:
    """Yields each update of `stretch` with that of the same rank, optimizer and step in `other`."""
    for each in stretch.updates:
        if match := other.all_updates.get(key_of(each)):
            yield each, match


def _results(stretch: Stretch) -> dict[tuple[int, int | None, str], set[str]]:
    """Returns the results of the evaluations, by rank, step and input.

    Each is a set, since the same batch may go to several models, such as a model and its average.
    """
    results = collections.defaultdict(set)
    for each in stretch.evaluations:
        results[each.rank, each.done, each.given].add(each.result)
    return results


def _saves(stretch: Stretch) -> dict[tuple[int, int | None, str], Save]:
    """Returns the saves whose contents the drill could see, by rank, step and path."""
    return {(each.rank, each.done, each.path): each for each in stretch.saves if each.parts}


class Noise:
    """Everything that differs between undisturbed runs, and so says nothing about a recovery."""

    def __init__(self, reference: Stretch, others: Iterable[Stretch]) -> None:
        self.facts: set[str] = set()
        self.parts: set[str] = set()  # the checkpoint keys that differ, such as a timestamp
        self.has_same_start = True
        for other in others:
            self._add(reference, other)

    def _add(self, reference: Stretch, other: Stretch) -> None:
        for one, match in _pairs(other, reference):
            self.facts |= _differing(one.before, match.before) | _differing(one.after, match.after)
            self.has_same_start &= bool(one.done) or one.before[WEIGHTS] == match.before[WEIGHTS]
        results = _results(reference)
        if any(not each <= results.get(key, each) for key, each in _results(other).items()):
            self.facts.add(EVALUATION)
        # A run that was stopped has not made its last step's saves.
        end = min(other.steps, reference.steps) - bool(other.strike)
        ours, theirs = (
            {key: save for key, save in _saves(each).items() if (save.done or 0) <= end}
            for each in (reference, other)
        )
        if ours.keys() != theirs.keys():  # they are saved by the clock, or named after it
            self.facts.add(FILE)
        for key in ours.keys() & theirs.keys():
            self.parts |= _differing(ours[key].parts, theirs[key].parts)

    @property
    def is_deterministic(self) -> bool:
        """True if undisturbed runs agree in the weights, optimizer state and gradients."""
        return self.facts.isdisjoint({WEIGHTS, STATE, GRADIENTS})


class Comparison:
    """Compares the stretches of a run with faults against the reference.

    Call `first_difference` for them in order, because each result decides how the next stretch can
    be compared.
    """

    def __init__(self, reference: Stretch, noise: Noise, stretches: Sequence[Stretch]) -> None:
        self._reference, self._noise, self._stretches = reference, noise, stretches
        self._follows_reference = noise.is_deterministic
        self._is_exact_so_far = True
        self.has_rounded = False
        self._has_plateau = any(each.has_plateau for each in reference.updates)

    def first_difference(self, index: int) -> tuple[Difference | None, bool]:
        """Returns the first difference in a stretch, or None, and whether that verdict counts.

        It does not count if nothing was found in a run that an earlier recovery had changed
        already.
        """
        stretch, earlier = self._stretches[index], self._stretches[:index]
        first = [
            pair for pair in _pairs(stretch, self._reference) if self._is_first(stretch, pair[0])
        ]
        # A restart from a state that no wrong recovery has touched is a new chance.
        if self._noise.is_deterministic and first:
            self._follows_reference |= all(a.before[WEIGHTS] == b.before[WEIGHTS] for a, b in first)
        if self._follows_reference and self._is_rounding(first):
            self._follows_reference, self.has_rounded = False, True
        is_compared = self._follows_reference or self._is_exact_so_far
        if len(set(stretch.resumed.values())) > 1:
            found = [_unequal_resume(stretch.resumed)]
        elif stretch.updates and not any(_pairs(stretch, self._reference)):
            done, ranks = stretch.updates[0].done, tuple(stretch.resumed)
            found = [Difference(done, (PARAMETERS,), ranks)]
        elif self._follows_reference:
            found = [*self._exactly(stretch), *self._evaluations(stretch), *self._files(index)]
        else:
            first_run = _first_run(stretch, earlier)
            found = [*self._restored(stretch, earlier), *self._inputs(stretch, first_run, earlier)]
        if not found:
            return None, is_compared
        self._follows_reference = self._is_exact_so_far = False
        return self._merged(found, stretch), True

    @staticmethod
    def _is_first(stretch: Stretch, update: Update) -> bool:
        """True if this is an update of its rank's first step in the stretch."""
        return update.done == stretch.resumed[update.rank]

    def _is_rounding(self, first: list[tuple[Update, Update]]) -> bool:
        """True if the first step after a restart differs only by rounding in DDP's reduction.

        A new DDP has other buckets in its first step, and with three or more ranks the order of a
        sum matters. `keep()` makes up for that, and a script cannot.
        """
        is_open_to_it = len(self._reference.resumed) > 2 and all(
            each.has_ddp and each.done and not each.is_kept for each, _ in first[:1]
        )
        causes = {*_RESTORED, *_INPUTS} - self._noise.facts
        return (
            is_open_to_it
            and any(GRADIENTS in _differing(a.before, b.before) for a, b in first)
            and not any(causes & _differing(a.before, b.before) for a, b in first)
            and all(_gap(a, b) < _ROUNDING for a, b in first)
        )

    def _difference(self, one: Update, other: Update, things: Iterable[str]) -> Difference:
        """Describes how the update `one` differs in `things` from the expected update, `other`."""
        named = sorted(things, key=_ORDER.index)
        named = [each for each in named if each != GRADIENTS] or named  # they follow from the rest
        named = [WEIGHTS] if WEIGHTS in named else named  # then even the step is a guess
        details = [
            _contrast(label, one.before[name], other.before[name])
            for name, label in {RATE: "the rate", SCALE: "the scale"}.items()
            if name in named
        ]
        if BATCH in named:
            same = (e for e in self._reference.updates if e.before.get(BATCH) == one.before[BATCH])
            details += [f"the batch is that of step {e.done}" for e in same][:1]
        if STATE in named and not one.before[STATE]:
            details.append("the optimizer's state is empty")
        differing = _differing(one.before, other.before) - self._noise.facts
        generators = tuple(each for each in GENERATORS if each in differing)
        return Difference(one.done, tuple(named), (one.rank,), "; ".join(details), generators)

    def _exactly(self, stretch: Stretch) -> Iterator[Difference]:
        """Yields a difference for each update whose effects are not bit for bit the reference's."""
        for one, other in _pairs(stretch, self._reference):
            things = _differing(one.before, other.before) - self._noise.facts
            if things & _EFFECTS:
                yield self._difference(one, other, things & {*_EFFECTS, *_INPUTS})
            elif _differing(one.after, other.after) & _EFFECTS:
                yield self._difference(one, other, [UPDATE])

    def _evaluations(self, stretch: Stretch) -> Iterator[Difference]:
        """Yields a difference for each evaluation with another result for the same input."""
        wanted = _results(self._reference) if EVALUATION not in self._noise.facts else {}
        for (rank, done, given), results in _results(stretch).items():
            if not results <= wanted.get((rank, done, given), results):
                yield Difference(done or 0, (EVALUATION,), (rank,))

    def _files(self, index: int) -> Iterator[Difference]:
        """Yields a difference for each checkpoint that differs, is extra or is never written."""
        if FILE in self._noise.facts:
            return
        stretch, wanted = self._stretches[index], _saves(self._reference)
        start, own = min(stretch.resumed.values(), default=0), _saves(stretch)
        written = [save for each in self._stretches[: index + 1] for save in each.all_saves]

        def keys(one: Save, other: Save) -> list[str]:
            return sorted(_differing(one.parts, other.parts) - self._noise.parts)

        def found(save: Save, what: str) -> Difference:
            return Difference(save.done or 0, (FILE,), (save.rank,), f"{save.path} {what}")

        paths = {(rank, path) for rank, _, path in wanted}
        for key, save in own.items():
            if key in wanted and (names := keys(save, wanted[key])):
                yield found(save, "differs" + (f" in {names[0]!r}" if names[0] else ""))
            elif key not in wanted and (save.rank, save.path) in paths and save.done != start:
                yield found(save, "is saved here, and was not in the undisturbed run")
        # A fault may come before a save of its step, and it is the next stretch that must make it.
        end = max((each.done for each in stretch.updates), default=-1)
        is_last = index == len(self._stretches) - 1 and stretch.steps == self._reference.steps
        for key, save in wanted.items():
            is_due = start <= (save.done or 0) <= end + (is_last and not stretch.strike)
            same = (e for e in written if (e.rank, e.path) == (save.rank, save.path) and e.parts)
            if is_due and key not in own and all(keys(each, save) for each in same):
                yield found(save, "is never written")

    def _restored(self, stretch: Stretch, earlier: Sequence[Stretch]) -> Iterator[Difference]:
        """Yields a difference if the first step begins from a state that the job has never had."""
        reference = self._reference.all_updates
        for one in (each for each in stretch.updates if self._is_first(stretch, each)):
            rank, optimizer, done = key_of(one)
            if not done:
                start = reference.get(key_of(one))
                is_unknown = start and one.before[WEIGHTS] != start.before[WEIGHTS]
                if start and is_unknown and self._noise.has_same_start:
                    yield self._difference(one, start, [WEIGHTS])
                continue
            known = [
                e.all_updates.get(key_of(one)) for e in earlier if done not in e.resumed.values()
            ]
            candidates = [each for each in known if each]
            # The state after the previous update is a candidate too, but only for the facts that
            # the script does not change between two updates.
            then, now = reference.get((rank, optimizer, done - 1)), reference.get(key_of(one))
            if then and now:
                unchanged = then.after.keys() - _differing(then.after, now.before)
                lasts = (e.all_updates.get((rank, optimizer, done - 1)) for e in earlier)
                candidates += [
                    replace(last, before={name: last.after[name] for name in unchanged})
                    for last in filter(None, lasts)
                ]
            # A rank that was killed before its own record may have got the state from a peer.
            alike = [e for e in candidates if WEIGHTS not in _differing(one.before, e.before)]
            peers = (e.after for each in earlier for e in each.all_updates.values())
            if not alike and any(each[WEIGHTS] == one.before[WEIGHTS] for each in peers):
                continue
            for other in (alike or candidates)[:1]:
                if things := _differing(one.before, other.before) & {*_RESTORED}:
                    yield self._difference(one, other, things)

    def _inputs(
        self, stretch: Stretch, first_run: Stretch | None, earlier: Sequence[Stretch]
    ) -> Iterator[Difference]:
        """Yields a difference for each step whose inputs, such as the batch or the rate, are wrong.

        A step is compared with its own run before the fault, in `first_run`, or else with the
        reference. A large jump in the size of the first gradients counts too.
        """
        stable = {*_INPUTS, SCALE} - self._noise.facts
        seen = [pair for each in earlier for pair in _pairs(each, self._reference)]
        for ours, theirs in seen if self._is_exact_so_far else ():
            # What has differed in an exact recovery was moved by noise, and cannot be compared.
            stable -= _differing(ours.before, theirs.before) & {RATE, SETTINGS, SCALE}
        drift = max((_gap(*pair) for pair in seen), default=0.0)
        for one in stretch.updates:
            other = first_run.all_updates.get(key_of(one)) if first_run else None
            if not other and self._is_exact_so_far:
                other = self._reference.all_updates.get(key_of(one))
            if not other:
                continue
            is_first = self._is_first(stretch, one)
            # An overflow or a plateau may come a step sooner, by noise alone.
            by_chance = {SCALE} if not is_first else set()
            by_chance |= {RATE} if self._has_plateau else set()
            if things := _differing(one.before, other.before) & stable - by_chance:
                yield self._difference(one, other, things)
            elif is_first and one.done and self._noise.facts.isdisjoint(_INPUTS):
                if _gap(one, other) > max(_LEAST_JUMP, _JUMP_OVER_DRIFT * drift):
                    now, then = (f"{each.gradient_size or 0:.3g}" for each in (one, other))
                    sizes = f"their size is {now}, and should be about {then}"
                    yield replace(self._difference(one, other, [GRADIENTS]), detail=sizes)

    @staticmethod
    def _merged(found: list[Difference], stretch: Stretch) -> Difference:
        """Returns the earliest difference, with all the ranks that have it.

        Within a step, the training itself matters more than what is saved of it.
        """
        first = min(found, key=lambda each: (each.done, _ORDER.index(each.things[0])))
        same = (each for each in found if (each.done, each.things) == (first.done, first.things))
        ranks = tuple(sorted({rank for each in same for rank in each.ranks}))
        is_restored = (
            first.things[0] in (*_RESTORED, RATE) and first.done in stretch.resumed.values()
        )
        is_right_on_0 = any(e.rank == 0 and e.done == first.done for e in stretch.updates)
        some = is_restored and is_right_on_0 and 0 not in ranks
        return replace(first, ranks=ranks, is_on_some_ranks=some)


def _unequal_resume(resumed: Mapping[int, int]) -> Difference:
    """Describes a restart after which the ranks resumed at different steps."""
    ahead = max(resumed, key=resumed.__getitem__)
    behind = tuple(sorted(rank for rank in resumed if resumed[rank] < resumed[ahead]))
    detail = (
        f"rank {ahead} goes on at step {resumed[ahead]}, "
        f"and rank {behind[0]} at step {resumed[behind[0]]}"
    )
    return Difference(resumed[ahead], (PLACE,), behind, detail)


def _first_run(stretch: Stretch, earlier: Sequence[Stretch]) -> Stretch | None:
    """Returns the stretch that made the state which this one resumes from, and then trained on."""
    for one in stretch.updates[:1]:
        for each in earlier:
            other = each.all_updates.get(key_of(one))
            is_own = other and each.resumed[one.rank] < one.done
            if other and is_own and other.before[WEIGHTS] == one.before[WEIGHTS]:
                return each
    return None


def other_schedule(stretches: Iterable[Stretch], reference: Stretch) -> tuple[str, str] | None:
    """Returns the first scheduler count that differs from the reference, and the expected one."""
    for one, other in (pair for each in stretches for pair in _pairs(each, reference)):
        if records.SCHEDULE in _differing(one.before, other.before):
            return one.before[records.SCHEDULE], other.before[records.SCHEDULE]
    return None
