"""Fields of upstream's dataclasses: those that we read, and new ones beside them."""

import ast
import re
from collections.abc import Iterator, Sequence

import griffe

from graft_tool.names.api import Api, is_upstreams
from graft_tool.names.findings import Finding, Kind, Place
from graft_tool.names.outline import node_of, setter_of
from graft_tool.names.signatures import is_record
from graft_tool.names.syntax import last_name
from graft_tool.names.uses import Role, Use


def changed_field(before: griffe.Object, after: griffe.Object) -> Iterator[Finding]:
    if not (is_upstreams(after) and _is_field(before) and _is_field(after)):
        return
    old, new = _declaration(node_of(before)), _declaration(node_of(after))
    if changed := [part for part in old if old[part] != new[part]]:
        detail = f"we read it, and its {' and '.join(changed)} changed"
        diff = (f"-{ast.unparse(node_of(before))}", f"+{ast.unparse(node_of(after))}")
        yield Finding(Kind.FIELD, after.path, detail, False, diff=diff)


def new_fields(old: Api, new: Api, uses: Sequence[Use]) -> Iterator[tuple[Finding, Place]]:
    """Those that a backend, a layer or a model state of ours may have to honour.

    Configs gain dozens of fields in each release. One counts only if upstream reads it in a module
    on which a file of ours builds, and that file reads the dataclass too.
    """
    readers: dict[str, dict[str, Place]] = {}
    builds_on: dict[str, set[str]] = {}
    for use in uses:
        owner = new.find(use.reference.owner) if use.reference.owner else None
        if owner is None or not (use.place.serves and use.place.patch is None):
            continue
        if owner.is_class and use.role is Role.READ and is_upstreams(owner) and is_record(owner):
            readers.setdefault(owner.path, {}).setdefault(use.place.path, use.place)
        for base in new.lineage(owner) if owner.is_class else ():
            if base and is_upstreams(base) and not is_record(base):
                builds_on.setdefault(use.place.path, set()).add(str(base.filepath))
    # A value that is handed from one dataclass to the next is one finding.
    findings: dict[str, Finding] = {}
    for path, places in sorted(readers.items()):
        before, after = old.find(path, moved=True), new.find(path)
        if before is None or after is None:
            continue
        for name, field in after.members.items():
            if field.is_alias or not _is_field(field) or old.member(before, name):
                continue
            for ours, place in places.items():
                modules = sorted(builds_on.get(ours, set()) - {str(field.filepath)})
                if by := [m for m in modules if _reads(new, m, name) and not _reads(old, m, name)]:
                    detail = f"it is new in a dataclass that we read, and {by[0]} reads it"
                    diff = (f"+{ast.unparse(node_of(field))}",)
                    finding = Finding(Kind.NEW_FIELD, field.path, detail, False, diff=diff)
                    yield findings.setdefault(name, finding), place


def _reads(api: Api, path: str, name: str) -> bool:
    return bool(re.search(rf"\.{name}\b", api.sources.get(path, "")))


def _is_field(found: griffe.Object) -> bool:
    return isinstance(node_of(found), ast.AnnAssign) and not setter_of(found)


def _declaration(node: ast.AnnAssign) -> dict[str, str]:
    """Without what only validates or describes the value."""
    default = node.value
    if isinstance(default, ast.Call) and last_name(default) in ("field", "Field"):
        given = (k.value for k in default.keywords if k.arg in ("default", "default_factory"))
        default = next(iter([*default.args, *given]), None)
    return {
        "type": ast.unparse(node.annotation),
        "default": ast.unparse(default) if default else "",
    }
