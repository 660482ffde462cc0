"""Who is a straggler, from samples that are drawn with a seed."""

import random

import pytest

from adjourn._model import stragglers
from adjourn._model.stragglers import IN_LOADER, ON_DEVICE, SAVING, StepsReply, Tally


def tallies(chance, waiting, reports=22, places=(), on_core=0.5, without_core=0.0):
    def draw(share):
        return sum(chance.random() < share for _ in range(16))

    shares = waiting if isinstance(waiting, list) else [waiting] * reports
    return [
        Tally(
            2, 16, draw(share), 40, 2 * on_core, 2 * without_core, {p: draw(s) for p, s in places}
        )
        for share in shares
    ]


def find(ranks, per_node=8, ignored=()):
    numbered = list(enumerate(ranks))
    nodes = [dict(numbered[n : n + per_node]) for n in range(0, len(ranks), per_node)]
    return stragglers.find([stragglers.summarize(0.0, node) for node in nodes], ignored)


def job(seed):
    chance = random.Random(seed)
    return chance, chance.choice([2, 2, 3, 4, 8, 16, 64]), chance.choice([1, 2, 8])


def test_balanced_ranks_name_nobody():
    for seed in range(300):
        chance, size, per_node = job(seed)
        share, reports = chance.uniform(0, 0.9), chance.randint(1, 22)
        assert find([tallies(chance, share, reports) for _ in range(size)], per_node) is None, seed


def test_a_rank_that_makes_steps_30_percent_longer_is_named():
    for seed in range(100):
        chance, size, per_node = job(seed)
        slow, shared = chance.randrange(size), chance.uniform(0, 0.05)
        ranks = [tallies(chance, shared + (rank != slow) * 0.3 / 1.3) for rank in range(size)]
        assert find(ranks, per_node).ranks == (slow,), seed
        assert find(ranks, per_node, ignored=[slow]) is None, seed


def test_a_delay_that_has_just_begun_is_told_at_its_full_cost():
    chance = random.Random(0)
    suspect = find([tallies(chance, 0.0), tallies(chance, [0.0] * 8 + [0.5] * 14)])
    assert suspect.gap == pytest.approx(0.5, abs=0.08)


def test_the_ranks_of_a_slow_node_are_named_together():
    chance = random.Random(0)
    suspect = find([tallies(chance, 0.02 if 8 <= rank < 16 else 0.5) for rank in range(32)])
    assert suspect.ranks == tuple(range(8, 16))
    assert "ranks 8-15 (host b)" in stragglers.describe(suspect, ["b"]).text


def test_ranks_that_all_differ_have_no_straggler():
    chance = random.Random(0)
    assert find([tallies(chance, chance.gauss(0.5, 0.1)) for _ in range(512)]) is None


@pytest.mark.parametrize(
    ("own", "others", "is_named"),
    [
        ({"without_core": 0.5}, {"without_core": 0.1}, False),
        ({"without_core": 0.5, "on_core": 0.4}, {"without_core": 0.1, "on_core": 0.2}, True),
        ({"places": [(SAVING, 0.4)]}, {}, False),
        ({}, {"waiting": [0.02] * 11 + [0.9] * 11}, False),
    ],
    ids=["lacks a core", "and has more work", "saves", "one pause"],
)
def test_reasons_for_waiting_least(own, others, is_named):
    chance = random.Random(0)
    ranks = [tallies(chance, 0.02, **own), tallies(chance, **{"waiting": 0.42, **others})]
    assert bool(find(ranks)) == is_named


@pytest.mark.parametrize(
    ("own", "others", "place"),
    [
        ({"a.py:1": 0.6, IN_LOADER: 0.4}, {"a.py:1": 0.6}, IN_LOADER),
        ({"a.py:1": 0.6, "a.py:2": 0.4}, {"a.py:1": 0.6, ON_DEVICE: 0.4}, "a.py:2"),
        ({"a.py:1": 0.1, ON_DEVICE: 0.9}, {"a.py:1": 0.1, ON_DEVICE: 0.9}, ON_DEVICE),
        ({**{f"a.py:{n}": 0.04 for n in range(20)}, ON_DEVICE: 0.2}, {ON_DEVICE: 0.6}, ""),
    ],
)
def test_where_the_extra_time_goes(own, others, place):
    chance = random.Random(0)
    ranks = [tallies(chance, w, places=p.items()) for w, p in [(0.02, own), (0.42, others)]]
    assert find(ranks, per_node=1).place == place


def calls_of(chance, step, count, pause_every=0, with_barrier=False):
    """Steps of a second, most of which passes before the first collective."""
    calls, now = [], 0.0
    for number in range(1, count + 1):
        now += chance.uniform(0.85, 0.95)
        calls += [
            stragglers.Collective("all_reduce", size, now + 0.1 * n / len(step))
            for n, size in enumerate(step)
        ]
        now += 0.1
        if pause_every and number % pause_every == 0:
            now += pause_every / 2
            calls += [stragglers.Collective("barrier", "", now)] * with_barrier
    return calls


@pytest.mark.parametrize("step", ["a", "aa", "aaaaa", "abc", "e" + "ab" * 60 + "f"], ids=len)
@pytest.mark.parametrize(("every", "with_barrier"), [(0, False), (20, False), (20, True)])
def test_what_happens_now_and_then_is_told_from_what_happens_in_each_step(
    step, every, with_barrier
):
    calls = calls_of(random.Random(0), step, 80, every, with_barrier)
    recent = Tally(calls[-1].time + (every / 2 if not with_barrier else 0), collectives=len(calls))
    reply = StepsReply(usual_seconds=stragglers.usual_seconds(calls[-2000:], recent.seconds))
    suspect = stragglers.Suspect(0, (0,), 0.0, 0.33, "a.py:1")
    assert stragglers.is_late_in_most_steps(suspect, reply, recent) == (not every)
    assert not stragglers.is_late_in_most_steps(suspect, StepsReply(is_pipeline=True), recent)


def test_a_few_collectives_show_no_steps():
    for count in range(13):
        assert stragglers.usual_seconds(calls_of(random.Random(0), "a", count), 100) is None
