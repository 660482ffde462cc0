"""Follows one rank through each step's backward, update and commit, and writes its notes.

This runs on the thread that trains, and in the hooks of its backward. `Steps` puts the parts
together, and decides at a failure whether the tensors are in a state that can be saved.

- `BackwardHooks` sees the step's last gradient, at which a note is written. A rank that dies
  between that gradient and its commit is restored from this note, as `restore.py` explains.
- `OptimizerUpdate` holds failures and signals back from `optimizer.step()` to the commit, since the
  state is half updated in between.
- `ReplayChecks` holds a few samples of the current step, which are stored only if the attempt
  fails. The next rank of that number compares them with its own, and says what it has found.

A copy that is made at a failure may be from well after the commit. So a signature of the parameters
is taken at each place, and the copy's header says at which places they were as the copy has them.
Each rank holds the notes of the first turn after the commit and of the last, since one rank may be
in the next epoch while another is still saving a checkpoint.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from adjourn._group import accelerator, async_raise, process
from adjourn._keep import optimizer_state, rank_state, samples, serialize
from adjourn._keep.catalog import BACKWARD, COMMIT, LATER, MOST_TURNS, TURN, Header, Refused
from adjourn._keep.context import RankContext
from adjourn._keep.rank_state import RankState
from adjourn._keep.resume import BACKWARDS, ENTRY, IS_TURN, PLACE, ScriptFollower
from adjourn._keep.samples import Signature
from adjourn._keep.serialize import Note
from adjourn._keep.snapshots import Commit, Snapshots
from adjourn._keep.teamwork import Progress
from adjourn._keep.tensors import ModelTensors
from adjourn._keep.way_back import WayBack
from adjourn._keep.writer import Writer
from adjourn._model import render
from adjourn._model.cause import AdjournError
from adjourn._os import internals, sync, threads
from adjourn._os.errors import is_from_signal_handler
from adjourn._torch import contract, ddp, device_queue, devices, sharding, world
from adjourn._torch.transfers import Milestone

BATCH, RATES, RANDOM, GRADIENTS = "batch", "learning rates", "random numbers", "gradients"
HOLD_SECONDS = 10.0  # the longest that a failure or a signal waits for the commit

_ROUNDING = 1e-2  # of the largest gradient; kernels that are not deterministic stay well within it
_FINGERPRINT_STEPS = 64  # between two fingerprints of the parameters
_ENTRY_BYTES = 1 << 14  # a module's buffers go into an entry only if they are smaller
_CLOSE_SECONDS = 5.0  # for our threads to leave torch, when the state ends
_CAUSE_SECONDS = 1.0  # for the cause to be known, after a backward that has failed

Seen = dict[str, tuple[str, Any]]  # for BATCH and the others: which one was sampled, and the sample


class ReplayChecks:
    """Compares a step that runs again after a restart with samples of its first run."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._seen: dict[int, Seen] = {}  # by step
        self._expected: dict[int, Seen] = {}
        self._found: dict[str, str] = {}

    def dumps(self) -> bytes | None:
        """Returns the samples of the latest steps as a pickle, or None if there are none."""
        return serialize.dumps(self._seen) if any(self._seen.values()) else None

    def expect(self, data: bytes) -> None:
        """Loads the samples that the failed attempt has stored."""
        self._expected = serialize.loads(data, on_cpu=True)

    def see(self, step: int, what: str, sample: Any, which: str = "") -> None:
        """Records a sample, and compares it with the first run's, if that has one.

        `which` tells apart several samples of one kind in a step, such as its batches.
        """
        self._seen.setdefault(step, {})[what] = which, sample
        which_before, before = self._expected.get(step, {}).get(what, (None, None))
        if what == GRADIENTS and not all(each.isfinite().all() for each in before or ()):
            return  # the first run was spoiled, which may be why the step runs again
        if which_before == which and self._found.get(what) != "different":
            now = serialize.loads(serialize.dumps(sample), on_cpu=True)
            self._found[what] = _compare_samples(what, before, now)

    def end_step(self, step: int) -> None:
        """Prints the verdict if this step was compared, and forgets earlier steps' samples."""
        self._seen = {step: self._seen.get(step, {})}
        if self._found:
            self._say(_verdict(step, self._found))
            self._expected, self._found = {}, {}


def _compare_samples(what: str, before: Any, now: Any) -> str:
    """Returns "equal" or "different", or "close" for gradients that differ only by rounding."""
    if what == RANDOM:  # NumPy may have been imported in only one of the runs
        before, now = ({k: each[k] for k in before.keys() & now.keys()} for each in (before, now))
    if serialize.equal(before, now):
        return "equal"
    if what == GRADIENTS and [each.shape for each in before] == [each.shape for each in now]:
        pairs = [(a.float(), b.float()) for a, b in zip(before, now, strict=True)]
        if all(torch.dist(a, b, torch.inf) <= _ROUNDING * a.abs().max() for a, b in pairs):
            return "close"
    return "different"


def _verdict(step: int, found: dict[str, str]) -> str:
    def those(result: str) -> str:
        names = BATCH, RATES, RANDOM, GRADIENTS
        return render.listed([each for each in names if found.get(each) == result])

    if "different" in found.values():
        return f"not exact: step {step} differs from its first run in its {those('different')}"
    parts = [f"exact in its {those('equal')}"] if "equal" in found.values() else []
    if "close" in found.values():
        parts.append("its gradients differ by under 1%, as from kernels that are not deterministic")
    return f"step {step} was checked against its first run: {'; '.join(parts)}"


class BackwardHooks:
    """Sees the last gradient of each backward, and whether that backward has completed.

    The first step has a hook on every parameter, to learn their order. Later steps have only one,
    on the parameter that came last. With `find_unused_parameters` the order may vary, so all hooks
    stay and the first gradient counts. That holds under FSDP2 too, where a hook comes only once the
    gradients of its part of the model have been reduced.
    """

    def __init__(self, parameters: list[Any], models: list[Any], used: set[Any]) -> None:
        self._parameters, self._models, self._devices = parameters, models, used
        if any(map(ddp.changes_layout, models)):
            contract.check(contract.DDP_BUCKETS)
        self._may_skip_some = any(each.find_unused_parameters for each in models)
        self._may_skip_some |= any(map(sharding.is_distributed, parameters))
        self._hooks: dict[int, Any] = {}
        self._seen: dict[int, None] = {}  # the parameters that have their gradient, in order
        self._is_first = True
        self.order: list[int] = []  # of the parameters, in the job's first backward
        self.has_run = False  # in this step
        self._is_unfinished = False  # a backward is running or has raised before its reduction

    def watch(self, on_last_gradient: Callable[[Any], None]) -> None:
        """Installs the hooks. `on_last_gradient` is not called in a backward under `no_sync()`."""
        self._on_last_gradient = on_last_gradient
        for index, parameter in enumerate(self._parameters):
            if sharding.is_distributed(parameter):
                hook = functools.partial(self._on_reduced, index)
                self._hooks[index] = parameter.register_post_accumulate_grad_hook(hook)
            else:
                hook = functools.partial(self._on_gradient, index)
                self._hooks[index] = parameter.register_hook(hook)

    def _on_reduced(self, index: int, parameter: Any) -> None:
        self._on_gradient(index, parameter.grad)

    def _on_gradient(self, index: int, gradient: Any) -> None:
        if self._may_skip_some:  # the last gradient is not known, so the first must do
            if index in self._seen or not self._is_unfinished:
                self._seen = {}
            is_due = not self._seen
            self._seen[index] = None
        elif self._is_first:
            if index in self._seen:  # another backward, which accumulates
                self._seen = {}
            self._seen[index] = None
            if is_due := len(self._seen) == len(self._parameters):
                self.order = self.order or list(self._seen)
        else:
            is_due = True
        if is_due and not devices.is_capturing(self._devices):
            self.has_run = self._is_unfinished = True
            ddp.after_reduction(self._on_finished)
            if all(model.require_backward_grad_sync for model in self._models):
                self._on_last_gradient(gradient)

    def _on_finished(self) -> None:
        self._is_unfinished = False

    def has_failed(self) -> bool:
        """True if this step's backward raised, so its gradients may be unreduced."""
        return self._is_unfinished or async_raise.has_interrupted(torch.autograd.backward)

    def end_step(self) -> None:
        """Resets `has_run`. After the first step, it also removes all hooks but the last."""
        self.has_run = False
        if self._is_first and self._seen and not self._may_skip_some:
            self._is_first = False
            self.order = self.order or list(self._seen)
            for index in self._hooks.keys() - {list(self._seen)[-1]}:
                self._hooks.pop(index).remove()

    def make_interruptible(self) -> None:
        """Hooks every parameter on the CPU again, so that a failure can interrupt backward.

        Python handles a signal in a hook, but not in the rest of a backward. Any thread may call
        this: each parameter has had a hook, so torch only adds to a dict.
        """
        for index, parameter in enumerate(() if self._is_first else self._parameters):
            if index not in self._hooks and parameter.is_cpu and parameter.requires_grad:
                self._hooks[index] = parameter.register_hook(lambda gradient: None)

    def replay(self, order: list[int]) -> list[str]:
        """Rebuilds DDP's buckets for the first run's order of gradients. This is a collective.

        The buckets decide in which order gradients are added, and so how the sums are rounded.
        Returns what is not exact.
        """
        self.order, inexact = order, []
        ids = [id(self._parameters[index]) for index in order if index < len(self._parameters)]
        for model in filter(ddp.changes_layout, self._models):
            numbers = {id(each): n for n, each in enumerate(ddp.reduced_parameters(model))}
            replayed = [numbers[each] for each in ids if each in numbers]
            if len(replayed) == len(numbers) and not model.static_graph:
                with contract.tolerated(contract.DDP_BUCKETS):
                    ddp.replay_buckets(model, replayed)
            if ddp.changes_layout(model):
                inexact.append("DDP adds the first gradients in another order")
        return inexact

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._on_last_gradient = lambda gradient: None


def handled_signals() -> list[int]:
    """Returns the stopping signals that have a Python handler other than a guard's.

    Only those need to be held back. A guard's own handlers respect a hold, and a signal with no
    handler is left to its default action.
    """
    numbers = [
        number for number in async_raise.STOP_SIGNALS if callable(internals.get_handler(number))
    ]
    return [n for n in numbers if not any(guard.handlers.is_ours(n) for guard in process.guards)]


class OptimizerUpdate:
    """Protects the stretch from `optimizer.step()` to `commit()`, where the state is half updated.

    Peers' failures and signals are held back meanwhile, for up to `HOLD_SECONDS`.
    """

    def __init__(self, used: set[Any], size: int) -> None:
        self._devices = used if size > 1 else set()  # with one rank, an abort spoils nothing
        self._used = used
        self.lock = sync.RLock()
        self._hold, self._delay = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks = contextlib.ExitStack()
        # `is_open` is true from the step's first update until its commit.
        self.is_held = self.is_open = False
        self.is_in_graph = False  # an update was captured, and its replays cannot be seen
        self._issued: Any = None  # the count of collectives when the update began

    def watch(self, optimizers: list[Any], on_begin: Callable[[], None]) -> None:
        """Hooks the optimizers' `step()`. `on_begin` is called before each step's first update."""

        @async_raise.protected
        def begin() -> None:
            if devices.is_capturing(self._used):
                self.is_in_graph = True
            elif not self.is_open:
                self.wait_for_gradients()
                on_begin()
                self.protect()
                self.is_open, self._issued = True, self._collectives()

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            return optimizer_state.before_update(args, kwargs, begin)

        for optimizer in optimizers:
            self._hooks.callback(optimizer.register_step_pre_hook(before_step).remove)

    def _collectives(self) -> Any:
        """Returns how many collectives have been issued, or None for a model on the CPU.

        On the CPU each has ended by the commit, so there is no need to count them.
        """
        return device_queue.counts(world.groups()) if self._devices else None

    def has_had_collectives(self) -> bool:
        """Whether a collective has been issued on a device since this update began."""
        return self.is_open and self._issued != self._collectives()

    def wait_for_gradients(self) -> None:
        """Waits for the devices' queued work, and raises if a collective has been aborted.

        The host runs ahead of a GPU. Without this wait, an abort would release an update that is
        already queued, and it would run on unreduced gradients.
        """
        for device in self._devices:
            devices.wait_for_stream(device)
        self.raise_if_aborted()

    def raise_if_aborted(self) -> None:
        """Raises if a collective on a device has failed or has been aborted.

        Call it after each wait for a GPU, since an abort ends such a wait without an error.
        """
        if not self._devices:
            return
        accelerator.raise_if_fenced()
        for _, native in world.on_device(world.groups()):
            if hasattr(native, "get_error") and native.get_error().name != "SUCCESS":
                raise AdjournError("a collective has failed, so this step cannot be completed")

    def hold(self) -> None:
        """Holds back failures until `release`. Any thread may call this."""
        with self.lock:
            if not self.is_held:
                self._hold.enter_context(async_raise.hold.taken(HOLD_SECONDS))
                self.is_held = True

    def protect(self) -> None:
        """Holds back failures, and the signals that the script handles, until `release`."""
        if not self.is_open:
            self._delay.enter_context(
                async_raise.signals_held_back(handled_signals(), HOLD_SECONDS)
            )
        self.hold()

    def release(self) -> None:
        """Ends the hold. The handler of a signal that was held back runs here, and may raise."""
        with self.lock:
            self._hold.close()
            self.is_held = False
        self._delay.close()

    def close(self) -> None:
        self._hooks.close()
        self.release()


class Steps:
    """Counts this rank's steps, writes its notes, and knows whether its tensors match a place.

    A step's *entry* is the note of the place where it began. It is put into the notes of the step's
    backward and commit, since the way back to that commit runs the step again from there.
    """

    def __init__(
        self,
        model: ModelTensors,
        small: RankState,
        follower: ScriptFollower | None,
        backward: BackwardHooks,
        update: OptimizerUpdate,
        writer: Writer,
        job: RankContext,
        start: Header,
        run: int,
    ) -> None:
        """`start` is the header of the present state, which an earlier run may have committed."""
        self._tensors, self._small, self._follower = model, small, follower
        self.backward, self._writer, self._job = backward, writer, job
        self._run = run
        self.snapshots: Snapshots | None = None
        self.update, self.checks = update, ReplayChecks(job.say)
        self.committed = start  # the last commit that has a note
        self.committed_at = -math.inf  # when this process last ended a step
        self._confirmed = start.label  # the last whose note has been written, and so is sound
        self.step = self._first_step = start.step
        self.way_back: WayBack | None = None
        self.on_gap: Callable[[str], None] = lambda gap: None  # is told why keeping has stopped
        self.unreduced: list[Any] = []  # frozen parameters, whose gradients DDP would leave alone
        self.until_commit = contextlib.ExitStack()  # is closed at the next commit
        self._turn = start.turn
        # The parameters' signatures by turn: at the commit (0), the first turn and the last.
        self._places: dict[int, Signature] = {}
        self._entry: Note = {}  # the note of the place where the step in flight began
        self._backwards = 0  # how many notes from backward that step has had
        # The classes that a new process would know, until a restore has been rehearsed with them.
        self._classes: dict[Any, Any] | None = None
        self._versions = model.versions()
        self._sees_updates, self._has_seen_optimizer, self._has_seen_backward = True, False, False
        self._spoiled_by = ""
        self.is_off = self._is_noting = False

    def begin(self, restored: Note | None, takes_snapshot: bool, is_under_adapter: bool) -> None:
        """Opens the slots and prepares for the first step.

        After a restore, the restored note is written and mirrored again, and with `takes_snapshot`
        the tensors too, since a lost node may have held their other copy.
        """
        with self._never_failing():
            self._writer.open()
            self._tensors.begin(self._run)
            self._writer.take_fingerprints(self.committed.step)
            self._writer.queue.flush()
            if restored:
                self._writer.pin(self.committed, functools.partial(serialize.pack, restored))
            else:
                self._tensors.allow_non_finite()
            if restored and takes_snapshot and not self._tensors.lacks_groups:
                header = self.committed._replace(since=self.committed.turn)
                self._writer.snapshot(header, self._writer.capture(overlaps=False), threads.never)
            if self.way_back:
                self.step = self.way_back.step
            elif not (restored and is_under_adapter):
                self._stand_at_start(has_state=bool(restored), is_turn=False)

    def on_arrival(self) -> None:
        """Begins to keep the state again, now that the script is back at the kept place."""
        assert self.way_back and self._follower
        is_turn, self.way_back = self.way_back.ends_at_turn, None
        self.step, self._versions = self.committed.step, self._tensors.versions()
        if not is_turn:
            self._follower.loops.on_commit()
        with self._never_failing():
            self._stand_at_start(has_state=True, is_turn=is_turn)

    def on_adapters_arrival(self) -> None:
        """Begins to keep the state again, now that an adapter's loop is at the kept place."""
        self._versions = self._tensors.versions()
        with self._never_failing():
            self._stand_at_start(has_state=True, is_turn=False)

    def _stand_at_start(self, has_state: bool, is_turn: bool) -> None:
        """Makes the first step's entry, and with `has_state` records this as a place for a copy."""
        if has_state:
            self._places = {self._turn: self._tensors.signature()}
        if self._follower:
            self._entry = self._make_note(is_turn=is_turn)[0]
            self._classes = None if has_state else dict(serialize.own_classes)

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        """Turns an error of ours into a warning and stops keeping, so that the training goes on.

        The job's own failure, and an error from the script's signal handler, pass through.
        """
        try:
            yield
        except Exception as error:
            if isinstance(error, AdjournError) or is_from_signal_handler(error):
                raise
            self.is_off = True
            is_expected = isinstance(error, Refused | OSError)
            reason = str(error) if is_expected else threads.describe("keep()", error)
            self._job.warn(f"the state is no longer kept, and training goes on: {reason}")
            self.on_gap(reason)

    def _next(self, kind: str) -> Header:
        """Returns a header for a note of the step that is under way."""
        return self.committed._replace(kind=kind, run=self._run, step=self.step + 1, turn=0)

    def _make_note(
        self, inexact: str = "", is_turn: bool = False, is_safe: bool = False
    ) -> tuple[Note, bool]:
        """Returns a note of the present state, and whether a restart could go on at a turn here.

        A device's tensors are filled in later, so only work in the writer's queue may read it.
        `is_safe` says that all collectives so far are known to have ended.
        """
        if self.backward.order and rank_state.ORDER not in self._small.constants:
            self._small.constants[rank_state.ORDER] = serialize.dumps(self.backward.order)
        self._is_noting, note = True, {IS_TURN: b""} if is_turn else {}
        try:
            with self._writer.queue.making(note, is_safe):
                note |= self._small.make(self._job.warn, inexact)
                more, is_whole = self._follower.note() if self._follower else ({}, True)
                note |= more
        finally:
            self._is_noting = False
        self.update.raise_if_aborted()
        return note, is_whole

    def _packer(self, note: Note, more: Note) -> Callable[[], bytes]:
        """Returns a function that packs both, with the step's entry unless an adapter keeps it.

        Large modules' buffers are left out of the entry. Small ones stay, since the loop may count
        its steps in them.
        """
        modules, whole, has_entry = self._small.modules.keys(), self._entry, bool(self._follower)

        def pack() -> bytes:
            entry = {n: e for n, e in whole.items() if n not in modules or len(e) < _ENTRY_BYTES}
            return serialize.pack(
                note | more | ({ENTRY: serialize.pack(entry)} if has_entry else {})
            )

        return pack

    def _is_idle(self) -> bool:
        """Whether notes are suspended: if keeping is off, on the way back, and in a graph capture.

        A note reads tensors, which would ruin the capture of a CUDA graph.
        """
        return self.is_off or bool(self.way_back) or devices.is_capturing(self._tensors.devices)

    @async_raise.protected
    def on_turn(self) -> None:
        """Writes the note of a turn, as a loop under `resume()` is about to fetch an item.

        It does nothing once the step has had a backward, since a note holds no gradients. An
        adapter calls this after work that a restart should not repeat, such as an evaluation.
        """
        if self._is_idle() or self.update.is_open or self.backward.has_run:
            return
        self._turn += 1
        with self._never_failing():
            note, is_whole = self._make_note(is_turn=True)
            self._entry = note
            is_kept = self._places and self.step == self.committed.step and not self._spoiled_by
            if is_kept and is_whole and self._turn <= MOST_TURNS:
                kind, signature = LATER if self._turn > 1 else TURN, self._tensors.signature()
                header = self.committed._replace(kind=kind, turn=self._turn)
                self._writer.write_note(header, functools.partial(serialize.pack, note))
                first = max(min(self._places), 1)  # above 1 if a later turn was restored
                earlier = {turn: each for turn, each in self._places.items() if turn <= first}
                self._places = earlier | {self._turn: signature}

    def on_pass(self) -> None:
        """Renews the entry as a pass over a loader begins, unless the entry is that of a turn.

        The end of the last epoch is then no part of the step that a restart runs again.
        """
        assert self._follower
        if self._is_idle() or self._is_noting or IS_TURN in self._entry:
            return
        if self._follower.script.is_on_its_thread() and not self.backward.has_run:
            with self._never_failing():
                self._entry = self._make_note()[0]

    def on_item(self, key: str, item: Any) -> None:
        """Samples a batch, for the check of a step that runs again."""
        if not self._is_idle():
            with self._never_failing():
                self.checks.see(self.step, BATCH, samples.sample_of(item), key)

    def _see_backward(self, gradient: Any, generators: dict[str, Any]) -> None:
        """Samples the generators, the learning rates and a gradient, for the same check."""
        small, see = self._small, functools.partial(self.checks.see, self.step)
        see(RANDOM, generators, str(self._backwards))
        see(RATES, samples.sample_of(small.rates()), str(self._backwards))
        if sample := samples.sample_of(gradient):
            see(GRADIENTS, sample, str(self._backwards))

    @async_raise.protected
    def on_last_gradient(self, gradient: Any) -> None:
        """Writes the note from backward, before the step's last gradient leaves this rank."""
        self._has_seen_backward = True
        if self.way_back:
            return self.way_back.on_last_gradient()
        if self.is_off:
            return
        self._backwards += 1
        with self._never_failing():
            pack = self._packer(self._make_note()[0], {BACKWARDS: serialize.dumps(self._backwards)})
            self._writer.write_note(self._next(BACKWARD), pack)
            if self._tensors.devices:
                ddp.after_reduction(self._write_arrived)
            self._see_backward(gradient, self._small.generators_at_last_note())

    def _write_arrived(self) -> None:
        """Writes the notes whose tensors have arrived, without leaving that to another thread."""
        with self._never_failing():
            self._writer.queue.run_ready()

    def on_update(self) -> None:
        """Checks before an update that its backward has completed, and samples it if no hook has.

        If the backward had raised, this raises the job's failure. If there is none, the state
        counts as spoiled and is no longer saved.
        """
        if self.backward.has_failed():  # the script has caught the error, and updates all the same
            threads.poll(self._job.has_failed, _CAUSE_SECONDS)
            self._job.raise_if_failed()
            self._spoiled_by = "an update has followed a backward that had failed"
        if self.is_off or self.way_back:
            return
        if self._tensors.devices:
            self._write_arrived()
        if self.snapshots and self.snapshots.is_copying:
            with self._never_failing():
                self.snapshots.settle()
        if not self._backwards and self._tensors.trained:
            with self._never_failing():
                # No note is made here, and torch's generator is the one that is quick to read.
                generators = {"torch": torch.get_rng_state()}
                self._see_backward(self._tensors.trained[-1].grad, generators)

    @async_raise.protected
    def commit(self) -> None:
        """Ends a step: writes its note, takes any snapshot, and ends the update's hold."""
        update = self.update
        if devices.is_capturing(self._tensors.devices):  # so no step has run
            return
        if self.way_back:
            self._end_step(self.committed, self._places)
            update.release()
            return self.way_back.on_commit()
        if self._follower:
            self._follower.loops.on_commit()
        if self.is_off:
            self._advance(self._next(COMMIT), {})
            self._snapshot(None)
            return update.release()
        if not update.is_open:
            update.wait_for_gradients()
        try:
            update.protect()
            header, commit, places = self._next(COMMIT), None, {}
            if self._is_skipped():
                self._skip()
            else:
                if not self._spoiled_by:
                    with self._never_failing():
                        commit = self._write_note(header)
                        places = {0: self._tensors.signature()}
                self._advance(header, places or self._places)
            self._snapshot(commit)
        finally:
            update.release()

    def _is_skipped(self) -> bool:
        """Whether the script has skipped this step, so that it had no backward and no update.

        Such a step has no collective to show that all ranks are alive. A script that skips a batch
        on any error does that for every batch once a peer has died.
        """
        has_no_backward = (
            self._has_seen_backward or self.backward.order
        ) and not self.backward.has_run
        is_seen = has_no_backward and not self.update.is_in_graph
        return bool(is_seen) and self._versions == self._tensors.versions()

    def _skip(self) -> None:
        """Counts a skipped step. The kept state stays that of the last real one."""
        self.step += 1
        self._end_step(self.committed, self._places)
        with self._never_failing():
            self._entry = self._make_note()[0]

    def _write_note(self, header: Header) -> Commit:
        """Writes the note of a commit, once the device has ended any collective in its update.

        At the 1st, 2nd, 4th and so on of this run's commits, it first checks that the state could
        be restored. At those and at every 64th, it puts a fingerprint of the parameters into the
        header.
        """
        update, writer = self.update, self._writer
        if self.snapshots:
            self.snapshots.settle()
        is_safe = not update.has_had_collectives()
        if not is_safe:
            writer.queue.add(threads.never, Milestone(self._tensors.devices))
        # The script has unfrozen a parameter that DDP does not reduce, so the ranks will differ.
        if any(each.requires_grad for each in self.unreduced):
            self.unreduced = []
            writer.keep_apart()
        count = header.step - self._first_step
        # Most optimizers make their state only in a step, so check again at each power of two.
        if is_early := count & (count - 1) == 0:
            self._tensors.require_restorable()
        if is_early or count % _FINGERPRINT_STEPS == 0:
            self._tensors.require_known_parameters()
            if header.size > 1:
                writer.take_fingerprints(header.step)
        if count == 1 and self._tensors.devices:
            self._make_note(is_safe=is_safe)  # which shows what has changed through `.data`
            writer.queue.flush()
        is_accumulating = self.backward.has_run and not self.update.is_open
        is_accumulating &= not self._small.has_scaler and self._versions == self._tensors.versions()
        inexact = "commit() came before an update" if is_accumulating else ""
        note, _ = self._make_note(inexact, is_safe=is_safe)
        place = {PLACE: self._follower.place()} if self._follower else {}
        for text in self._follower.variables.warnings if self._follower else ():
            self._job.warn(text)
        writer.write_note(header, pack := self._packer(note, place))
        writer.queue.add(functools.partial(setattr, self, "_confirmed", header.label))
        self._entry = note
        if self._classes is not None:
            writer.queue.flush()
            update.raise_if_aborted()
            self._small.rehearse(note, self._classes, self._job.warn)
            self._classes = None
        confirm = (lambda: None) if is_safe else update.wait_for_gradients
        return Commit(pack, confirm, may_overlap=update.is_open and not update.is_in_graph)

    def _advance(self, header: Header, places: dict[int, Signature]) -> None:
        """Moves on to the next step, with `header` as the last commit."""
        self.until_commit.close()
        self.checks.end_step(self.step)
        self.step, self._turn, self.committed_at = header.step, 0, time.monotonic()
        self._end_step(header, places)

    def _end_step(self, committed: Header, places: dict[int, Signature]) -> None:
        """Resets what is tracked for one step, and records whether its update could be seen."""
        update, versions = self.update, self._tensors.versions()
        self._has_seen_optimizer |= update.is_open
        was_skipped = self._has_seen_optimizer and (
            self.backward.has_run or committed is self.committed
        )
        self._sees_updates = update.is_open or was_skipped or versions != self._versions
        self._sees_updates &= not update.is_in_graph
        self.backward.end_step()
        self._backwards = 0
        with update.lock:
            self.committed, self._versions, self._places = committed, versions, places
            update.is_open = False

    def _snapshot(self, commit: Commit | None) -> None:
        """Takes a snapshot if one is due, and looks after the second copy."""
        with self._never_failing():
            if self.snapshots:
                header = self.committed._replace(run=self._run, step=self.step, turn=0)
                self.snapshots.on_commit(header, commit)
            if self._writer.second_copy and not (self.snapshots and self.snapshots.is_copying):
                self._writer.second_copy.poll()

    def settle(self, progress: Progress) -> None:
        """Finishes the snapshot and the notes that still wait for a device, before a save."""
        with accelerator.passing_fence():
            if not self.is_off:
                self._writer.queue.flush()
            if self.snapshots:
                self.snapshots.settle(progress)

    def header_for_copy(self) -> Header | str:
        """Returns the header for a copy of the tensors as they are now, with the places that match.

        If they match no place, it returns the reason as a text, which is empty if nobody need be
        told.
        """
        if self.is_off or self.way_back or not self._places or self.update.is_open:
            return ""
        if not self._sees_updates:
            return "its updates cannot be seen, as in a CUDA graph or without an optimizer"
        if self._spoiled_by:
            return self._spoiled_by
        if self._confirmed != self.committed.label:  # a collective in its update was aborted
            return ""
        now = self._tensors.signature()
        if turns := [turn for turn, signature in self._places.items() if signature.matches(now)]:
            return self.committed._replace(since=min(turns), turn=max(turns))
        return "its parameters have changed since commit()"

    def stop_threads(self) -> None:
        """Stops those that may be inside torch, where they would abort interpreter shutdown."""
        if self.snapshots:
            self.snapshots.close(_CLOSE_SECONDS)
        self._writer.queue.close(_CLOSE_SECONDS)

    def close(self) -> None:
        self.stop_threads()
        if self._follower:
            self._follower.passes.close()
            self._follower.loops.listener = None
        self.until_commit.close()
        self.backward.close()
        self._writer.close()
        self.update.close()
