"""Laying changed files over the official wheel."""

import base64
import csv
import hashlib
import io
import re
import stat
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import atomic_write, decode, encode
from graft_tool.package.metadata import MetadataEdits
from graft_tool.package.zip_writer import ZipWriter
from graft_tool.releases.own_base import wheel_info
from graft_tool.series.applying import Change, SourceFile

VERSION_MODULE = "vllm/_version.py"


def repack(
    official: Path,
    changes: Mapping[str, Change],
    version: str,
    folder: Path,
    edits: MetadataEdits | None = None,
) -> Path:
    """Write the official wheel with these changes and this version into the folder."""
    # The tags come from the file's name: upstream's WHEEL file says only linux_x86_64.
    project, _, tags = official.name.split("-", 2)
    target = folder / f"{project}-{version}-{tags}"

    with official.open("rb") as source, zipfile.ZipFile(source) as stock:
        old_info, new_info = wheel_info(stock), f"{project}-{version}.dist-info/"
        members = {member.filename: member for member in stock.infolist() if not member.is_dir()}
        _check_matches_source(stock, official, changes)
        ours = {path: change.after for path, change in changes.items()}
        ours |= stamped_files(stock.read, old_info, version, edits)
        record = {row[0]: row[1:] for row in read_record(stock.read(f"{old_info}RECORD"))}
        # Installers expect the metadata last.
        paths = sorted({*members, *ours}, key=lambda path: (path.startswith(old_info), path))
        paths.remove(f"{old_info}RECORD")

        with atomic_write(target) as output:
            writer, rows = ZipWriter(output), []
            for path in paths:
                name = new_info + path.removeprefix(old_info) if path.startswith(old_info) else path
                if path not in ours:
                    writer.copy(name, source, members[path])
                    rows.append([name, *record[path]])
                elif file := ours[path]:
                    writer.add(name, file.data, _mode(changes.get(path), members.get(path)))
                    rows.append(record_row(name, file.data))
            rows.append([f"{new_info}RECORD", "", ""])
            record_mode = members[f"{old_info}RECORD"].external_attr >> 16
            writer.add(f"{new_info}RECORD", write_record(rows), record_mode)
            writer.finish()
    return target


def _check_matches_source(
    stock: zipfile.ZipFile, path: Path, changes: Mapping[str, Change]
) -> None:
    """A patch is made against the sdist, so the wheel must hold the same file."""
    names = set(stock.namelist())
    for name, change in changes.items():
        shipped = stock.read(name) if name in names else None
        if shipped != (change.before.data if change.before else None):
            raise GraftError(
                f"{name} differs between the sdist and {path.name}: upstream's build makes it "
                "or leaves it out, so a change to it would be lost. Take it out of the patches."
            )


def stamped_files(
    read: Callable[[str], bytes], info: str, version: str, edits: MetadataEdits | None = None
) -> dict[str, SourceFile]:
    """Upstream's files that name the version, packages, requirements or commands, with ours."""
    edits = edits or MetadataEdits()
    rewrites: dict[str, Callable[[str], str]] = {
        VERSION_MODULE: lambda text: stamped_module(text, version),
        f"{info}METADATA": lambda text: _replace_line(
            edits.edit_requirements(text), r"^Version: .*$", f"Version: {version}"
        ),
        f"{info}top_level.txt": lambda text: "".join(
            f"{name}\n" for name in sorted({*text.split(), "vllm_overlay"})
        ),
        f"{info}entry_points.txt": edits.edit_entry_points,
    }
    files = {}
    for path, rewrite in rewrites.items():
        try:
            data = read(path)
        except (KeyError, FileNotFoundError):
            raise GraftError(
                f"the base has no {path}. Take one that upstream's build made."
            ) from None
        files[path] = SourceFile(encode(rewrite(decode(data))))
    return files


def stamped_module(text: str, version: str) -> str:
    return _replace_line(text, r"^(__version__ = version = ).*$", rf"\g<1>'{version}'")


def _replace_line(text: str, pattern: str, replacement: str) -> str:
    text, found = re.subn(pattern, replacement, text, count=1, flags=re.MULTILINE)
    if not found:
        raise GraftError(
            f"upstream no longer gives its version in a line like {pattern!r}. "
            "Teach scripts/graft_tool/package/wheel.py its new form."
        )
    return text


def _mode(change: Change | None, replaced: zipfile.ZipInfo | None) -> int:
    """The sdist and the wheel can disagree on a mode, so only a patch's own change counts."""
    mode = replaced.external_attr >> 16 if replaced else stat.S_IFREG | 0o644
    if change is None or change.after is None:
        return mode
    if replaced and change.before and change.before.executable == change.after.executable:
        return mode
    return mode | 0o111 if change.after.executable else mode & ~0o111


def record_row(path: str, data: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return [path, f"sha256={digest}", str(len(data))]


def read_record(data: bytes) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(decode(data))) if row]


def write_record(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return encode(text.getvalue())
