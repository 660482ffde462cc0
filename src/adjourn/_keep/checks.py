"""Compares a step that runs again after a restart with its first run.

A rank holds a few samples of its current step, and stores them only when the attempt fails. The
next rank of that number compares them with its own, and says what it has found.
"""

from collections.abc import Callable
from typing import Any

import torch

from adjourn._keep import serialize
from adjourn._model import render

BATCH, RATES, RANDOM, GRADIENTS = "batch", "learning rates", "random numbers", "gradients"

_ROUNDING = 1e-2  # of the largest gradient; kernels that are not deterministic stay well within it

Seen = dict[str, tuple[str, Any]]  # by what it is: which one it was, and the sample


class Checks:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._seen: dict[int, Seen] = {}  # by step
        self._expected: dict[int, Seen] = {}
        self._found: dict[str, str] = {}

    def dumps(self) -> bytes | None:
        return serialize.dumps(self._seen) if any(self._seen.values()) else None

    def expect(self, data: bytes) -> None:
        self._expected = serialize.loads(data, on_cpu=True)

    def see(self, step: int, what: str, sample: Any, which: str = "") -> None:
        self._seen.setdefault(step, {})[what] = which, sample
        which_before, before = self._expected.get(step, {}).get(what, (None, None))
        if what == GRADIENTS and not all(each.isfinite().all() for each in before or ()):
            return  # the first run was spoiled, which may be why the step runs again
        if which_before == which and self._found.get(what) != "different":
            now = serialize.loads(serialize.dumps(sample), on_cpu=True)
            self._found[what] = _compare(what, before, now)

    def end_step(self, step: int) -> None:
        self._seen = {step: self._seen.get(step, {})}
        if self._found:
            self._say(_verdict(step, self._found))
            self._expected, self._found = {}, {}


def _compare(what: str, before: Any, now: Any) -> str:
    if what == RANDOM:  # NumPy may have been imported in only one of the runs
        before, now = ({k: each[k] for k in before.keys() & now.keys()} for each in (before, now))
    if serialize.equal(before, now):
        return "equal"
    if what == GRADIENTS and [each.shape for each in before] == [each.shape for each in now]:
        pairs = [(a.float(), b.float()) for a, b in zip(before, now, strict=True)]
        if all(torch.dist(a, b, torch.inf) <= _ROUNDING * a.abs().max() for a, b in pairs):
            return "close"
    return "different"


def _verdict(step: int, found: dict[str, str]) -> str:
    def those(result: str) -> str:
        names = BATCH, RATES, RANDOM, GRADIENTS
        return render.listed([each for each in names if found.get(each) == result])

    if "different" in found.values():
        return f"not exact: step {step} differs from its first run in its {those('different')}"
    parts = [f"exact in its {those('equal')}"] if "equal" in found.values() else []
    if "close" in found.values():
        parts.append("its gradients differ by under 1%, as from kernels that are not deterministic")
    return f"step {step} was checked against its first run: {'; '.join(parts)}"
