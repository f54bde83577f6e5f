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
from graft_tool.files import atomic_write
from graft_tool.package.zip_writer import ZipWriter
from graft_tool.series.applying import Change, SourceFile

COMMAND, COMMAND_MODULE = "vllm-graft", "vllm_overlay.cli.main"


def repack(official: Path, changes: Mapping[str, Change], version: str, folder: Path) -> Path:
    """Write the official wheel with these changes and this version into the folder."""
    # The tags come from the file's name: upstream's WHEEL file says only linux_x86_64.
    project, release, tags = official.name.split("-", 2)
    old_info, new_info = f"{project}-{release}.dist-info/", f"{project}-{version}.dist-info/"
    target = folder / f"{project}-{version}-{tags}"

    with official.open("rb") as source, zipfile.ZipFile(source) as stock:
        members = {member.filename: member for member in stock.infolist() if not member.is_dir()}
        _check_matches_source(stock, official, changes)
        ours = {path: change.after for path, change in changes.items()}
        ours |= stamped_files(stock.read, old_info, version)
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
                    writer.add(name, file.data, _mode(file, members.get(path)))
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


def stamped_files(read: Callable[[str], bytes], info: str, version: str) -> dict[str, SourceFile]:
    """Upstream's files that name the version, the packages or the commands, with ours in them."""
    edits = {
        "vllm/_version.py": (r"^(__version__ = version = ).*$", rf"\g<1>'{version}'"),
        f"{info}METADATA": (r"^Version: .*$", f"Version: {version}"),
        f"{info}top_level.txt": (r"^vllm$", "vllm\nvllm_overlay"),
        f"{info}entry_points.txt": (r"^vllm = .*$", rf"\g<0>\n{COMMAND} = {COMMAND_MODULE}:main"),
    }
    files = {}
    for path, (pattern, replacement) in edits.items():
        text, found = re.subn(pattern, replacement, read(path).decode(), count=1, flags=re.M)
        if not found:
            raise GraftError(
                f"{path} in upstream's wheel has no line like {pattern!r}. "
                "Teach scripts/graft_tool/package/wheel.py its new form."
            )
        files[path] = SourceFile(text.encode())
    return files


def _mode(file: SourceFile, replaced: zipfile.ZipInfo | None) -> int:
    mode = replaced.external_attr >> 16 if replaced else stat.S_IFREG | 0o644
    return mode | 0o111 if file.executable else mode & ~0o111


def record_row(path: str, data: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return [path, f"sha256={digest}", str(len(data))]


def read_record(data: bytes) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(data.decode())) if row]


def write_record(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
