"""What node 0 knows of the progress of a node whose launcher is stopped."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._launch.agent import watches
from adjourn._model.rank_status import FINISHED, RankStatus
from adjourn._model.stragglers import NodeSummary


class OwnRanks(list):
    def idle(self):
        return 100.0


@pytest.mark.parametrize(
    ("answers", "idle"),
    [
        ({}, 4),
        ({1: RankStatus(1, FINISHED)}, 4),
        ({1: RankStatus(1, idle=50.0)}, 50),
        ({1: RankStatus(1, idle=0.5)}, 0.5),
        ({1: RankStatus(1)}, 0),
    ],
    ids=["stopped too", "finished", "hung", "training", "cannot tell"],
)
@pytest.mark.parametrize("has_reported", [True, False])
def test_its_ranks_are_asked_in_place_of_its_old_summary(monkeypatch, answers, idle, has_reported):
    store = StoreClient.over(dist.HashStore(), 60)
    assignment = SimpleNamespace(size=2, nodes="ab", ranks_of=lambda node: [node])
    summaries = watches.NodeSummaries(assignment, OwnRanks([SimpleNamespace(generation=0)]))
    monkeypatch.setattr(StoreLog, "gather", lambda *_: answers)

    def exchange():
        summaries._take_others(store, NodeSummary(100.0))
        return summaries.idle()

    if has_reported:
        watches.give_summary(store, 1, NodeSummary(0.0))
        assert exchange() == 0
    assert [exchange(), exchange()] == [0 if has_reported else 100, idle]
    assert exchange() == (8 if idle == 4 else idle)
    watches.give_summary(store, 1, NodeSummary(7.0))
    assert exchange() == 7
    store.close()


@pytest.mark.parametrize(("idle", "fails"), [(60.0, False), (600.0, True)])
def test_node_0s_own_idle_ranks_do_not_speak_for_it(idle, fails):
    proposed = []
    log = SimpleNamespace(
        probe=lambda _: [RankStatus(0, idle=900.0)], propose=proposed.append, post=lambda _: None
    )
    watches.ProgressWatch(OwnRanks(), 2, log, timeout=600)._examine(idle, limit=60)
    assert [cause.kind for cause in proposed] == ["stall"] * fails
