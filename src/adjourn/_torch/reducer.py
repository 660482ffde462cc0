"""DDP's reducer, whose buckets decide the order in which gradients are added."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from adjourn._torch import ddp


def reduced_parameters(model: Any) -> list[Any]:
    """In the order in which the reducer numbers them."""
    return list(ddp.trained(model).values())


def left_out(model: Any) -> list[Any]:
    """The frozen parameters that it may never reduce, since they were frozen as it wrapped them.

    The reducer tells only how many it has, so these are all or none.
    """
    every = list(model.parameters())
    count = model.logger and model._get_ddp_logging_data().get("num_parameter_tensors")
    return [] if count == len(every) else [each for each in every if not each.requires_grad]


def models_of(modules: list[Any], parameters: list[Any]) -> list[Any]:
    """The DDP models that reduce any of `parameters`: in `modules`, or else on the heap."""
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
    """Whether its buckets are yet to be laid out anew, and that changes the sums.

    The sum of two numbers is the same in any order.
    """
    will_rebuild = model.static_graph or not model.find_unused_parameters
    return will_rebuild and not model._has_rebuilt_buckets and model.process_group.size() > 2


def replay(model: Any, order: list[int]) -> None:
    """Reduce zeros in that order, after which the buckets are as a first step leaves them."""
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
    """From a hook: call this at the end of backward, unless DDP's wait for its buckets raises.

    DDP queues that wait later than any hook of ours runs, so we join the queue twice.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(function))
