"""What `keep()` does on all ranks together: decide how the state is kept, and restore it."""

import contextlib
import functools
import importlib
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from adjourn._group import exceptions, process
from adjourn._keep import (
    catalog,
    context,
    rank_state,
    restore,
    script,
    search,
    serialize,
    slots,
    tensors,
    undo,
    way_back,
)
from adjourn._keep.catalog import COMMIT, FAILURE, FINISHED, FOLDER, SHARD, Failure, Header, Version
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.following import LOOPS, Follower
from adjourn._keep.passes import Passes
from adjourn._keep.rank_state import RankState
from adjourn._keep.restore import Inventory, Outcome, Restored, Sources
from adjourn._keep.save import FailureSaver
from adjourn._keep.script import Script
from adjourn._keep.slots import Memory
from adjourn._keep.steps import Backward, Steps
from adjourn._keep.tensors import ModelTensors
from adjourn._keep.variables import Variables
from adjourn._keep.way_back import WayBack
from adjourn._keep.writer import Writer
from adjourn._model.cause import Cause
from adjourn._torch import reducer

REPEAT_STATUS = 65  # EX_DATAERR
_CLOCK_TICK = 0.01  # by which a file's time may lag


@dataclass(frozen=True)
class Options:
    objects: dict[str, Any]  # that have a `state_dict`, and torch's generators
    values: dict[str, Any]  # all else that was passed
    step: int
    every: int | None
    folder: str


def _of_type(objects: dict[str, Any], kind: type) -> dict[str, Any]:
    return {name: each for name, each in objects.items() if isinstance(each, kind)}


class Contents:
    """All that one call of `keep()` keeps: what it was given, and what it has found."""

    def __init__(self, options: Options, caller: Script) -> None:
        self.found = search.Found(known=list(options.objects.values()))
        if not caller.is_in_adapter:
            self.found = search.find(caller, options.objects, options.values)
        self.objects: dict[str, Any] = {}
        for name, thing in (options.objects | self.found.objects).items():
            is_optimizer = isinstance(thing, torch.optim.Optimizer)
            inner = tensors.optimizers_in(name, thing) if is_optimizer else {name: thing}
            if name in inner:
                self.objects[name] = thing
            elif hasattr(thing, "param_groups"):
                self.objects[name] = rank_state.groups_of(thing)
            self.objects |= {key: each for key, each in inner.items() if key != name}
        if not (self.objects or options.values):
            raise TypeError(
                "keep() has found no model or optimizer in the script's variables. Call it below "
                "them, or pass them, as in keep(model=model, optimizer=optimizer)."
            )
        self.found.known += self.objects.values()
        self.found_names = self.objects.keys() - options.objects.keys()
        self.names = [*options.objects, *self.found.objects, *self.found.loaders]
        self.names += [
            n for n, each in options.values.items() if each is not None and n not in self.names
        ]
        self.settings = rank_state.settings(self.objects, options.step)
        if options.step == 0:
            values = {n: each for n, each in options.values.items() if type(each) in (int, float)}
            self.settings |= {name: script.describe(each) for name, each in values.items()}
        self.uneven: list[str] = []  # the modules whose untrained parameters differ by rank

    @property
    def modules(self) -> dict[str, Any]:
        return _of_type(self.objects, torch.nn.Module)

    @property
    def optimizers(self) -> dict[str, Any]:
        return _of_type(self.objects, torch.optim.Optimizer)

    def gather(self, value: Any) -> list[Any]:
        used = {p.device for each in self.modules.values() for p in each.parameters()}
        return context.gather(value, context.device_for({d for d in used if d.type != "cpu"}))

    def untrained(self) -> dict[str, float]:
        """For each module, the fingerprint of the parameters that only a copy would hold."""
        optimizers = self.optimizers.values()
        following = tensors.followers(self.modules, optimizers)
        large = {
            n: e for n, e in self.modules.items() if not (n in following and tensors.is_small(e))
        }
        parts = {name: tensors.untrained(each, optimizers) for name, each in large.items()}
        return {name: tensors.fingerprint_of(each) for name, each in parts.items() if each}

    def compare_untrained(
        self, of_ranks: list[dict[str, float]], every: int | None, job: RankContext
    ) -> None:
        """One rank's copy serves all, unless snapshots give each rank its own."""
        following = tensors.followers(self.modules, self.optimizers.values())
        for name in sorted({name for each in of_ranks for name in each}):
            is_everywhere = all(name in each for each in of_ranks)
            if is_everywhere and catalog.agree([each[name] for each in of_ranks]):
                continue
            if every or is_everywhere:
                self.uneven.append(name)
            elif name in following or name not in self.objects:
                self.objects.pop(name, None)
                self.names = [each for each in self.names if each != name]
                job.say_once(f"{name} is not kept, since only some ranks have it. Pass every=N.")


@dataclass
class Started:
    saver: FailureSaver
    follower: Follower | None
    gap: str  # a fault that the state is not protected from
    repeat: undo.Undo | None  # if this training had finished before a fault, and so runs again


def start(
    options: Options,
    contents: Contents,
    caller: Script,
    memory: Memory,
    first_run: int,
    job: RankContext,
) -> Started:
    """A collective. The states in the folder from before `first_run` are another experiment's."""
    if options.folder and not memory.is_launchers:
        # Now, and not at the failure: it takes a second, and would change Ctrl-C's exit status.
        importlib.import_module("adjourn._keep.folder_writer")
    model = ModelTensors(contents.modules, contents.optimizers, contents.found_names)
    needs_ddp = job.size > 1 and not model.has_shards
    modules = [each for each in contents.found.known if isinstance(each, torch.nn.Module)]
    wrappers = reducer.models_of(modules, model.trained if needs_ddp else [])
    small, follower = _small_state(options, contents, caller, model, wrappers, job)
    facts: dict[str, Any] = {
        "arguments": [options.step, options.every],
        "fingerprint": tensors.fingerprint_of(model.optimized),
        "is_sharded": model.has_shards or _may_diverge(model, wrappers, job, options.every),
        "bytes": model.expected_bytes(),
    }
    peers = KeepGroup(memory, model.devices, facts)
    if any(each["arguments"] != facts["arguments"] for each in peers.facts):
        raise ValueError("keep() needs the same step= and every= on all ranks")
    is_sharded = bool(contents.uneven and options.every)
    is_sharded |= any(each["is_sharded"] for each in peers.facts)
    is_sharded |= not catalog.agree([each["fingerprint"] for each in peers.facts])
    with contextlib.ExitStack() as on_error:
        port = peers.serve(job.warn)
        if peers.server:
            on_error.callback(peers.server.hang_up)
        if peers.rank == peers.leader:
            undo.recover(memory)
        share = restore.own_inventory(memory, peers, options.folder, first_run)
        lack = _shortage(peers, is_sharded, share["held"])
        ports, shortages, shares = zip(*peers.gather([port, lack, share]), strict=True)
        peers.ports, inventory = list(ports), restore.whole_inventory(list(shares))
        _stop_if_hopeless(inventory.failure, job)
        sources = functools.partial(
            Sources, memory=memory, peers=peers, directory=options.folder, is_moot=job.has_failed
        )
        restoring = restore.Restore(model, small, peers, sources, has_way_back=bool(follower))
        restored = restoring.run(inventory, options.step, options.folder)
        run = max([peers.time_ns, first_run, *(entry.run + 1 for entry, _ in inventory.found)])
        first = Header(COMMIT, peers.rank, peers.size, run, options.step)
        if restored:
            on_error.callback(restored.close)
            state = restored.state
            first = first._replace(step=state.label.step, turn=state.turn)
            first = first._replace(run=state.label.run if state.size == peers.size else run)
        writer = Writer(memory, peers, model, is_sharded, job.warn)
        on_error.callback(writer.close)
        first = first._replace(checked_at=first.step, fingerprint=model.fingerprint())
        backward = Backward(model.trained, wrappers)
        steps = Steps(model, small, follower, backward, writer, job, first, run, options.every)
        on_error.callback(steps.close)
        undoing = undo.Undo(memory, first._replace(run=run))
        if follower:
            follower.passes.watch(contents.found.iterators, job.warn)
        if restored and follower and way_back.is_needed(restored.note):
            steps.way_back = WayBack(restored, follower, small, model, peers, undoing)
        outcome = (
            _set_small_state(restored, small, steps, peers, bool(follower)) if restored else None
        )
        _discard_unused(memory, peers, restored)
        lack = next(filter(None, shortages), None)
        if not (lack or any(each.leader != FOLDER for each in inventory.found)):
            _say_contents(contents, peers, is_sharded, bool(follower), job)
        has_finished = any(entry.kind == FINISHED for entry, _ in inventory.found)
        _say_origin(outcome, inventory, restoring.refusals, steps, options, has_finished, job)
        if lack:
            steps.is_off = True
            job.say_once(f"the state is not kept, and training goes on: {lack}")
        _begin(steps, writer, peers, options, contents, job, is_sharded, restored)
        if contents.uneven and not is_sharded:
            steps.once_settled = functools.partial(
                _say_if_uneven, contents.uneven, model, peers, steps, job
            )
        repeat = undoing if has_finished and follower else None
        if follower:
            _follow(follower, steps, repeat, job)
        on_error.pop_all()
    history = inventory.failure, Failure(run, first.step, "", first.step if restored else None)
    size = sum(each["bytes"] for each in peers.facts) if is_sharded else facts["bytes"]
    saver = FailureSaver(
        job, memory, peers, steps, writer, options.folder, is_sharded, size, *history
    )
    return Started(saver, follower, lack or _gap(options, job, is_sharded), repeat)


def _small_state(
    options: Options,
    contents: Contents,
    caller: Script,
    model: ModelTensors,
    wrappers: list[DistributedDataParallel],
    job: RankContext,
) -> tuple[RankState, Follower | None]:
    objects, found = dict(contents.objects), contents.found
    objects |= {name: rank_state.stateful(objects[name]) for name in model.unheld}
    own_wrappers = None if caller.is_in_adapter else wrappers
    small = RankState(
        objects, model.devices, contents.settings, contents.found_names, model.noted, own_wrappers
    )
    if caller.is_in_adapter:
        return small, None
    variables = Variables(caller, options.values, found.known)
    passes = Passes(found.loaders, list(objects.values()))
    return small, Follower(caller, variables, passes, model.devices, small.positions)


def _set_small_state(
    restored: Restored, small: RankState, steps: Steps, peers: KeepGroup, is_followed: bool
) -> Outcome:
    """A collective."""
    note, inexact = restored.note, restored.inexact
    order = serialize.loads(note[rank_state.ORDER]) if rank_state.ORDER in note else []
    inexact += steps.backward.replay(order)
    if steps.way_back:
        inexact += steps.way_back.begin()
    else:
        inexact += small.apply(note, restored.state.label.step)
        restored.close()
    if is_followed and LOOPS not in note:
        inexact.append("this state has neither the script's variables nor its place")
    if restored.check:
        steps.checks.expect(restored.check)
    told = peers.gather([sorted(restored.sources.origins), inexact, small.changed_settings(note)])
    merged = (
        [*dict.fromkeys(t for each in lists for t in each)] for lists in zip(*told, strict=True)
    )
    return Outcome(*merged)


def _say_contents(
    contents: Contents, peers: KeepGroup, is_sharded: bool, is_followed: bool, job: RankContext
) -> None:
    size = slots.megabytes(max(each["bytes"] for each in peers.facts))
    rest = " and the variables that the loop changes" if is_followed else ""
    job.say_once(
        f"keeping {restore.some(contents.names)}{rest}: {size} "
        + ("on each rank" if is_sharded else "in all")
    )


def _say_origin(
    outcome: Outcome | None,
    inventory: Inventory,
    refusals: list[str],
    steps: Steps,
    options: Options,
    has_finished: bool,
    job: RankContext,
) -> None:
    step = steps.committed.step
    parts = restore.summary(outcome, inventory, refusals, step)
    if has_finished:
        parts = parts or [f"resuming at step {step} from the script's own state"]
        parts.append("this training had finished before the fault, and the script does not skip it")
    if outcome and options.folder in outcome.origins and 0 < options.step < step:
        parts.append(
            f"the script's own checkpoint, of step {options.step}, is older. "
            "To go back to it, give another folder="
        )
    if steps.way_back and not steps.way_back.ends_at_turn:
        parts.append(f"step {step - 1} runs again to reach commit(), so it may log twice")
    if parts:
        job.say_restored("; ".join(parts), step)


def _follow(follower: Follower, steps: Steps, repeat: undo.Undo | None, job: RankContext) -> None:
    def on_arrival(inexact: list[str]) -> None:
        steps.on_arrival()
        steps.until_commit.enter_context(undo.naming_logs(noted_at - _CLOCK_TICK, began, job.say))
        if inexact:
            job.say_once(f"not exact: {restore.some(inexact)}")
        watch_repeat()

    def watch_repeat() -> None:
        if repeat:
            repeat.watch(lambda: True)

    noted_at, began = steps.way_back.noted_at if steps.way_back else 0, time.time()
    follower.loops.listener = steps
    follower.passes.on_begin, follower.passes.on_batch = steps.on_pass, steps.on_item
    if steps.way_back:
        steps.way_back.watch(on_arrival)
    else:
        watch_repeat()


def _say_if_uneven(
    names: list[str], model: ModelTensors, peers: KeepGroup, steps: Steps, job: RankContext
) -> None:
    """A collective. An average that was copied above DDP's broadcast is often even by now."""
    if not catalog.agree(peers.gather(model.fingerprint())):
        gap = f"{restore.some(names)} has parameters that differ by rank"
        job.warn(
            f"{gap}, so a fault loses all steps. Make it below DDP's wrapping, or pass every=N."
        )
        steps.on_gap(gap)


def _gap(options: Options, job: RankContext, is_sharded: bool) -> str:
    if not (job.may_restart or options.folder):
        return "the job has no restarts, and keep() no folder="
    if (is_sharded or job.size == 1) and not options.every:
        return "a rank that is killed takes its state with it, without every="
    return ""


def _may_diverge(
    model: ModelTensors, models: list[Any], job: RankContext, every: int | None
) -> bool:
    """Only DDP over all ranks proves that parameters which start equal stay so.

    With no DDP and no snapshots, the script is taken to reduce them itself. A restore checks that.
    """
    if job.size == 1 or not (models or every):
        return False
    spanning = (each for each in models if each.process_group.size() == job.size)
    reduced = {id(p) for each in spanning for p in reducer.reduced_parameters(each)}
    return not reduced.issuperset(map(id, model.trained))


def _shortage(peers: KeepGroup, is_sharded: bool, held: list[Header]) -> str | None:
    """One rank of each memory judges this, since it knows what is there already."""
    if peers.rank != peers.leader:
        return None
    here = [rank for rank, host in enumerate(peers.hosts) if host == peers.hosts[peers.rank]]
    if not is_sharded:
        here = [rank for rank in here if peers.leaders[rank] == rank]
    slots_each = 4 if is_sharded and peers.mirrors else 2
    needed = slots_each * sum(peers.facts[rank]["bytes"] for rank in here)
    largest = max(peers.facts[rank]["bytes"] for rank in here)
    return slots.shortage(largest, needed - sum(entry.length for entry in held))


def _stop_if_hopeless(failure: Failure | None, job: RankContext) -> None:
    if failure is None or failure.count < catalog.STOP_AT:
        return
    message = (
        f"giving up: step {failure.step} has failed {failure.count} times with {failure.error}, "
        "also after keep() fell back to an older state. Look at that step's code and data."
    )
    cause = Cause("repeat", (), message, status=REPEAT_STATUS)
    for guard in process.guards:
        guard.agreement.propose(cause)
    if job.launcher and not process.guards:
        job.launcher.fail(cause)
    raise exceptions.for_cause(cause)


def _discard_unused(memory: Memory, peers: KeepGroup, restored: restore.Restored | None) -> None:
    """Newer states that were refused, and the shards of ranks that are now on other nodes."""
    taken = restored.state.label if restored else Version(-1, -1)
    if peers.rank == peers.leader:
        here = {rank for rank, leader in enumerate(peers.leaders) if leader == peers.leader}
        here |= {rank for rank, mirror in enumerate(peers.mirrors or ()) if mirror in here}
        for entry in memory.entries():
            has_moved = entry.kind == SHARD and entry.rank not in here and entry.label != taken
            if has_moved or (entry.kind not in (FAILURE, FINISHED) and entry.label > taken):
                memory.discard(entry, frees_memory=has_moved)
    peers.gather(None)  # nobody writes before that


def _begin(
    steps: Steps,
    writer: Writer,
    peers: KeepGroup,
    options: Options,
    contents: Contents,
    job: RankContext,
    is_sharded: bool,
    restored: Restored | None,
) -> None:
    if steps.is_off:
        steps.step = steps.way_back.step if steps.way_back else steps.step
        return
    if job.launcher or options.folder:  # otherwise no memory outlives a rank's death
        try:
            writer.connect(job.has_failed)
        except OSError as error:
            job.warn(f"a lost node loses its state, since another cannot be reached ({error})")
    elif peers.server and not steps.way_back:
        peers.server.hang_up()
    if is_sharded and not options.every:
        job.say_once(
            "each rank has a state of its own, which is lost if the rank is killed. "
            "Pass every=N for snapshots."
        )
    is_resized = restored is not None and restored.state.size != peers.size
    takes_snapshot = is_resized or (is_sharded and bool(options.every))
    steps.begin(restored.note if restored else None, takes_snapshot)
    optimizers = contents.optimizers.values()
    inner = [
        each if tensors.is_zero(each) else tensors.inner_optimizer(each) for each in optimizers
    ]
    steps.update.watch(inner, steps.on_update)
    if job.size > 1 and not is_sharded:
        steps.backward.watch(steps.on_last_gradient)
