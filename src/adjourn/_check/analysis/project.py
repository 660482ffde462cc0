"""Holds the files that `adjourn check` was given, and works out which of them an import means.

Each file is parsed when it is first needed. A module or a package is identified by its *place*: the
parts of its path, without `.py` or `__init__.py`.
"""

import functools
import sys
from collections import defaultdict
from pathlib import Path

from adjourn._check.analysis.scopes import Scope
from adjourn._check.findings import Problem, Unreadable
from adjourn._check.inputs.source import Source

Parts = tuple[str, ...]


def _parts(path: Path) -> Parts:
    return path.parent.parts if path.name == "__init__.py" else (*path.parent.parts, path.stem)


class Project:
    """The checked files. `problems` collects the errors of those that could not be parsed."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.problems: list[Problem] = []
        self._loaded: dict[Source, Scope | None] = {}
        self._files = {_parts(each.path): each for each in sources if each.path.suffix == ".py"}
        self._places = {parts[:end] for parts in self._files for end in range(2, len(parts) + 1)}
        self._by_name: dict[str, list[Parts]] = defaultdict(list)
        for place in self._places:
            self._by_name[place[-1]].append(place)
        self.imported_by = functools.cache(self._imported_by)

    def load(self, source: Source) -> Scope | None:
        """Returns a file's module scope, or None if it cannot be parsed."""
        if source not in self._loaded:
            self._loaded[source] = None
            try:
                self._loaded[source] = Scope(source.tree(), source, None)
            except Unreadable as error:
                self.problems.append(error.at(source.path))
        return self._loaded[source]

    def has(self, place: Parts) -> bool:
        """True if the place is a checked module, or a folder above one."""
        return place in self._places

    def module_at(self, place: Parts) -> Scope | None:
        return self.load(self._files[place]) if place in self._files else None

    def _is_package(self, folder: Parts) -> bool:
        return folder in self._files and self._files[folder].path.name == "__init__.py"

    def home(self, source: Source) -> Parts:
        """Returns the outermost package that holds a file, or else the file's folder."""
        folder = source.path.parent.parts
        packages = (
            folder[:end] for end in range(len(folder) + 1) if self._is_package(folder[:end])
        )
        return next(packages, folder)

    def is_in_package(self, source: Source) -> bool:
        return self._is_package(self.home(source))

    def start(self, dotted: str, importer: Source) -> tuple[Parts, list[str]] | None:
        """Returns the place at which an import begins, and the names to follow from there.

        Returns None if it leads outside of the checked files, or is ambiguous. The real `sys.path`
        is unknown, so this guesses from where the importer lies.
        """
        folder, names = importer.path.parent.parts, dotted.lstrip(".").split(".")
        if level := len(dotted) - len(dotted.lstrip(".")):
            return folder[: len(folder) - level + 1], names
        if names[0] in sys.stdlib_module_names:
            return None
        places = [
            place
            for place in self._by_name.get(names[0], ())
            if place != _parts(importer.path) or self._is_package(place)
        ]
        # A script sees its siblings, and the folders above it are the likeliest on the path.
        roots = [place for place in places if not self._is_package(place[:-1])]
        near = [place for place in roots if folder[: len(place) - 1] == place[:-1]]
        if near or len(roots) == 1:
            return max(near or roots, key=len), names[1:]
        beside = (*folder, names[0])
        if beside in places and names[0] != "torch" and "__main__" in importer.text:
            return beside, names[1:]
        return None

    def _imported_by(self, module: Scope) -> set[Source]:
        """Returns the checked files that a module imports."""
        result = set()
        for dotted in module.imports:
            place, names = self.start(dotted, module.source) or ((), [])
            places = ((*place, *names[:end]) for end in range(len(names) + 1))
            result |= {self._files[each] for each in places if each in self._files}
        return result - {module.source}
