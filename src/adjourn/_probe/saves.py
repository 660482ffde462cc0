"""Sees the checkpoints that a rank of a drill writes, and reports them to the probe.

It wraps `torch.save` and safetensors' `save_file`, and so sees what those save. An audit hook sees
renames, and any other file that is opened for writing under a name like a checkpoint's.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from adjourn._os import frames, internals, threads
from adjourn._probe import digests
from adjourn._torch import patch

_CHECKPOINT = re.compile(r"\.(ckpt|pth?|safetensors|distcp|bin|pkl|pickle|np[yz]|joblib|msgpack)\b")
_NOT_THE_SCRIPTS = re.compile(
    r"torchinductor|\.triton/|__pycache__|\.cache/|/adjourn-[^/]*\.distcp"
)


class SaveListener(Protocol):
    """What the probe implements to be told of saves."""

    def is_watching(self) -> bool: ...
    def before_save(self, has_tensors: bool) -> None: ...
    def on_saved(self, path: str, parts: dict[str, str], renamed_from: str = "") -> None: ...


def _name(file: Any) -> str:
    """Returns the file's path, relative to the working folder if it is in there.

    It is empty for a descriptor or a buffer.
    """
    if not isinstance(file, str | bytes | os.PathLike):
        return ""
    return os.path.abspath(os.fsdecode(file)).removeprefix(os.path.join(os.getcwd(), ""))


class Saves:
    """The hooks on saving, with the files that have been saved in this step."""

    def __init__(self, listener: SaveListener) -> None:
        self._listener = listener
        self._saved: dict[str, dict[str, str]] = {}  # in this step, by path
        self._in_memory: dict[str, str] = {}  # Lightning saves to a buffer, and then opens a file
        self._is_saving = False

    def install(self) -> None:
        patch.wrap(torch, "save", self._torch_save)
        around = functools.partial(patch.wrap, name="save_file", around=self._save_file)
        patch.after_import("safetensors.torch", around)
        sys.addaudithook(self._on_event)

    def end_step(self) -> None:
        self._saved, self._in_memory = {}, {}

    def _torch_save(self, save: Callable[..., Any], obj: Any, f: Any, *args: Any, **kw: Any) -> Any:
        caller = internals.frame().f_back
        caller = caller and caller.f_back
        # Pickle calls `torch.save` for each storage, and `keep()` has uses of its own for it.
        if torch.is_storage(obj) or (
            caller and caller.f_code.co_filename.startswith(frames.PRIVATE)
        ):
            return save(obj, f, *args, **kw)
        with self._saving(obj, _name(f) or _name(getattr(f, "name", None))):
            return save(obj, f, *args, **kw)

    def _save_file(
        self, save: Callable[..., Any], tensors: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._saving(tensors, _name(filename)):
            return save(tensors, filename, *args, **kwargs)

    @contextmanager
    def _saving(self, saved: Any, path: str) -> Iterator[None]:
        """Reports a save before and after the block. One into a buffer waits for its file."""
        if self._is_saving or _NOT_THE_SCRIPTS.search(path) or not self._listener.is_watching():
            yield
            return
        # Another thread's save belongs to no certain step, so it is not compared.
        parts = digests.of_checkpoint(saved) if threads.in_main_thread() else {}
        if path:
            self._listener.before_save(bool(parts))
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False
        if path:
            self._record(path, parts)
        else:
            self._in_memory = parts

    def _record(self, path: str, parts: dict[str, str], renamed_from: str = "") -> None:
        self._saved[path] = parts
        self._listener.on_saved(path, parts, renamed_from)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        """The audit hook, which sees files being opened to write, and saved ones being renamed."""
        if event == "open":
            if args[2] & (os.O_TRUNC | os.O_EXCL) and args[1] and not self._is_saving:
                self._on_open(_name(args[0]))
        elif event in ("os.rename", "shutil.move") and self._saved:
            old, new = _name(args[0]), _name(args[1])
            for path in [each for each in self._saved if f"{each}/".startswith(f"{old}/")]:
                self._record(new + path.removeprefix(old), self._saved.pop(path), renamed_from=path)

    def _on_open(self, path: str) -> None:
        is_checkpoint = self._in_memory or _CHECKPOINT.search(os.path.basename(path))
        if path and is_checkpoint and not _NOT_THE_SCRIPTS.search(path):
            if self._listener.is_watching():
                parts, self._in_memory = self._in_memory, {}
                self._listener.before_save(bool(parts))
                self._record(path, parts)
