"""What a guard does for a backend that queues its collectives on a device, as NCCL does.

An abort ends the unfinished collectives without an error, and the stream goes on to compute with
their unreduced tensors. A program could then save that garbage as a checkpoint. So before an abort,
`AbortPreparation` lets the work finish that still can. If any is left, it puts up a `Fence`, which
makes every read from the device raise.

NCCL's init ignores an abort, and an abort can itself be stuck behind a kernel. `BlockedOwner`
recognizes such a rank, so that it is ended without waiting out its deadline.

Those two classes work on the abort thread of `teardown.py`. The fence's check runs on whichever
thread reads, and the `drain` functions on the program's own thread.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from adjourn._group import async_raise, exceptions
from adjourn._model import rank_sets
from adjourn._model.cause import Cause, PeerFailed
from adjourn._model.timeouts import UNWAKEABLE_SECONDS, Timeouts
from adjourn._os import clock, console, frames, internals, sync, threads
from adjourn._os.frames import Instruction
from adjourn._os.threads import Task, poll
from adjourn._os.writers import Writers
from adjourn._torch import device_queue, devices, flight_recorder, host_reads, waits, world
from adjourn._torch.flight_recorder import is_behind
from adjourn._torch.host_reads import Wait, wait_in
from adjourn._torch.wait_detector import WaitDetector

_LOOK_SECONDS = 1.0

_fence: "Fence | None" = None
_exempt_threads: set[int] = set()  # those that are inside `passing_fence`

# By kind of cause: for how long the device may complete no collective before we give up the rest.
_GRACE_SECONDS = {"exception": 0.25, "exit": 0.25, "interrupt": 1.0}
_SHORT_GRACE_SECONDS = 0.05  # for the other kinds, after which the collectives can never complete
_SAMPLE_SECONDS = 0.02
_STUCK_SECONDS = 1.0


def drain_current_streams() -> None:
    """Waits for the work on the current streams, if any group runs on a device.

    Other streams are left alone, since a receive may have been posted there long before its send.
    """
    if world.on_device(world.groups()):
        devices.wait_for_streams()


def drain_all_streams(detector: WaitDetector, has_failed: Callable[[], bool]) -> None:
    """Waits until the devices have done all queued work, or the group has failed.

    It raises the device's error, if there is one. Sends and receives that the script never waited
    for are left to the destroy. They may have no partner, which under torchrun does not keep a
    finished job from ending.
    """
    if not world.on_device(world.groups()):
        return
    devices.wait_for_streams()
    task = Task(devices.synchronize, or_inline=True)

    def only_messages_are_left() -> bool:
        reading = detector.queue.read()
        pending = reading.pending if reading else []
        return bool(pending) and all(map(flight_recorder.is_send_or_receive, pending))

    poll(lambda: task.wait(_LOOK_SECONDS) or has_failed() or only_messages_are_left(), math.inf)
    if task.wait(0):
        task.result(0)


def wait_for_collective(detector: WaitDetector) -> Instruction | None:
    """Returns the instruction at which the owner seems to wait behind a collective on a device.

    It returns None if there is no such wait, and does not itself wait.
    """
    frame = internals.frames_by_thread().get(detector.owner)
    if frame is None or not any(map(is_behind, detector.queue.status().values())):
        return None
    in_torch = frames.owner_of(frame.f_code.co_filename) == frames.TORCH
    is_wait = wait_in(frame) is Wait.READ or (in_torch and wait_in(frame) is Wait.UNKNOWN)
    return frames.positions(frame)[0] if is_wait else None


class BlockedOwner:
    """Tells, after a failure, whether the owner is blocked where no abort will wake it."""

    def __init__(self, detector: WaitDetector, timeouts: Timeouts) -> None:
        self._detector, self._timeouts = detector, timeouts
        self._position: list[Instruction] = []
        self._since = math.inf

    def is_hopeless(self, has_drained: bool, may_retry: bool) -> bool:
        """Returns whether the owner has stayed in a wait for so long that it will not come back.

        Call it repeatedly, since it times how long the owner stays at one instruction.
        `has_drained` says that the device has done its queued work. An owner that is still inside a
        collective then is in NCCL's init or a first connection, which ignore an abort.
        """
        frame = internals.frames_by_thread().get(self._detector.owner)
        position, now = frames.positions(frame)[:1], clock.now()
        if position != self._position:
            self._position, self._since = position, now
        kind = waits.kind(frame)
        if has_drained and (self._detector.creation() or kind in waits.COLLECTIVES):
            seconds = self._timeouts.for_device if may_retry else UNWAKEABLE_SECONDS
        elif may_retry or frame is None:  # it may only be slow, and a retry is worth the wait
            return False
        elif kind or (not has_drained and wait_in(frame) is not Wait.OTHER):
            seconds = self._timeouts.for_device
        else:
            return False
        return now > self._since + seconds


def _error_class(cause: Cause) -> type[BaseException]:
    """Returns the exception class that a fence raises, with `cause` built into it.

    `threads.raise_in` can raise only a class in another thread, and not an instance.
    """

    base: Any = PeerFailed if exceptions.program_knows_us() else exceptions.Stopped

    class DeviceDataSpoiled(base):  # type: ignore[misc]
        """A peer's failure, raised in place of a read from the device."""

        __module__, __qualname__ = "adjourn", base.__name__

        def __init__(self, *_: object) -> None:
            super().__init__(cause)

        def __str__(self) -> str:
            return f"the GPU's data cannot be read, since collectives were aborted: {cause}"

    return DeviceDataSpoiled


class Fence:
    """Makes torch's reads from a device raise, since an abort has spoiled the data there.

    It goes up as it is made, and a process has one at most. It comes down when the next group
    opens. For a program that handles the failure and goes on without a group, see
    `group_has_closed`.
    """

    def __init__(self, cause: Cause, is_ending: Callable[[], bool]) -> None:
        global _fence
        lift_fence()
        self.error, self._is_ending = _error_class(cause), is_ending
        self._older_threads: list[threading.Thread] | None = None  # known once the group has closed
        self._wrappers = host_reads.checked(self._check)
        self._thread_hook = threading.excepthook
        threading.excepthook = self._on_thread_error
        _fence = self

    def group_has_closed(self) -> None:
        """Lets a program that handles the failure and goes on get its GPU back.

        From here on a read raises only while the failure is in flight, if the process is ending, or
        on another thread that already existed at this call, which may still hold spoiled tensors.
        """
        me = threading.current_thread()
        self._older_threads = [thread for thread in threading.enumerate() if thread is not me]

    def _check(self) -> None:
        """Raises if the calling thread must not read. Removes the fence once no thread needs it."""
        if threads.own_id() in _exempt_threads:
            return
        if self._older_threads is None or self._is_ending():
            raise self.error()
        older = [thread.ident for thread in self._older_threads if thread.is_alive()]
        uncaught = None if console.is_interactive() else getattr(sys, "last_value", None)
        in_flight = exceptions.chain(sys.exc_info()[1] or uncaught)
        if threads.own_id() in older or any(map(exceptions.reported_cause, in_flight)):
            raise self.error()
        if not older and threads.in_main_thread():
            self.close()

    def _on_thread_error(self, arguments: Any) -> None:
        """Prints one line in place of a traceback, for a thread that the fence has stopped."""
        if arguments.exc_type is self.error and self._thread_hook is threading.__excepthook__:
            name = arguments.thread.name if arguments.thread else "a thread"
            console.say(f"{name} was stopped as it read from the GPU, whose data is now spoiled")
        else:
            self._thread_hook(arguments)

    def close(self) -> None:
        self._wrappers.close()
        if threading.excepthook == self._on_thread_error:
            threading.excepthook = self._thread_hook


def raise_if_fenced() -> None:
    """Raises if a fence has gone up. Call it after a device wait, which an abort may have ended."""
    if _fence:
        raise _fence.error()


@contextlib.contextmanager
def passing_fence() -> Iterator[None]:
    """Lets this thread read through the fence, for data that is known to be sound."""
    added = {threads.own_id()} - _exempt_threads  # so that it can be nested
    _exempt_threads.update(added)
    try:
        yield
    finally:
        _exempt_threads.difference_update(added)


def lift_fence() -> None:
    """Removes the fence as a new group opens, which begins from a state known to be good."""
    global _fence
    if _fence:
        _fence.close()
    _fence = None


class AbortPreparation:
    """Makes sure, before the groups are aborted, that no thread will read what the abort spoils.

    The abort thread calls `prepare`, and then `stop_readers` until that returns True.
    """

    def __init__(self, detector: WaitDetector, is_ending: Callable[[], bool]) -> None:
        self._detector, self._is_ending = detector, is_ending
        self._drain: Task[None] | None = None
        self._over = sync.Flag()
        self.fence: Fence | None = None  # set if the abort will spoil data

    @property
    def has_drained(self) -> bool:
        """Whether the device has got through what was queued at the failure."""
        return self._drain is None or self._drain.wait(0)

    def waits_for_blamed_rank(self, cause: Cause) -> bool:
        """Whether the owner is blocked behind a device collective that includes a failed rank.

        That collective never completes, so the abort must not wait for the owner's hold to end.
        """
        if cause.kind == "interrupt" or self._detector.seconds_waited() < _STUCK_SECONDS:
            return False
        status = self._detector.status()
        groups = [status.groups.get(op.group) for op in status.ops if op.on_device]
        members = {rank for each in groups if each for rank in rank_sets.unpack(each.members)}
        if members.isdisjoint(cause.ranks):
            return False
        wait = _blocked_threads().get(self._detector.owner)
        return wait is not None and (wait is not Wait.OTHER or bool(self._owners_call()))

    def _owners_call(self) -> str:
        return waits.call(frames.of_thread(self._detector.owner))

    def prepare(self, cause: Cause, seconds: float) -> None:
        """Lets queued work finish for up to `seconds`, and puts up the fence if any is left."""
        due = clock.now() + seconds
        self._wait_for_backward(due)
        queue, issued = self._detector.queue, device_queue.counts(world.groups())
        self._drain = drain = Task(_drain_devices)
        grace = _GRACE_SECONDS.get(cause.kind, _SHORT_GRACE_SECONDS)
        before = queue.status()
        while not drain.wait(grace) and clock.now() < due and before != queue.status():
            before = queue.status()
        is_clean = drain.wait(0)
        if not is_clean and not self._detector.uses_graphs and (reading := queue.read()):
            is_clean = bool(reading.last) and not reading.pending  # only computation is left
        if not is_clean or issued != device_queue.counts(world.groups()):
            self.fence = Fence(cause, self._is_ending)

    def _wait_for_backward(self, due: float) -> None:
        """Waits until the owner has left `backward`, unless that is itself blocked on the device.

        Autograd's threads issue collectives, and nccl2's abort would free a communicator under them
        with no lock. No exception reaches those threads, so we let them finish.
        """

        def is_over() -> bool:
            return (
                self._owners_call() != "backward"
                or self._detector.seconds_waited() > _STUCK_SECONDS
            )

        poll(is_over, due - clock.now(), 0.01)

    def stop_readers(self) -> bool:
        """Makes an exception pending in each thread that is already waiting for the device's data.

        Such a thread has passed the fence, and the abort would hand it garbage. Returns False if
        some thread is in a native call that may or may not be a read, which makes an abort unsafe.
        """
        if self.fence is None:
            return True
        main, blocked = threads.main_id(), _blocked_threads()
        if blocked.get(main) in (Wait.OTHER, Wait.UNKNOWN) and _is_stuck_in_save():
            blocked[main] = Wait.READ
        for thread, wait in blocked.items():
            if wait is Wait.READ and thread == main and async_raise.is_installed():
                async_raise.force(self.fence.error, self._over)
            elif wait is Wait.READ:
                threads.raise_in(thread, self.fence.error)
        # The owner has its exception pending, and autograd's threads only work for the owner.
        in_backward = self._owners_call() == "backward"
        return not any(
            wait is Wait.UNKNOWN and thread != self._detector.owner
            for thread, wait in blocked.items()
            if not in_backward or _is_python_thread(thread)
        )

    def close(self) -> None:
        """Withdraws a forced exception that has not been raised, as the guard closes."""
        self._over.set()
        if self.fence:
            self.fence.group_has_closed()


def _drain_devices() -> None:
    try:
        devices.synchronize()
    except RuntimeError:  # the context is broken, so every read raises anyway
        return


def _is_stuck_in_save() -> bool:
    """Returns whether the main thread stays in one call of a save, and has stopped writing.

    A save holds the failure's exception back, so a read that we do not recognize would put garbage
    in its file. A call that ends while the stream is blocked was no read, and the fence stops later
    ones. This blocks for as long as the call writes, until the rank's deadline ends the process.
    """

    def position() -> list[Instruction]:
        return frames.positions(internals.frames_by_thread().get(threads.main_id()))

    at = position()
    while async_raise.waits_for_save():
        files = Writers()
        if poll(lambda: position() != at, _STUCK_SECONDS):
            return False
        if not files.paths():
            return True
    return False


def _is_python_thread(thread: int) -> bool:
    """Whether `threading` has started this thread. Torch starts autograd's threads natively."""
    return any(frame.file == threading.__file__ for frame in frames.of_thread(thread)[:1])


def _blocked_threads() -> dict[int, Wait]:
    """Returns the program's threads that stay at one instruction, with what each may wait for."""

    def sample() -> dict[int, tuple[Instruction, Wait]]:
        sync.sleep(_SAMPLE_SECONDS)
        found = internals.frames_by_thread()
        for ours in threads.own_id(), *threads.ours.copy():
            found.pop(ours, None)
        return {
            thread: (Instruction(frame.f_code, frame.f_lasti), host_reads.wait_in(frame))
            for thread, frame in found.items()
        }

    first = sample()
    return {thread: seen[1] for thread, seen in sample().items() if first.get(thread) == seen}
