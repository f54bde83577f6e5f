"""Questions about one piece of Python syntax."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@cache
def parse(path: str, text: str) -> ast.Module:
    """Two releases share the overlay and many files. Nothing may change the result."""
    return ast.parse(text, path)


def last_name(node: ast.AST | None) -> str:
    """The c of a.b.c, of a.b.c(...) and of a.b.c[...]."""
    match node:
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def decorators(node: ast.AST | None) -> set[str]:
    return set(map(last_name, getattr(node, "decorator_list", ())))


def is_for_typing(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and last_name(node.test) == "TYPE_CHECKING"


def arguments_of(function: FunctionNode | ast.Lambda) -> list[ast.arg]:
    args = function.args
    every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return [argument for argument in every if argument]


def bound_names(nodes: Iterable[ast.AST], *, at_run_time: bool = False) -> Iterator[str]:
    """The names that these statements bind in their own scope."""
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.alias():
                yield node.asname or node.name.partition(".")[0]
            case ast.If() if at_run_time and is_for_typing(node):
                yield from bound_names(node.orelse, at_run_time=True)
                continue
            case _ if isinstance(own := getattr(node, "name", None), str):
                yield own  # A function, a class, an exception or a capture in a match.
        if not isinstance(node, _SCOPES):
            yield from bound_names(ast.iter_child_nodes(node), at_run_time=at_run_time)


def statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth. Much faster than ast.walk, which also visits every expression."""
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        for statement in getattr(node, field, ()):
            yield statement
            yield from statements_in(statement)


@cache
def local_names(function: FunctionNode) -> set[str]:
    statements = statements_in(function)
    outer = {name for each in statements if isinstance(each, ast.Global) for name in each.names}
    return set(bound_names(function.body)) - outer


def instance_attributes(node: ast.ClassDef) -> Iterator[tuple[str, ast.AST, FunctionNode]]:
    """Each attribute that a method sets on self: its name, what sets it, and the method."""
    for method in (statement for statement in node.body if isinstance(statement, FunctionNode)):
        for statement in statements_in(method):
            match statement:
                case ast.Assign(targets=[ast.Attribute(ast.Name("self"), name)]):
                    yield name, statement, method
                case ast.AnnAssign(target=ast.Attribute(ast.Name("self"), name)):
                    yield name, statement, method
                case ast.Assign(targets):
                    for part in (part for target in targets for part in ast.walk(target)):
                        match part:
                            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                                yield name, part, method
                case ast.Expr(ast.Call(function, [ast.Constant(str(name)), *_])):
                    if last_name(function) in ("register_buffer", "register_parameter"):
                        yield name, statement, method


def code_of(function: FunctionNode) -> list[str]:
    """The body's lines without comments, docstring or layout."""
    body = function.body[1:] if ast.get_docstring(function) is not None else function.body
    return [line for statement in body for line in ast.unparse(statement).splitlines()]
