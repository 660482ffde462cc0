"""The drill's decisions, on the records of a made-up job."""

import itertools
import random
from dataclasses import replace

import pytest

from adjourn._drill import compare, history, plan, verdict
from adjourn._drill.compare import Noise
from adjourn._drill.history import Stretch
from adjourn._probe import records
from adjourn._probe.records import (
    BATCH,
    GRADIENTS,
    RATE,
    STATE,
    WEIGHTS,
    Evaluation,
    Fault,
    Save,
    Strike,
    Update,
)


class Job:
    """Two ranks, with a checkpoint every so many steps. `forgets` is what its resume leaves out."""

    def __init__(self, steps=30, every=5, forgets="", noise=None):
        self.steps, self.every, self.forgets, self.noise = steps, every, forgets, noise
        self.clock, self.records = itertools.count(), []

    def write(self, kind, rank, done, **fields):
        self.records.append(kind((0, self.life, 0), rank, float(next(self.clock)), done, **fields))

    def run(self, faults=()):
        self.saved = 0, "start", ""
        for self.life, fault in enumerate([*faults, None]):
            self.live(fault)
        return self.records

    def live(self, fault):
        first, weights, state = self.saved
        state = "" if self.forgets == STATE else state
        for done in range(first, self.steps):
            if fault and done == fault.done:
                return self.write(Strike, fault.rank, done, step_began=self.records[-1].time)
            before = {WEIGHTS: weights, STATE: state}
            before |= {n: str(done - first * (self.forgets == n)) for n in (RATE, BATCH)}
            gradients = str(hash((weights, before[BATCH], self.noise and self.noise.random())))
            state = str(hash((state, gradients)))
            weights = str(hash((weights, state, before[RATE])))
            facts = {"before": before | {GRADIENTS: gradients}, "gradient_size": 1.0}
            facts |= {"after": {WEIGHTS: weights, STATE: state}, "has_backward": True}
            for rank in 0, 1:
                self.write(Update, rank, done, optimizer="sgd#0", **facts)
            if (done + 1) % self.every == 0:
                self.write(Evaluation, 0, done + 1, given="x", result=weights)
                self.write(Save, 0, done + 1, path="last.pt", parts={"model": weights})
                if self.forgets != "all":
                    self.saved = done + 1, weights, state


def judge(reference, found, faults, others=()):
    reference, stretches = Stretch(reference), history.by_fault(found)
    noise = Noise(reference, [stretches[0], *map(Stretch, others)])
    return verdict.Judge(reference, noise, faults, stretches).outcomes(None)


def some_faults(chance):
    return [Fault(records.FORWARD, done, 1) for done in sorted(chance.sample(range(6, 28, 2), 4))]


@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_sound_resume_is_never_called_wrong_and_its_repeated_steps_are_counted(is_noisy):
    for chance in map(random.Random, range(50)):
        faults, options = some_faults(chance), {"noise": chance if is_noisy else None}
        outcomes = judge(Job(**options).run(), Job(**options).run(faults), faults)
        assert [(e.difference, e.is_compared) for e in outcomes] == [(None, True)] * 4
        assert [e.repeated for e in outcomes] == [fault.done % 5 for fault in faults]


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("thing", [STATE, RATE, BATCH])
def test_what_a_resume_forgets_is_named_at_its_first_step(thing, is_noisy):
    for chance in map(random.Random, range(50)):
        faults, noise = some_faults(chance), chance if is_noisy else None
        found = Job(forgets=thing, noise=noise).run(faults)
        difference = judge(Job(noise=noise).run(), found, faults)[0].difference
        assert (difference.things, difference.done) == ((thing,), faults[0].done // 5 * 5)


FAULT = [Fault(records.FORWARD, 12, 1)]


def test_a_restart_with_nothing_to_compare_does_not_pass():
    found = [
        replace(each, optimizer="other#0") if type(each) is Update and each.life[1] else each
        for each in Job().run(FAULT)
    ]
    assert judge(Job().run(), found, FAULT)[0].difference.things == (compare.PARAMETERS,)


def test_a_job_that_never_loads_its_checkpoint_has_not_recovered():
    (outcome,) = judge(Job().run(), Job(forgets="all").run(FAULT), FAULT)
    assert outcome.difference.things == (verdict.ANEW,) and outcome.repeated == 12


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (lambda save: [], "last.pt is never written"),
        (lambda save: [replace(save, parts={"model": "other"})], "last.pt differs in 'model'"),
        (lambda save: [save, replace(save, done=21)], "last.pt is saved here, and was not"),
    ],
)
def test_a_checkpoint_that_differs(change, detail):
    found = Job().run(FAULT)
    save = next(each for each in found if isinstance(each, Save) and each.done == 20)
    found = [*(each for each in found if each is not save), *change(save)]
    assert judge(Job().run(), found, FAULT)[0].difference.detail.startswith(detail)


def test_what_two_undisturbed_runs_differ_in_is_no_fault_even_if_it_shows_late():
    def stamped(found, time):
        return [
            replace(e, parts=e.parts | {"time": time}) if type(e) is Save and e.done > 15 else e
            for e in found
        ]

    reference, found = stamped(Job().run(), "1"), stamped(Job().run(FAULT), "2")
    assert judge(reference, found, FAULT)[0].difference.things == (compare.FILE,)
    assert not judge(reference, found, FAULT, [stamped(Job().run(), "3")])[0].difference


def test_the_state_tells_the_step_even_if_only_a_part_of_it_is_restored():
    updates = [each for each in Job().run() if isinstance(each, Update)]
    at = {each.done: each.before for each in updates}

    def step(**changes):
        facts = at[10] | {{"w": WEIGHTS, "s": STATE}[key]: value for key, value in changes.items()}
        return records.locate(updates, "sgd", facts)[1]

    assert step() == step(s="") == step(w="start") == step(w="rounded") == step(w="x", s="") == 10
    assert step(w="start", s="") == 0
    assert records.locate(updates, "sgd", updates[-1].after) == ("sgd#0", 30)
    unknown = dict.fromkeys([WEIGHTS, STATE, BATCH], "written by two ranks at once")
    assert records.locate(updates, "sgd", unknown, saved=15) == ("sgd#0", 15)
    # A script may clip its weights after the update, and its optimizer may have no state.
    bare = [replace(e, before=e.before | {STATE: ""}, after=e.after | {STATE: ""}) for e in updates]
    assert records.locate(bare, "sgd", unknown | {STATE: ""}, saved=30) == ("sgd#0", 30)
    assert records.locate(updates, "adam", at[10], saved=10) == ("", 10)


def test_each_kind_is_planned_or_said_to_be_left_out_and_none_misses_its_moment():
    for chance in map(random.Random, range(300)):
        steps, every = chance.randint(1, 60), chance.randint(1, 40)
        faults, skipped = plan.make(Stretch(Job(steps, every).run()))
        assert sorted([*skipped, *(each.kind for each in faults)]) == sorted(plan.KINDS)
        assert all(plan.FIRST <= each.done <= steps - plan.LAST for each in faults)
        assert len(faults) == 8 or steps < 18 or every > steps - plan.LAST
        for one, following in itertools.pairwise(faults):
            may_finish = one.kind in (records.BACKWARD, records.BEFORE_UPDATE, records.PREEMPTION)
            assert following.is_at_once or following.done > one.done + may_finish
        if steps >= 2 * every + 16:
            assert faults[0].done > every


def test_a_record_that_is_still_being_written_is_read_later(tmp_path):
    first, second = Job().run()[:3:2]
    for each in first, second:
        records.append(str(tmp_path), each)
    (path,) = tmp_path.iterdir()
    whole, reader = path.read_bytes(), records.Reader(str(tmp_path))
    path.write_bytes(whole[:-9])
    assert reader.read() == [first]
    path.write_bytes(whole)
    assert reader.read() == [first, second]
