"""`[tool.adjourn]` in the nearest pyproject.toml, and the flags that override it."""

import os
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from adjourn._check.findings import ADVICE, CheckError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = ("select", "ignore", "exclude")


def expand(prefixes: Iterable[str], origin: str) -> frozenset[str]:
    codes = set()
    for prefix in prefixes:
        wanted = prefix.strip().upper()
        matching = [
            code for code in ADVICE if wanted and (wanted == "ALL" or code.startswith(wanted))
        ]
        if not matching:
            raise CheckError(f"{origin}: unknown rule {prefix!r}. Choose from {', '.join(ADVICE)}.")
        codes.update(matching)
    return frozenset(codes)


def ignore_spec(patterns: list[str]) -> GitIgnoreSpec:
    """Raises ValueError for a malformed pattern, which pathspec may only notice through `re`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `re` warns of `[[` and `--` in a set
            return GitIgnoreSpec.from_lines(patterns)
    except re.error as error:
        raise ValueError(f"invalid pattern: {error.msg}") from error


@dataclass(frozen=True)
class SettingsTable:
    folder: Path = Path("/")
    select: frozenset[str] = frozenset(ADVICE)
    ignore: frozenset[str] = frozenset()
    exclude: GitIgnoreSpec = field(default_factory=lambda: GitIgnoreSpec.from_lines([]))


def _read(path: Path) -> SettingsTable | None:
    try:
        tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckError(f"cannot read {path}: {error}. Fix that file.") from error
    table = tools.get("adjourn") if isinstance(tools, dict) else None
    if table is None:
        return None
    if not isinstance(table, dict):
        raise CheckError(f"{path}: tool.adjourn is not a table. Write it as [tool.adjourn].")
    for key, value in table.items():
        if key not in _KEYS:
            raise CheckError(
                f"{path}: unknown key {key!r} in [tool.adjourn]. Use {', '.join(_KEYS)}."
            )
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise CheckError(f'{path}: {key} is not a list of strings. Write {key} = ["..."].')
    try:
        exclude = ignore_spec(table.get("exclude", []))
    except ValueError as error:
        raise CheckError(f"{path}: {error}. Write exclude as in a .gitignore file.") from error
    select, ignore = table.get("select", ["ALL"]), table.get("ignore", [])
    return SettingsTable(path.parent, expand(select, str(path)), expand(ignore, str(path)), exclude)


class Settings:
    def __init__(self, select: frozenset[str] | None, ignore: frozenset[str]) -> None:
        self._select, self._ignore = select, ignore
        self._tables: dict[Path, SettingsTable] = {}

    def table(self, folder: Path) -> SettingsTable:
        if folder not in self._tables:
            path = folder / "pyproject.toml"
            own = _read(path) if os.path.isfile(path) else None
            self._tables[folder] = own or (
                SettingsTable() if folder == folder.parent else self.table(folder.parent)
            )
        return self._tables[folder]

    def codes(self, path: Path) -> frozenset[str]:
        table = self.table(path.parent)
        return (
            table.select - table.ignore if self._select is None else self._select
        ) - self._ignore
