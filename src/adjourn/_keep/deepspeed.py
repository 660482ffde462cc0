"""Shows DeepSpeed's engine to `keep()` as a torch optimizer and some small state.

Under ZeRO each rank updates its own partition of the master weights, and the model's parameters
are copies of those. So we keep the partitions, and have DeepSpeed make the copies again. This runs
in a rank, and imports nothing of DeepSpeed's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from adjourn._keep.stateful import Stateful, groups_of

_MODEL, _OPTIMIZER, _ENGINE = "deepspeed_model", "deepspeed_optimizer", "deepspeed_engine"
NAMES = frozenset({_MODEL, _OPTIMIZER, _ENGINE})

_COUNTERS = "global_steps", "global_samples", "micro_steps", "skipped_steps", "_global_grad_norm"
_SUPPORTED_OPTIMIZERS = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
# With each of these, a part of the state is somewhere else.
_UNSUPPORTED_OPTIONS = {
    "swap_optimizer": "offloads to NVMe",
    "backup_optimizer": "offloads only a part of its state",
    "zenflow": "uses ZenFlow",
    "use_muon": "uses Muon",
    "torch_autocast_gradscaler": "uses torch's loss scaler",
}


def _is_engine(thing: object) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(thing).__mro__)


def _is_wrapper(optimizer: object) -> bool:
    """Whether it is one of DeepSpeed's wrapping optimizers, which hold their own master weights."""
    is_theirs = type(optimizer).__module__.startswith("deepspeed.runtime.")
    return is_theirs and hasattr(optimizer, "param_groups")


def _unsupported_option(wrapper: Any) -> str:
    """Returns why this optimizer of DeepSpeed's cannot be kept, or an empty text."""
    if type(wrapper).__name__ not in _SUPPORTED_OPTIMIZERS:
        return f"has DeepSpeed's {type(wrapper).__name__}"
    ways = (text for name, text in _UNSUPPORTED_OPTIONS.items() if getattr(wrapper, name, None))
    return next((f"has a ZeRO optimizer that {text}" for text in ways), "")


def problem_with(thing: Any) -> str:
    """Returns why an object that `replace_engine` has left as it was cannot be kept, or ""."""
    if _is_wrapper(thing):
        return "is DeepSpeed's optimizer, which keep() can restore only together with its engine"
    if _is_engine(thing) and _is_wrapper(thing.optimizer):
        way = _unsupported_option(thing.optimizer) or "is one of several engines"
        return f"{way}, which keep() cannot restore"
    return ""


def engines(things: Iterable[Any]) -> list[Any]:
    """Returns the DeepSpeed engines among these things that have an optimizer."""
    found = {id(each): each for each in things if _is_engine(each)}
    return [each for each in found.values() if hasattr(each.optimizer, "param_groups")]


def replace_engine(objects: dict[str, Any], found: list[Any]) -> dict[str, Any]:
    """Returns the objects, with stand-ins that `keep()` can restore for the engine and its parts.

    If there are several engines, or one with an unsupported option, they are added as they are.
    """
    if len(found) != 1:
        return objects | {f"engine{number or ''}": each for number, each in enumerate(found)}
    (engine,) = found
    wrapper = engine.optimizer
    if _is_wrapper(wrapper) and _unsupported_option(wrapper):
        return {"engine": engine} | objects
    own = set(map(id, engine.parameters()))
    parts = engine.lr_scheduler, wrapper, getattr(wrapper, "optimizer", None)

    def is_part(thing: Any) -> bool:
        if isinstance(thing, torch.nn.Module):
            return not own.isdisjoint(map(id, thing.parameters()))
        is_accelerates = type(thing).__module__ == "accelerate.utils.deepspeed"
        return is_accelerates or any(thing is each for each in parts)

    rest = {name: _partitions_of(each) for name, each in objects.items() if not is_part(each)}
    model = _WithoutParameters(engine.module) if _is_wrapper(wrapper) else engine.module
    optimizer = MasterWeights(engine) if _is_wrapper(wrapper) else wrapper
    state = _EngineState(engine)
    small = Stateful(state.get, state.set, is_shared=True)
    return {_MODEL: model, _OPTIMIZER: optimizer, _ENGINE: small} | rest


def _partitions_of(thing: Any) -> Any:
    """Returns a module with this rank's partitions of a model under stage 3, and all else as it is.

    At that stage even a teacher's parameters are empty, except while it runs.
    """
    named = dict(thing.named_parameters()) if isinstance(thing, torch.nn.Module) else {}
    if not any(hasattr(each, "ds_tensor") for each in named.values()):
        return thing
    shell = torch.nn.Module()
    shell._parameters |= {n.replace(".", "_"): getattr(p, "ds_tensor", p) for n, p in named.items()}
    return shell


class _WithoutParameters(torch.nn.Module):  # type: ignore[misc]
    """Wraps the model and hides its parameters, which DeepSpeed makes again from the masters."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._modules["model"] = model

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return iter(())


def _is_stage_3(wrapper: Any) -> bool:
    return hasattr(wrapper, "fp32_partitioned_groups_flat")


class MasterWeights(torch.optim.Optimizer):  # type: ignore[misc]
    """An optimizer with this rank's master weights and frozen parameters, and the real one's state.

    At stage 3 the real optimizer has no parameters between its steps, so it could not be saved
    itself.
    """

    def __init__(self, engine: Any) -> None:
        wrapper = engine.optimizer
        # An attribute that held it would be taken for the inner optimizer of a wrapper.
        self._get_real: Callable[[], Any] = lambda: wrapper.optimizer
        masters = [each for group in wrapper.optimizer.param_groups for each in group["params"]]
        if _is_stage_3(wrapper):
            masters = list(wrapper.fp32_partitioned_groups_flat)
        frozen = [getattr(p, "ds_tensor", p) for p in engine.parameters() if not p.requires_grad]
        super().__init__([{"params": masters + [each.detach() for each in frozen]}], {})
        self.state: Any = wrapper.optimizer.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        real = self._get_real()
        self.state = defaultdict(dict)
        super().load_state_dict(state)
        real.state.clear()
        real.state.update(self.state)
        self.state = real.state

    def register_step_pre_hook(self, hook: Any) -> Any:
        return self._get_real().register_step_pre_hook(hook)


class _EngineState:
    """Reads and sets the engine's counters, learning rates, scheduler and loss scaler."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._wrapper = engine, engine.optimizer
        real = self._wrapper.optimizer if _is_wrapper(self._wrapper) else self._wrapper
        self._groups = groups_of(real)

    def get(self) -> dict[str, Any]:
        engine, scaler = self._engine, getattr(self._wrapper, "loss_scaler", None)
        return {
            "counters": {name: getattr(engine, name, None) for name in _COUNTERS},
            "groups": self._groups.get(),
            "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
            "scaler": scaler and dict(vars(scaler)),
        }

    def set(self, state: dict[str, Any]) -> None:
        """Sets the state, and has DeepSpeed make the parameters again from the master weights.

        This is a collective, and the master weights must have been loaded.
        """
        engine, wrapper = self._engine, self._wrapper
        vars(engine).update(state["counters"])
        if state["scheduler"]:
            engine.lr_scheduler.load_state_dict(state["scheduler"])
        self._groups.set(state["groups"])
        if state["scaler"]:
            vars(wrapper.loss_scaler).update(state["scaler"])
        if _is_stage_3(wrapper):
            wrapper._partition_all_parameters()
            for index in range(len(wrapper.fp32_partitioned_groups_flat)):
                wrapper._reassign_or_swap_out_partitioned_parameters(index)
            wrapper.invalidate_secondary_tensor()
            if gathered := wrapper.persistent_parameters:
                gathered[0].all_gather(gathered)
        elif _is_wrapper(wrapper):
            wrapper.update_lp_params()
