"""What a snapshot can add about the program: its DDP models, its DataLoader, a timeout."""

import traceback
from dataclasses import replace
from types import FrameType

from adjourn._control.variables import STACK_SIGNAL
from adjourn._model import render
from adjourn._model.rank_status import LOADER, Op, RankStatus, TimedOut
from adjourn._os import frames
from adjourn._torch import ddp, errors, wait_detector, waits

_WORKER_SECONDS = 0.2


def of_models(snapshot: RankStatus, models: ddp.Models, frame: FrameType | None) -> RankStatus:
    if waits.call(frames.of_frame(frame)) == "backward":
        return snapshot
    is_alone = ddp.is_forward_for_some_ranks(frame)
    return replace(snapshot, unused=models.unused_parameters(), forward_alone=is_alone)


def of_loader(snapshot: RankStatus, frame: FrameType | None, path: str) -> RankStatus:
    """A forked worker has inherited the rank's handler that writes stacks to `path`."""
    if snapshot.call != LOADER or not (found := waits.awaited_worker(frame)):
        return snapshot
    number, worker = found
    lines = [f"its DataLoader's worker {number} (pid {worker.pid})"]
    if worker.state() == "D":
        lines[0] += " is in uninterruptible sleep, as on a file system that does not answer"
    elif STACK_SIGNAL and worker.catches(STACK_SIGNAL):
        if (start := frames.dump_size(path)) is not None:
            worker.send_to_main_thread(STACK_SIGNAL)
            stack = frames.wait_for_dump(path, start, _WORKER_SECONDS)
            lines = [f"{lines[0]}:", *render.indent(frames.shown(waits.worker_frames(stack)))]
    return replace(snapshot, stack=(*snapshot.stack, *lines))


def of_timeout(snapshot: RankStatus, error: BaseException) -> RankStatus:
    """Torch's error does not say what it waited for, so that comes from the traceback."""
    stack = frames.of_traceback(error.__traceback__)
    call, location = waits.call(stack), frames.location(stack)
    innermost = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    if transfer := innermost and wait_detector.transfer_in_frame(innermost[0], {}):
        wait = TimedOut(call, location, transfer=transfer)
    elif waits.is_making_group(stack):
        wait = TimedOut(call, location, (Op(str(snapshot.known_until - 1), 0, "new_group"),))
    elif errors.is_store_timeout(error) or call == "monitored_barrier":  # which names the ranks
        return snapshot
    else:
        ops = tuple(replace(op, awaited=True) for op in snapshot.recent[-1:])
        wait = TimedOut(call or "wait", location, ops)
    return replace(snapshot, timed_out=wait)
