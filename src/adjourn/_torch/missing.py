"""Serves `_group/probes.py` until that calls `contract.tolerated` itself."""

import contextlib

from adjourn._torch import contract


def tolerated(what: str, consequence: str) -> contextlib.AbstractContextManager[None]:
    return contract.tolerated(contract.Feature("torch", what, consequence))
