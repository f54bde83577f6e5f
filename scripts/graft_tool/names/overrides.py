"""Changes in the body of a method that we override."""

import ast
import difflib
from collections.abc import Iterable, Iterator

import griffe

from graft_tool.names.api import Api
from graft_tool.names.findings import Finding, Kind
from graft_tool.names.outline import node_of
from graft_tool.names.syntax import FunctionNode, code_of, last_name, statements_in

_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Match)


def changed_body(
    old: Api, new: Api, before: griffe.Object, after: griffe.Object, ours: ast.AST, cls: ast.AST
) -> Iterator[Finding]:
    """`cls` is our class. An override that always calls upstream's inherits the change, which then
    matters only if it sets an attribute that we rely on."""
    was, now = node_of(before), node_of(after)
    if code_of(was) == code_of(now):
        return
    if not _always_calls_base(ours):
        reach = "may not call it" if _calls_base(ours, after.name) else "replaces it"
        detail = f"our override {reach}"
    elif shared := _set_differently(was, now) & _relied_on(new, cls, after.parent):
        detail = (
            f"we extend it, and rely on what it now sets otherwise: {', '.join(sorted(shared))}"
        )
    else:
        return
    _, _, *hunks = difflib.unified_diff(_text(old, before), _text(new, after), n=2, lineterm="")
    diff = tuple("@@" if line.startswith("@@") else line for line in hunks[1:])
    yield Finding(
        Kind.BODY, after.path, f"{detail}: {after.filepath}:{now.lineno}", False, diff=diff
    )


def _text(api: Api, method: griffe.Object) -> list[str]:
    node = node_of(method)
    lines = api.sources[str(method.filepath)].split("\n")[node.lineno - 1 : node.end_lineno]
    return [line.removeprefix(" " * node.col_offset) for line in lines]


def _calls_base(node: ast.AST, name: str) -> bool:
    return any(
        isinstance(part, ast.Attribute) and part.attr == name and last_name(part.value) == "super"
        for part in ast.walk(node)
    )


def _always_calls_base(method: ast.AST) -> bool:
    if not isinstance(method, FunctionNode):
        return False
    for statement in method.body:
        parts = [*ast.walk(statement)]
        if _calls_base(statement, method.name):
            return not any(_calls_base(p, method.name) for p in parts if isinstance(p, _BRANCHES))
        if any(isinstance(part, ast.Return) for part in parts):
            break
    return False


def _set_differently(was: FunctionNode, now: FunctionNode) -> set[str]:
    def assignments(method: FunctionNode) -> dict[str, ast.AST]:
        found = (s for s in statements_in(method) if isinstance(s, ast.Assign | ast.AnnAssign))
        return {ast.dump(statement): statement for statement in found}

    old, new = assignments(was), assignments(now)
    return _attributes(((old | new)[key] for key in old.keys() ^ new.keys()), ast.Store)


def _relied_on(api: Api, cls: ast.AST, base: griffe.Object) -> set[str]:
    """What our class reads, and what those of upstream's methods read that it stands in for."""
    methods = [statement for statement in statements_in(cls) if isinstance(statement, FunctionNode)]
    theirs = (api.member(base, own.name) for own in methods if not _always_calls_base(own))
    return _attributes([cls, *filter(None, map(node_of, filter(None, theirs)))], ast.Load)


def _attributes(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    return {
        part.attr
        for node in nodes
        for part in ast.walk(node)
        if isinstance(part, ast.Attribute)
        and isinstance(part.ctx, context)
        and last_name(part.value) == "self"
    }
