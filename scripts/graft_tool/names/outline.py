"""A module's imports, classes, functions and attributes as griffe's objects, with their syntax.

griffe's own visitor also translates each annotation and default, and takes several times as long.
"""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from graft_tool.names.syntax import FunctionNode, decorators, instance_attributes, parse


def node_of(definition: griffe.Object) -> Any:
    return definition.extra["graft"].get("node")


def setter_of(attribute: griffe.Object) -> FunctionNode | None:
    """The method that sets an instance attribute."""
    return attribute.extra["graft"].get("method")


def outline(name: str, path: str, text: str, parent: griffe.Module | None) -> griffe.Module:
    module = griffe.Module(name, filepath=Path(path), parent=parent)
    module.extra["graft"]["node"] = node = parse(path, text)
    _fill(module, node)
    return module


def _fill(owner: griffe.Object, node: ast.AST) -> None:
    for statement, conditional in _statements(node):
        match statement:
            case ast.Import(names):
                for alias in names:
                    target = alias.name if alias.asname else alias.name.partition(".")[0]
                    _add_alias(owner, alias.asname or target, target, alias)
            case ast.ImportFrom(names=names):
                for alias in names:
                    target = griffe.relative_to_absolute(statement, alias, owner.module)
                    name = target if alias.name == "*" else alias.asname or alias.name
                    _add_alias(owner, name.replace(".", "/"), target.removesuffix(".*"), alias)
            case ast.ClassDef(name):
                _fill(cls := _add(owner, griffe.Class, name, statement), statement)
                for attribute, setting, method in instance_attributes(statement):
                    if attribute not in cls.members:
                        _add(cls, griffe.Attribute, attribute, setting, method)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                if (marks := decorators(statement)) & {"property", "cached_property"}:
                    _add(owner, griffe.Attribute, name, statement)
                elif not marks & {"overload", "setter", "deleter"}:
                    _add(owner, griffe.Function, name, statement)
            case ast.Assign() | ast.AnnAssign():
                for name in _targets(statement):
                    if not (conditional and name in owner.members):
                        _add(owner, griffe.Attribute, name, statement)


def _statements(node: ast.AST, conditional: bool = False) -> Iterator[tuple[ast.AST, bool]]:
    """Those of one scope, and whether each lies in a branch."""
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        for statement in getattr(node, field, ()):
            yield statement, conditional
            if not isinstance(statement, FunctionNode | ast.ClassDef):
                yield from _statements(statement, isinstance(statement, ast.If | ast.ExceptHandler))


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _add(
    owner: griffe.Object, kind: type, name: str, node: Any, method: FunctionNode | None = None
) -> Any:
    owner.members[name] = member = kind(name, lineno=node.lineno, parent=owner)
    member.extra["graft"].update(node=node, method=method)
    return member


def _add_alias(owner: griffe.Object, name: str, target: str, node: ast.alias) -> None:
    if target != f"{owner.path}.{name}":  # As when a package imports its own submodule.
        owner.members[name] = griffe.Alias(name, target, lineno=node.lineno, parent=owner)
