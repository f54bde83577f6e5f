"""The series at a glance."""

from collections.abc import Iterator, Mapping
from typing import Any

from graft_tool.series.contents import GRAFT_FOLDERS, Contents

# Every patched line is a future conflict. The budget is for Graft's own patches.
LINE_BUDGET = 300


def summary(contents: Contents) -> list[dict[str, Any]]:
    return [
        {
            "patch": patch.name,
            "feature": patch.folder if patch.folder in contents.features else None,
            "files": list(patch.paths),
            "added": sum(edit.added for edit in patch.edits),
            "removed": sum(edit.removed for edit in patch.edits),
            "status": patch.status,
            "in_budget": patch.folder in GRAFT_FOLDERS,
        }
        for patch in contents.patches
    ]


def table(
    rows: list[dict[str, Any]], left_behind: Mapping[str, str] | None = None
) -> Iterator[str]:
    """`left_behind` has the release of each feature that is not on the pinned one."""
    cells = [("PATCH", "FEATURE", "LINES", "STATUS", "FILES")]
    for row in rows:
        first, *others = row["files"]
        lines = f"+{row['added']} -{row['removed']}"
        cells.append((row["patch"], row["feature"] or "-", lines, row["status"] or "-", first))
        cells += [("", "", "", "", path) for path in others]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()
    files = {path for row in rows for path in row["files"]}
    added = sum(row["added"] for row in rows)
    total = f"{len(rows)} patches add or change {added} lines in {len(files)} files"
    counted = sum(row["added"] for row in rows if row["in_budget"])
    yield f"{total}; Graft's own take {counted} of their budget of {LINE_BUDGET}"
    for feature, release in (left_behind or {}).items():
        yield (
            f"{feature} is left behind on vLLM {release}, and builds leave it out. "
            f"To carry it: scripts/graft rebase --from {release} --only {feature}"
        )
