"""What `keep()` does on all ranks together: decide how the state is kept, and restore it."""

import contextlib
import functools
import importlib
from dataclasses import dataclass
from typing import Any

import torch

from adjourn._group import exceptions, process
from adjourn._keep import choice, large, notes, pickling, restore, slots, stored
from adjourn._keep.backward import Backward
from adjourn._keep.choice import Failure
from adjourn._keep.ending import Ending
from adjourn._keep.entries import COMMIT, FAILURE, SHARD, Entry, Label
from adjourn._keep.job import Job
from adjourn._keep.large import Large
from adjourn._keep.memory import Memory
from adjourn._keep.peers import Peers
from adjourn._keep.sources import Note, Sources
from adjourn._keep.steps import Steps
from adjourn._keep.writer import Writer
from adjourn._model.cause import Cause
from adjourn._torch import reducer

REPEAT_STATUS = 65  # EX_DATAERR


@dataclass(frozen=True)
class Options:
    objects: dict[str, Any]
    step: int
    every: int | None
    folder: str

    def of_type(self, kind: type) -> dict[str, Any]:
        return {name: each for name, each in self.objects.items() if isinstance(each, kind)}


def start(options: Options, memory: Memory, job: Job) -> Ending:
    modules, optimizers = options.of_type(torch.nn.Module), options.of_type(torch.optim.Optimizer)
    if options.folder:
        stored.prepare(options.folder)
    if options.folder and not memory.is_launchers:
        # Now, and not at the failure: it takes a second, and would change Ctrl-C's exit status.
        importlib.import_module("adjourn._keep.folder")
    tensors = Large(modules, optimizers)
    small = notes.Notes(options.objects, tensors.devices, is_fresh=options.step == 0)
    needs_ddp = job.size > 1 and not tensors.has_shards
    models = reducer.models_of(list(modules.values()), tensors.trained if needs_ddp else [])
    facts = {
        "arguments": [options.step, options.every],
        "fingerprint": tensors.fingerprint(),
        "is_sharded": tensors.has_shards or _may_diverge(tensors, models, job, options.every),
        "bytes": tensors.expected_bytes(),
    }
    peers = Peers(memory, tensors.devices, facts)
    if any(each["arguments"] != facts["arguments"] for each in peers.facts):
        raise ValueError("keep() needs the same step= and every= on all ranks")
    is_sharded = any(each["is_sharded"] for each in peers.facts)
    is_sharded |= not choice.agree([each["fingerprint"] for each in peers.facts])
    with contextlib.ExitStack() as on_error:
        port = peers.serve(job.warn)
        if peers.server:
            on_error.callback(peers.server.hang_up)
        share = restore.own_inventory(memory, peers, options.folder)
        lack = _shortage(peers, is_sharded, share["held"])
        ports, shortages, shares = zip(*peers.gather([port, lack, share]), strict=True)
        peers.ports, inventory = list(ports), restore.whole_inventory(list(shares))
        _stop_if_hopeless(inventory.failure, job)
        backward = Backward(tensors.trained, models)
        sources = functools.partial(
            Sources, memory=memory, peers=peers, folder=options.folder, is_moot=job.has_failed
        )
        restoring = restore.Restore(
            tensors, small, peers, sources, functools.partial(_replay, backward)
        )
        restored = restoring.run(inventory, options.step, options.folder)
        run = max([peers.time_ns, *(entry.run + 1 for entry, _ in inventory.found)])
        label = Label(run, restored.state.label.step if restored else options.step)
        if restored and restored.state.size == peers.size:
            label = restored.state.label
        _discard_unused(memory, peers, restored)
        writer = Writer(memory, peers, tensors, is_sharded, job.warn)
        on_error.callback(writer.close)
        first = Entry(COMMIT, peers.rank, peers.size, *label)
        first = first._replace(checked_at=label.step, fingerprint=tensors.fingerprint())
        steps = Steps(tensors, small, backward, writer, job.warn, first, run, options.every)
        if line := restore.summary(restored, inventory, restoring.refusals, label.step):
            job.say_restored(line, label.step)
        if lack := next(filter(None, shortages), None):
            steps.is_off = True
            job.say_once(f"the state is not kept, and training goes on: {lack}")
        else:
            _begin(steps, writer, peers, options, job, is_sharded, restored)
        on_error.pop_all()
    restored_at = label.step if restored else None
    history = inventory.failure, Failure(run, label.step, "", restored_at)
    return Ending(job, memory, peers, steps, writer, options.folder, is_sharded, *history)


def _may_diverge(tensors: Large, models: list[Any], job: Job, every: int | None) -> bool:
    """Only DDP over all ranks proves that parameters which start equal stay so.

    With no DDP and no snapshots, the script is taken to reduce them itself. A restore checks that.
    """
    if job.size == 1 or not (models or every):
        return False
    spanning = (each for each in models if each.process_group.size() == job.size)
    reduced = {id(p) for model in spanning for p in reducer.reduced_parameters(model)}
    return not reduced.issuperset(map(id, tensors.trained))


def _shortage(peers: Peers, is_sharded: bool, held: list[Entry]) -> str | None:
    """One rank of each memory judges this, since it knows what is there already."""
    if peers.rank != peers.holder:
        return None
    here = [rank for rank, host in enumerate(peers.hosts) if host == peers.hosts[peers.rank]]
    if not is_sharded:
        here = [rank for rank in here if peers.holders[rank] == rank]
    slots_each = 4 if is_sharded and peers.mirrors else 2
    needed = slots_each * sum(peers.facts[rank]["bytes"] for rank in here)
    largest = max(peers.facts[rank]["bytes"] for rank in here)
    return slots.shortage(largest, needed - sum(entry.length for entry in held))


def _stop_if_hopeless(failure: Failure | None, job: Job) -> None:
    if failure is None or failure.count < choice.STOP_AT:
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


def _replay(backward: Backward, note: Note) -> list[str]:
    return backward.replay(pickling.loads(note[notes.ORDER]) if notes.ORDER in note else [])


def _discard_unused(memory: Memory, peers: Peers, restored: restore.Restored | None) -> None:
    """Newer states that were refused, and the shards of ranks that are now on other nodes."""
    taken = restored.state.label if restored else Label(-1, -1)
    if peers.rank == peers.holder:
        here = {rank for rank, holder in enumerate(peers.holders) if holder == peers.holder}
        here |= {rank for rank, mirror in enumerate(peers.mirrors or ()) if mirror in here}
        for entry in memory.entries():
            has_moved = entry.kind == SHARD and entry.rank not in here and entry.label != taken
            if has_moved or (entry.kind != FAILURE and entry.label > taken):
                memory.discard(entry, frees_memory=has_moved)
    peers.gather(None)  # nobody writes before that


def _begin(
    steps: Steps,
    writer: Writer,
    peers: Peers,
    options: Options,
    job: Job,
    is_sharded: bool,
    restored: restore.Restored | None,
) -> None:
    if job.launcher or options.folder:  # otherwise no memory outlives a rank's death
        try:
            writer.connect(job.has_failed)
        except OSError as error:
            job.warn(f"a lost node loses its state, since another cannot be reached ({error})")
    elif peers.server:
        peers.server.hang_up()
    if is_sharded and not options.every:
        job.say_once(
            "each rank has a state of its own, which is lost if the rank is killed. "
            "Pass every=N for snapshots."
        )
    is_resized = restored is not None and restored.state.size != peers.size
    takes_snapshot = is_resized or (is_sharded and bool(options.every))
    steps.begin(pickling.dumps(restored.note) if restored else None, takes_snapshot)
    optimizers = options.of_type(torch.optim.Optimizer).values()
    inner = [each if large.is_zero(each) else large.inner_optimizer(each) for each in optimizers]
    steps.update.watch(inner, steps.on_update)
    if job.size > 1 and not is_sharded:
        steps.backward.watch(steps.on_last_gradient)
