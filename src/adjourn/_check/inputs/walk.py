"""Finds the files for `adjourn check`, from the files and folders on its command line.

A file that is named is always checked. In a folder, it takes the Python files and notebooks, and
skips virtual environments, build folders, and whatever ignore files or the settings exclude.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from adjourn._check.findings import CheckError, Problem
from adjourn._check.inputs.settings import Settings, ignore_spec

# What ruff passes over by default.
_SKIPPED = frozenset(
    ".bzr .direnv .eggs .git .git-rewrite .hg .ipynb_checkpoints .mypy_cache .nox .pants.d .pyenv "
    ".pytest_cache .pytype .ruff_cache .svn .tox .venv .vscode __pycache__ __pypackages__ _build "
    "buck-out dist node_modules site-packages venv".split()
)
_Rules = list[tuple[Path, GitIgnoreSpec]]  # each with the folder that it applies to; last wins


def _patterns(path: Path) -> list[str]:
    """Returns the valid lines of an ignore file, or none if it is missing or unreadable."""
    if not os.path.isfile(path):
        return []
    patterns = []
    with contextlib.suppress(OSError):  # as in git, an unreadable file ignores nothing
        for line in path.read_text("utf-8-sig", "surrogateescape").splitlines():
            with contextlib.suppress(ValueError):  # git passes over a malformed pattern too
                ignore_spec([line])
                patterns.append(line)
    return patterns


def _rules(folder: Path, named: Path | None = None) -> _Rules:
    """Returns the rules of one folder's ignore files, without those that would ignore `named`."""
    files = (".git/info/exclude", ".gitignore", ".ignore")
    patterns = [line for name in files for line in _patterns(folder / name)]
    if named:  # a folder that was asked for by name is walked even if it is ignored
        inner = f"{named.relative_to(folder)}/"
        patterns = [line for line in patterns if not ignore_spec([line]).match_file(inner)]
    return [(folder, ignore_spec(patterns))] if patterns else []


def _inherited(folder: Path) -> _Rules:
    """Returns the rules of the folders above, as far as the top of the git repository."""
    chain = [folder, *folder.parents]
    top = next((index for index, each in enumerate(chain) if os.path.exists(each / ".git")), 0)
    return [rule for above in reversed(chain[1 : top + 1]) for rule in _rules(above, folder)]


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(f"{path.relative_to(folder)}{'/' if is_folder else ''}").include
        if verdict is not None:
            return verdict
    return False


def _below(root: Path, settings: Settings, problems: list[Problem]) -> Iterator[Path]:
    """Yields the files to check below a folder. A folder that cannot be listed is a problem."""
    stack = [(root, _inherited(root))]
    while stack:
        folder, rules = stack.pop()
        try:
            with os.scandir(folder) as listing:
                entries = [(Path(each), each.is_dir(follow_symlinks=False)) for each in listing]
        except OSError as error:
            problems.append(
                Problem(folder, 1, 1, f"cannot list: {error.strerror}. Fix that, or exclude it.")
            )
            continue
        rules, table = rules + _rules(folder), settings.table(folder)
        for path, is_folder in entries:
            is_wanted = path.name not in _SKIPPED if is_folder else path.suffix in (".py", ".ipynb")
            if (
                not is_wanted
                or _is_ignored(path, is_folder, rules)
                or _is_ignored(path, is_folder, [(table.folder, table.exclude)])
            ):
                continue
            if not is_folder:
                yield path
            elif not os.path.exists(path / "pyvenv.cfg"):
                stack.append((path, rules))


def find(names: list[str], settings: Settings, problems: list[Problem]) -> list[Path]:
    """Returns the files to check, sorted. Raises `CheckError` if a name does not exist."""
    found: list[Path] = []
    for name in names:
        if not os.path.exists(name):
            raise CheckError(
                f"{name!r} does not exist. Name a Python file, a notebook or a folder."
            )
        path = Path(os.path.abspath(name))
        found += sorted(_below(path, settings, problems)) if path.is_dir() else [path]
    # A file that is named twice, or also through a link, is checked once.
    return sorted(
        {
            os.path.realpath(path): path
            for path in sorted(found, key=lambda path: not path.is_symlink())
        }.values()
    )
