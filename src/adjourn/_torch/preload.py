"""Imports torch and its compiler ahead of the script, so that a restart need not wait for them.

The launcher and the fork server import torch before they fork, and each child calls `refresh`. A
standby may import `torch._dynamo` before its script does, but only if the script cannot tell the
difference: `load_compiler_early` judges that.
"""

import atexit
import builtins
import contextlib
import gc
import linecache
import logging
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from adjourn._model.cause import UsageError
from adjourn._os import internals
from adjourn._torch import gpu_context, patch

# Importing these brings in the whole guard, and all of `keep()`.
OURS = "adjourn._group.guard", "adjourn._keep.adapter"
COMPILER = "torch._dynamo"
_USES_COMPILER = re.compile(r"optim|compile|[pP]arallel|fsdp|distributed\.tensor|checkpoint")

_initial_environment = dict(os.environ)


@contextlib.contextmanager
def frozen() -> Iterator[None]:
    """Hides what the block imports from the garbage collector.

    The collector would write to every object, and so copy its page in each forked child.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load_torch() -> None:
    """Imports `torch.distributed` and routes its init through us, or raises UsageError."""
    try:
        with frozen():
            import torch.distributed

        if not torch.distributed.is_available():
            raise ImportError("this build has no torch.distributed")
    except ImportError as error:
        raise UsageError(f"cannot import torch ({error}). Install it beside adjourn.") from None
    patch.prepare()


def refresh() -> None:
    """Gives a forked child what a new process would have: its own seeds and temporary folder."""
    import torch

    torch.default_generator.seed()  # `torch.seed()` would also queue a seed for every GPU
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # In 2.9 this module has a temporary folder, which the first rank to exit would remove for all.
    remote: Any = sys.modules.get("torch.distributed.nn.jit.instantiator")
    if hasattr(remote, "_TEMP_DIR") and remote._TEMP_DIR.name in sys.path:
        index = sys.path.index(remote._TEMP_DIR.name)
        remote._TEMP_DIR = tempfile.TemporaryDirectory()
        atexit.register(remote._TEMP_DIR.cleanup)
        sys.path[index] = remote.INSTANTIATED_TEMPLATE_DIR_PATH = remote._TEMP_DIR.name


def skip_operator_cleanup() -> None:
    """Turns off the exit hook in which torch unregisters its operators, before an `os._exit`.

    That hook takes a third of a restart's time.
    """
    for finalizer, function in internals.finalizers():
        if getattr(function, "__module__", "") == "torch.library":
            finalizer.atexit = False


def count_devices(kind: str) -> int:
    """Returns the number of devices of a kind such as `gpu` or `auto`.

    A child counts them, since the forks of a process that has asked the driver can use no GPU.
    """
    import torch

    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            module = (
                torch.accelerator
                if kind == "auto"
                else getattr(torch, {"gpu": "cuda"}.get(kind, kind))
            )
            os.write(writer, str(module.device_count() if module.is_available() else 0).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        count = int(answer.read() or 0)
    os.waitpid(pid, 0)
    return count


@dataclass(frozen=True)
class CompilerSetting:
    """The state of the process that the compiler's import depends on, and a script may change."""

    variables: dict[str, str | None]  # those that differ from the start of the process
    rest: str

    @classmethod
    def now(cls) -> "CompilerSetting":
        differing = dict(dict(os.environ).items() ^ _initial_environment.items())
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # `dictConfig` switches off the loggers that exist by then.
        loggers = logging.root.manager.loggerDict.copy()
        disabled = any(getattr(logger, "disabled", False) for logger in loggers.values())
        rest = repr((os.getcwd(), sys.path, cpus, disabled))
        return cls({name: os.environ.get(name) for name in differing}, rest)


def worth_preloading(file: str) -> list[str]:
    """Returns the modules that the fork server should import beside torch, for this script."""
    source = "".join(linecache.getlines(file))
    return [COMPILER] if not source or _USES_COMPILER.search(source) else []


def load_compiler() -> None:
    import torch._dynamo

    with contextlib.suppress(ImportError):  # only some versions have it
        import torch.profiler._cupti_monitor  # noqa: F401  (the optimizer's first step imports it)


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Collects the names of the environment variables that Python code reads in the block."""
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
    """Collects the packages that the block imports, also those that are loaded already."""
    packages: set[str] = set()

    def recording(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        module = original(name, *args, **kwargs)
        packages.add(str(getattr(module, "__name__", name)).partition(".")[0])
        return module

    with patch.wrapped(builtins, "__import__", recording):
        yield packages


def load_compiler_early(usual: CompilerSetting, source: bytes, unfinished: Collection[str]) -> bool:
    """Imports the compiler in a standby, unless the script is going to change its setting first.

    `usual` is the setting in which the running rank made this import, and `source` is the user's
    code. The process is in the middle of importing the packages `unfinished`.

    Which variables and packages matter is known only after the import. So False is returned if the
    import was made and the script could tell. This process must then not be used.
    """
    if COMPILER in sys.modules or "torch" not in sys.modules or "torch" in unfinished:
        return True
    before, defined = CompilerSetting.now(), set(os.environ)
    if before.rest != usual.rest:
        return True
    had_driver = gpu_context.driver_has_started()
    with _recording_reads() as read, _recording_imports() as imported:
        try:
            load_compiler()
        except Exception:  # the script's own import will raise it, if it is more than our doing
            return False
    if (gpu_context.driver_has_started() and not had_driver) or imported & set(unfinished):
        return False
    set_later = dict(before.variables.items() ^ usual.variables.items())
    # The next attempt may take a branch that the running one has not taken.
    quoted = map(os.fsdecode, re.findall(rb"""(?<=["'])\w+(?=["'])""", source))
    return read.isdisjoint(set_later) and (read - defined).isdisjoint(quoted)
