"""The DistributedDataParallel models of a rank, and what their state says of a fault.

We only note each model as it is built. No hook is put on a model, a tensor or an optimizer.
"""

import contextlib
import gc
import math
import re
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from adjourn._os import frames, source_code, threads
from adjourn._torch import flight_recorder, missing, patch
from adjourn._torch.flight_recorder import Entry

_UPDATES = 5  # in-place changes of a parameter, more than loading checkpoints explains
_WATCHED_PARAMETERS = 8
_CHECK_SECONDS = 0.2
_NOT_FOR_ALL = re.compile(r"no_grad|inference_mode|rank|main_process|is_main|master|global_zero")


def tolerating_changes() -> contextlib.AbstractContextManager[None]:
    return missing.tolerated("DDP state", "faults of DDP models get a general message or none")


def trained(model: Any) -> dict[str, Any]:
    """In the order in which DDP numbers them."""
    named = model.module.named_parameters()
    return {n: p for n, p in named if p.requires_grad and n not in model.parameters_to_ignore}


class _Unproven(NamedTuple):
    """A model that has yet to reduce a gradient."""

    model: weakref.ref[Any]
    location: str
    versions: list[tuple[weakref.ref[Any], int]]  # of some parameters, when it was built


class Models:
    def __init__(self) -> None:
        self._all: list[weakref.ref[Any]] = []
        self._unproven: dict[int, _Unproven] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return patch.wrapped(DistributedDataParallel, "_ddp_init_helper", self._on_built)

    def _on_built(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        with tolerating_changes():
            self._note(model)
        return result

    def _note(self, model: Any) -> None:
        reference = weakref.ref(model)
        self._all = [*(each for each in self._all if each() is not None), reference]
        if model.process_group.size() > 1:
            last = list(trained(model).values())[-_WATCHED_PARAMETERS:]
            versions = [(weakref.ref(parameter), parameter._version) for parameter in last]
            self._unproven[id(model)] = _Unproven(
                reference, frames.location(frames.here()), versions
            )

    def unused_parameters(self) -> tuple[str, ...]:
        """Those that a backward has left without a gradient. Not for a rank that is in backward."""
        for model in (model for reference in self._all if (model := reference()) is not None):
            try:
                threads.bounded(model._check_reducer_finalized, _CHECK_SECONDS)
            except TimeoutError:  # another thread's backward holds the reducer's lock
                continue
            except RuntimeError as error:
                if found := re.search(r"did not receive grad for rank \d+: (.+)", str(error)):
                    names = dict(enumerate(trained(model)))
                    words = found[1].replace(",", " ").split()  # names, in torch's debug mode
                    return tuple(names.get(int(w), w) if w.isdigit() else w for w in words[:8])
        return ()

    def find_unreduced(self, recorded: Callable[[], list[Entry]]) -> str | None:
        """The line that built a model which is being trained, with no gradient reduced so far."""
        for key, (reference, location, versions) in self._unproven.copy().items():
            model = reference()
            if model is None or vars(model).get("_has_rebuilt_buckets"):  # after two reductions
                self._unproven.pop(key, None)
                continue
            alive = ((each(), first) for each, first in versions)
            changed = [p for p, first in alive if p is not None and p._version >= first + _UPDATES]
            if changed and self._unproven.pop(key, None) is not None:
                if not _may_be_reduced(model, recorded()) and _is_optimized(changed[0]):
                    return location
        return None


def _may_be_reduced(model: Any, entries: list[Entry]) -> bool:
    """By DDP or by hand. A recorder that is off, and a hook that compresses, prove nothing."""
    largest = max(parameter.numel() for parameter in trained(model).values())
    sums = (entry for entry in entries if "reduce" in flight_recorder.operation(entry))
    sizes = (sum(map(math.prod, entry.get("input_sizes", []))) for entry in sums)
    return not entries or bool(model._comm_hooks) or any(size >= largest for size in sizes)


def _is_optimized(parameter: Any) -> bool:
    """As opposed to a moving average of another model. Searches the heap, so it is for rare use."""
    if parameter.grad is not None:
        return True
    lists = [each for each in gc.get_referrers(parameter) if type(each) is list]
    groups = (each for each in gc.get_referrers(*lists) if type(each) is dict)
    return any("lr" in group and "params" in group for group in groups)


def is_forward_for_some_ranks(frame: FrameType | None) -> bool:
    """Whether the thread is in DDP's forward, for evaluation or under a condition on the rank."""
    for each in frames.outwards(frame):
        if each.f_code is DistributedDataParallel.forward.__code__:
            heads = (
                h
                for f in frames.users(frames.of_frame(each))
                for h in source_code.statement_heads(f)
            )
            return not each.f_locals["self"].training or any(map(_NOT_FOR_ALL.search, heads))
    return False
