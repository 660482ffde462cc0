"""Wraps and recognises the calls by which a rank's data gets from a device to the host.

After an abort of NCCL, the tensors of the aborted collectives hold garbage, and the script goes on
without an error. `checked` lets the guard raise before such data is read or saved.
`without_the_gil` keeps our threads running while a read waits, and `wait_in` tells whether a thread
is in one.
"""

import contextlib
import dis
import io
import pickle
import re
from collections.abc import Callable, Iterable
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from adjourn._os import frames, internals
from adjourn._torch import contract, devices

_ALWAYS_TO_HOST = "cpu", "item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"
_READS = re.compile(
    r"cpu|to|item|tolist|numpy|copy_|type|bool|int|float|print|format|.*synchronize.*"
)
_OTHER_WAITS = re.compile(
    r"_?(sleep|wait|get|put|join|acquire|accept|select|poll|input|sync|fsync|flush|close|pin_memory"
    r"|(read|write|recv|send).*)"
)
_READING_INSTRUCTIONS = "_IF_", "COMPARE_OP", "TO_BOOL", "UNARY_NOT", "FORMAT_"


def _is_on_device(thing: Any) -> bool:
    is_data = isinstance(thing, (torch.Tensor, torch.UntypedStorage))
    return is_data and thing.device.type not in ("cpu", "meta")


def _wrap_all(wrappers: Iterable[tuple[Any, str, Callable[..., Any]]]) -> contextlib.ExitStack:
    """Applies the wrappers until the result is closed. A missing target gets a warning."""
    stack = contextlib.ExitStack()
    for wrapper in wrappers:
        stack.enter_context(contract.wrapped(contract.HOST_READS, *wrapper))
    return stack


def without_the_gil() -> contextlib.ExitStack:
    """Makes `torch.save`, `torch.load` and pickle release the GIL while they wait for a stream.

    They hold it otherwise, which would stop all of our threads. So until the result is closed, we
    make the same wait first.
    """

    def copy(original: Callable[..., Any], to: Any, *args: Any, **kwargs: Any) -> Any:
        on_device = [each for each in (to, *args[:1]) if _is_on_device(each)]
        if len(on_device) == 1 and not (any(args[1:]) or kwargs.get("non_blocking")):
            devices.wait_for_stream(on_device[0].device)
        return original(to, *args, **kwargs)

    def transfer(original: Callable[..., Any], storage: Any, *args: Any) -> Any:
        if _is_on_device(storage):
            devices.wait_for_stream(storage.device)
        return original(storage, *args)

    methods = ("copy_", copy), ("_write_file", transfer), ("_set_from_file", transfer)
    return _wrap_all((torch.UntypedStorage, name, around) for name, around in methods)


def checked(check: Callable[[], None]) -> contextlib.ExitStack:
    """Has `check` called before a device's data reaches the host, until the result is closed."""

    def read(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_on_device(data):
            check()
        return original(data, *args, **kwargs)

    def convert(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(data, *args, **kwargs)
        if _is_on_device(data) and isinstance(result, torch.Tensor) and result.is_cpu:
            check()
        return result

    def copy(original: Callable[..., Any], to: Any, *args: Any, **kwargs: Any) -> Any:
        if to.device.type == "cpu" and any(map(_is_on_device, (*args, *kwargs.values()))):
            check()
        return original(to, *args, **kwargs)

    def wait(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Checks at a `synchronize`, since a copy to pinned memory may have been queued earlier."""
        if frames.owner_of(internals.frame(2).f_code.co_filename) != frames.OURS:
            check()
        return original(*args, **kwargs)

    def save(original: Callable[..., Any], obj: Any, *args: Any, **kwargs: Any) -> Any:
        """Checks before the file is opened, which would empty the last checkpoint of that name."""
        if _holds_device_data(obj):
            check()
        return original(obj, *args, **kwargs)

    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        *((torch.Tensor, name, read) for name in _ALWAYS_TO_HOST),
        (torch.Tensor, "to", convert),
        (torch.Tensor, "type", convert),
        (torch.Tensor, "copy_", copy),
        (torch.UntypedStorage, "copy_", copy),
        (torch.UntypedStorage, "_write_file", read),
        (torch, "save", save),
        (torch.accelerator, "synchronize", wait),
    ]
    for module in {torch.get_device_module(device) for device in devices.used()}:
        wrappers += [(each, "synchronize", wait) for each in (module, module.Stream, module.Event)]
    return _wrap_all(wrappers)


def _holds_device_data(thing: Any) -> bool:
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if isinstance(each, (torch.Tensor, torch.UntypedStorage)):
                found.append(_is_on_device(each))
                return 0
            return None

    try:
        Finder(io.BytesIO()).dump(thing)
    except Exception:  # it needs another pickler; the copy of each storage is still checked
        return any(found)
    return any(found)


class Wait(Enum):
    """What a thread that stays at one instruction may be waiting for."""

    READ = auto()  # a device's data
    OTHER = auto()
    UNKNOWN = auto()


def wait_in(frame: FrameType, offset: int | None = None) -> Wait:
    """Guesses what the frame waits for, from the names on its current line.

    Python does not show which native call is running. The frame's thread may move on meanwhile, so
    a caller that keeps the answer passes the `offset` of the instruction that it asks about.
    """
    at = frame.f_lasti if offset is None else offset
    owner = frames.owner_of(frame.f_code.co_filename)
    is_library = owner == frames.FRAMEWORK and "torch" not in frame.f_globals
    if is_library or owner in (frames.PYTHON, frames.OURS):
        return Wait.OTHER
    spans = [(range(start, end), line) for start, end, line in frame.f_code.co_lines()]
    number = next((line for span, line in spans if at in span), None)
    offsets = [span for span, line in spans if line == number]
    line = [
        each
        for each in dis.get_instructions(frame.f_code)
        if each.offset <= at and any(each.offset in span for span in offsets)
    ]
    names = [each.argval for each in line if each.opcode in dis.hasname]
    is_test = line and any(part in line[-1].opname for part in _READING_INSTRUCTIONS)
    is_other = any(map(_OTHER_WAITS.fullmatch, names))
    # In `sleep(float(text))` the second name is not the call that waits.
    builtins = {"type", "bool", "int", "float", "print", "format"} if is_other else set()
    if is_test or any(_READS.fullmatch(name) for name in names if name not in builtins):
        return Wait.READ
    return Wait.OTHER if is_other else Wait.UNKNOWN
