"""Telling from a thread's frame whether it may be waiting for a device's data."""

import dis
import sys
import types

import pytest

from adjourn._torch import patch
from adjourn._torch.host_reads import Wait, wait_in
from adjourn._torch.progress import Sampler


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x.cpu()", Wait.READ),
        ("y = x.to(\n'cpu'\n)", Wait.READ),
        ("x.write(x.item())", Wait.READ),
        ("x.synchronize()", Wait.READ),
        ("bool(x)", Wait.READ),
        ("if x: pass", Wait.READ),
        ("x.sleep(float('1'))", Wait.OTHER),
        ("x.write_record()", Wait.OTHER),
        ("x.get().cpu()", Wait.OTHER),
        ("x.equal(x)", Wait.UNKNOWN),
    ],
)
def test_the_first_call_on_a_line(line, expected):
    seen = []

    class Native:
        def __call__(self, *_):
            seen.append(wait_in(sys._getframe(1)))
            return self

        def __bool__(self):
            seen.append(wait_in(sys._getframe(1)))
            return True

        def __getattr__(self, name):
            return self

    exec(compile(line, "train.py", "exec"), {"x": Native()})
    assert seen[0] is expected


def test_a_sampled_read_stays_one_if_its_thread_moves_on_while_it_is_judged(monkeypatch):
    script = {}
    source = "def steps():\n    while True:\n        yield\n        yield 'x'.format()"
    exec(compile(source, "train.py", "exec"), script)
    steps, sampler = script["steps"](), Sampler(None)
    next(steps), next(steps)
    assert not sampler._waits_for_device(steps.gi_frame)

    def move_on(code, original=dis.get_instructions):
        next(steps)
        return original(code)

    monkeypatch.setattr(dis, "get_instructions", move_on)
    assert sampler._waits_for_device(steps.gi_frame)
    next(steps)
    assert sampler._waits_for_device(steps.gi_frame)


def test_a_wrapper_that_somebody_else_has_kept_does_nothing_afterwards():
    owner = types.SimpleNamespace(call=lambda: "original")
    with patch.wrapped(owner, "call", lambda original: f"around {original()}"):
        ours = owner.call
        owner.call = lambda: f"theirs {ours()}"
        assert owner.call() == "theirs around original"
    assert owner.call() == "theirs original"
