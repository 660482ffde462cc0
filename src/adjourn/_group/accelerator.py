"""What a guard does for a backend that queues its collectives on a device, as NCCL does.

NCCL's init ignores an abort, and an abort can itself be stuck behind a kernel.

An abort ends the unfinished collectives without an error, and the stream goes on to compute with
their unreduced tensors. While the fence is up, a read from the device raises instead.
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
_exempt_threads: set[int] = set()  # threads

# For how long the device may complete no collective before the rest are given up.
_GRACE_SECONDS = {"exception": 0.25, "exit": 0.25, "interrupt": 1.0}
_SHORT_GRACE_SECONDS = 0.05  # when they can never complete
_SAMPLE_SECONDS = 0.02
_STUCK_SECONDS = 1.0


def drain_current_streams() -> None:
    """Not the other streams, where a receive may have been posted long before its send."""
    if world.on_device(world.groups()):
        devices.wait_for_streams()


def drain_all_streams(detector: WaitDetector, has_failed: Callable[[], bool]) -> None:
    """Sends and receives that the script never waited for are left to the destroy.

    They may have no partner, which under torchrun does not keep a finished job from ending.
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
    """Where the owner seems to wait for a device that has unfinished collectives."""
    frame = internals.frames_by_thread().get(detector.owner)
    if frame is None or not any(map(is_behind, detector.queue.status().values())):
        return None
    in_torch = frames.owner_of(frame.f_code.co_filename) == frames.TORCH
    is_wait = wait_in(frame) is Wait.READ or (in_torch and wait_in(frame) is Wait.UNKNOWN)
    return frames.positions(frame)[0] if is_wait else None


class BlockedOwner:
    def __init__(self, detector: WaitDetector, timeouts: Timeouts) -> None:
        self._detector, self._timeouts = detector, timeouts
        self._position: list[Instruction] = []
        self._since = math.inf

    def is_hopeless(self, has_drained: bool, may_retry: bool) -> bool:
        """Ask again and again: it counts how long the owner stays at one instruction."""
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
    """A class, since only that can be raised in another thread."""

    base: Any = PeerFailed if exceptions.program_knows_us() else exceptions.Stopped

    class DeviceDataSpoiled(base):  # type: ignore[misc]
        __module__, __qualname__ = "adjourn", base.__name__

        def __init__(self, *_: object) -> None:
            super().__init__(cause)

        def __str__(self) -> str:
            return f"the GPU's data cannot be read, since collectives were aborted: {cause}"

    return DeviceDataSpoiled


class Fence:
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
        """A program that handles the failure and goes on gets its GPU back."""
        me = threading.current_thread()
        self._older_threads = [thread for thread in threading.enumerate() if thread is not me]

    def _check(self) -> None:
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
    """After a wait for the device: an abort may have ended it."""
    if _fence:
        raise _fence.error()


@contextlib.contextmanager
def passing_fence() -> Iterator[None]:
    """For this thread's reads of data that is known to be sound."""
    _exempt_threads.add(threads.own_id())
    try:
        yield
    finally:
        _exempt_threads.discard(threads.own_id())


def lift_fence() -> None:
    """For a new group, which begins from a state that the program knows to be good."""
    global _fence
    if _fence:
        _fence.close()
    _fence = None


class AbortPreparation:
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
        """Whether the owner is blocked behind a collective that the failure has doomed."""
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
        """Let the work finish that can, for up to `seconds`. If any is left, put up the fence."""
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
            is_clean = bool(reading.last) and not reading.pending  # it only computes
        if not is_clean or issued != device_queue.counts(world.groups()):
            self.fence = Fence(cause, self._is_ending)

    def _wait_for_backward(self, due: float) -> None:
        """Its threads issue collectives, and nccl2 frees a communicator under them with no lock.

        No exception reaches it, so we let it end, unless it is itself blocked on the device.
        """

        def is_over() -> bool:
            return (
                self._owners_call() != "backward"
                or self._detector.seconds_waited() > _STUCK_SECONDS
            )

        poll(is_over, due - clock.now(), 0.01)

    def stop_readers(self) -> bool:
        """Have an exception ready for each thread that is waiting for the device's data.

        False if some thread is in a native call of which we cannot tell that.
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
        self._over.set()
        if self.fence:
            self.fence.group_has_closed()


def _drain_devices() -> None:
    try:
        devices.synchronize()
    except RuntimeError:  # the context is broken, so every read raises anyway
        return


def _is_stuck_in_save() -> bool:
    """A save holds the exception back, so a read that we do not recognize would reach its file.

    A call that ends while the stream is blocked was no read, and the fence stops later ones.
    We watch the call for as long as it writes, until the rank's deadline ends the process.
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
    return any(frame.file == threading.__file__ for frame in frames.of_thread(thread)[:1])


def _blocked_threads() -> dict[int, Wait]:
    """The program's threads that stay at one instruction."""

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
