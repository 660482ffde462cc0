"""One run of the checker over some files."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from adjourn._check import fix, rule_cleanup, rule_order, rule_ranks, rule_unpaired
from adjourn._check.effects import Effects, Report
from adjourn._check.findings import Finding, Problem, Unreadable
from adjourn._check.names import Names
from adjourn._check.project import Project
from adjourn._check.scopes import Scope
from adjourn._check.settings import Settings
from adjourn._check.source import TOO_DEEP, Source, read
from adjourn._check.torch_api import Kind

# A file needs one of these words to break a rule, or else the name of a helper that opens or
# ends a group. Other files are analysed only as far as calls lead into them.
_CLUES = (
    *("process_group", "device_mesh", "adjourn", "finally", "__del__", "spawn", "__main__"),
    *("rank", "Rank", "RANK", "SLURM_", "_process", "process_", "_zero", "_only", "only_"),
    *("is_main", "master", "MAIN", "MASTER", "primary", "chief", "leader"),
)
_RULES = (rule_unpaired, rule_ranks, rule_cleanup, rule_order)


@dataclass(frozen=True)
class Outcome:
    sources: list[Source]
    findings: list[Finding]
    problems: list[Problem]


def check(paths: list[Path], settings: Settings) -> Outcome:
    was_collecting = gc.isenabled()
    gc.disable()  # syntax trees are millions of objects, and all are kept to the end
    try:
        return _check(paths, settings)
    finally:
        if was_collecting:
            gc.enable()


def _check(paths: list[Path], settings: Settings) -> Outcome:
    sources, problems = [], []
    for path in paths:
        try:
            sources.append(read(path))
        except Unreadable as error:
            problems.append(Problem(path, error.line, error.column, str(error)))
    project = Project(sources)
    effects = Effects(Names(project))
    scopes = _analyse(project, effects)
    reports = {
        (each.call, each.code): each
        for rule in _RULES
        for each in reversed(list(rule.check(effects, scopes)))
    }
    findings = [
        _finding(effects, each) for each in reports.values() if _is_wanted(effects, each, settings)
    ]
    for source in sources:
        try:
            if source not in project.loaded:
                source.validate()
        except Unreadable as error:
            project.give_up(source, error)
    return Outcome(sources, sorted(findings), sorted(problems + project.problems))


def _analyse(project: Project, effects: Effects) -> list[Scope]:
    """Every scope of every file that may hold a finding."""
    scopes: list[Scope] = []
    waiting, clues, tried = project.sources, set(_CLUES), set(_CLUES)
    while clues:
        chosen = {each: None for each in waiting if any(clue in each.text for clue in clues)}
        waiting = [each for each in waiting if each not in chosen]
        new = [scope for source in chosen for scope in _scopes(project, effects, source)]
        scopes += new
        clues = {name for scope in new for name in _lifecycle_names(effects, scope)} - tried
        tried |= clues
    return scopes


def _scopes(project: Project, effects: Effects, source: Source) -> list[Scope]:
    module = project.load(source)
    scopes = list(module.family()) if module else []
    try:
        for scope in scopes:
            effects.of(scope)
    except RecursionError:
        project.give_up(source, Unreadable(TOO_DEEP))
        return []
    return scopes


def _lifecycle_names(effects: Effects, scope: Scope) -> Iterator[str]:
    if any(each.api.kind in (Kind.OPEN, Kind.DESTROY) for each in effects.of(scope)):
        is_special = scope.is_method and scope.name.startswith("__")
        yield (
            scope.parent.name if scope.parent and is_special else scope.name
        ) or scope.source.path.stem


def _is_wanted(effects: Effects, report: Report, settings: Settings) -> bool:
    source = report.scope.source
    if report.code not in settings.codes(source.path) or source.is_silenced(
        report.call, report.code
    ):
        return False
    return not effects.is_in_care(report.scope, report.call)


def _finding(effects: Effects, report: Report) -> Finding:
    source = report.scope.source
    cell, line = source.cell_and_line(report.call.lineno)
    column = source.column(report.call)
    return Finding(
        source.path, cell, line, column, report.code, report.message, fix.plan(effects, report)
    )
