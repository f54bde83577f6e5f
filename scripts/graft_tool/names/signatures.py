"""Signatures: whether our calls and overrides fit them, and how they changed."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from inspect import Parameter, Signature

import griffe

from graft_tool.names.api import OUTSIDE, Api
from graft_tool.names.outline import node_of
from graft_tool.names.syntax import FunctionNode, decorators, last_name

_RECORD_DECORATORS = {"dataclass", "config"}
_RECORD_BASES = {"NamedTuple", "Struct"}
_KEEP_SIGNATURE = {
    *_RECORD_DECORATORS,
    *("staticmethod", "classmethod", "abstractmethod", "override", "final", "cache", "lru_cache"),
    *("contextmanager", "inference_mode", "no_grad", "jit"),
}
_LAUNCH_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "launch_pdl"}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_KINDS = {
    Parameter.POSITIONAL_ONLY: griffe.ParameterKind.positional_only,
    Parameter.POSITIONAL_OR_KEYWORD: griffe.ParameterKind.positional_or_keyword,
    Parameter.VAR_POSITIONAL: griffe.ParameterKind.var_positional,
    Parameter.KEYWORD_ONLY: griffe.ParameterKind.keyword_only,
    Parameter.VAR_KEYWORD: griffe.ParameterKind.var_keyword,
}


def signature_of(api: Api, target: griffe.Object, on_instance: bool) -> Signature | None:
    """As a caller sees it, without self. Defaults are source text. None if it cannot be known."""
    if target.is_class:
        return _constructor(api, target)
    if not target.is_function:
        return None
    node = node_of(target)
    return declared_signature(node, target.parent.is_class and on_instance)


def declared_signature(node: FunctionNode, on_instance: bool) -> Signature:
    args = node.args
    positional = [(arg, Parameter.POSITIONAL_ONLY) for arg in args.posonlyargs]
    positional += [(arg, Parameter.POSITIONAL_OR_KEYWORD) for arg in args.args]  # type: ignore[misc]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    parameters = [
        _parameter(arg.arg, kind, default)
        for (arg, kind), default in zip(positional, defaults, strict=True)
    ]
    if "classmethod" in decorators(node) or (
        on_instance and "staticmethod" not in decorators(node)
    ):
        parameters = parameters[1:]
    if args.vararg:
        parameters.append(Parameter(args.vararg.arg, Parameter.VAR_POSITIONAL))
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        parameters.append(_parameter(arg.arg, Parameter.KEYWORD_ONLY, default))
    if args.kwarg:
        parameters.append(Parameter(args.kwarg.arg, Parameter.VAR_KEYWORD))
    return Signature(parameters)


def is_as_declared(target: griffe.Object) -> bool:
    """Whether no decorator may supply or take away arguments."""
    return decorators(node_of(target)) <= _KEEP_SIGNATURE


def call_fault(signature: Signature, call: ast.Call) -> str | None:
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    keywords = {keyword.arg for keyword in call.keywords if keyword.arg}
    unpacks = len(plain) + len(keywords) < len(call.args) + len(call.keywords)
    if isinstance(call.func, ast.Subscript):
        keywords -= _LAUNCH_OPTIONS - signature.parameters.keys()
    return _binding_fault(signature, len(plain), sorted(keywords), partial=unpacks)


def override_fault(ours: Signature, upstream: Signature) -> str | None:
    """Why our method cannot take every argument that upstream's callers may pass."""
    parameters = upstream.parameters.values()
    keywords = [p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY]
    positional = [p.name for p in parameters if p.kind in _POSITIONAL]
    fault = _binding_fault(ours, len(positional), keywords, partial=False)
    # Ours may take the later ones as **kwargs.
    named = sum(p.kind in _POSITIONAL for p in ours.parameters.values())
    return fault and _binding_fault(ours, named, positional[named:] + keywords, False) and fault


def changes_for_call(old: Signature, new: Signature, call: ast.Call) -> list[str]:
    """The changes in what this call passes by position. `call_fault` finds the others."""
    unpacks = any(isinstance(argument, ast.Starred) for argument in call.args)
    by_position = list(old.parameters)[: None if unpacks else len(call.args)]
    default = griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT.value
    return _grouped(
        (what, name)
        for what, name in _breakages(old, new)
        if name in by_position and what != default
    )


def changes_for_override(old: Signature, new: Signature) -> list[str]:
    """A new optional parameter is nothing to a caller, but an override must honour it."""
    optional = [name for name, p in new.parameters.items() if p.default is not p.empty]
    added = [("Parameter was added", name) for name in optional if name not in old.parameters]
    return _grouped([*_breakages(old, new), *added])


def _breakages(old: Signature, new: Signature) -> Iterator[tuple[str, str]]:
    if list(old.parameters.items()) == list(new.parameters.items()):
        return
    for breakage in griffe.find_breaking_changes(_as_module(old), _as_module(new)):
        yield breakage.kind.value, (breakage.old_value or breakage.new_value).name


def _grouped(changes: Iterable[tuple[str, str]]) -> list[str]:
    names: dict[str, list[str]] = {}
    for what, name in changes:
        names.setdefault(what.lower(), []).append(name)
    return [f"{what}: {', '.join(group)}" for what, group in names.items()]


def _binding_fault(
    signature: Signature, positional: int, keywords: Sequence[str], partial: bool
) -> str | None:
    bind = signature.bind_partial if partial else signature.bind
    try:
        bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _as_module(signature: Signature) -> griffe.Module:
    parameters = [
        griffe.Parameter(
            p.name, kind=_KINDS[p.kind], default=None if p.default is p.empty else p.default
        )
        for p in signature.parameters.values()
    ]
    module = griffe.Module("module")
    module.set_member("f", griffe.Function("f", parameters=griffe.Parameters(*parameters)))
    return module


def _parameter(name: str, kind: int, default: ast.expr | None) -> Parameter:
    text = ast.unparse(default) if default else Parameter.empty
    return Parameter(name, kind, default=text)  # type: ignore[arg-type]


def _constructor(api: Api, cls: griffe.Class) -> Signature | None:
    lineage = api.lineage(cls)
    for base in lineage:
        if base is None or base is OUTSIDE or "__new__" in base.members:
            return None
        if "__init__" in base.members:
            return signature_of(api, base.members["__init__"], on_instance=True)
        if is_record(base):
            records = [b for b in reversed(lineage) if b and b.is_class and is_record(b)]
            fields = {field.name: field for record in records for field in _fields(node_of(record))}
            try:
                return Signature(sorted(fields.values(), key=lambda field: field.kind))
            except ValueError:  # A required field after an optional one: keyword-only by some way.
                return Signature([f.replace(kind=Parameter.KEYWORD_ONLY) for f in fields.values()])
    return None


def is_record(cls: griffe.Class) -> bool:
    node = node_of(cls)
    return bool(
        decorators(node) & _RECORD_DECORATORS or _RECORD_BASES & {*map(last_name, node.bases)}
    )


def _fields(node: ast.ClassDef) -> Iterator[Parameter]:
    keyword_only = any("kw_only=True" in ast.unparse(d) for d in node.decorator_list)
    for statement in node.body:
        match statement:
            case ast.AnnAssign(annotation=annotation) if last_name(annotation) == "KW_ONLY":
                keyword_only = True
            case ast.AnnAssign(ast.Name(name), annotation, default):
                options = {}
                if isinstance(default, ast.Call) and last_name(default) in ("field", "Field"):
                    options = {
                        keyword.arg: ast.unparse(keyword.value) for keyword in default.keywords
                    }
                    if not (default.args or {"default", "default_factory"} & options.keys()):
                        default = None
                if last_name(annotation) != "ClassVar" and options.get("init") != "False":
                    by_name = keyword_only or options.get("kw_only") == "True"
                    kind = Parameter.KEYWORD_ONLY if by_name else Parameter.POSITIONAL_OR_KEYWORD
                    yield _parameter(name, kind, default)
