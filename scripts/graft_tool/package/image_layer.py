"""Our layer of the image: packed on the host, then installed inside the base by its own Python."""

import json
import os
import shutil
import stat
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from graft_tool.errors import GraftError, say
from graft_tool.files import decode, encode, sha256_of
from graft_tool.package.image_packages import PackageSource
from graft_tool.package.metadata import SCRIPTS, MetadataEdits, requirements_of
from graft_tool.package.requirements import Requirement
from graft_tool.package.wheel import (
    read_record,
    record_row,
    stamped_files,
    write_record,
)
from graft_tool.series.applying import Change

# These say where the stock wheel came from, and pip freeze would repeat it.
_STOCK_ORIGIN = ("direct_url.json", "uv_cache.json", "RECORD")
# The sdist and the base can disagree on a mode, so only a patch's own change counts.
_BASES_MODE = -1


def pack(
    folder: Path,
    release: str,
    version: str,
    hashes: Mapping[str, str],
    changes: Mapping[str, Change],
    edits: MetadataEdits | None = None,
    packages: PackageSource | None = None,
) -> None:
    """Fill a build context. hashes are those that the base's own files must have."""
    tool = Path(__file__).parents[1]
    shutil.copytree(tool, folder / tool.name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "__main__.py").write_text(f"from {__name__} import main\nmain()\n")
    modes = {}
    for path, change in changes.items():
        modes[path] = change.after and (0o755 if change.after.executable else 0o644)
        if change.before and change.after and change.before.executable == change.after.executable:
            modes[path] = _BASES_MODE
        if change.after:
            (folder / "files" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "files" / path).write_bytes(change.after.data)
    manifest: dict[str, Any] = {
        "release": release,
        "version": version,
        "hashes": hashes,
        "modes": modes,
    }
    manifest["edits"] = asdict(edits or MetadataEdits())
    manifest["packages"] = packages.options if packages else ()
    (folder / "manifest.json").write_text(json.dumps(manifest))


def main() -> None:
    context = Path(__file__).parents[2]
    manifest = json.loads((context / "manifest.json").read_text())
    os.umask(0o022)
    try:
        info = _stock_metadata(manifest["release"], manifest["hashes"], manifest["modes"])
        edits, before = MetadataEdits(**manifest["edits"]), _requirements(info)
        info = _install(context / "files", manifest["modes"], info, manifest["version"], edits)
        PackageSource(manifest["packages"]).install(context, before, _requirements(info))
    except GraftError as error:
        say(f"error: {error}")
        sys.exit(1)


def _requirements(info: Path) -> list[Requirement]:
    return requirements_of(decode((info / "METADATA").read_bytes()))


def _stock_metadata(release: str, hashes: Mapping[str, str], ours: Iterable[str]) -> Path:
    """The dist-info folder of the base's vLLM, which must be the pinned release and no other."""
    fix = f"Pass --base with an image of stock vLLM {release}."
    infos = {info.resolve() for entry in sys.path for info in Path(entry).glob("vllm-*.dist-info")}
    if len(infos) != 1:
        raise GraftError(f"{sys.executable} in the base has {len(infos)} installs of vLLM. {fix}")
    (info,) = infos
    site = info.parent
    differing = [
        path
        for path, sha256 in hashes.items()
        if not (site / path).is_file() or sha256_of(site / path) != sha256
    ]
    differing += [path for path in ours if path not in hashes and (site / path).exists()]
    if differing:
        raise GraftError(
            f"the base holds vLLM {metadata.PathDistribution(info).version}, and Graft is pinned "
            f"to {release}: {len(differing)} files differ from that release's, such as "
            f"{differing[0]}. {fix}"
        )
    return info


def _install(
    source: Path,
    modes: Mapping[str, int | None],
    old_info: Path,
    version: str,
    edits: MetadataEdits,
) -> Path:
    """Returns the new dist-info folder."""
    site, info = old_info.parent, f"vllm-{version}.dist-info"
    record = {row[0]: row for row in read_record((old_info / "RECORD").read_bytes())}
    # Copied, because an overlay file system cannot rename a folder of a lower layer.
    shutil.copytree(old_info, site / info, ignore=shutil.ignore_patterns(*_STOCK_ORIGIN))
    shutil.rmtree(old_info)
    written = [path for path in (site / info).rglob("*") if path.is_file()]

    files = {path: (source / path).read_bytes() if mode else None for path, mode in modes.items()}
    stamped = stamped_files(lambda path: (site / path).read_bytes(), f"{info}/", version, edits)
    files |= {path: file.data for path, file in stamped.items()}
    removed = [old_info]
    for name, data in files.items():
        path, mode = site / name, modes.get(name) or 0o644
        if mode == _BASES_MODE:
            mode = stat.S_IMODE(path.stat().st_mode)
        # Python would trust old bytecode whose source has the same size and time.
        for old in (path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")):
            old.unlink(missing_ok=True)
            removed.append(old)
        if data is not None:
            written.append(_write(path, data, mode))

    # Beside `vllm`, they are on the image's PATH.
    stock = shutil.which("vllm")
    commands = Path(stock).parent if stock else Path(sysconfig.get_path("scripts"))
    for name, target in edits.entry_points[SCRIPTS].items():
        written.append(_write(commands / name, _launcher(target), 0o755))

    gone = {str(path.relative_to(site)) for path in removed}
    rows = {name: row for name, row in record.items() if not {name, name.partition("/")[0]} & gone}
    for path in written:
        name = os.path.relpath(path, site)
        rows[name] = record_row(name, path.read_bytes())
    rows[f"{info}/RECORD"] = [f"{info}/RECORD", "", ""]
    written.append(_write(site / info / "RECORD", write_record(sorted(rows.values())), 0o644))
    # So that the layer is the same whenever it is built.
    for path in {parent for entry in written + removed for parent in (entry, *entry.parents)}:
        if (path.is_relative_to(site) or path.is_relative_to(commands)) and path.exists():
            os.utime(path, (0, 0))
    return site / info


def _launcher(target: str) -> bytes:
    """What an installer makes of an entry point."""
    module, _, function = target.partition(":")
    lines = [f"#!{sys.executable}", f"from {module} import {function.partition('.')[0]}"]
    return encode("\n".join([*lines, f"raise SystemExit({function}())\n"]))


def _write(path: Path, data: bytes, mode: int) -> Path:
    """Without bytecode, which would double the layer and saves a process under half a second."""
    if path.suffix == ".py":
        try:
            compile(data, path, "exec", dont_inherit=True)
        except SyntaxError as error:
            raise GraftError(
                f"the base's Python cannot compile {path}: {error}. Correct it."
            ) from None
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(mode)
    return path
