"""Which numbers in init are a mistake, and when that is proved."""

import random

import pytest

from adjourn._model import blame
from adjourn._model.rank_status import LAUNCHERS_STORE, Init, RankStatus


def job(passed, store=LAUNCHERS_STORE, admits_others=False):
    """`passed` has a rank and a size for each rank, or None for one that is not in init yet."""
    return {
        n: RankStatus(n, init=each and Init(*each, store, admits_others=admits_others))
        for n, each in enumerate(passed)
    }


@pytest.mark.parametrize("seed", range(200))
def test_ranks_that_split_into_whole_groups_have_made_no_mistake(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 12)
    order, snapshots = rng.sample(range(size), size), {}
    while order:
        count = rng.randint(1, len(order))
        members, order, store = order[:count], order[count:], f"host:{len(order)}"
        for number, rank in enumerate(members):
            init = Init(number, count, store, is_opening=rng.random() < 0.7, admits_others=False)
            snapshots[rank] = RankStatus(rank, init=init if rng.random() < 0.8 else None)
    assert blame.find_init_mistake(snapshots, size) is None


@pytest.mark.parametrize("seed", range(100))
def test_one_wrong_number_is_proved_and_blamed_on_its_rank(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 12)
    odd, other = rng.sample(range(size), 2)
    passed = [(rank, size) for rank in range(size)]
    passed[odd] = rng.choice([(other, size), (odd, size + rng.randint(1, 4))])
    mistake = blame.find_init_mistake(job(passed), size)
    assert mistake.is_proved and mistake.cause.ranks == (odd,)


def test_a_size_that_is_too_large_is_no_proof_while_another_process_may_join():
    assert not blame.find_init_mistake(job([(0, 3), (1, 3)], admits_others=True), 2).is_proved
    assert not blame.find_init_mistake(job([(1, 3), (2, 3)], store="host:1"), 2).is_proved
    assert blame.find_init_mistake(job([(0, 3), None]), 2) is None


def test_a_long_wait_blames_who_is_not_in_init():
    cause = blame.long_init_wait(job([(0, 3), None, (2, 3)]), 3, 60)
    assert (cause.ranks, cause.message) == ((1,), "waited 60 s in init for rank 1")
