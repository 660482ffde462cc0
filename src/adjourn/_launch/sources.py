"""Finding and parsing a program's modules, without running any of them."""

import ast
import importlib.machinery
import os
import warnings
from collections.abc import Iterator

MAX_FILES = 400
_MAX_BYTES = 1 << 20


def on_the_way_to(name: str, folders: list[str]) -> Iterator[tuple[str, str | None]]:
    """The name and file of each package that importing `name` would run, as far as they exist."""
    parts = name.split(".")
    for count, part in enumerate(parts, start=1):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            return
        yield ".".join(parts[:count]), spec.origin
        places = spec.submodule_search_locations
        folders = list(getattr(places, "_path", places) or ())


def parse(path: str) -> tuple[bytes, ast.Module] | None:
    """None for what is not Python source of a sensible size."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _MAX_BYTES:
            return None
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return (source := file.read()), ast.parse(source)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
