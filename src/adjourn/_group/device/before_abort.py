"""What must happen before a device's collectives are aborted, so that no thread sees garbage."""

import threading
import time
from collections.abc import Callable

from adjourn._group.device.fence import Fence
from adjourn._group.signals import async_raise
from adjourn._model import rank_sets
from adjourn._model.cause import Cause
from adjourn._os import frames, internals, sync, threads
from adjourn._os.frames import Instruction
from adjourn._os.threads import Task, poll
from adjourn._os.writers import Writers
from adjourn._torch import device_queue, devices, host_reads, waits, world
from adjourn._torch.host_reads import Wait
from adjourn._torch.wait_detector import WaitDetector

# For how long the device may complete no collective before the rest are given up.
_GRACE_SECONDS = {"exception": 0.25, "exit": 0.25, "interrupt": 1.0}
_SHORT_GRACE_SECONDS = 0.05  # when they can never complete
_SAMPLE_SECONDS = 0.02
_STUCK_SECONDS = 1.0


class BeforeAbort:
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
        snapshot = self._detector.snapshot()
        groups = [snapshot.groups.get(op.group) for op in snapshot.ops if op.on_device]
        members = {rank for each in groups if each for rank in rank_sets.unpack(each.members)}
        if members.isdisjoint(cause.ranks):
            return False
        wait = _blocked_threads().get(self._detector.owner)
        return wait is not None and (wait is not Wait.OTHER or bool(self._owners_call()))

    def _owners_call(self) -> str:
        return waits.call(frames.of_thread(self._detector.owner))

    def prepare(self, cause: Cause, seconds: float) -> None:
        """Let the work finish that can, for up to `seconds`. If any is left, put up the fence."""
        due = time.monotonic() + seconds
        self._wait_for_backward(due)
        queue, issued = self._detector.queue, device_queue.counts(world.groups())
        self._drain = drain = Task(_drain_devices)
        grace = _GRACE_SECONDS.get(cause.kind, _SHORT_GRACE_SECONDS)
        before = queue.status()
        while not drain.wait(grace) and time.monotonic() < due and before != queue.status():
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

        poll(is_over, due - time.monotonic(), 0.01)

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
            if not in_backward or _is_pythons(thread)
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


def _is_pythons(thread: int) -> bool:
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
