"""Blocking sends and receives, against a simulation of what can still complete."""

import random
from dataclasses import replace

import pytest

from adjourn._model import deadlock
from adjourn._model.rank_status import WAITING, GroupInfo, RankStatus, Transfer


def random_job(rng):
    size = rng.randint(2, 5)
    groups, snapshots = {"0": GroupInfo(f"0-{size - 1}", issued=0)}, {}
    for rank in range(size):
        call, peer = rng.choice(["send", "recv"]), rng.choice([*{*range(size)} - {rank}])
        peer = None if call == "recv" and rng.random() < 0.2 else peer
        transfer = Transfer(call, "0", peer, rng.choice([0, 0, 1]), is_blocking=True)
        waiting = RankStatus(
            rank, WAITING, call=call, transfer=transfer, is_blocked=True, groups=groups
        )
        snapshots[rank] = waiting if rng.random() < 0.85 else RankStatus(rank, groups=groups)
    return snapshots


def never_return(snapshots):
    """A rank that runs, or whose call has returned, may do anything next."""
    waits = {rank: each.transfer for rank, each in snapshots.items() if each.transfer}
    free = set(snapshots) - set(waits)
    for sender, send in waits.items():
        other = waits.get(send.peer)
        if send.call == "send" and other and (other.call, other.tag) == ("recv", send.tag):
            free |= {sender, send.peer} if other.peer in (sender, None) else set()
    for _ in snapshots:
        free |= {
            n for n, each in waits.items() if each.peer in free or (each.peer is None and free)
        }
    return set(snapshots) - free


@pytest.mark.parametrize("seed", range(10))
def test_a_proof_exactly_when_some_call_can_never_return(seed):
    rng = random.Random(seed)
    for _ in range(300):
        snapshots = random_job(rng)
        stuck, proof = never_return(snapshots), deadlock.diagnose(snapshots)
        assert bool(proof) == bool(stuck), snapshots
        assert not proof or stuck.issuperset(proof.cause.ranks)


@pytest.mark.parametrize(
    "doubt", [{"moves_data": True}, {"is_blocked": False}, {"survives_timeout": True}]
)
def test_any_doubt_about_one_rank_of_a_circle_takes_the_proof_away(doubt):
    def sending(rank):
        transfer = Transfer("send", "0", 1 - rank, is_blocking=True)
        return RankStatus(rank, WAITING, transfer=transfer, is_blocked=True)

    assert deadlock.diagnose({0: sending(0), 1: sending(1)})
    assert not deadlock.diagnose({0: sending(0), 1: replace(sending(1), **doubt)})
