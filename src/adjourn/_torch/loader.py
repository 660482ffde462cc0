"""The DataLoader worker that a rank is waiting for. Does not import torch."""

from types import FrameType

from adjourn._os import frames
from adjourn._os.frames import Stack
from adjourn._os.processes import Process
from adjourn._torch import waits


def awaited_worker(frame: FrameType | None) -> tuple[int, Process] | None:
    """Its number and its process. Batches come in order, so it is the one that has the next."""
    for each in frames.outwards(frame):
        code = each.f_code
        if (frames.installed_name(code.co_filename), code.co_name) == waits.LOADER_WAIT:
            iterator = each.f_locals["self"]
            if task := iterator._task_info.get(iterator._rcvd_idx):
                process = Process.find(iterator._workers[task[0]].pid)
                return (task[0], process) if process else None
    return None


def own_frames(stack: Stack) -> Stack:
    """A forked worker still has the rank's frames beneath its own."""
    return stack[next((n for n, f in enumerate(stack) if f.function == "_worker_loop"), 0) :]
