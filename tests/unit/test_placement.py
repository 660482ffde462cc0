"""Who takes which place, and which machine the failures point to."""

import random
import signal

import pytest

from adjourn._model import restarts
from adjourn._model.cause import Cause, died
from adjourn._model.restarts import HardwareStrikes


def raised(message):
    return Cause("exception", (0,), f"RuntimeError: {message}")


ECC = raised("CUDA error: uncorrectable ECC error encountered")


def test_a_plan_fills_places_with_spares_that_fit_and_never_goes_below_min():
    chance = random.Random(1)
    for _ in range(3000):
        shapes, spares = (chance.choices("aab", k=chance.randint(n, 7)) for n in (1, 0))
        nodes, least = range(len(shapes)), chance.randint(1, len(shapes))
        gone = {node for node in nodes if chance.random() < 0.2}
        unfit = {node for node in nodes if node not in gone and chance.random() < 0.3}
        excluded, swaps = restarts.plan_swaps(shapes, gone, unfit, spares, least)
        assert set(excluded) <= unfit and 2 * len(excluded) <= len(shapes) - len(gone)
        out = [shapes[node] for node in (*gone, *excluded)]
        vacant = sum(max(out.count(shape) - spares.count(shape), 0) for shape in "ab")
        assert (swaps is None) == bool(vacant)
        if swaps is not None:
            assert swaps.keys() == gone | set(excluded) and len(set(swaps.values())) == len(swaps)
            assert all(shapes[node] == spares[spare] for node, spare in swaps.items())
        without = restarts.plan_swaps(shapes, gone, (), spares, least)
        assert without.swaps is None or len(shapes) - vacant >= least


def test_a_lost_node_has_the_first_claim_on_a_spare():
    assert restarts.plan_swaps("aaaa", [3], [0], "a", 4) == ([], {3: 0})
    assert restarts.plan_swaps("aaaa", [3], [0], "a", 3) == ([0], None)
    assert restarts.plan_swaps("aaa", [], [0, 1], "aa", 1) == ([], {})


def test_nodes_keep_their_ranks_in_any_order_of_arrival():
    chance = random.Random(2)
    for _ in range(1000):
        earlier = [chance.choice([None, chance.randint(0, 8)]) for _ in range(chance.randint(1, 8))]
        order = restarts.node_order(earlier)
        assert sorted(order) == list(range(len(earlier)))
        assert all(earlier[order[s]] == s for s in earlier if s is not None and s < len(earlier))


def repeats(*attempts, start=HardwareStrikes()):  # noqa: B008
    for cause, is_ours in attempts:
        start = restarts.record_strike(start, cause, is_ours, 10.0)
    return start.is_repeated


@pytest.mark.parametrize(
    "cause",
    [ECC, raised("CUDA error: unspecified launch failure"), died(0, -signal.SIGSEGV, "h", 1)],
)
def test_the_second_failure_that_looks_like_hardware_counts(cause):
    assert not repeats((cause, True))
    assert repeats((cause, True), (raised("bad batch"), False), (cause, True))
    assert not repeats((cause, True), (cause, False), (cause, True))
    assert not repeats((cause, True), (cause, True), (raised("bad batch"), True))
    assert not repeats(
        (cause, True),
        (cause, True),
        start=HardwareStrikes(excluded_for=restarts.hardware_error(cause)),
    )


@pytest.mark.parametrize(
    "cause",
    [
        raised("bad batch"),
        raised("CUDA error: device-side assert triggered"),
        raised("CUDA out of memory. Tried to allocate 2 GiB"),
        died(0, -signal.SIGKILL, "h", 1),
        died(0, -signal.SIGBUS, "h", 1),
        died(0, 139, "h", 1),
    ],
)
def test_what_follows_the_data_never_counts(cause):
    assert not repeats(*[(cause, True)] * 10)
