"""Reads the settings of `adjourn check`: `[tool.adjourn]` in the nearest pyproject.toml with one.

The flags `--select` and `--ignore` are applied on top of that.
"""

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
    """Returns the rule codes that begin with one of the prefixes, or all of them for `ALL`.

    Raises `CheckError` for a prefix that matches none, and names `origin` as its source.
    """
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
    """Compiles gitignore patterns. Raises `ValueError` for a malformed one.

    Pathspec may notice that only through an error of `re`, which is converted here.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `re` warns of `[[` and `--` in a set
            return GitIgnoreSpec.from_lines(patterns)
    except re.error as error:
        raise ValueError(f"invalid pattern: {error.msg}") from error


@dataclass(frozen=True)
class SettingsTable:
    """One `[tool.adjourn]` table. Its `exclude` patterns are relative to `folder`."""

    folder: Path = Path("/")
    select: frozenset[str] = frozenset(ADVICE)
    ignore: frozenset[str] = frozenset()
    exclude: GitIgnoreSpec = field(default_factory=lambda: GitIgnoreSpec.from_lines([]))


def _read(path: Path) -> SettingsTable | None:
    """Returns the table of a pyproject.toml, or None. Raises `CheckError` if it is invalid."""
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
    """The settings for each folder, together with the command's `--select` and `--ignore`."""

    def __init__(self, select: frozenset[str] | None, ignore: frozenset[str]) -> None:
        self._select, self._ignore = select, ignore
        self._tables: dict[Path, SettingsTable] = {}

    def table(self, folder: Path) -> SettingsTable:
        """Returns the nearest table in or above a folder, or else the defaults."""
        if folder not in self._tables:
            path = folder / "pyproject.toml"
            own = _read(path) if os.path.isfile(path) else None
            self._tables[folder] = own or (
                SettingsTable() if folder == folder.parent else self.table(folder.parent)
            )
        return self._tables[folder]

    def codes(self, path: Path) -> frozenset[str]:
        """Returns the rules that apply to a file.

        `--select` replaces the table's `select` and `ignore`, and `--ignore` is subtracted last.
        """
        table = self.table(path.parent)
        return (
            table.select - table.ignore if self._select is None else self._select
        ) - self._ignore
