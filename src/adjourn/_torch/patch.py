"""Replaces functions of torch and other libraries with wrappers. It does not import torch.

`wrap` and `wrapped` replace one attribute, and `after_import` puts that off until its module is
imported. `prepare` and `replace` are for `init_process_group` and `destroy_process_group`, which
scripts often import by name: they get a router early, whose target can be chosen later.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_C10D = "torch.distributed.distributed_c10d"

_originals: dict[str, Callable[..., Any]] = {}
_replacements: dict[str, Callable[..., Any]] = {}


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """As `wrapped`, for the rest of the process."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def wrapped(
    owner: Any, name: str, around: Callable[..., Any], is_optional: bool = False
) -> Iterator[None]:
    """Inside the block, `owner.name(*args)` calls `around(original, *args)`.

    Raises AttributeError if there is no such function, unless the caller says that it is optional.
    """
    if is_optional and getattr(owner, name, None) is None:
        yield
        return
    function, own = getattr(owner, name), vars(owner).get(name)
    active = [around]  # somebody may have wrapped our wrapper by the end, and so keep it

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for each in active:
            return each(function, *args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        active.clear()
        if vars(owner).get(name) is wrapper:
            delattr(owner, name) if own is None else setattr(owner, name, own)


def all_wrapped(wrappers: Iterable[tuple[Any, str, Callable[..., Any]]]) -> contextlib.ExitStack:
    """Enters `wrapped` for each owner, name and wrapper, until the result is closed."""
    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapped(*wrapper))
        return stack.pop_all()


def original(name: str) -> Callable[..., Any]:
    """Returns torch's own `init_process_group` or `destroy_process_group`."""
    return _originals.get(name) or getattr(sys.modules[_C10D], name)


def prepare() -> None:
    """Puts routers in place of torch's init and destroy, now or as soon as torch is imported."""
    if _originals or _route in _finder.changes.get(_C10D, ()):
        return
    if _C10D not in sys.modules:
        return after_import(_C10D, _route)
    _route(sys.modules[_C10D])
    # torch.distributed and device_mesh have names of their own for these functions.
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        for name, function in _originals.items():
            if names.get(name) is function:
                names[name] = getattr(sys.modules[_C10D], name)


def replace(functions: Mapping[str, Callable[..., Any]]) -> None:
    """Has the routers call these functions, each in place of torch's function of that name."""
    prepare()
    _replacements.update(functions)


def _route(c10d: ModuleType) -> None:
    def router(name: str) -> Callable[..., Any]:
        function = _originals[name] = getattr(c10d, name)

        @functools.wraps(function)
        def routed(*args: Any, **kwargs: Any) -> Any:
            return _replacements.get(name, function)(*args, **kwargs)

        return routed

    for name in "init_process_group", "destroy_process_group":
        setattr(c10d, name, router(name))


def after_import(name: str, change: Callable[[Any], object]) -> None:
    """Calls `change` with that module, now or as soon as it is imported."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    _finder.changes.setdefault(name, []).append(change)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _OnImport(importlib.abc.MetaPathFinder):
    """An import hook that applies changes to a module after it has been executed.

    Finding the module is not enough, since a library may only be asking whether it is installed.
    """

    def __init__(self) -> None:
        self.changes: dict[str, list[Callable[[Any], object]]] = {}
        self._asked: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.changes or name in self._asked:
            return None
        self._asked.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asked.remove(name)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                for change in self.changes.pop(module.__name__, ()):
                    change(module)
                if not self.changes and self in sys.meta_path:
                    sys.meta_path.remove(self)

            loader.exec_module = execute_and_change
        return spec


_finder = _OnImport()
