"""Importing `torch._dynamo` ahead of the first optimizer, which would spend seconds on it."""

import builtins
import contextlib
import linecache
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from adjourn._torch import gpu_context, patch

MODULE = "torch._dynamo"
_USES_COMPILER = re.compile(r"optim|compile|[pP]arallel|fsdp|distributed\.tensor|checkpoint")

_initial_environment = dict(os.environ)


@dataclass(frozen=True)
class Setting:
    """What a script may have changed that this import depends on."""

    variables: dict[str, str | None]  # those that differ from the start of the process
    rest: str

    @classmethod
    def now(cls) -> "Setting":
        differing = dict(dict(os.environ).items() ^ _initial_environment.items())
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # `dictConfig` switches off the loggers that exist by then.
        loggers = logging.root.manager.loggerDict.copy()
        disabled = any(getattr(logger, "disabled", False) for logger in loggers.values())
        rest = repr((os.getcwd(), sys.path, cpus, disabled))
        return cls({name: os.environ.get(name) for name in differing}, rest)


def worth_preloading(file: str) -> list[str]:
    """What the fork server should import beside torch, for the code in this file."""
    source = "".join(linecache.getlines(file))
    return [MODULE] if not source or _USES_COMPILER.search(source) else []


def load() -> None:
    import torch._dynamo

    with contextlib.suppress(ImportError):  # only some versions have it
        import torch.profiler._cupti_monitor  # noqa: F401  (the optimizer's first step imports it)


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    names: set[str] = set()
    environ_class: Any = type(os.environ)
    original = environ_class.__getitem__

    def recording(self: Any, name: Any) -> Any:
        names.add(os.fsdecode(name))
        return original(self, name)

    environ_class.__getitem__ = recording
    try:
        yield names
    finally:
        environ_class.__getitem__ = original


@contextlib.contextmanager
def _recording_imports() -> Iterator[set[str]]:
    """The packages that are asked for, also those that are loaded already."""
    packages: set[str] = set()

    def recording(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        module = original(name, *args, **kwargs)
        packages.add(str(getattr(module, "__name__", name)).partition(".")[0])
        return module

    with patch.wrapped(builtins, "__import__", recording):
        yield packages


def load_early(usual: Setting, source: bytes, unfinished: Collection[str]) -> bool:
    """Import it now, unless the script is going to change the circumstances first.

    `usual` is what the running rank had when it made this import, and `source` is the user's code.
    The process is in the middle of importing the packages `unfinished`. Which variables and
    packages matter is known only afterwards. So False means that the import was made, that the
    script could tell, and that this process must not be used.
    """
    if MODULE in sys.modules or "torch" not in sys.modules or "torch" in unfinished:
        return True
    before, defined = Setting.now(), set(os.environ)
    if before.rest != usual.rest:
        return True
    had_driver = gpu_context.driver_has_started()
    with _recording_reads() as read, _recording_imports() as imported:
        try:
            load()
        except Exception:  # the script's own import will raise it, if it is more than our doing
            return False
    if (gpu_context.driver_has_started() and not had_driver) or imported & set(unfinished):
        return False
    set_later = dict(before.variables.items() ^ usual.variables.items())
    # The next attempt may take a branch that the running one has not taken.
    quoted = map(os.fsdecode, re.findall(rb"""(?<=["'])\w+(?=["'])""", source))
    return read.isdisjoint(set_later) and (read - defined).isdisjoint(quoted)
