"""Does the work of `keep()`: decides how the state is kept, restores it, and installs the hooks.

All ranks run this together, on the thread that called `keep()`. `KeptObjects` first collects what
is to be kept. `start` then goes through these stages, and the functions below it are their parts:

1. The ranks compare their tensors, and agree on whether the state is replicated or sharded.
2. They take an inventory of all memories and of the folder.
3. They load the newest state that all of them can use, and discard the newer ones.
4. They set up the notes, the snapshots and the second copy for the steps to come.

If the state cannot be kept, for lack of memory or because of a tensor's kind, the job is told so
and trains on.
"""

import contextlib
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from adjourn._group import exceptions, process
from adjourn._keep import (
    budget,
    catalog,
    context,
    deepspeed,
    host_memory,
    rank_state,
    restore,
    samples,
    script,
    search,
    serialize,
    slots,
    tensors,
    undo,
    way_back,
)
from adjourn._keep.attributes import Attributes
from adjourn._keep.catalog import (
    BASE,
    CHECK,
    CLAIM,
    COMMIT,
    COPIES,
    FINISHED,
    FOLDER,
    NOTES,
    SHARD,
    Header,
    Refused,
    RepeatedFailure,
    Version,
)
from adjourn._keep.claims import Claim
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.deferred import NoteQueue
from adjourn._keep.folder_saves import FolderSaves
from adjourn._keep.forecast import Forecast
from adjourn._keep.passes import Passes
from adjourn._keep.placement import Placement, Sizes, shared_owners
from adjourn._keep.rank_state import RankState
from adjourn._keep.restore import Inventory, Restored, RestoreOutcome
from adjourn._keep.resume import LOOPS, VARIABLES, ScriptFollower
from adjourn._keep.save import FailureSaver
from adjourn._keep.script import Script
from adjourn._keep.slots import Memory
from adjourn._keep.snapshots import Snapshots, bytes_for_each
from adjourn._keep.stateful import Stateful, groups_of
from adjourn._keep.steps import BackwardHooks, OptimizerUpdate, Steps
from adjourn._keep.tensors import ModelTensors
from adjourn._keep.variables import ScriptVariables
from adjourn._keep.way_back import WayBack
from adjourn._keep.writer import SecondCopy, Writer
from adjourn._model.cause import Cause
from adjourn._os import console
from adjourn._torch import contract, ddp

REPEAT_STATUS = 65  # EX_DATAERR
# An average that was copied before DDP's broadcast differs by rank, but often only in a few steps.
_SETTLING_STEPS = 4
_CLOCK_TICK = 0.01  # seconds by which a file's modification time may lag the clock


@dataclass(frozen=True)
class Options:
    """The arguments of `keep()`, once they have been checked."""

    objects: dict[str, Any]  # that have a `state_dict`, and torch's generators
    values: dict[str, Any]  # all else that was passed
    step: int
    every: int | None
    folder: str
    # An adapter's check. It is called with the restored note or None, and may raise on all ranks.
    check_note: Callable[[serialize.Note | None], None] = lambda note: None


def _of_type(objects: dict[str, Any], kind: type) -> dict[str, Any]:
    return {name: each for name, each in objects.items() if isinstance(each, kind)}


def _require_private_names(things: list[Any]) -> None:
    """Raises MissingName if a library lacks what `keep()` needs for one of these objects."""
    parts = [*things, *(each.optimizer for each in deepspeed.engines(things))]
    parts += [vars(each).get("base_dataloader") for each in things if isinstance(each, DataLoader)]
    kinds, seen = set(map(type, parts)), set[Any]()
    for model in (each for each in things if isinstance(each, torch.nn.Module)):
        for _, module in torch.nn.Module.named_modules(model, seen):
            kinds.update([type(module), *map(type, module._parameters.values())])
    names = {base.__name__ for kind in kinds for base in kind.__mro__}
    contract.require(*(each for name, each in contract.KEEP_BY_CLASS.items() if name in names))


class KeptObjects:
    """All that one call of `keep()` keeps: what it was given, and what it has found."""

    def __init__(self, options: Options, caller: Script) -> None:
        contract.require(contract.KEEP)
        self.found = search.find(caller, options.objects, options.values)
        _require_private_names([*self.found.known, *options.values.values()])
        self.attributes = Attributes(caller, self.found) if caller.is_in_adapter else None
        self.objects: dict[str, Any] = {}
        engines = deepspeed.engines(self.found.known)
        for name, thing in deepspeed.replace_engine(
            options.objects | self.found.objects, engines
        ).items():
            is_optimizer = isinstance(thing, torch.optim.Optimizer)
            inner = tensors.optimizers_in(name, thing) if is_optimizer else {name: thing}
            if name in inner:
                self.objects[name] = thing
            elif hasattr(thing, "param_groups"):
                self.objects[name] = groups_of(thing)
            self.objects |= {key: each for key, each in inner.items() if key != name}
        if not (self.objects or options.values):
            raise TypeError(
                "keep() has found no model or optimizer in the script's variables. Call it below "
                "them, or pass them, as in keep(model=model, optimizer=optimizer)."
            )
        self.found.known += self.objects.values()
        self.found_names = self.objects.keys() - options.objects.keys() - deepspeed.NAMES
        self.names = [n for n, each in options.objects.items() if not isinstance(each, Stateful)]
        self.names += [*self.found.objects, *(() if self.attributes else self.found.loaders)]
        self.names += [
            n for n, each in options.values.items() if each is not None and n not in self.names
        ]
        self.settings = rank_state.settings(self.objects, options.step)
        if options.step == 0:
            values = {n: each for n, each in options.values.items() if type(each) in (int, float)}
            self.settings |= {name: script.describe(each) for name, each in values.items()}
        self.is_uneven = False  # some module's untrained parameters differ by rank
        self.is_ranks_own = False  # only some ranks have a module with untrained parameters

    @property
    def modules(self) -> dict[str, Any]:
        return _of_type(self.objects, torch.nn.Module)

    @property
    def optimizers(self) -> dict[str, Any]:
        return _of_type(self.objects, torch.optim.Optimizer)

    def require_known_optimizers(self) -> None:
        """Raises Refused for a DeepSpeed engine or optimizer that cannot be restored."""
        for name, thing in self.objects.items():
            if problem := deepspeed.problem_with(thing):
                raise Refused(f"{name} {problem}")

    def gather(self, value: Any) -> list[Any]:
        used = {p.device for each in self.modules.values() for p in each.parameters()}
        return context.gather(value, context.device_for({d for d in used if d.type != "cpu"}))

    def _untrained(self) -> dict[str, float]:
        """Returns each module's fingerprint of the parameters that no optimizer trains.

        Small followers are left out, since they go into each rank's notes and so may differ by
        rank.
        """
        optimizers = self.optimizers.values()
        following = tensors.followers(self.modules, optimizers)
        large = {
            n: e for n, e in self.modules.items() if not (n in following and tensors.is_small(e))
        }
        parts = {name: tensors.untrained(each, optimizers) for name, each in large.items()}
        return {name: samples.fingerprint_of(each) for name, each in parts.items() if each}

    def compare_untrained(self) -> None:
        """Sets `is_uneven` and `is_ranks_own` from all ranks' modules. This is a collective."""
        of_ranks = self.gather(self._untrained())
        for name in {name for each in of_ranks for name in each}:
            if not all(name in each for each in of_ranks):
                self.is_ranks_own = True
            elif not catalog.fingerprints_agree([each[name] for each in of_ranks]):
                self.is_uneven = True


@dataclass
class StartedKeep:
    """The parts that `start` has set up, and that keep the state from then on."""

    saver: FailureSaver
    follower: ScriptFollower | None
    gap: str  # a fault that the state is not protected from
    repeat: undo.Undo | None  # protects the files, if this training had finished and runs again
    arrive: Callable[[], None] | None  # for an adapter to call, if a state was restored


def start(
    options: Options,
    contents: KeptObjects,
    caller: Script,
    memory: Memory,
    claim: Claim,
    write_folder: Callable[[], None],
    job: RankContext,
) -> StartedKeep:
    """Restores the newest usable state, if any, and begins to keep it. This is a collective.

    `write_folder` asks the launcher to write the snapshot that is held for the folder.
    """
    directory = claim.directory
    if directory and not memory.is_launchers:
        # Import it now. At the failure it would take a second, and change Ctrl-C's exit status.
        importlib.import_module("adjourn._keep.folder_writer")
        contract.check(contract.STOCK_CHECKPOINT)
    contents.compare_untrained()
    model = ModelTensors(contents.modules, contents.optimizers, contents.found_names)
    needs_ddp = job.size > 1 and not model.has_shards
    modules = [each for each in contents.found.known if isinstance(each, torch.nn.Module)]
    wrappers = ddp.models_of(modules, model.trained if needs_ddp else [])
    small, follower = _small_state(options, contents, caller, model, wrappers, job)
    peers = KeepGroup(memory, model.devices, _rank_facts(options, contents, model, wrappers, job))
    if any(each["arguments"] != peers.facts[0]["arguments"] for each in peers.facts):
        raise ValueError("keep() needs the same step= and every= on all ranks")
    peers.placement = _placement(options, contents, peers)
    with contextlib.ExitStack() as on_error:
        port = peers.serve(job.warn)
        if peers.server:
            on_error.callback(peers.server.hang_up)
        inventory, outage, lack, crowding = _take_inventory(memory, claim, peers, port)
        unrestorable = next(filter(None, (each["problem"] for each in peers.facts)), "")
        _stop_if_hopeless(inventory.failure, job)
        restored, refusals = None, list[str]()
        if not unrestorable:
            restored, refusals = restore.load_newest(
                inventory,
                model,
                small,
                peers,
                memory,
                job,
                first_step=options.step,
                directory=directory,
                is_followed=bool(follower),
            )
        if restored:
            on_error.callback(restored.close)
        options.check_note(restored.note if restored else None)
        claim.go_on_despite(outage, bool(restored), job)
        run = max([peers.time_ns, claim.first_run, *(e.run + 1 for e, _ in inventory.found)])
        first = _first_header(peers, run, options.step, restored)
        if restored and restored.state.size == peers.size and not restored.state.is_replicated:
            if not (restored.state.has_replicas and peers.placement.is_sharded):
                peers.placement = peers.placement.apart()
        is_sharded, update = peers.placement.is_sharded, OptimizerUpdate(model.devices, job.size)
        writer = Writer(memory, peers, model, NoteQueue(model.devices, update.raise_if_aborted))
        on_error.callback(writer.close)
        backward = BackwardHooks(model.trained, wrappers, model.devices)
        steps = Steps(model, small, follower, backward, update, writer, job, first, run)
        on_error.callback(steps.close)
        if job.size > 1 and not is_sharded:
            steps.unreduced = [p for each in wrappers for p in ddp.left_out_of_reduction(each)]
        undoing = undo.Undo(memory, first._replace(run=run))
        if follower:
            follower.passes.watch(contents.found.iterators, job.warn)
        if restored and follower and way_back.is_needed(restored.note):
            steps.way_back = WayBack(restored, follower, small, model, peers, undoing)
        outcome = (
            _set_small_state(restored, small, steps, peers, bool(follower)) if restored else None
        )
        _tidy_memory(memory, peers, inventory, restored, first.step)
        lack = unrestorable or lack
        if not (lack or any(at != FOLDER and e.kind != CLAIM for e, at in inventory.found)):
            makes_copies = job.may_restart or bool(directory)
            _say_contents(contents, model, peers, bool(follower), makes_copies, job)
        has_finished = claim.has_gone_on or any(
            entry.kind == FINISHED for entry, _ in inventory.found
        )
        _say_origin(outcome, inventory, refusals, steps, options, has_finished, job)
        saves = FolderSaves(directory, memory, console.say) if directory else None
        gap = lack or _why_no_snapshots(options, model, peers, job, crowding)
        if lack:
            steps.is_off = True
            job.say_once(f"the state is not kept, and training goes on: {lack}")
        elif options.every or not gap:
            write = (write_folder if memory.is_launchers else saves.write_held) if saves else None
            steps.snapshots = Snapshots(
                memory, peers, writer, model, job, first.step, options.every, write
            )
            if saves and peers.rank == 0 and (grace := job.grace):
                steps.snapshots.forecast = Forecast(directory, _node_share(peers), grace, job.warn)
            if not peers.placement.is_apart and (is_sharded or contents.is_uneven or not wrappers):
                settling = _SETTLING_STEPS if contents.is_uneven else 1
                steps.snapshots.watch_for_divergence(first.step + settling)
        _begin_keeping(steps, writer, peers, options, contents, job, restored)
        repeat = undoing if has_finished and follower else None
        if follower:
            _connect_follower(follower, steps, repeat, job)
        arrive = None
        if restored and contents.attributes:
            arrive = _arrival_for_adapter(restored, small, steps, contents.attributes, job)
        on_error.pop_all()
    history = (
        inventory.failure,
        RepeatedFailure(run, first.step, "", first.step if restored else None),
    )
    size = sum(peers.placement.state_bytes(peers.sizes))
    saver = FailureSaver(job, memory, peers, steps, writer, saves, size, *history)
    return StartedKeep(saver, follower, gap, repeat, arrive)


def _placement(options: Options, contents: KeptObjects, peers: KeepGroup) -> Placement:
    """Decides whether all ranks, some replicas or no two ranks can share a copy."""
    facts = peers.facts
    is_sharded = (
        contents.is_ranks_own
        or bool(contents.is_uneven and options.every)
        or any(each["is_sharded"] for each in facts)
        or not catalog.fingerprints_agree([each["fingerprint"] for each in facts])
    )
    firsts = [None if contents.is_ranks_own else each["first_replica"] for each in facts]
    owners = shared_owners(firsts, [each["shard_fingerprint"] for each in facts])
    return Placement(peers.hosts, peers.leaders, owners if is_sharded else None)


def _take_inventory(
    memory: Memory, claim: Claim, peers: KeepGroup, port: int
) -> tuple[Inventory, str, str, str]:
    """Finds out what all memories and the folder hold, and shares the ports. This is a collective.

    Returns the inventory and three reasons, each empty if all is well: why the folder cannot be
    used, why no copy fits into memory, and why snapshots do not.
    """
    share, room = claim.inventory() if peers.rank == 0 else {}, ["", ""]
    if peers.rank == peers.leader:
        undo.recover(memory)
        share |= restore.memory_inventory(memory)
        room = host_memory.problems(peers, memory.entries())
    ports, rooms, shares = zip(*peers.gather([port, room, share]), strict=True)
    peers.ports = list(ports)
    lack, crowding = (next(filter(None, each), "") for each in zip(*rooms, strict=True))
    return restore.whole_inventory(list(shares)), shares[0].get("outage", ""), lack, crowding


def _first_header(peers: KeepGroup, run: int, step: int, restored: Restored | None) -> Header:
    """Returns the header of the commit from which this rank goes on."""
    first = Header(COMMIT, peers.rank, peers.size, run, step)
    if restored is None:
        return first
    state = restored.state
    run = state.label.run if state.size == peers.size else run
    return first._replace(step=state.label.step, turn=state.turn, run=run)


def _rank_facts(
    options: Options,
    contents: KeptObjects,
    model: ModelTensors,
    wrappers: list[Any],
    job: RankContext,
) -> dict[str, Any]:
    """Returns what the other ranks must know of this one, as a JSON value."""
    try:
        contents.require_known_optimizers()
        model.require_restorable()
        sizes, problem = model.expected_bytes(), ""
    except Refused as reason:
        sizes, problem = Sizes(0, 0), str(reason)
    first_replica = None if problem else model.first_replica()
    return {
        "arguments": [options.step, options.every],
        "fingerprint": samples.fingerprint_of(model.optimized),
        "is_sharded": model.has_shards or _may_diverge(model, wrappers, job, options.every),
        "first_replica": first_replica,
        "shard_fingerprint": first_replica is not None and model.fingerprints(True)[1].value(),
        "sizes": sizes,
        "problem": problem,
        "timeout": job.longest_wait,
    }


def _small_state(
    options: Options,
    contents: KeptObjects,
    caller: Script,
    model: ModelTensors,
    wrappers: list[DistributedDataParallel],
    job: RankContext,
) -> tuple[RankState, ScriptFollower | None]:
    """Returns the two sources of a note: the objects' state, and the follower of the script.

    Under an adapter there is no follower, and the attributes of the framework's objects take the
    place of the script's variables.
    """
    objects, found = dict(contents.objects), contents.found
    objects |= {name: rank_state.stateful(objects[name]) for name in model.unheld}
    if attributes := contents.attributes:
        attributes.watch(job.warn)
        objects[VARIABLES] = Stateful(attributes.get, attributes.set)
    small = RankState(
        objects, model.devices, contents.settings, contents.found_names, model.noted, wrappers
    )
    if caller.is_in_adapter:
        return small, None
    contract.check(contract.SAFETENSORS)  # which only the way back uses
    variables = ScriptVariables(caller, options.values, found.known)
    passes = Passes(found.loaders, list(objects.values()))
    return small, ScriptFollower(caller, variables, passes, model.devices, small.positions)


def _set_small_state(
    restored: Restored, small: RankState, steps: Steps, peers: KeepGroup, is_followed: bool
) -> RestoreOutcome:
    """Sets the restored small state, or begins the way back to it. This is a collective.

    Returns what all ranks together have to say of the restore.
    """
    note, inexact = restored.note, restored.inexact
    order = serialize.loads(note[rank_state.ORDER]) if rank_state.ORDER in note else []
    inexact += steps.backward.replay(order)
    if steps.way_back:
        inexact += steps.way_back.begin()
    else:
        inexact += small.apply(note, restored.state.label.step)
        if is_followed:
            restored.close()
    if is_followed and LOOPS not in note:
        inexact.append("this state has neither the script's variables nor its place")
    if restored.check:
        steps.checks.expect(restored.check)
    told = peers.gather([sorted(restored.sources.origins), inexact, small.changed_settings(note)])
    merged = (
        [*dict.fromkeys(t for each in lists for t in each)] for lists in zip(*told, strict=True)
    )
    return RestoreOutcome(*merged)


def _arrival_for_adapter(
    restored: Restored, small: RankState, steps: Steps, attributes: Attributes, job: RankContext
) -> Callable[[], None]:
    """Returns the function that an adapter calls once its loop is at the kept place.

    That function sets the state again, since the hooks that the framework has run on its way into
    the loop may have changed it.
    """
    loaded = restored.tensors.signature()

    def arrive() -> None:
        with contextlib.closing(restored):
            if not restored.tensors.is_as_loaded(loaded):
                restored.load_again()
        small.set_again(restored.note)  # what it cannot set was named at the restore
        steps.on_adapters_arrival()
        if attributes.inexact:
            job.say(f"not exact: {restore.short_list(attributes.inexact)}")

    return arrive


def _say_contents(
    contents: KeptObjects,
    model: ModelTensors,
    peers: KeepGroup,
    is_followed: bool,
    makes_copies: bool,
    job: RankContext,
) -> None:
    """Prints what is kept, how large it is, and how much host memory it takes."""
    sizes, placement = peers.sizes, peers.placement
    size, base = slots.megabytes(max(map(sum, sizes))), max(each.base for each in sizes)
    rest = " and the variables that the loop changes" if is_followed else " and the trainer's state"
    job.say_once(
        f"keeping {restore.short_list(contents.names)}{rest}: {size} "
        + ("on each rank" if placement.is_sharded else "in all")
        + (f", of which {slots.megabytes(base)} is frozen and copied once" if base else "")
        + (f"; {host_memory.in_words(placement, sizes)}" if makes_copies else "")
    )
    if model.left_out:
        job.say_once(
            f"a restart leaves {restore.short_list(model.left_out)} as the script makes it, since "
            "that kind of frozen tensor cannot be copied"
        )


def _say_origin(
    outcome: RestoreOutcome | None,
    inventory: Inventory,
    refusals: list[str],
    steps: Steps,
    options: Options,
    has_finished: bool,
    job: RankContext,
) -> None:
    """Prints where the state came from and what that costs, unless this is a fresh start."""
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
        job.say_restored("; ".join(parts), step, restore.repeated_steps(inventory, step))


def _connect_follower(
    follower: ScriptFollower, steps: Steps, repeat: undo.Undo | None, job: RankContext
) -> None:
    """Has the script's loops and loaders report to `steps`, and protects rewritten files."""

    def on_arrival(inexact: list[str]) -> None:
        steps.on_arrival()
        steps.until_commit.enter_context(undo.naming_logs(noted_at - _CLOCK_TICK, began, job.say))
        if inexact:
            job.say_once(f"not exact: {restore.short_list(inexact)}")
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


def _node_share(peers: KeepGroup) -> int:
    """Returns the bytes that each node writes of a state, once the folder has its base."""
    return peers.placement.state_bytes(peers.sizes).copy // len(set(peers.hosts))


def _why_no_snapshots(
    options: Options, model: ModelTensors, peers: KeepGroup, job: RankContext, crowding: str
) -> str:
    """Returns why the job is not protected by snapshots, or an empty text if it is.

    `crowding` says why they would take too much memory. With `every=`, neither memory nor time
    counts as a reason.
    """
    if not (job.may_restart or options.folder):
        return "the job has no restarts, and keep() no folder="
    seconds = budget.first_guess(bytes_for_each(peers, bool(model.devices)))
    if peers.size > 1 and 2 * seconds > (limit := min(each["timeout"] for each in peers.facts)):
        crowding = f"one may take {seconds:.0f} s, and the other ranks time out after {limit:g} s"
    if options.every or not crowding:
        return ""
    gap = f"no snapshots are taken, since {crowding}"
    job.say_once(f"{gap}. Pass every=N to have them all the same.")
    return gap


def _may_diverge(
    model: ModelTensors, models: list[Any], job: RankContext, every: int | None
) -> bool:
    """Whether the ranks' trained parameters must be expected to differ, although they start equal.

    Only DDP over all ranks proves that they stay equal. With neither DDP nor `every=`, the script
    is taken to reduce the gradients itself, until that is seen to be wrong.
    """
    if job.size == 1 or not (models or every):
        return False
    spanning = (each for each in models if each.process_group.size() == job.size)
    reduced = {id(p) for each in spanning for p in ddp.reduced_parameters(each)}
    return not reduced.issuperset(map(id, model.trained))


def _stop_if_hopeless(failure: RepeatedFailure | None, job: RankContext) -> None:
    """Ends the job with status 65 if one step has failed from the script's own state too."""
    if failure is None or not failure.is_hopeless:
        return
    message = (
        f"giving up: step {failure.step} has failed {failure.count} times with {failure.error}, "
        "also from the script's own state. Look at that step's code and data."
    )
    cause = Cause("repeat", (), message, status=REPEAT_STATUS)
    for guard in process.guards:
        guard.agreement.propose(cause)
    if job.launcher and not process.guards:
        job.launcher.fail(cause)
    raise exceptions.for_cause(cause)


def _tidy_memory(
    memory: Memory, peers: KeepGroup, inventory: Inventory, restored: Restored | None, step: int
) -> None:
    """Discards newer states that were refused, and the shards of ranks that are now elsewhere.

    If the state with the most steps is among the refused, it is set aside instead: it may be the
    only copy of that work. This is a collective.
    """
    taken = restored.state.label if restored else Version(-1, -1)
    in_memory = catalog.candidates(each for each in inventory.found if each.leader != FOLDER)
    aside = catalog.furthest(each for each in in_memory if each.label.step > step)
    if peers.rank == peers.leader:
        here = peers.placement.held()[peers.leader]
        for entry in (each for each in memory.entries() if each.kind in (*COPIES, *NOTES, CHECK)):
            is_aside = entry.label == aside and entry.kind != CHECK
            has_moved = entry.kind == SHARD and entry.rank not in here and entry.label != taken
            if not is_aside and (has_moved or entry.label > taken):
                memory.discard(entry, frees_memory=has_moved)
            elif is_aside != entry.is_aside and (slot := memory.find(entry)):
                slot.mark(entry, is_aside=is_aside)
        left = memory.entries()
        needed = {each.base.identity for each in left if each.base}
        for entry in left:
            if entry.kind == BASE and entry.rank not in here and entry.identity not in needed:
                memory.discard(entry, frees_memory=True)
    peers.gather(None)  # a barrier, so that no rank writes a slot before all are tidied


def _begin_keeping(
    steps: Steps,
    writer: Writer,
    peers: KeepGroup,
    options: Options,
    contents: KeptObjects,
    job: RankContext,
    restored: Restored | None,
) -> None:
    """Connects the second copy, writes a restored state back, and hooks the steps."""
    if steps.is_off:
        steps.step = steps.way_back.step if steps.way_back else steps.step
        return
    # With neither a launcher nor a folder, no memory outlives a rank's death.
    if peers.mirrors and (job.launcher or options.folder):
        writer.second_copy = SecondCopy(peers, job.has_failed, job.say_second_copy)
    elif peers.server and not (steps.way_back or steps.snapshots):
        peers.server.hang_up()
    is_resized = restored is not None and restored.state.size != peers.size
    takes_snapshot = is_resized or (writer.placement.is_sharded and bool(steps.snapshots))
    steps.begin(restored.note if restored else None, takes_snapshot, bool(contents.attributes))
    optimizers = contents.optimizers.values()
    inner = [
        each if tensors.is_zero(each) else tensors.inner_optimizer(each) for each in optimizers
    ]
    steps.update.watch(inner, steps.on_update)
    if job.size > 1 and not writer.placement.is_apart:
        steps.backward.watch(steps.on_last_gradient)
