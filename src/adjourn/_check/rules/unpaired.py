"""ADJ001 of `adjourn check`: a process group that is opened and never destroyed.

A script shows its whole life, so a destroy must be in reach of its top level. A library does not,
so any destroy near it will do. Reach is drawn generously: a mere mention of a function counts.
`_Graph` computes that reach, and `_Survey` judges each opening by it.
"""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from adjourn._check.analysis import torch_api
from adjourn._check.analysis.effects import Effect, GroupEffects, Members, RuleHit
from adjourn._check.analysis.scopes import Function, Scope, last_name
from adjourn._check.analysis.torch_api import Kind

_VERB = r"(clean_?up|tear_?down|destroy|shut_?down|finali[sz]e)"
_GROUP = r"(process_?groups?|dist|distributed|ddp|pg)"
_ENDS = re.compile(
    rf"(^|_)(({_VERB}|close|end|stop)_?{_GROUP}|{_GROUP}_{_VERB}|end_training)(_|$)"
    r"|_abort_process_group"
)
# A bare `cleanup` counts only from a module that is named like a project's own helpers.
_OWN_HELPER = re.compile(
    rf"(\.[\w.]*|([\w.]*[._])?({_GROUP}|utils?|helpers?|common|comm|misc)(_\w+)?\.)_?{_VERB}"
)
_OWNS_THE_GROUP = "torch.testing._internal."  # its test cases destroy the group when they exit
_MAY_HOLD_A_GROUP = re.compile(
    r"(?i)torch\.testing\.|comms|dist(ributed)?(?![a-z])|distributedtest|process_?group|multi_?proc"
)
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "no_grad", "inference_mode", "record")
_SUBGROUPS = (Members.ALL, Members.SEVERAL, Members.SUBGROUP)


@dataclass
class _Mentions:
    """The scopes that one scope refers to, and whether it mentions something that destroys."""

    scopes: set[Scope] = field(default_factory=set)
    methods: set[Scope] = field(default_factory=set)  # meant, perhaps, by `unknown.name`
    destroys: bool = False


def _own_nodes(scope: Scope) -> Iterator[ast.AST]:
    """Yields the nodes of a scope. Of its nested definitions, it enters only the decorators."""
    stack: list[ast.AST] = list(scope.node.body)
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Function | ast.ClassDef):
            stack += node.decorator_list
        else:
            stack += ast.iter_child_nodes(node)


def _may_end(target: object, name: str) -> bool:
    """True if something outside of the checked files is named like the end of a process group."""
    if isinstance(target, str):
        return bool(_OWN_HELPER.fullmatch(target) or _ENDS.search(target.rpartition(".")[2]))
    return target is None and bool(_ENDS.search(name))


class _Graph:
    """Tracks which scopes mention which others, as a generous stand-in for a call graph."""

    def __init__(self, effects: GroupEffects, scopes: list[Scope]) -> None:
        self._effects, self._names = effects, effects.names
        self._mentions: dict[Scope, _Mentions] = {}
        self._methods: dict[str, list[Scope]] = defaultdict(list)
        for scope in scopes:
            if scope.is_method and any(each.api.kind is Kind.DESTROY for each in effects.of(scope)):
                self._methods[scope.name].append(scope)

    def mentions(self, scope: Scope) -> _Mentions:
        """Returns what a scope mentions. The direct destroy of a subgroup does not count."""
        if scope not in self._mentions:
            self._mentions[scope] = found = _Mentions()
            of_subgroups = {
                each.step.call.func
                for each in self._effects.of(scope)
                if each.is_direct and each.group in _SUBGROUPS
            }
            for node in _own_nodes(scope):
                if isinstance(node, ast.Name | ast.Attribute) and node not in of_subgroups:
                    self._record(node, scope, found)
            # A decorator may register a function, and a framework may call any method.
            found.scopes.update(
                child for child in scope.children if self._is_called_unseen(child, scope)
            )
            if scope.is_class:
                found.scopes.update(self._names.lineage(scope))
                bases = self._names.unseen_bases(scope)
                found.destroys |= any(each.startswith(_OWNS_THE_GROUP) for each in bases)
        return self._mentions[scope]

    def _record(self, node: ast.Name | ast.Attribute, scope: Scope, found: _Mentions) -> None:
        target = self._names.resolve(node, scope)
        api = torch_api.lookup(target)
        found.destroys |= api.kind is Kind.DESTROY if api else _may_end(target, last_name(node))
        if isinstance(target, Scope):
            found.scopes.update((target, target.module))
        elif target is None and isinstance(node, ast.Attribute):
            found.methods.update(self._methods.get(node.attr, ()))

    def _is_called_unseen(self, child: Scope, parent: Scope) -> bool:
        """True if a nested definition may run without a mention, by a decorator or a base class."""
        if any(last_name(node) not in _PLAIN_DECORATORS for node in child.decorators):
            return True
        bases = [last_name(base) for base in getattr(parent.node, "bases", ())]
        return parent.is_class and (child.name.startswith("__") or bool(set(bases) - {"object"}))

    def reach(self, root: Scope) -> set[Scope]:
        """Returns all scopes that mentions lead to from `root`.

        A destroying method that is matched only by its name counts once its module is in reach.
        """
        seen: set[Scope] = set()
        methods: set[Scope] = set()
        new = {root}
        while new:
            seen |= new
            mentions = [self.mentions(scope) for scope in new]
            methods.update(*(each.methods for each in mentions))
            new = {method for method in methods if method.module in seen}
            new = new.union(*(each.scopes for each in mentions)) - seen
        return seen

    def destroys(self, scopes: Iterable[Scope]) -> bool:
        return any(self.mentions(scope).destroys for scope in scopes)


class _Survey:
    """Tells the scripts from the libraries, and decides which openings are never destroyed.

    A script is a module that opens a group, makes calls at its top level, and is not imported.
    """

    def __init__(self, effects: GroupEffects, scopes: list[Scope], opens: list[Effect]) -> None:
        self._effects, self._project, self._opens = effects, effects.names.project, opens
        self._graph = _Graph(effects, scopes)
        self._modules = [scope for scope in scopes if scope.module is scope]
        self._imports = {module: self._project.imported_by(module) for module in self._modules}
        imported = set().union(*self._imports.values())
        self._openers = {each.scope.module for each in opens}
        # Each script, with all that is in its reach.
        self.scripts = {
            module: self._graph.reach(module)
            for module in self._modules
            if module in self._openers
            and module.source not in imported
            and effects.flows[module].steps
        }
        self._leaking = {
            each for each, reach in self.scripts.items() if not self._graph.destroys(reach)
        }
        self._has_an_init = functools.cache(self._opens_explicitly)
        self._is_ended_nearby = functools.cache(self._has_a_destroy_nearby)

    def judge(self, opening: Effect) -> Iterator[Effect]:
        """Yields the calls to blame for one direct opening, if its group is never destroyed."""
        users = [script for script, reach in self.scripts.items() if opening.scope in reach]
        if opening.api.kind is Kind.MESH and self._finds_it_open(opening, users):
            return
        # A library's class opens a group on behalf of callers whose duties we cannot tell.
        if not users or (opening.scope.is_method and opening.scope.module not in users):
            if not self._is_ended_nearby(opening.scope.module):
                yield opening
            return
        leaking = [script for script in users if script in self._leaking]
        if leaking == users:
            yield opening
            return
        for script in leaking:  # the helper is innocent, as other scripts do end its group
            calls = [
                each
                for each in self._opens
                if each.origin == opening.origin and each.scope.module is script
            ]
            yield from [each for each in calls if each.likely][:1]

    def _finds_it_open(self, mesh: Effect, users: list[Scope]) -> bool:
        """True if an `init_device_mesh` probably finds the group open, and so does not open it."""
        if not users and self._project.is_in_package(mesh.scope.source):
            return True  # a library's mesh is nearly always made in its caller's group
        if self._may_be_wrapped(mesh.scope, is_run_by_a_script=bool(users)):
            return True
        if self._has_an_init(mesh.scope.module, *users):
            return True
        first = next(each for each in self._effects.of(mesh.scope) if each.api.kind is Kind.MESH)
        return first is not mesh and not first.step.place.guards

    def _opens_explicitly(self, module: Scope, *users: Scope) -> bool:
        """True if the module, or the reach of these scripts, opens a group other than by a mesh."""
        scopes = {*module.family()}.union(*(self.scripts[script] for script in users))
        return any(
            each.api.kind in (Kind.OPEN, Kind.MANAGED)
            for scope in scopes
            for each in self._effects.of(scope)
        )

    def _may_be_wrapped(self, scope: Scope, is_run_by_a_script: bool) -> bool:
        """True if a decorator, a base class or a test fixture may hold a group open around it."""
        names, cls = self._effects.names, scope.parent if scope.is_method else None
        decorators = [
            names.resolve(getattr(node, "func", node), scope.module)
            for node in (*scope.decorators, *(cls.decorators if cls else ()))
        ]
        bases = names.unseen_bases(cls) if cls else []
        return (
            any(
                _MAY_HOLD_A_GROUP.search(each)
                for each in (*decorators, *bases)
                if isinstance(each, str)
            )
            or (scope.name.startswith("test") and not is_run_by_a_script)
            or any(
                effect.api.kind in (Kind.OPEN, Kind.MANAGED)
                for wrapper in (*decorators, *(names.lineage(cls) if cls else ()))
                if isinstance(wrapper, Scope)
                for part in wrapper.family()
                for effect in self._effects.of(part)
            )
        )

    def _has_a_destroy_nearby(self, module: Scope) -> bool:
        """True if a destroy is in the module, in a file linked to it by imports, or in its package.

        A file of the package that opens a group of its own does not count.
        """
        importers = [each for each in self._modules if module.source in self._imports[each]]
        linked = {module.source, *self._imports[module]}.union(
            *({each.source, *self._imports[each]} for each in importers)
        )
        home = self._project.home(module.source)
        return self._graph.destroys(module.family()) or any(
            "destroy" in other.source.text
            and (
                other.source in linked
                or (self._project.home(other.source) == home and not self._opens_its_own(other))
            )
            and self._graph.destroys(other.family())
            for other in self._modules
        )

    def _opens_its_own(self, module: Scope) -> bool:
        return any(each.is_direct and each.scope.module is module for each in self._opens)


def _reopened(effects: GroupEffects, script: Scope) -> Iterator[Effect]:
    """Yields the last opening of a script that has destroyed an earlier group, but not this one."""
    own = [each for scope in script.family() for each in effects.of(scope) if each.is_direct]
    run = [each for each in effects.of(script) if each.api.kind in (Kind.OPEN, Kind.DESTROY)]
    destroys = {each.origin for each in run if each.api.kind is Kind.DESTROY}
    # Any other mention of destroy, such as a hook at exit, may be what ends the last group.
    is_all_seen = (
        script.source.text.count("destroy_process_group") <= len(destroys)
        and "atexit" not in script.source.text
    )
    if (
        destroys
        and is_all_seen
        and run[-1].api.kind is Kind.OPEN
        and all(each.certain and not each.step.place.loops for each in run)
    ):
        yield from (each for each in own if each.origin == run[-1].origin)


def check(effects: GroupEffects, scopes: list[Scope]) -> Iterator[RuleHit]:
    opens = [
        each
        for scope in scopes
        for each in effects.of(scope)
        if each.api.kind in (Kind.OPEN, Kind.MESH)
    ]
    survey = _Survey(effects, scopes, opens)
    leaks = [leak for opening in opens if opening.is_direct for leak in survey.judge(opening)]
    leaks += [leak for script in survey.scripts for leak in _reopened(effects, script)]
    # A file that never destroys has one mistake, however many ways it has to open the group.
    first: dict[Scope, Effect] = {}
    for leak in leaks:
        if not torch_api.is_pretend(leak.origin[1]):
            first.setdefault(leak.scope.module, leak)
    for leak in first.values():
        yield RuleHit("ADJ001", leak, "opens a process group that is never destroyed.")
