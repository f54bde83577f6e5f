"""Judging one use of a name: in the new release alone, and against the old one."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

import griffe

from graft_tool.names import signatures
from graft_tool.names.api import OUTSIDE, Api, is_upstreams
from graft_tool.names.fields import changed_field
from graft_tool.names.findings import Finding, Kind
from graft_tool.names.outline import node_of
from graft_tool.names.overrides import changed_body
from graft_tool.names.syntax import FunctionNode, decorators
from graft_tool.names.uses import Reference, Role, Use


def look_up(api: Api, reference: Reference, *, moved: bool = False) -> griffe.Object | None:
    assert reference.owner
    path = f"{reference.owner}.{reference.name}"
    owner = api.module(reference.owner) or api.find(reference.owner, moved=True)
    if owner is None or not owner.is_class:
        return api.find(path, moved=moved)
    return api.member(owner, reference.name, inherited=reference.inherited)


@dataclass(frozen=True)
class Comparison:
    """To check one release alone, it is both the old and the new."""

    old: Api
    new: Api
    our_names: frozenset[str]  # Every attribute that the overlay or a hook may set.

    def judge(self, use: Use) -> Iterator[Finding]:
        reference = use.reference
        if reference.owner is None:
            yield from self._untyped(use)
            return
        after = look_up(self.new, reference)
        # Our code may already ask for it by its new path.
        before = look_up(self.old, reference, moved=after is not None)
        if after is None:
            yield from self._missing(use, before)
            after = look_up(self.new, reference, moved=True)
        elif self._is_for_typing_only(use):
            name = f"{reference.owner}.{reference.name}"
            yield Finding(Kind.GONE, name, "it exists only under TYPE_CHECKING", not use.optional)
        if after is None or after is OUTSIDE:
            return
        before = None if before is OUTSIDE else before
        if use.role is Role.CALL:
            yield from self._call(use, before, after)
        elif use.role is Role.OVERRIDE:
            yield from self._override(use, before, after)
        elif use.role is Role.READ and before:
            yield from changed_field(before, after)
        elif use.role is Role.SUBCLASS and before:
            for method in sorted(
                _unimplemented(self.new, after) - _unimplemented(self.old, before)
            ):
                yield Finding(Kind.ABSTRACT, method, f"{after.name} must implement it", True)

    def _untyped(self, use: Use) -> Iterator[Finding]:
        """With no type to go by, a name is gone when no file has it any more."""
        name = use.reference.name
        if self.old is self.new:
            return
        old, new = self.old.words, self.new.words
        if name not in new.mentioned and name in old.defined:
            yield Finding(Kind.GONE, name, "no file of upstream has this name any more", False)
        elif use.role is Role.CALL and old.functions.get(name) != new.functions.get(name):
            faults = _call_faults(self.new.methods_named(name), use)
            if faults and all(faults) and not all(_call_faults(self.old.methods_named(name), use)):
                detail = f"our call fits no method of this name any more: {faults[0]}"
                yield Finding(Kind.SIGNATURE, name, detail, False)

    def _is_for_typing_only(self, use: Use) -> bool:
        module, name = self.new.module(use.reference.owner or ""), use.reference.name
        return bool(
            use.at_run_time
            and module
            and name in module.members
            and "__getattr__" not in module.members
            and name not in self.new.run_time_names(module)
            and not self.new.module(f"{module.path}.{name}")
        )

    def _missing(self, use: Use, before: griffe.Object | None) -> Iterator[Finding]:
        owner_path = use.reference.owner or ""
        owner = self.new.find(owner_path, moved=True)
        in_class = owner is not None and owner.is_class
        if in_class and None in self.new.lineage(owner):
            return  # The base class that is gone has its own finding.
        if owner is None and (was := self.old.find(owner_path)) and was.is_class:
            return  # So has the class.
        if before is not None and before is not OUTSIDE:
            yield self._lost(use, before)
        elif self._must_exist(use, owner) or (before is OUTSIDE and not in_class):
            path = self._imported_as(use.reference)
            yield Finding(Kind.GONE, path, "there is no such name", not use.optional)
        elif use.role is not Role.OVERRIDE and not use.reference.inherited:
            yield from self._untyped(use)

    def _must_exist(self, use: Use, owner: griffe.Object | None) -> bool:
        """For a name that the old release lacks too. Objects may have more than their class."""
        if use.role is Role.OVERRIDE:
            return "override" in decorators(use.node)
        if use.optional:
            return False
        if owner is None or owner.is_module:
            return True
        name = use.reference.name
        if hasattr(object, name):
            return False
        if not self.new.is_readable(owner) or self.new.member(owner, "__getattr__"):
            return False
        if use.reference.inherited and any(map(is_upstreams, self.new.lineage(owner))):
            return True
        return not (name in self.our_names or name in self.new.words.defined)

    def _imported_as(self, reference: Reference) -> str:
        """The path by which our code asks upstream for it, if that is through an import of ours."""
        for api in (self.new, self.old):
            module = api.module(reference.owner or "")
            if module and (member := module.members.get(reference.name)):
                ours = module.path.startswith("vllm_overlay") or api is self.new
                return member.target_path if member.is_alias and ours else member.path
        return f"{reference.owner}.{reference.name}"

    def _lost(self, use: Use, before: griffe.Object) -> Finding:
        in_class = before.parent.is_class
        name = before.path if in_class else self._imported_as(use.reference)
        # Upstream may still have it, and only have stopped importing it there.
        still = self.new.module(before.path) if before.is_module else self.new.find(before.path)
        homes = [still.path] if still else self.new.successors(before)
        breaks = not use.optional
        if homes := [home for home in homes if home != name][:3]:
            return Finding(Kind.MOVED, name, f"now {' or '.join(homes)}", breaks, tuple(homes))
        detail = "nothing calls our override" if use.role is Role.OVERRIDE else "it is gone"
        if still:
            detail = f"{use.reference.owner} no longer inherits it"
        elif home := self.new.find(before.parent.path, moved=True):
            added = [n for n in home.members if n not in before.parent.members]
            if similar := difflib.get_close_matches(before.name, added, n=1):
                detail += f"; {similar[0]} is new there"
        return Finding(Kind.GONE, name, detail, breaks)

    def _call(
        self, use: Use, before: griffe.Object | None, after: griffe.Object
    ) -> Iterator[Finding]:
        on_instance = use.reference.on_instance
        old = before and signatures.signature_of(self.old, before, on_instance)
        new = signatures.signature_of(self.new, after, on_instance)
        if new is None:
            if before and before.is_function and isinstance(node_of(after), FunctionNode):
                yield Finding(Kind.SIGNATURE, after.path, "it is now a property", True)
            return
        changes = signatures.changes_for_call(old, new, use.node) if old else []
        fault = signatures.call_fault(new, use.node)
        did_fit = old is not None and not signatures.call_fault(old, use.node)
        if fault and (did_fit or signatures.is_as_declared(after)):
            detail = "; ".join([f"our call fails: {fault}", *changes])
            yield Finding(Kind.SIGNATURE, after.path, detail, not use.optional)
        elif changes:
            yield Finding(Kind.SIGNATURE, after.path, "; ".join(changes), False)

    def _override(
        self, use: Use, before: griffe.Object | None, after: griffe.Object
    ) -> Iterator[Finding]:
        if before is None:
            if self.old.find(use.reference.owner or "", moved=True):
                yield Finding(Kind.SHADOWED, after.path, "it is new, and ours hides it", False)
            return
        ours, was, now = use.node, node_of(before), node_of(after)
        if not (isinstance(was, FunctionNode) and isinstance(now, FunctionNode)):
            if isinstance(was, FunctionNode) != isinstance(now, FunctionNode):
                detail = "it changed between a method and a plain attribute"
                yield Finding(Kind.SIGNATURE, after.path, detail, False)
            return
        old, new = (signatures.declared_signature(node, True) for node in (was, now))
        changes = signatures.changes_for_override(old, new)
        if before.kind != after.kind:
            changes.append("it changed between a method and a property")
        fault = None
        # Whoever builds our class may know that its constructor is its own.
        if isinstance(ours, FunctionNode) and ours.name != "__init__":
            fault = signatures.override_fault(signatures.declared_signature(ours, True), new)
        if fault:
            changes.insert(0, f"our override cannot be called as upstream's is: {fault}")
        if changes:
            yield Finding(Kind.SIGNATURE, after.path, "; ".join(changes), bool(fault))
        # What a command overrides is a stand-in for hardware, which differs by design.
        if use.place.serves:
            yield from changed_body(self.old, self.new, before, after, ours, use.in_class or ours)


def _call_faults(methods: list[griffe.Object], use: Use) -> list[str | None]:
    declared = (signatures.declared_signature(node_of(method), True) for method in methods)
    return [signatures.call_fault(signature, use.node) for signature in declared]


def _unimplemented(api: Api, cls: griffe.Object) -> set[str]:
    """The abstract methods that the class inherits as they are."""
    if not cls.is_class:
        return set()
    names = {name for base in api.lineage(cls)[1:] if base for name in base.members}
    found = (api.member(cls, name) for name in names)
    return {f.path for f in found if f and "abstractmethod" in decorators(node_of(f))}
