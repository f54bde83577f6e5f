"""Finds the places where vLLM's source keeps a scale on the host.

A host copy is an attribute, or a field of a newly built object, that takes its value from a read
of a scale tensor (`.item()`, `float(...)`, `.cpu()`) or from one of the `_*_scale_float` mirrors,
directly or through local variables. A value that passes through another function is not followed.
"""

import ast
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

_READ_METHODS = {"item", "tolist", "cpu", "numpy"}
# Parsing every file would take half a minute.
_READ_TEXT = re.compile(
    r"""\.(?:item|tolist|cpu|numpy)\(\)|(?<![\w.])float\((?!["'])|\.to\(["']cpu"""
)
_NEARBY = 200

# (path pattern, name pattern): why that copy cannot go stale unnoticed.
Reviews = Mapping[tuple[str, str], str]
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class HostCopy:
    path: str
    line: int
    name: str


def read_reviews(table: str) -> Reviews:
    reviews = tomllib.loads(table).get("review", ())
    return {(path, name): each["reason"] for each in reviews for path, name in each["copies"]}


def review_of(copy: HostCopy, reviews: Reviews) -> tuple[str, str] | None:
    """The key of the review that covers this copy."""
    for path, name in reviews:
        if fnmatchcase(copy.path, path) and fnmatchcase(copy.name, name):
            return path, name
    return None


def find_host_copies(sources: Mapping[str, str]) -> list[HostCopy]:
    """Scans `sources`, which maps "vllm/x.py" to that file's text."""
    found = set()
    for path, text in sources.items():
        if path.startswith("vllm/") and path.endswith(".py") and _may_copy(text):
            for function in _functions(ast.parse(text, path)):
                found |= {HostCopy(path, line, name) for line, name in _copies(function)}
    return sorted(found, key=lambda copy: (copy.path, copy.line, copy.name))


def _may_copy(text: str) -> bool:
    if "scale" not in text:
        return False
    if "scale_float" in text or "scale_cpu" in text:
        return True
    return any(
        "scale" in text[max(0, read.start() - _NEARBY) : read.end() + _NEARBY]
        for read in _READ_TEXT.finditer(text)
    )


def _functions(node: ast.AST) -> Iterator[_Function]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _functions(child)


def _copies(function: _Function) -> Iterator[tuple[int, str]]:
    # No weight is loaded yet in a constructor, where float() converts configuration values.
    floats_read = function.name != "__init__"
    from_scale: set[str] = set()  # Locals that hold a scale's value.
    from_tensor: set[str] = set()  # Locals that hold the value of any tensor.

    def reads(value: ast.AST, of_scale: bool) -> bool:
        for node in ast.walk(value):
            if isinstance(node, ast.Name) and node.id in (from_scale if of_scale else from_tensor):
                return True
            if _is_mirror(node):
                return True
            tensor = _tensor_read_by(node, floats_read)
            if tensor and (not of_scale or any("scale" in _name(n) for n in ast.walk(tensor))):
                return True
        return False

    for target, value in sorted(_stores(function), key=lambda store: store[1].lineno):
        name = _name(target)
        copied = _is_mirror(target) or reads(value, of_scale="scale" not in name)
        if not isinstance(target, ast.Name):
            if copied:
                yield target.lineno, name
            continue
        if copied:
            from_scale.add(name)
        if reads(value, of_scale=False):
            from_tensor.add(name)


def _stores(function: _Function) -> Iterator[tuple[ast.expr | ast.keyword, ast.expr]]:
    """Each (target, value): of assignments, of `setattr` and of constructors' keywords."""
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            yield from ((t, node.value) for target in node.targets for t in _targets(target))
        elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
            yield from ((target, node.value) for target in _targets(node.target))
        elif isinstance(node, ast.Call):
            callee = _name(node.func)
            if callee == "setattr" and len(node.args) == 3:
                yield from [(node.args[1], node.args[2])] if _name(node.args[1]) else []
            elif re.match(r"_?[A-Z]", callee):
                field = ast.keyword(arg=callee, value=node, lineno=node.lineno)
                yield from ((field, argument) for argument in node.args if _is_mirror(argument))
                yield from ((keyword, keyword.value) for keyword in node.keywords if keyword.arg)


def _targets(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        for element in target.elts:
            yield from _targets(element)
    elif isinstance(target, ast.Subscript | ast.Starred):
        yield from _targets(target.value)
    elif isinstance(target, ast.Name | ast.Attribute):
        yield target


def _tensor_read_by(node: ast.AST, floats_read: bool) -> ast.expr | None:
    if not isinstance(node, ast.Call):
        return None
    if isinstance(node.func, ast.Attribute):
        to_cpu = node.func.attr == "to" and any(_name(a) == "cpu" for a in node.args)
        return node.func.value if to_cpu or node.func.attr in _READ_METHODS else None
    if floats_read and _name(node.func) == "float" and node.args:
        return None if isinstance(node.args[0], ast.Constant) else node.args[0]
    return None


def _is_mirror(node: ast.AST) -> bool:
    return _name(node).endswith(("scale_float", "scale_cpu"))


def _name(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return name
        case ast.Constant(value=str(name)):
            return name
    return ""
