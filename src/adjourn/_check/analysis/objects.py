"""Infers which library object an expression holds, and so whether a call on it is a collective.

This is part of `adjourn check`. It follows assignments, arguments, return values and annotations to
the types of `libraries.py`, and as a last resort goes by a variable's name.
"""

import ast
import functools

from adjourn._check.analysis import libraries, torch_api
from adjourn._check.analysis.flow import Flows
from adjourn._check.analysis.libraries import Type
from adjourn._check.analysis.names import Instance, Names
from adjourn._check.analysis.scopes import Assigned, Binding, Scope, last_name, words
from adjourn._check.analysis.torch_api import Api
from adjourn._check.analysis.variables import Variable, VariableSources

_MAX_DEPTH = 16
_MAX_BINDINGS = 32  # each use of a variable looks through them
_RETURNS_ITSELF = ("to", "cuda", "cpu", "train", "eval", "float", "half", "clone")


class Objects:
    """Infers the library types of expressions, and caches that of each binding."""

    def __init__(self, names: Names, flows: Flows, variables: VariableSources) -> None:
        self._names, self._flows, self._variables = names, flows, variables
        self._bound: dict[Binding, Type | None] = {}
        self._inherited = functools.cache(self._library_base)

    def api(self, call: ast.Call, scope: Scope) -> Api | None:
        """Returns the known call of torch or of a library that this call is, or None."""
        target = self._names.resolve(call.func, scope)
        if api := torch_api.lookup(target):
            return api
        if isinstance(target, str) and (api := libraries.function(target)):
            is_of_fsdp = bool(call.args) and self._type(call.args[0], scope, 0) is Type.FSDP
            written = functools.partial(self._variables.written, scope=scope)
            return api if libraries.communicates(api, call, written, is_of_fsdp) else None
        if isinstance(call.func, ast.Attribute) and call.func.attr in libraries.METHOD_NAMES:
            api = libraries.method(self._type(call.func.value, scope, 0), call.func.attr, call)
            # A method in the checked files is analysed by its own body. The exception is
            # `compute()`, which torchmetrics wraps in a subclass too.
            return api if not isinstance(target, Scope) or api is libraries.COMPUTE else None
        if target is None and (kind := self._type(call.func, scope, 0)):
            return libraries.method(kind, "forward", call)
        return None

    def _type(self, node: ast.expr | None, scope: Scope, depth: int) -> Type | None:
        """Returns the library type of an expression's value, or None if it is not known."""
        match node if depth < _MAX_DEPTH else None:
            case (ast.Name() | ast.Attribute()) as variable:
                return self._of_variable(variable, scope, depth + 1)
            case ast.IfExp(_, first, second) | ast.BoolOp(ast.Or(), [first, second]):
                return self._type(first, scope, depth + 1) or self._type(second, scope, depth + 1)
            case ast.Subscript(ast.Call() as call):
                return self._wrapped(call, scope, depth + 1)
            case ast.Subscript(inner) | ast.ListComp(inner) | ast.DictComp(_, inner):
                return self._metric(inner, scope, depth + 1)
            case ast.List([inner, *_]) | ast.Dict(_, [inner, *_]):
                return self._metric(inner, scope, depth + 1)
            case ast.Call(function, [inner]) if last_name(function) in ("ModuleList", "ModuleDict"):
                return self._metric(inner, scope, depth + 1)
            case ast.Call(ast.Attribute(inner, "items" | "values")):
                return self._metric(inner, scope, depth + 1)
            case ast.Call() as call:
                return self._of_call(call, scope, depth + 1)
        return None

    def _metric(self, node: ast.expr, scope: Scope, depth: int) -> Type | None:
        """Returns `METRIC` if the node is one. Only metrics are followed through containers."""
        return Type.METRIC if self._type(node, scope, depth) is Type.METRIC else None

    def _wrapped(self, call: ast.Call, scope: Scope, depth: int) -> Type | None:
        """Returns `DDP` if a call wraps a model for training, as `accelerator.prepare()` does."""
        for kind, methods in libraries.WRAPPERS.items():
            if isinstance(call.func, ast.Attribute) and call.func.attr in methods:
                is_for_training = torch_api.argument(call, None, "evaluation_mode") is None
                if is_for_training and self._type(call.func.value, scope, depth) is kind:
                    return Type.DDP
        return None

    def _of_call(self, call: ast.Call, scope: Scope, depth: int) -> Type | None:
        target = self._names.resolve(call.func, scope)
        if target == "torch.compile" and call.args:
            return self._type(call.args[0], scope, depth)
        if isinstance(target, Scope) and not target.is_class:
            return self._of_binding(target, scope, depth)
        if kind := self._class(target):
            # A metric may be set up in a subclass, in a collection or after it is made.
            if kind is Type.METRIC and self._may_turn_off_sync(call, scope, target):
                return Type.LOCAL
            written = functools.partial(self._variables.written, scope=scope)
            return libraries.as_made(kind, call, written)
        if isinstance(call.func, ast.Attribute) and call.func.attr in _RETURNS_ITSELF:
            return self._type(call.func.value, scope, depth)
        return self._wrapped(call, scope, depth)

    def _may_turn_off_sync(self, call: ast.Call, scope: Scope, cls: object) -> bool:
        """True if a metric's class or the calling file may set `sync_on_compute` elsewhere."""
        if isinstance(cls, Scope):
            lineage = self._names.lineage(cls)
            return any(each.source.mentions("sync_on_compute") for each in lineage)
        return scope.source.mentions("sync_on_compute" if call.args else ".sync_on_compute")

    def _class(self, target: object) -> Type | None:
        """Returns the library type that a class is, or inherits from."""
        if isinstance(target, Scope) and target.is_class:
            return self._inherited(target)
        return libraries.class_named(target) if isinstance(target, str) else None

    def _library_base(self, cls: Scope) -> Type | None:
        return next(filter(None, map(self._class, self._names.unseen_bases(cls))), None)

    def _of_variable(self, node: ast.expr, scope: Scope, depth: int) -> Type | None:
        """Returns a variable's type from its bindings, or else its holder, declaration or name."""
        if isinstance(node, ast.Name) and node.id == scope.receiver and scope.parent:
            kind = self._inherited(scope.parent)
            return kind if kind is not Type.METRIC else None  # its own methods may be in a sync
        variable = self._variables.at(node, scope)
        if len(variable.bindings) > _MAX_BINDINGS:
            return None
        for binding in _latest_first(variable, node, scope):
            if kind := self._of_binding(binding, variable.scope, depth):
                return kind
        if isinstance(node, ast.Attribute) and any(
            node.attr == name for _, name in libraries.ATTRIBUTES
        ):
            holder = self._type(node.value, scope, depth)
            if holder and (kind := libraries.ATTRIBUTES.get((holder, node.attr))):
                return kind
        if isinstance(node, ast.Attribute) and (kind := self._declared(node, scope)):
            return kind
        kind, word = libraries.USUAL_NAMES.get(variable.name.strip("_"), (None, ""))
        is_known = isinstance(self._names.resolve(node, scope), Instance | Scope | tuple)
        return kind if not is_known and scope.source.mentions(word) else None

    def _declared(self, node: ast.Attribute, scope: Scope) -> Type | None:
        """Returns the type of an attribute from an annotation in its class, such as `x: Fabric`."""
        holder = self._names.resolve(node.value, scope)
        lineage = self._names.lineage(holder.of) if isinstance(holder, Instance) else []
        kinds = (self._annotated(each.declared.get(node.attr), each) for each in lineage)
        return next(filter(None, kinds), None)

    def _of_binding(self, binding: Binding, scope: Scope, depth: int) -> Type | None:
        if binding not in self._bound:
            self._bound[binding] = None  # ends cycles
            self._bound[binding] = self._given_by(binding, scope, depth + 1)
        return self._bound[binding]

    def _given_by(self, binding: Binding, scope: Scope, depth: int) -> Type | None:
        """Returns the type that an assignment, a parameter or a function's result holds.

        For the last two, all callers or all `return` statements must agree.
        """
        if isinstance(binding, Assigned) and binding.over:
            return self._metric(binding.over, binding.scope, depth)
        if isinstance(binding, Assigned):
            return self._type(binding.value, binding.scope, depth)
        if isinstance(binding, Scope):
            returns = self._flows[binding].returns
            kinds = {self._type(each, binding, depth) for each in returns}
        elif isinstance(binding, ast.arg):
            if kind := self._annotated(binding.annotation, scope.parent or scope):
                return kind
            passed = self._variables.arguments(scope, binding.arg)
            kinds = {self._type(each.value, each.scope, depth) for each in passed}
        else:
            return None
        return kinds.pop() if len(kinds) == 1 else None

    def _annotated(self, node: ast.expr | None, scope: Scope) -> Type | None:
        """Returns the type that an annotation names, also if it is quoted or optional."""
        match node:
            case ast.Constant(str(quoted)):
                first, *rest = quoted.split(".")[:_MAX_DEPTH]
                node = ast.Name(first, ast.Load())
                for name in rest:
                    node = ast.Attribute(node, name, ast.Load())
            case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)):
                return self._annotated(inner, scope)
            case ast.Subscript(outer, inner) if last_name(outer) == "Optional":
                return self._annotated(inner, scope)
        kind = self._class(self._names.resolve(node, scope))
        return kind if kind is not Type.METRIC else None  # only its constructor tells if it syncs


def _latest_first(variable: Variable, use: ast.expr, scope: Scope) -> list[Binding]:
    """Returns the bindings that may be in force at `use`, latest first.

    The order matters because a model is often wrapped under its old name. The list ends at a
    binding that has surely run, or that unwraps the model.
    """
    local = [each for each in variable.bindings if getattr(each, "scope", None) is scope]
    later = [each for each in local if isinstance(each, Assigned) and each.line >= use.lineno]
    order = [each for each in variable.bindings if each not in local]
    found: list[Binding] = []
    for binding in reversed(order + [each for each in local if each not in later]):
        found.append(binding)
        if isinstance(binding, Assigned) and binding.value:
            end = use.lineno if binding.scope is scope else binding.scope.last_line
            unwraps = any(each == "module" or "unwrap" in each for each in words(binding.value))
            if unwraps or (binding.until >= end and not isinstance(binding.value, ast.Constant)):
                break
    return found
