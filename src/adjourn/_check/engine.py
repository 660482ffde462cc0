"""Runs the checker over a list of files, for `adjourn check`.

A search of the text first picks the files that could break a rule, since analysis is slow. Those
are analysed and given to the rules, and the others are only checked for syntax errors. The rules'
hits are then filtered by the settings and `noqa` comments, and become findings.
"""

import gc
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from adjourn._check.analysis import managed
from adjourn._check.analysis.effects import GroupEffects, RuleHit
from adjourn._check.analysis.names import Names
from adjourn._check.analysis.project import Project
from adjourn._check.analysis.scopes import Scope, last_name
from adjourn._check.analysis.torch_api import Kind
from adjourn._check.findings import Finding, Problem, Unreadable
from adjourn._check.fixes import add_destroy
from adjourn._check.inputs import validation
from adjourn._check.inputs.settings import Settings
from adjourn._check.inputs.source import TOO_DEEP, Source, read
from adjourn._check.rules import (
    cleanup,
    early_exits,
    order,
    rank_conditions,
    resumed_loops,
    unpaired,
)

# A file needs one of these to break a rule, or else a name from `_telling_names`. Other files
# are analysed only as far as calls lead into them. Each pattern begins with a literal, which `re`
# finds fast.
_CLUES = (
    *(
        "process_group",
        "init_device_mesh",
        r"torch(\.| import )distributed",
        "adjourn",
        r"finally\s*:",
        "__del__",
        r"spawn\(",
    ),
    *("rank(?<![a-z]rank)(?<!lora_rank)(?![a-z])", "RANK", "SLURM_", "process_(index|zero)"),
    *(r"is_(local_|global_|world_)?(main|master|primary|chief|leader|zero)", "IS_MA"),
    *("main_(process|only)", "master_(process|only)", "_last_process", "on_(main|master|process)"),
    *(r"accelerator\.", r"fabric\.", "process_first", "def prepare_data"),
)
_EXPECTS_AN_ERROR = re.compile(r"raises|assertRaises\w*")
_RULES = (unpaired, rank_conditions, cleanup, order)


@dataclass(frozen=True)
class CheckResult:
    """The files that were read, the findings, and the errors of files that could not be checked."""

    sources: list[Source]
    findings: list[Finding]
    problems: list[Problem]


def check(paths: list[Path], settings: Settings) -> CheckResult:
    """Checks the files, and returns the findings and problems in sorted order."""
    was_collecting = gc.isenabled()
    gc.disable()  # syntax trees are millions of objects, and all are kept to the end
    try:
        return _check(paths, settings)
    finally:
        if was_collecting:
            gc.enable()


def _check(paths: list[Path], settings: Settings) -> CheckResult:
    sources, problems = [], []
    for path in paths:
        try:
            sources.append(read(path))
        except Unreadable as error:
            problems.append(error.at(path))
    project = Project(sources)
    effects = GroupEffects(Names(project))
    chosen, rest = _split(sources, _CLUES)
    with validation.meanwhile(rest, problems):
        scopes = _analyse(effects, chosen, rest)
        findings = [*_findings(effects, scopes, settings), *_resumed_loops(scopes, settings)]
    return CheckResult(sources, sorted(findings), sorted({*problems, *project.problems}))


def _split(sources: list[Source], patterns: Iterable[str]) -> tuple[list[Source], list[Source]]:
    """Returns the sources whose text matches one of the patterns, and the others."""
    searches = [re.compile(pattern).search for pattern in patterns]
    holds = {each: any(search(each.text) for search in searches) for each in sources}
    return [each for each in sources if holds[each]], [each for each in sources if not holds[each]]


def _analyse(effects: GroupEffects, chosen: list[Source], rest: list[Source]) -> list[Scope]:
    """Analyses every file that may hold a finding, and returns all of their scopes.

    It begins with `chosen`. A file of `rest` is added once it mentions a relevant name from an
    analysed file, or is passed a rank by one.
    """
    scopes: list[Scope] = []
    tried: set[str] = set()
    while chosen:
        new = [scope for source in chosen for scope in _scopes(effects, source)]
        scopes += new
        helpers = {each for scope in new for each in _telling_names(effects, scope)} - tried
        tried |= helpers
        chosen, rest = _split(rest, helpers)
        told = {source for scope in new for source in _told_the_rank(effects, scope)}
        chosen += [each for each in rest if each in told]
        rest = [each for each in rest if each not in told]
    return scopes


def _told_the_rank(effects: GroupEffects, scope: Scope) -> Iterator[Source]:
    """Yields the files to which this scope passes a rank. They may keep it under any name."""
    for step in effects.flows[scope].steps:
        passed = (*step.call.args, *(each.value for each in step.call.keywords))
        if any(last_name(each).endswith("rank") for each in passed):
            if callee := effects.names.callee(step.call, scope):
                yield callee.source


def _scopes(effects: GroupEffects, source: Source) -> list[Scope]:
    """Computes the effects of a file's scopes and returns them, or [] if that fails."""
    project = effects.names.project
    module = project.load(source)
    scopes = list(module.family()) if module else []
    try:
        for scope in scopes:
            effects.of(scope)
    except RecursionError:
        project.problems.append(Unreadable(TOO_DEEP).at(source.path))
        return []
    return scopes


def _telling_names(effects: GroupEffects, scope: Scope) -> Iterator[str]:
    """Yields patterns for names by which other files may open or end a group, or get a rank."""
    # A method that only may open a group, such as `from_pretrained`, is named in every file.
    kinds = {each.api.kind for each in effects.of(scope) if each.likely or not scope.is_method}
    is_nested = scope.parent not in (None, scope.module) and not scope.is_method
    if kinds & {Kind.OPEN, Kind.DESTROY} and not is_nested:
        if not scope.is_method or not scope.parent:
            yield _word(scope.name or scope.source.path.stem)
        elif scope.name.startswith("__"):
            yield _word(scope.parent.name)
        else:  # a plain word, such as `end`, is in most files
            yield rf"\.{scope.name}\(" if scope.name.isalpha() else _word(scope.name)
    if scope is scope.module:
        yield from map(_word, effects.ranks.telling_names(scope))


def _word(name: str) -> str:
    """Returns a pattern for a whole word. It begins with the literal, which `re` finds fast."""
    return rf"{re.escape(name)}\b(?<!\w{re.escape(name)})"


def _findings(effects: GroupEffects, scopes: list[Scope], settings: Settings) -> list[Finding]:
    """Runs the rules ADJ001 to ADJ006, and returns at most one finding for each call and rule."""
    first: dict[object, RuleHit] = {}  # a helper may do several wrong things at one call
    for rule in _RULES:
        for hit in rule.check(effects, scopes):
            first.setdefault((hit.effect.step, hit.code), hit)
    coverage = managed.Coverage(effects)
    wanted = [each for each in first.values() if _is_wanted(coverage, each, settings)]
    return [
        _finding(effects, each)
        for each in early_exits.merged(effects, wanted)
        if not (each.exit and each.effect.scope.source.is_silenced(each.exit, each.code))
    ]


def _resumed_loops(scopes: list[Scope], settings: Settings) -> Iterator[Finding]:
    """Runs the rule ADJ007, which needs only the syntax of each module."""
    for module in (each for each in scopes if each.parent is None):
        source = module.source
        for call, text in resumed_loops.check(module):
            if "ADJ007" in settings.codes(source.path) and not source.is_silenced(call, "ADJ007"):
                place = *source.cell_and_line(call.lineno), source.column(call)
                yield Finding(source.path, *place, "ADJ007", text)


def _is_wanted(coverage: managed.Coverage, hit: RuleHit, settings: Settings) -> bool:
    """True unless a hit is turned off, silenced, expected by a test, or in a managed group."""
    scope, step = hit.effect.scope, hit.effect.step
    return (
        hit.code in settings.codes(scope.source.path)
        and not scope.source.is_silenced(step.call, hit.code)
        and not any(_EXPECTS_AN_ERROR.fullmatch(last_name(each)) for each in step.place.managers)
        and not coverage.includes(scope, step)
    )


def _finding(effects: GroupEffects, hit: RuleHit) -> Finding:
    effect = hit.effect
    source, node = effect.scope.source, hit.exit or effect.step.call
    return Finding(
        source.path,
        *source.cell_and_line(node.lineno),
        source.column(node),
        hit.code,
        early_exits.message(hit, hit.exit) if hit.exit else f"{effect.subject} {hit.complaint}",
        add_destroy.plan(effects, effect) if hit.code == "ADJ001" else (),
        is_at_an_exit=hit.exit is not None,
    )
