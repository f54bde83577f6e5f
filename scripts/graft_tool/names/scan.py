"""The whole name check: every use in the overlay and the hooks, and the host copies of scales."""

import ast
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import griffe

from graft_tool.errors import GraftError
from graft_tool.files import decode
from graft_tool.forking import in_a_fork
from graft_tool.names.api import OUTSIDE, Api
from graft_tool.names.compare import Comparison, look_up
from graft_tool.names.fields import new_fields
from graft_tool.names.findings import Finding, Kind, Place, by_harm
from graft_tool.names.host_copies import read_reviews, review_of
from graft_tool.names.importers import broken_importers
from graft_tool.names.patched_source import PatchedSource
from graft_tool.names.syntax import parse
from graft_tool.names.uses import Reference, Use, uses_in
from graft_tool.series.contents import HOST_COPY_TABLE


def scan(old: PatchedSource, new: PatchedSource, unmerged: Collection[str] = ()) -> list[Finding]:
    """The worst first. The hooks of the unmerged patches are read as they were in old."""
    old_api = new_api = Api(old.patched, old.words)
    if new is not old:
        new_api = Api(new.patched, new.words)
        old_api.other, new_api.other = new_api, old_api
    if faults := list(_syntax_faults(new)):
        return faults
    try:
        with in_a_fork(lambda: list(_elsewhere(old, new, old_api, new_api))) as elsewhere:
            found = _in_our_files(old, new, old_api, new_api, unmerged) + elsewhere()
    except SyntaxError as error:
        raise GraftError(
            f"Python {sys.version.split()[0]} cannot read upstream's {error.filename}: "
            f"{error.msg}. Set PYTHON to a version that this release supports."
        ) from None
    return _grouped([pair for pair in found if not _is_for_absent_feature(*pair, new_api)])


def _in_our_files(
    old: PatchedSource, new: PatchedSource, old_api: Api, new_api: Api, unmerged: Collection[str]
) -> list[tuple[Finding, Place]]:
    uses = uses_in(new_api, _our_files(new))
    names = frozenset(use.reference.name for use in uses if _sets_name(use))
    if unmerged:
        # Such a hook exists only in the old release, as do the types of what it passes to us.
        uses = [use for use in uses if use.place.patch not in unmerged]
        typed = {_spot(use) for use in uses if use.reference.owner}
        earlier = (use for use in uses_in(old_api, _our_files(old)) if _spot(use) not in typed)
        uses += [use for use in earlier if use.place.patch in (None, *unmerged)]
        uses = [_past_import(use, unmerged, old_api, old) for use in uses]
    comparison = Comparison(old_api, new_api, names)
    found = [
        (finding, use.place)
        for use in uses
        for finding in comparison.judge(use)
        if not _is_added_by(unmerged, use, old_api, old)
    ]
    return found if new is old else [*found, *new_fields(old_api, new_api, uses)]


def _elsewhere(
    old: PatchedSource, new: PatchedSource, old_api: Api, new_api: Api
) -> Iterator[tuple[Finding, Place]]:
    if new is not old:
        yield from _broken_tests(new, Comparison(old_api, new_api, frozenset()))
    yield from _host_copies(old, new)
    yield from broken_importers(new, Api(new.patched, new.words))


def _is_for_absent_feature(finding: Finding, place: Place, api: Api) -> bool:
    """The command imports a feature only when it is used, as a build may leave the feature out."""
    package = ".".join(finding.name.split(".")[:2])
    in_command = place.path.startswith("vllm_overlay/cli/") and package.startswith("vllm_overlay.")
    return in_command and api.module(package) is None


def _our_files(source: PatchedSource) -> dict[str, Mapping[int, str] | None]:
    overlay = [path for path in source.patched if path.startswith("vllm_overlay/")]
    return {**dict.fromkeys(overlay), **source.hooks}


def _broken_tests(source: PatchedSource, both: Comparison) -> Iterator[tuple[Finding, Place]]:
    """Only what the new release breaks: a test may well name what never existed."""
    files = [
        path
        for path, text in source.patched.items()
        if not Place(path, 1).ships and re.search(r"^ *(from|import) vllm\b", text, re.MULTILINE)
    ]
    before = replace(both, new=both.old)
    for use in uses_in(both.new, dict.fromkeys(files)):
        for finding in both.judge(use):
            if finding.breaks and finding.name.startswith("vllm.") and not [*before.judge(use)]:
                yield finding, use.place


def _syntax_faults(source: PatchedSource) -> Iterator[Finding]:
    for path in _our_files(source):
        try:
            parse(path, source.patched[path])
        except SyntaxError as error:
            yield Finding(Kind.SYNTAX, path, error.msg, True, (), (Place(path, error.lineno or 1),))


def _spot(use: Use) -> tuple[object, ...]:
    return use.place, use.node.col_offset, use.reference.name, use.role


def _sets_name(use: Use) -> bool:
    return use.optional or isinstance(use.node, ast.stmt)


def _past_import(use: Use, patches: Collection[str], api: Api, old: PatchedSource) -> Use:
    """If one of these patches imports the name, the use of what it imports."""
    module = api.module(use.reference.owner or "")
    member = module.members.get(use.reference.name) if module else None
    if not (member and member.is_alias and _patch_at(old, module, member.alias_lineno) in patches):
        return use
    owner, _, name = member.target_path.rpartition(".")
    return replace(use, reference=Reference(owner or None, name))


def _is_added_by(patches: Collection[str], use: Use, api: Api, old: PatchedSource) -> bool:
    """Whether one of these patches defines the name, so that it comes back with them."""
    if not patches:
        return False
    if use.reference.owner is None:
        return use.reference.name not in old.stock.words.mentioned
    found = look_up(api, use.reference)
    if found is None or found is OUTSIDE:
        return False
    return _patch_at(old, found.module, found.lineno) in patches


def _patch_at(source: PatchedSource, module: griffe.Module, line: int | None) -> str | None:
    return source.hooks.get(str(module.filepath), {}).get(line or 1)


def _host_copies(old: PatchedSource, source: PatchedSource) -> Iterator[tuple[Finding, Place]]:
    if source.host_copy_table is None:
        return
    try:
        reviews = read_reviews(decode(source.host_copy_table))
    except (ValueError, KeyError, TypeError) as error:
        raise GraftError(
            f"{HOST_COPY_TABLE} cannot be read ({error}). "
            "Give each [[review]] a reason, and its copies as pairs of a path and a name."
        ) from None
    detail = f"a reload may leave this copy of a scale stale; review it in {HOST_COPY_TABLE}"
    for copy in (copy for copy in source.stock.host_copies if not review_of(copy, reviews)):
        yield Finding(Kind.HOST_COPY, copy.name, detail, True), Place(copy.path, copy.line)
    was, now = ({review_of(c, reviews) for c in each.stock.host_copies} for each in (old, source))
    table = decode(source.host_copy_table)
    for path, name in filter(None, was - now):
        line = table.partition(f'"{path}", "{name}"')[0].count("\n") + 1
        detail = f"{path} no longer has this copy of a scale; remove its review"
        yield Finding(Kind.OBSOLETE, name, detail, False), Place(HOST_COPY_TABLE, line)


def _grouped(found: list[tuple[Finding, Place]]) -> list[Finding]:
    """One finding for each change upstream, with all the places that it affects."""
    groups: dict[tuple[str, ...], list[tuple[Finding, Place]]] = {}
    for finding, place in found:
        detail = finding.detail if finding.kind is Kind.SIGNATURE else ""
        groups.setdefault((finding.kind, finding.name, detail), []).append((finding, place))
    findings = []
    for group in groups.values():
        worst = max((finding for finding, _ in group), key=lambda finding: finding.breaks)
        places = sorted({place for _, place in group}, key=lambda place: (place.path, place.line))
        findings.append(replace(worst, places=tuple(places)))
    return by_harm(findings)
