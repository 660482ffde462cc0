"""Follows an unchanged script through its steps, by hooks on torch's modules and optimizers.

This runs in each rank of a drill, from the moment that torch is imported. It records the facts of
each update, and tells `Faults` of each moment that the script reaches. It adds no collective, and
changes no tensor.
"""

import collections
import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from adjourn._group import launcher_client
from adjourn._keep.optimizer_state import before_update, parameters_of
from adjourn._os import threads
from adjourn._probe import digests, faults, kept, records
from adjourn._probe.faults import Faults
from adjourn._probe.records import DrillConfig, Evaluation, Save, Strike, Unseen, Update
from adjourn._probe.saves import Saves
from adjourn._torch import contract, devices, patch

_EVALUATIONS_RECORDED = 4  # calls of each model, after each step
_IN_A_STEP = records.EXCEPTION, records.PREEMPTION
_MOST_BACKWARDS = 10_000  # through a model, without an update


@dataclass
class _Step:
    """What has happened since the last update."""

    facts: dict[str, str] = field(default_factory=dict)
    batches: list[str] = field(default_factory=list)
    evaluations: collections.Counter[int] = field(default_factory=collections.Counter)
    has_ddp: bool = False
    backwards: int = 0


class _Life:
    """One start of the training, in a new process or in a retry with a new process group.

    It reads the records of earlier lives, to learn which fault is next and where the script has
    resumed.
    """

    def __init__(self, config: DrillConfig, retries: int) -> None:
        self._folder, self.retries = config.folder, retries
        is_open = torch.distributed.is_initialized()  # the script may have started its own ranks
        self.rank = torch.distributed.get_rank() if is_open else int(os.environ["RANK"])
        self._name = config.start, int(os.environ["TORCHELASTIC_RESTART_COUNT"]), retries
        earlier = [each for each in records.Reader(config.folder).read() if each.life < self._name]
        self._earlier = [each for each in earlier if isinstance(each, Update)]
        self._saved = [None, *(each.done for each in earlier if isinstance(each, Save))][-1]
        left = config.faults[sum(isinstance(each, Strike) for each in earlier) :]
        self.faults = Faults(left[0] if left else None, self.rank, self._record_strike)
        self.done: int | None = None
        self._counts: dict[tuple[str, int], tuple[str, int]] = {}
        self.step = _Step()
        self.step_began = time.monotonic()

    def _record_strike(self) -> None:
        self.write(Strike, step_began=self.step_began)

    def write(self, kind: type[records.DrillRecord], **fields: Any) -> None:
        """Appends a record of that kind to this rank's file."""
        fields = {"done": self.done} | fields
        records.append(self._folder, kind(self._name, self.rank, time.monotonic(), **fields))

    def count(self, optimizer: Any, facts: dict[str, str]) -> tuple[str, int]:
        """Counts an update, and returns the optimizer's recorded name and its earlier updates."""
        parameters = parameters_of(optimizer)
        shapes = digests.of_values(type(optimizer).__name__, [each.numel() for each in parameters])
        # By its parameters, since a script may make a new optimizer for them in each phase.
        key = shapes, id(parameters[0])
        if key not in self._counts:
            taken = {name for name, _ in self._counts.values()}
            free = [each for each in self._earlier if each.optimizer not in taken]
            name, done = records.locate(free, shapes, facts, self._saved)
            if not name and self.done is not None:
                # A second optimizer shares the first step, and a later one begins a new phase.
                done = self.done if self.done > 1 else 0
            twins = sum(each.startswith(shapes) for each in taken)
            self._counts[key] = name or f"{shapes}#{twins}", done
        name, done = self._counts[key]
        self._counts[key] = name, done + 1
        self.done = max(self.done or 0, done)
        return name, done


class Probe:
    """The hooks that record one rank's forwards, updates, evaluations and saves."""

    def __init__(self, config: DrillConfig, wait_for_standbys: Callable[[float], None]) -> None:
        self._config, self._wait_for_standbys = config, wait_for_standbys
        self._saves, self._stopwatch = Saves(self), kept.Stopwatch()
        self._current: _Life | None = None
        self._world: weakref.ref[Any] | None = None
        self._depth = 0  # how many calls of modules are running
        self._on_inner_result: Callable[[Any], bool] | None = None
        self._stepping: collections.Counter[int] = collections.Counter()  # by the optimizer's id
        self._begun: dict[int, dict[str, Any]] = {}
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._probing = 0.0

    def install(self) -> None:
        contract.check(contract.DRILL)
        patch.wrap(torch.nn.Module, "__call__", self._call)
        register_optimizer_step_pre_hook(_uncompiled(self._before_step))
        register_optimizer_step_post_hook(_uncompiled(self._after_step))
        for kind, found in [
            (lr_scheduler.LRScheduler, self._schedulers),
            (lr_scheduler.ReduceLROnPlateau, self._schedulers),
            (torch.amp.GradScaler, self._scalers),
        ]:
            patch.wrap(kind, "__init__", functools.partial(_remember, found))
        self._saves.install()
        if not self._config.faults:
            self._stopwatch.install()
        if every := self._config.snapshot_steps:
            kept.take_snapshots_when(lambda: (self._life().done or 1) % every == 0)

    def _life(self) -> _Life:
        """Returns the present life, and begins a new one if the script has a new process group.

        The first begins only when it is needed, since a standby learns of its attempt only at its
        turn.
        """
        world, life = torch.distributed.group.WORLD, self._current
        is_retry = world is not None and self._world is not None and self._world() is not world
        if life is None or is_retry:
            life = self._current = _Life(self._config, life.retries + 1 if life else 0)
            self._stepping.clear()
        if world is not None:
            self._world = weakref.ref(world)
        return life

    def is_watching(self) -> bool:
        """Whether to record now.

        We do not in a standby or a loader's worker, on the way back of `keep()`, or where a read
        would ruin the capture of a CUDA graph.
        """
        if launcher_client.instead_of_connecting or torch.utils.data.get_worker_info():
            return False
        return not (devices.is_capturing(devices.used()) or kept.is_on_way_back())

    @contextlib.contextmanager
    def _own_time(self) -> Iterator[None]:
        """Counts the block's time as the probe's own, and turns gradients off in it."""
        devices.wait_for_streams()
        began = time.monotonic()
        with torch.no_grad():
            yield
        self._probing += time.monotonic() - began

    def _reach(self, kind: str) -> None:
        life = self._life()
        life.faults.reach(kind, life.done)

    def before_save(self, has_tensors: bool) -> None:
        life = self._life()
        life.faults.reach(records.SAVE, life.done, has_tensors)

    def on_saved(self, path: str, parts: dict[str, str], renamed_from: str = "") -> None:
        life = self._life()
        fault = life.faults.fault
        # In a save that is to be cut short, this write would be the one that kills the rank.
        if not (life.faults.has_struck and fault and fault.kind == records.SAVE):
            life.write(Save, path=path, parts=parts, renamed_from=renamed_from)

    def _call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps `Module.__call__`, and records each outermost call of a module with parameters."""
        if torch.compiler.is_compiling() or not threads.in_main_thread():
            return call(module, *args, **kwargs)
        # A loss or a transform has no parameters, and is no model.
        is_model = not self._depth and next(module.parameters(), None) is not None
        on_result = None
        if is_model and self.is_watching():
            begin = self._begin_forward if torch.is_grad_enabled() else self._begin_evaluation
            on_result = begin(module, [args, kwargs])
        self._depth += 1
        try:
            result = call(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if self._on_inner_result and self._on_inner_result(result):
            self._on_inner_result = None
        if on_result:
            self._on_inner_result = None
            on_result(result)
        return result

    def _begin_evaluation(self, model: Any, given: Any) -> Callable[[Any], None] | None:
        """Returns a function to record an evaluation's result, or None if this step has enough."""
        life = self._life()
        life.step.evaluations[id(model)] += 1
        if life.step.evaluations[id(model)] > _EVALUATIONS_RECORDED:
            return None
        with self._own_time():
            digest = digests.of_tensors(digests.tensors_in(given))

        def on_result(result: Any) -> None:
            self._reach(records.EVALUATION)
            with self._own_time():
                found = digests.of_tensors(digests.tensors_in(result))
                life.write(Evaluation, given=digest, result=found)

        return on_result

    def _begin_forward(self, model: Any, given: Any) -> Callable[[Any], None]:
        """Takes the digests of a call with gradients, and returns a function for its result.

        The call counts towards the step only once a gradient has come back to that result.
        """
        with self._own_time():
            inputs = (each for each in digests.tensors_in(given) if not each.requires_grad)
            batch, facts = [digests.of_tensors(inputs)], digests.of_generators()
            # DDP overwrites the other ranks' buffers, so a sound checkpoint has only rank 0's.
            if kept.is_on() or self._life().rank == 0:
                facts[records.BUFFERS] = digests.of_buffers(model)

        def on_first_layer(result: Any) -> bool:
            """Makes any fault planned for forward, and hooks this layer for one in backward.

            Its gradient is about the last, so the kill in backward comes amid the reduction.
            """
            for kind in records.FORWARD, *_IN_A_STEP:
                self._reach(kind)
            return _on_gradient(result, lambda: self._reach(records.BACKWARD))

        def on_gradient() -> None:
            step = self._life().step
            if batch:
                step.batches.append(batch.pop())
                step.facts = facts | step.facts
                step.has_ddp |= any(map(_is_ddp, model.modules()))
                step.backwards += 1
                if step.backwards == _MOST_BACKWARDS:
                    self._life().write(Unseen)

        def on_result(result: Any) -> None:
            with self._own_time():
                drawn = [n for n, now in digests.of_generators().items() if facts.get(n) != now]
            if drawn:
                facts[records.DRAWS] = digests.of_values(*map(facts.get, drawn))
            _on_gradient(result, on_gradient)

        self._on_inner_result = on_first_layer
        return on_result

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._life()
        self._stepping[id(optimizer)] += 1
        if self._stepping[id(optimizer)] > 1:  # a subclass calls its parent's `step()`
            return None
        self._begun.pop(id(optimizer), None)  # of a step that has raised

        def begin() -> None:
            if id(optimizer) not in self._begun:  # LBFGS repeats its closure
                _uncompiled(self._begin_update)(optimizer)

        return before_update(args, kwargs, begin)

    def _begin_update(self, optimizer: Any) -> None:
        """Collects the facts of an update, once its gradients are there."""
        life, parameters = self._life(), parameters_of(optimizer)
        if not (parameters and self.is_watching()):
            return
        with self._own_time():
            gradients = [each.grad for each in parameters if each.grad is not None]
            step, size = life.step, digests.norm_of(gradients)
            if not (size or step.backwards):  # `get_state_dict` makes a step on zeros
                return
            facts = step.facts | digests.of_optimizer(optimizer) | digests.of_settings(optimizer)
            facts |= kept.step()
            facts[records.GRADIENTS] = digests.of_tensors(gradients)
            if any(step.batches):
                facts[records.BATCH] = digests.of_values(*sorted(step.batches))
            schedulers = [e for e in self._schedulers if getattr(e, "optimizer", None) is optimizer]
            if schedulers:
                facts[records.SCHEDULE] = str(max(getattr(e, "last_epoch", 0) for e in schedulers))
            if scales := sorted(filter(None, map(_describe_scaler, self._scalers))):
                facts[records.SCALE] = ", ".join(scales)
            name, done = life.count(optimizer, facts)
        self._begun[id(optimizer)] = {
            "optimizer": name,
            "done": done,
            "before": facts,
            "gradient_size": size if math.isfinite(size) else None,
            "has_backward": bool(step.backwards),
            "has_ddp": step.has_ddp,
            "has_plateau": any(isinstance(e, lr_scheduler.ReduceLROnPlateau) for e in schedulers),
            "is_kept": kept.is_on(),
        }
        life.step = _Step()
        self._reach(records.BEFORE_UPDATE)
        for kind in () if step.backwards else _IN_A_STEP:  # its forward was not seen
            self._reach(kind)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Records the update, and then stands still or waits for standbys if that is planned."""
        self._stepping[id(optimizer)] -= 1
        if self._stepping[id(optimizer)] or not (fields := self._begun.pop(id(optimizer), None)):
            return
        life, config = self._life(), self._config
        with self._own_time():
            fields["after"] = digests.of_optimizer(optimizer) | kept.step(ahead=1)
        probing, self._probing = self._probing, 0.0
        life.write(Update, **fields, **self._stopwatch.lap(), probing=probing)
        self._saves.end_step()
        life.done = done = max(life.done or 0, fields["done"] + 1)
        if config.steps and done >= config.steps:
            faults.stand_still()
        # All ranks wait here, so that none of them waits in a collective.
        if (fault := life.faults.fault) and fault.done == done and config.standby_seconds:
            if fault.kind != records.PREEMPTION:
                self._wait_for_standbys(config.standby_seconds)
        life.step_began = time.monotonic()
        self._reach(records.AFTER_UPDATE)


def _uncompiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Does what `torch.compiler.disable` does, but does not import the compiler early."""
    return torch._disable_dynamo(functools.partial(method))


def _remember(found: Any, init: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps a class's `__init__`, and adds each new instance to `found`."""
    init(made, *args, **kwargs)
    found.add(made)


def _is_ddp(module: Any) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def _describe_scaler(scaler: Any) -> str:
    state = scaler.state_dict()
    return f"{state['scale']:g} (for {state['_growth_tracker']} steps)" if state else ""


def _on_gradient(result: Any, call: Callable[[], None]) -> bool:
    """Has `call` called when a gradient reaches the result. Returns False if none can."""
    tensors = [each for each in digests.tensors_in(result) if each.grad_fn is not None]
    for each in tensors:
        each.register_hook(lambda gradient: call())
    return bool(tensors)
