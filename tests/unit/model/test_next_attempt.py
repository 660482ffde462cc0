"""What follows an attempt."""

import pytest

from adjourn._model import restarts
from adjourn._model.cause import Cause


@pytest.mark.parametrize(
    ("facts", "step"),
    [
        ({"cause": None, "joining": True}, "stop"),
        ({}, "restart"),
        ({"restarts_left": 0}, "stop"),
        ({"leaving": 3}, "stop"),
        ({"leaving": 1, "restarts_left": 0}, "resize"),
        ({"leaving": 1, "must_stop": True}, "stop"),
        ({"leaving": 2}, "stop"),
        ({"leaving": 2, "replaceable": 1, "restarts_left": 0}, "resize"),
        ({"leaving": 3, "replaceable": 3}, "stop"),
        ({"lost": 2}, "replace"),
        ({"lost": 1, "can_reform": False}, "stop"),
        ({"cause": Cause("interrupt", (), "")}, "stop"),
        ({"cause": Cause("interrupt", (), ""), "joining": True}, "resize"),
    ],
)
def test_what_follows_an_attempt(facts, step):
    usual = {
        "cause": Cause("exit", (0,), ""),
        "restarts_left": 1,
        "nodes": 3,
        "min_nodes": 2,
        "can_reform": True,
    }
    assert restarts.next_step(restarts.AttemptFacts(**usual | facts)) == step
