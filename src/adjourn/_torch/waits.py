"""Tells from a Python stack which torch call a thread waits in.

It goes by the names of torch's files and functions, and does not import torch. So the launcher can
use it too, for a stack that a rank has written out.
"""

import dis
import functools
from collections.abc import Mapping
from dataclasses import replace
from types import CodeType, FrameType

from adjourn._model import timeouts
from adjourn._model.rank_status import LOADER, RankStatus
from adjourn._os import frames
from adjourn._os.frames import Stack
from adjourn._os.processes import Process

NEWEST = "newest"  # a synchronous collective: the last one that this thread issued
ANY = "any"  # native code that may be waiting for any pending collective, or computing
HANDLE = "handle"  # `work.wait()`, where the work is a collective, a send or a receive
UNRECORDED = "unrecorded"  # a wait for peers that the flight recorder does not see
COLLECTIVES = NEWEST, UNRECORDED

LOADER_WAIT = "torch/utils/data/dataloader.py", "_get_data"
_C10D = "torch/distributed/distributed_c10d.py"
_UNRECORDED = {"send", "recv", "monitored_barrier", "_store_based_barrier"}
_MAKE_GROUP = "init_process_group", "_new_process_group_helper", "_store_based_barrier"
_DDP_SETUP = "_verify_param_shape_across_processes", "_sync_params_and_buffers"
_MAY_WAIT = (
    "torch/autograd/",
    "torch/nn/parallel/",
    "torch/futures/",
    "torch/_ops.py",
    "torch/distributed/utils.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/algorithms/",
    "torch/distributed/fsdp/",
    "torch/distributed/tensor/",
)
# Threads that are known never to issue a collective, by the outermost frame of their own.
_BYSTANDERS = ("tqdm/", "torch/utils/data/", "tensorboard", "wandb/", "torch/_inductor/")
_IDLE_PYTHON = ("multiprocessing/queues.py", "concurrent/futures/thread.py")


def _name(frame: FrameType) -> str:
    return frames.installed_name(frame.f_code.co_filename) or ""


def is_c10d(frame: FrameType) -> bool:
    """Whether the frame is in the file that has torch's collectives."""
    return _name(frame) == _C10D


@functools.lru_cache(maxsize=256)
def _calls_wait(code: CodeType, offset: int) -> bool:
    """Whether the instruction is `something.wait()`, with no timeout."""
    run = [i for i in dis.get_instructions(code) if i.offset <= offset][-3:]
    if not run or "CALL" not in run[-1].opname or run[-1].arg != 0:
        return False
    loads = [i for i in run if "CALL" not in i.opname]
    return bool(loads) and loads[-1].argval == "wait"


def kind(frame: FrameType | None) -> str | None:
    """Returns how a thread's innermost frame may be waiting for other ranks, or else None."""
    if frame is None:
        return None
    if is_c10d(frame):
        return UNRECORDED if frame.f_code.co_name in _UNRECORDED else NEWEST
    if _name(frame).startswith(_MAY_WAIT):
        return ANY
    plain = frames.owner_of(frame.f_code.co_filename) in (frames.PYTHON, frames.OURS)
    return HANDLE if not plain and _calls_wait(frame.f_code, frame.f_lasti) else None


def is_ddp_setup(stack: Stack) -> bool:
    """Whether the thread is in one of the collectives of DDP's constructor.

    These are often a group's first, for which NCCL connects on the host.
    """
    return bool(stack) and stack[-1].owner == frames.TORCH and stack[-1].function in _DDP_SETUP


def is_making_group(stack: Stack) -> bool:
    return any(f.owner == frames.TORCH and f.function in _MAKE_GROUP for f in stack)


def call(stack: Stack) -> str:
    """Returns a name for the torch call that the stack is in, such as `all_reduce` or `backward`.

    It is LOADER for a wait for a DataLoader's worker, and empty for a call that involves no other
    process.
    """
    inside = []
    for frame in reversed(stack):
        if frame.owner in (frames.USER, frames.FRAMEWORK):
            break
        inside.append((frames.installed_name(frame.file) or "", frame.function))
    inside.reverse()
    names = [function for file, function in inside if file == _C10D and function[0] != "_"]
    if LOADER_WAIT in inside:
        return LOADER
    if any(function == "backward" for _, function in inside):
        return "backward"
    if names:
        return names[0]
    is_in_ddp = inside and inside[-1][0].startswith(_MAY_WAIT[1])
    return "DDP" if is_in_ddp or is_ddp_setup(stack) else ""


def is_with_peers(name: str) -> bool:
    """Whether a result of `call` stands for communication."""
    return name not in ("", LOADER) and not name.startswith(("get_", "is_"))


def placed(status: RankStatus, stack: Stack) -> RankStatus:
    """Returns the status with its call, location and stack taken from `stack`."""
    location, within, shown = (
        frames.location(stack),
        frames.framework_location(stack),
        frames.summary_lines(stack),
    )
    return replace(status, call=call(stack), location=location, within=within, stack=shown)


def could_issue(threads: Mapping[int, FrameType]) -> bool:
    """Whether any of these threads might yet issue a collective."""
    for innermost in threads.values():
        stack = [f for f in frames.of_frame(innermost) if not f.file.endswith("/threading.py")]
        if not stack:
            return True  # a Timer, or a thread that is only starting
        if (frames.installed_name(stack[0].file) or "").startswith(_BYSTANDERS):
            continue
        if not all(
            frame.file.endswith(_IDLE_PYTHON) and frame.function != "run" for frame in stack
        ):
            return True
    return False


def may_have_short_timeout(frame: FrameType | None) -> bool:
    """Whether the barrier that the frame waits for may time out soon.

    Outside torch's own `barrier` the timeout is unknown, so the answer is True.
    """
    if frame is None or not is_c10d(frame):
        return True
    timeout = frame.f_locals.get("timeout")
    return timeouts.is_short(timeout)


def awaited_worker(frame: FrameType | None) -> tuple[int, Process] | None:
    """Returns the number and process of the DataLoader worker that the thread waits for, if any.

    Batches come in order, so it is the worker that has the next one.
    """
    for each in frames.outwards(frame):
        code = each.f_code
        if (frames.installed_name(code.co_filename), code.co_name) == LOADER_WAIT:
            iterator = each.f_locals["self"]
            if task := iterator._task_info.get(iterator._rcvd_idx):
                process = Process.find(iterator._workers[task[0]].pid)
                return (task[0], process) if process else None
    return None


def worker_frames(stack: Stack) -> Stack:
    """Returns a DataLoader worker's own frames. A forked one still has the rank's beneath them."""
    return stack[next((n for n, f in enumerate(stack) if f.function == "_worker_loop"), 0) :]
