"""The overlay's table of moved modules and names, read from its syntax and never run."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from graft_tool.errors import GraftError

_TABLE = "vllm_overlay/common/aliases.py"
_ROOT = "vllm_overlay."


@dataclass(frozen=True)
class OverlayAliases:
    """Both map a released dotted path to today's. None is a package that holds only aliases."""

    modules: Mapping[str, str | None] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, sources: Mapping[str, str]) -> Self:
        tables: dict[str, Any] = {"MODULES": {}, "NAMES": {}}
        for statement in ast.parse(sources.get(_TABLE, ""), _TABLE).body:
            match statement:
                case ast.AnnAssign(ast.Name(name), _, node) | ast.Assign([ast.Name(name)], node):
                    if name in tables and node:
                        tables[name] = _value(node, {})
        return cls(
            {_ROOT + old: new and _ROOT + new for old, new in tables["MODULES"].items()},
            {
                f"{_ROOT}{module}.{old}": _ROOT + new
                for module, names in tables["NAMES"].items()
                for old, new in names.items()
            },
        )


def _value(node: ast.expr, variables: Mapping[str, str]) -> Any:
    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name) if name in variables:
            return variables[name]
        case ast.JoinedStr(parts):
            return "".join(_value(part, variables) for part in parts)
        case ast.FormattedValue(inner):
            return _value(inner, variables)
        case ast.Tuple(items) | ast.List(items):
            return [_value(item, variables) for item in items]
        case ast.Dict(keys, values):
            entries: dict[str, Any] = {}
            for key, value in zip(keys, values, strict=True):
                found = _value(value, variables)
                entries |= {_value(key, variables): found} if key else found
            return entries
        case ast.DictComp(key, value, [ast.comprehension(ast.Name(name), source, [])]):
            scopes = [{**variables, name: item} for item in _value(source, variables)]
            return {_value(key, scope): _value(value, scope) for scope in scopes}
    raise GraftError(
        f"{_TABLE}:{node.lineno} computes its table, which the name check cannot follow. "
        "Write the entries out."
    )
