"""Finds a rank's DistributedDataParallel models, and reads their reducers.

The first half serves the diagnosis: `Models` records each model as it is built, so that a failure
can be traced to unused parameters or to a forward that bypasses DDP. It puts no hook on a model, a
tensor or an optimizer.

The second half serves `keep()`, which must know which parameters DDP reduces, and after a restart
lays out the buckets as they were, since their layout decides the order of additions.
"""

import contextlib
import gc
import math
import re
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from adjourn._os import frames, source_code, threads
from adjourn._torch import contract, flight_recorder
from adjourn._torch.flight_recorder import Entry

_UPDATES = 5  # in-place changes of a parameter, more than loading checkpoints explains
_WATCHED_PARAMETERS = 8
_CHECK_SECONDS = 0.2
_NOT_FOR_ALL = re.compile(r"no_grad|inference_mode|rank|main_process|is_main|master|global_zero")


def tolerating_changes() -> contextlib.AbstractContextManager[None]:
    """Returns a context that turns an error from a changed DDP into one warning."""
    return contract.tolerated(contract.DDP_FAULTS)


def trained(model: Any) -> dict[str, Any]:
    """Returns the parameters that DDP reduces, by name, in the order in which it numbers them."""
    named = model.module.named_parameters()
    return {n: p for n, p in named if p.requires_grad and n not in model.parameters_to_ignore}


class _Unproven(NamedTuple):
    """A model that has yet to reduce a gradient."""

    model: weakref.ref[Any]
    location: str
    versions: list[tuple[weakref.ref[Any], int]]  # of some parameters, when it was built


class Models:
    """The DDP models that this rank has built while its guard was open."""

    def __init__(self) -> None:
        self._all: list[weakref.ref[Any]] = []
        self._unproven: dict[int, _Unproven] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which each new model is recorded."""
        contract.check(contract.DDP_FAULTS)
        return contract.wrapped(
            contract.DDP_FAULTS, DistributedDataParallel, "_ddp_init_helper", self._on_built
        )

    def _on_built(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        with tolerating_changes():
            self._record(model)
        return result

    def _record(self, model: Any) -> None:
        reference = weakref.ref(model)
        self._all = [*(each for each in self._all if each() is not None), reference]
        if model.process_group.size() > 1:
            last = list(trained(model).values())[-_WATCHED_PARAMETERS:]
            versions = [(weakref.ref(parameter), parameter._version) for parameter in last]
            self._unproven[id(model)] = _Unproven(
                reference, frames.location(frames.here()), versions
            )

    def unused_parameters(self) -> tuple[str, ...]:
        """Returns the names of some parameters that the last backward left without a gradient.

        Do not call it for a rank that is in backward, where more gradients may yet come.
        """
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
        """Returns the line that built a model which is being trained without any reduction.

        `recorded` returns the flight recorder's entries. Each model is judged only once.
        """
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
    """Whether DDP or the script may have reduced the model's gradients.

    It may if the recorder is off, or if a communication hook could have compressed them.
    """
    largest = max(parameter.numel() for parameter in trained(model).values())
    sums = (entry for entry in entries if "reduce" in flight_recorder.operation(entry))
    sizes = (sum(map(math.prod, entry.get("input_sizes", []))) for entry in sums)
    return not entries or bool(model._comm_hooks) or any(size >= largest for size in sizes)


def _is_optimized(parameter: Any) -> bool:
    """Whether an optimizer updates the parameter, which may else be a moving average of a model.

    This searches the heap, so it is for rare use.
    """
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
                for f in frames.user_frames(frames.of_frame(each))
                for h in source_code.statement_heads(f)
            )
            return not each.f_locals["self"].training or any(map(_NOT_FOR_ALL.search, heads))
    return False


def reduced_parameters(model: Any) -> list[Any]:
    """Returns the parameters that DDP reduces, in the order in which the reducer numbers them."""
    return list(trained(model).values())


def left_out_of_reduction(model: Any) -> list[Any]:
    """Returns the frozen parameters that DDP may not reduce, even if the script unfreezes them.

    DDP leaves out those that were frozen when it was built. The reducer tells only how many
    parameters it has, so the result is all of the frozen ones or none.
    """
    every = list(model.parameters())
    count = model.logger and model._get_ddp_logging_data().get("num_parameter_tensors")
    return [] if count == len(every) else [each for each in every if not each.requires_grad]


def models_of(modules: list[Any], parameters: list[Any]) -> list[Any]:
    """Returns the DDP models that reduce any of `parameters`.

    It looks in `modules` first, and searches the heap if some parameters are left over.
    """
    wanted = set(map(id, parameters))

    def among(things: list[Any]) -> list[Any]:
        models = (each for each in things if issubclass(type(each), DistributedDataParallel))
        built = (each for each in dict.fromkeys(models) if hasattr(each, "reducer"))
        return [each for each in built if not wanted.isdisjoint(map(id, reduced_parameters(each)))]

    found = among([each for module in modules for each in module.modules()])
    if not wanted - {id(p) for model in found for p in reduced_parameters(model)}:
        return found
    return among([*found, *gc.get_objects()])


def changes_layout(model: Any) -> bool:
    """Whether DDP has yet to rebuild its buckets, and that will change the sums' rounding.

    With two ranks it will not, since the sum of two numbers is the same in either order.
    """
    will_rebuild = model.static_graph or not model.find_unused_parameters
    return will_rebuild and not model._has_rebuilt_buckets and model.process_group.size() > 2


def replay_buckets(model: Any, order: list[int]) -> None:
    """Makes DDP rebuild its buckets as after a first step whose gradients came in that order.

    This is a collective, which reduces zeros. The parameters keep their gradients.
    """
    parameters, are_sparse = model._build_params_for_reducer()
    gradients = [parameter.grad for parameter in parameters]

    def mark_ready(gradient: Any) -> None:
        for index in order:
            model.reducer._autograd_hook(index)

    # The reducer finishes its work at the end of a backward, so there has to be one.
    with torch.enable_grad():
        for parameter, is_sparse in zip(parameters, are_sparse, strict=True):
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
        trigger = torch.zeros((), requires_grad=True, device=parameters[0].device)
        trigger.register_hook(mark_ready)
        model.reducer.prepare_for_forward()
        model.reducer.prepare_for_backward([])
        trigger.backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()


def after_reduction(function: Callable[[], None]) -> None:
    """Has `function` called at the end of this backward, unless DDP's wait for its buckets raises.

    Call it from a gradient hook. DDP's final callback is queued after ours, so ours queues a second
    one, which runs after DDP's.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(function))
