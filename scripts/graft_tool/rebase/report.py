"""What a rebase found, as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graft_tool.names.findings import Finding
from graft_tool.rebase.merge import Conflict, Outcome, Status

_LABELS = {Status.UPSTREAM: "already upstream"}
_MAX_PLACES = 4
_MAX_DIFF_LINES = 60


@dataclass(frozen=True)
class Report:
    source: str
    target: str
    outcomes: Sequence[Outcome]
    findings: Sequence[Finding]
    needs_work: bool

    def as_json(self) -> dict[str, Any]:
        return {
            "from": self.source,
            "to": self.target,
            "needs_work": self.needs_work,
            "patches": list(map(asdict, self.outcomes)),
            "findings": list(map(asdict, self.findings)),
        }

    def lines(self) -> Iterator[str]:
        yield f"vLLM {self.source} -> {self.target}"
        for outcome in self.outcomes:
            yield f"  {_LABELS.get(outcome.status, outcome.status):<17} {outcome.patch}"
            yield from (f"      {_describe(conflict)}" for conflict in outcome.conflicts)
            yield from (f"      {old} is now {new}" for old, new in outcome.renamed)
        yield from finding_lines(self.findings)


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for title, breaks in (("Breaks", True), ("To review", False)):
        group = [finding for finding in findings if finding.breaks == breaks]
        if group:
            yield f"{title} ({len(group)})"
        for finding in group:
            yield f"  {finding.kind:<12} {finding.name}"
            yield f"      {finding.detail}"
            yield from (f"      at {place}" for place in finding.places[:_MAX_PLACES])
            if (more := len(finding.places) - _MAX_PLACES) > 0:
                yield f"      and {more} more"
            yield from (f"        | {line}".rstrip() for line in finding.diff[:_MAX_DIFF_LINES])
            if (more := len(finding.diff) - _MAX_DIFF_LINES) > 0:
                yield f"        and {more} more lines, which --json has"


def _describe(conflict: Conflict) -> str:
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in conflict.lines]
    return f"{conflict.path}:{','.join(spans) or ' deleted by upstream or by the patch'}"
