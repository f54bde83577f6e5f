"""Finding what our code asks of upstream, by following annotations, assignments and calls."""

import ast
import builtins
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import griffe

from graft_tool.names.api import (
    OUTSIDE,
    PACKAGES,
    Api,
    is_upstreams,
    module_name,
)
from graft_tool.names.findings import Place
from graft_tool.names.outline import node_of, setter_of
from graft_tool.names.syntax import (
    FunctionNode,
    arguments_of,
    bound_names,
    decorators,
    is_for_typing,
    last_name,
    local_names,
)

_DOTTED = re.compile(rf"({'|'.join(PACKAGES)})([.:]\w+)+")
_NAME_LIKE = re.compile(r"\w*(_[A-Za-z]|[a-z][A-Z])\w*")
_CONTAINERS = {"list", "set", "Sequence", "Iterable", "Iterator", "dict", "Mapping"}
_WRAPPERS = {"Optional", "ClassVar", "Final", "SkipValidation", "InitVar"}
_CATCH_MISSING = {"ImportError", "ModuleNotFoundError", "AttributeError"}
_MAX_DEPTH = 12


class Role(Enum):
    READ = auto()
    CALL = auto()
    OVERRIDE = auto()
    SUBCLASS = auto()


@dataclass(frozen=True)
class Reference:
    """A name in a module or a class, by path, so that it can be looked up in another release."""

    owner: str | None  # None if the object's type is not known.
    name: str
    inherited: bool = False  # Through super().
    on_instance: bool = False


@dataclass(frozen=True)
class Use:
    reference: Reference
    role: Role
    place: Place
    node: Any
    optional: bool  # Our code copes with its absence, or we cannot tell that it is a name.
    at_run_time: bool
    in_class: ast.ClassDef | None


@dataclass(frozen=True)
class _Value:
    definition: griffe.Object | None = None
    instance: bool = False
    many: bool = False  # A container of them.
    inherited: bool = False
    source: Reference | None = None  # The name through which our code reached it.


_UNKNOWN = _Value()


class _Passed(dict[ast.arg, _Value]):
    """What our own calls pass for each parameter, which tells the type of a `worker: Any`."""

    def __init__(self) -> None:
        self.missed: set[ast.arg] = set()

    def __missing__(self, parameter: ast.arg) -> _Value:
        self.missed.add(parameter)
        return _UNKNOWN


def uses_in(api: Api, files: Mapping[str, Mapping[int, str] | None]) -> list[Use]:
    """The uses in whole files of the overlay (None), and on the lines that hooks add to others."""
    passed, uses, due = _Passed(), {}, [*files]
    missed: dict[str, set[ast.arg]] = {}
    while due:
        for path in due:
            module = api.module(module_name(path))
            passed.missed = missed[path] = set()
            reader = _UseReader(api, module, files[path], passed)
            reader.read_all(node_of(module).body)
            uses[path] = reader.uses
        due = [path for path in files if missed[path] & passed.keys()]
    return [use for found in uses.values() for use in found]


class _UseReader:
    def __init__(
        self,
        api: Api,
        module: griffe.Module,
        hooks: Mapping[int, str] | None,
        passed: _Passed,
        depth: int = 0,
    ) -> None:
        self.api, self.module, self.hooks, self.depth = api, module, hooks, depth
        self.passed = passed
        self.uses: list[Use] = []
        self.scope: ChainMap[str, _Value] = ChainMap()
        self.cls = _UNKNOWN  # What super() gives here.
        self.in_class: ast.ClassDef | None = None
        self.in_function = False
        self.optional = False
        self.at_run_time = True

    def read_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            self.read(node)

    def read(self, node: ast.AST | None) -> _Value:
        """Record the uses in this node, and return what is known of its value."""
        match node:
            case None | ast.Expr(ast.Constant()):
                pass
            case ast.Name(name, ast.Load()):
                return self._name(node, name)
            case ast.Attribute(owner, name, ast.Store()):
                # It may create the attribute, or be meant for a base class that reads it.
                value = self.read(owner)
                ours = value.definition is not None and not is_upstreams(value.definition)
                with self._state(optional=True):
                    self._member(node, replace(value, inherited=ours), name)
            case ast.Attribute(owner, name):
                return self._member(node, self.read(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.Subscript(container, index):
                value = self.read(container)
                self.read(index)
                if value.many:
                    return replace(value, many=isinstance(index, ast.Slice), source=None)
                return _UNKNOWN if value.instance else value  # A generic class, a Triton kernel.
            case ast.Constant(str(text)):
                self._string(node, text)
            case ast.Assign(targets, expression):
                value = self.read(expression)
                for target in targets:
                    self._bind(target, value)
            case ast.NamedExpr(target, expression):
                self._bind(target, value := self.read(expression))
                return value
            case ast.AnnAssign(target, annotation, expression):
                value, declared = self.read(expression), self._annotation(annotation)
                self._bind(target, declared if declared.definition else value)
            case ast.For(target, items) | ast.comprehension(target, items):
                value = self.read(items)
                self._bind(target, replace(value, many=False) if value.many else _UNKNOWN)
                self.read_all(n for n in ast.iter_child_nodes(node) if n not in (target, items))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                with self._scope(bound_names(node.generators)):
                    self.read_all(node.generators)
                    parts = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
                    last = [self.read(part) for part in parts][-1]
                return replace(last, many=True, source=None)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.If(_, body, otherwise) if is_for_typing(node):
                with self._state(at_run_time=False):
                    self.read_all(body)
                self.read_all(otherwise)
            case ast.Try(body, handlers, otherwise, final):
                caught = {last_name(n) for h in handlers if h.type for n in ast.walk(h.type)}
                with self._state(optional=self.optional or bool(caught & _CATCH_MISSING)):
                    self.read_all(body)
                self.read_all([*handlers, *otherwise, *final])
            case ast.Lambda():
                with self._scope(argument.arg for argument in arguments_of(node)):
                    self.read(node.body)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._function(node)
            case ast.ClassDef():
                self._class(node)
            case _:
                self.read_all(ast.iter_child_nodes(node))
        return _UNKNOWN

    @contextmanager
    def _state(self, **changes: Any) -> Iterator[None]:
        before = {key: getattr(self, key) for key in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    @contextmanager
    def _scope(self, names: Iterable[str], **changes: Any) -> Iterator[None]:
        with self._state(scope=self.scope.new_child(dict.fromkeys(names, _UNKNOWN)), **changes):
            yield

    def _our_line(self, node: Any, whole: bool) -> int | None:
        """The line on which this node is ours: its last, or with whole, any."""
        if self.hooks is None:
            return node.lineno
        lines = range(node.lineno, node.end_lineno + 1) if whole else [node.end_lineno]
        return next((line for line in lines if line in self.hooks), None)

    def _record(self, reference: Reference | None, role: Role, node: Any, at: Any = None) -> None:
        if reference and (line := self._our_line(at or node, whole=role is Role.CALL)):
            place = Place(str(self.module.filepath), line, (self.hooks or {}).get(line))
            state = self.optional, self.at_run_time, self.in_class
            self.uses.append(Use(reference, role, place, node, *state))

    def _bind(self, target: ast.expr, value: _Value) -> None:
        if not isinstance(target, ast.Name):
            self.read(target)
        elif target.id in self.scope.maps[0]:
            self.scope[target.id] = value

    def _name(self, node: ast.AST, name: str) -> _Value:
        if name in self.scope:
            return self.scope[name]
        if name not in self.module.members and (hasattr(builtins, name) or name == "__class__"):
            return _Value(OUTSIDE)
        return self._member(node, _Value(self.module), name)

    def _member(self, node: ast.AST, owner: _Value, name: str) -> _Value:
        holder = owner.definition
        if holder is None:
            self._record(untyped := Reference(None, name), Role.READ, node)
            return _Value(source=untyped)
        if holder is OUTSIDE or owner.many or not (holder.is_module or holder.is_class):
            # vLLM registers its operators in torch's namespace.
            if isinstance(node, ast.Attribute) and last_name(node.value) == "vllm":
                self._record(Reference(None, name), Role.READ, node)
            return _Value(OUTSIDE)
        reference = Reference(holder.path, name, owner.inherited, owner.instance)
        self._record(reference, Role.READ, node)
        if holder.is_module:
            found = self.api.find(f"{holder.path}.{name}", moved=True)
        else:
            found = self.api.member(holder, name, inherited=owner.inherited)
        return replace(self._value_of(found), source=reference)

    def _value_of(self, found: griffe.Object | None) -> _Value:
        if found is None or found is OUTSIDE or not found.is_attribute:
            return _Value(found)
        return self._declared_value(found)

    def _declared_value(self, found: griffe.Object) -> _Value:
        """Of an attribute, a property or a function's result, read where that is defined."""
        if self.depth >= _MAX_DEPTH:
            return _UNKNOWN
        there = _UseReader(self.api, found.module, {}, self.passed, self.depth + 1)
        if found.parent.is_class:
            there.cls = _Value(found.parent, instance=True, inherited=True)
        match node_of(found):
            case ast.AnnAssign(annotation=annotation) | ast.FunctionDef(returns=annotation):
                return there._annotation(annotation)
            case ast.Assign(value=expression):
                if method := setter_of(found):
                    there.scope = ChainMap(there._locals(method, is_method=True))
                return there.read(expression)
        return _UNKNOWN

    def _annotation(self, node: ast.expr | None) -> _Value:
        """The value that has this type."""
        match node:
            case ast.Constant(str(text)):
                with suppress(SyntaxError):
                    parsed = ast.parse(text, mode="eval").body
                    return self._annotation(ast.increment_lineno(parsed, node.lineno - 1))
            case ast.BinOp(left, ast.BitOr(), right):
                sides = [n for n in (left, right) if ast.unparse(n) != "None"]
                values = [self._annotation(side) for side in sides]
                return values[0] if len(values) == 1 else _UNKNOWN
            case ast.Subscript(generic, index) if last_name(generic) != "Literal":
                items = index.elts if isinstance(index, ast.Tuple) else [index]
                outer, kind = self._annotation(generic), last_name(generic)
                *_, last = [self._annotation(item) for item in items] or [_UNKNOWN]
                if kind in _CONTAINERS and not last.many:
                    return replace(last, many=True)
                if kind in _WRAPPERS or kind == "type":
                    return replace(last, instance=last.instance and kind != "type")
                return outer
            case ast.Name() | ast.Attribute():
                with self._state(at_run_time=False):
                    found = self.read(node).definition
                if found is not None and found.is_class:
                    return _Value(found, instance=True)
        return _UNKNOWN

    def _call(self, node: ast.Call) -> _Value:
        match last_name(node.func), node.args:
            case "super", _:
                return self.cls
            case "getattr" | "hasattr" | "setattr" as how, [owner, ast.Constant(str(name)), *rest]:
                holder = self.read(owner)
                self.read_all(rest)
                with self._state(optional=self.optional or how != "getattr" or bool(rest)):
                    return self._member(node, holder, name) if name.isidentifier() else _UNKNOWN
            case "cast", [kind, expression]:
                self.read(expression)
                return self._annotation(kind)
            case "isinstance", [ast.Name(name) as subject, ast.Name() | ast.Attribute() as kind]:
                known, narrow = self.read(subject), self.read(kind).definition
                wider = self.api.lineage(narrow) if narrow and narrow.is_class else []
                if name in self.scope and wider and known.definition in (None, *wider):
                    self.scope[name] = _Value(narrow, instance=True)
                return _UNKNOWN
            case "type", [expression]:
                return replace(self.read(expression), instance=False, source=None)

        match node.func:
            case ast.Attribute(owner, "values" | "get" as get) if (items := self.read(owner)).many:
                self.read_all(node.args)
                return replace(items, many=get == "values", source=None)
        callee = self.read(node.func)
        arguments = [self.read(argument) for argument in node.args]
        keywords = {keyword.arg: self.read(keyword.value) for keyword in node.keywords}
        found = callee.definition
        if callee.instance or callee.many:
            return _UNKNOWN
        self._record(callee.source, Role.CALL, node)
        if found is None or not (found.is_class or found.is_function):
            return _UNKNOWN
        function = self.api.member(found, "__init__") if found.is_class else found
        if function and function.is_function and not is_upstreams(function):
            self._pass(function, arguments, keywords)
        return _Value(found, instance=True) if found.is_class else self._declared_value(found)

    def _pass(
        self, function: griffe.Object, arguments: list[_Value], keywords: dict[str | None, _Value]
    ) -> None:
        node = node_of(function)
        takes_self = function.parent.is_class and "staticmethod" not in decorators(node)
        pairs = [
            *zip([*node.args.posonlyargs, *node.args.args][takes_self:], arguments, strict=False)
        ]
        pairs += [(p, keywords[p.arg]) for p in arguments_of(node) if p.arg in keywords]
        for parameter, value in pairs:
            if value.instance and value.definition and is_upstreams(value.definition):
                self.passed.setdefault(parameter, replace(value, source=None))

    def _string(self, node: ast.AST, text: str) -> None:
        # A logger's name looks like a path too.
        with self._state(optional=not text.startswith("vllm_overlay.")):
            if _DOTTED.fullmatch(text) and not text.endswith(".py"):
                self._dotted(node, text.replace(":", "."))
            elif _NAME_LIKE.fullmatch(text):
                self._record(Reference(None, text), Role.READ, node)

    def _dotted(self, node: ast.AST, path: str) -> _Value:
        """A whole path is one use, so that a missing package is reported once."""
        parent, _, name = path.rpartition(".")
        if path.partition(".")[0] not in PACKAGES:
            return _Value(OUTSIDE)
        if not parent:
            return _Value(self.api.module(name))
        self._record(reference := Reference(parent, name), Role.READ, node)
        return replace(self._value_of(self.api.find(path, moved=True)), source=reference)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                path = griffe.relative_to_absolute(node, alias, self.module).removesuffix(".*")
                value = self._dotted(alias, path)
            else:
                value = self._dotted(alias, alias.name)
                if not alias.asname:
                    value = self._dotted(alias, alias.name.partition(".")[0])
            self._bind(ast.Name(next(bound_names([alias]))), value)

    def _locals(self, node: FunctionNode, is_method: bool) -> dict[str, _Value]:
        values = dict.fromkeys(local_names(node), _UNKNOWN)
        for argument in arguments_of(node):
            declared = self._annotation(argument.annotation)
            values[argument.arg] = declared if declared.definition else self.passed[argument]
        if is_method and "staticmethod" not in decorators(node) and arguments_of(node):
            instance = "classmethod" not in decorators(node)
            values[arguments_of(node)[0].arg] = _Value(self.cls.definition, instance)
        return values

    def _function(self, node: FunctionNode, is_method: bool = False) -> None:
        self.read_all([*node.decorator_list, *node.args.defaults, *node.args.kw_defaults])
        if self._our_line(node, whole=True):
            self._annotation(node.returns)
            with self._scope((), in_function=True):
                self.scope.update(self._locals(node, is_method))
                self.read_all(node.body)

    def _mixins(self, cls: griffe.Class, node: ast.ClassDef) -> None:
        """A base of ours overrides methods of the bases after it, though it does not name them."""
        bases = [base for base in self.api.lineage(cls)[1:] if base and base.is_class]
        for index, mixin in enumerate(bases):
            later = [
                b for b in bases[index:] if is_upstreams(b) and b not in self.api.lineage(mixin)
            ]
            for statement in node_of(mixin).body if later and not is_upstreams(mixin) else ():
                for name in _names_set_by(statement):
                    reference = Reference(later[0].path, name, on_instance=True)
                    with self._state(in_class=node_of(mixin)):
                        self._record(reference, Role.OVERRIDE, statement, _header(node))

    def _class(self, node: ast.ClassDef) -> None:
        self.read_all([*node.decorator_list, *node.keywords])
        bases = [self.read(base).definition for base in node.bases]
        outer = self.cls.definition or self.module
        own = None if self.in_function else self.api.member(outer, node.name)
        if own is not None and own.is_class:
            cls = _Value(own, instance=True, inherited=True)
            self._record(Reference(outer.path, node.name), Role.SUBCLASS, node, _header(node))
            self._mixins(own, node)
        else:
            # griffe does not see a class inside a function, so its first base stands for it.
            base = next((base for base in bases if base is not None and base.is_class), None)
            cls = _Value(base, instance=True)
        names = [*bound_names(node.body)]
        with self._state(cls=cls, in_class=node):
            for statement in node.body:
                if cls.definition:
                    for name in _names_set_by(statement):
                        reference = Reference(cls.definition.path, name, cls.inherited, True)
                        self._record(reference, Role.OVERRIDE, statement, _header(statement))
                with self._scope(names if _sees_class_names(statement) else ()):
                    if isinstance(statement, FunctionNode):
                        self._function(statement, is_method=True)
                    else:
                        self.read(statement)


def _names_set_by(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, FunctionNode | ast.Assign | ast.AnnAssign):
        yield from bound_names([statement])


def _sees_class_names(statement: ast.stmt) -> bool:
    """A method's body does not, but a decorator such as @size.setter does."""
    return not isinstance(statement, FunctionNode) or bool(decorators(statement) & {"setter"})


def _header(statement: ast.stmt) -> ast.stmt:
    """Stands for the statement's first line alone."""
    return ast.Pass(lineno=statement.lineno, end_lineno=statement.lineno)
