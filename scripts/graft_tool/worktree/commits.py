"""Upstream's source and the patches as git commits, and commits as patches again."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.files import leaves_tree
from graft_tool.git import Git
from graft_tool.series.applying import SourceFile
from graft_tool.series.listing import PATCH_SUFFIXES
from graft_tool.series.patch import Patch, with_trailer

NAME_TRAILER = "Graft-Patch"
OWN_FOLDER = "local"
_NAME_LINE = re.compile(rf"^{NAME_TRAILER}: *(.*?) *$\n?", re.MULTILINE)
_INDEX_LINE = re.compile(rb"^index [0-9a-f]+\.\.[0-9a-f]+.*\n", re.MULTILINE)

# A fixed author and date: the same series gives the same commits.
_NAME, _EMAIL, _DATE = "Graft", "graft@localhost", "946684800 +0000"
IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", _NAME), ("EMAIL", _EMAIL), ("DATE", _DATE))
}


def upstream_tag(release: str) -> str:
    return f"upstream/{release}"


def import_release(git: Git, release: str, files: Iterable[tuple[str, SourceFile]]) -> str:
    """Store the files as a commit with no parent, unless that was done before. Returns its tag."""
    if git.resolve(tag := upstream_tag(release)):
        return tag
    message = f"Import vLLM {release}\n".encode()
    stream = [f"commit refs/tags/{tag}\ncommitter {_NAME} <{_EMAIL}> {_DATE}\n".encode()]
    stream.append(b"data %d\n%s" % (len(message), message))
    for path, file in files:
        mode = 755 if file.executable else 644
        stream += [f"M {mode} inline {path}\ndata {len(file.data)}\n".encode(), file.data, b"\n"]
    git.run("-c", "pack.compression=1", "fast-import", "--depth=0", stdin=b"".join(stream))
    return tag


def commit_patches(
    git: Git, base: str, patches: Sequence[Patch], *, wheel_only: bool = False
) -> str:
    """One commit per patch on top of base; returns the last. No ref or work file changes."""
    tip = git.text("rev-parse", base)
    with tempfile.TemporaryDirectory() as scratch:
        staging = Git(git.folder, {"GIT_INDEX_FILE": f"{scratch}/index", **IDENTITY})
        staging.run("read-tree", tip)
        for patch in patches:
            whole = not wheel_only and patch.applies_whole(staging, "--cached")
            patch.apply(staging, "--cached", whole=whole)
            if not (whole or wheel_only):
                say(f"{patch}: leaving out its parts outside the wheel, which do not apply")
            description = patch.description or Path(patch.name).stem
            message = with_trailer(description, f"{NAME_TRAILER}: {patch.name}\n")
            tree = staging.text("write-tree")
            tip = staging.text("commit-tree", tree, "-p", tip, stdin=message.encode())
    return tip


def patches_between(git: Git, base: str, tip: str) -> list[Patch]:
    """Each commit as a patch, with no hash or date, so that the text is stable."""
    patches: dict[str, Patch] = {}
    previous = git.text("rev-parse", base)
    for line in git.text("rev-list", "--reverse", "--parents", f"{base}..{tip}").splitlines():
        commit, *parents = line.split()
        if parents != [previous]:
            raise GraftError(
                f"the commits in {git.folder} are not one line on top of {base}. "
                f"Straighten them with git rebase {base}."
            )
        patch = _as_patch(git, commit)
        if patch.name in patches:
            raise GraftError(
                f"two commits would both be written to {patch}. "
                f"Squash them, or give {commit[:10]} another '{NAME_TRAILER}:' trailer."
            )
        patches[patch.name], previous = patch, commit
    return list(patches.values())


def _as_patch(git: Git, commit: str) -> Patch:
    message = git.text("log", "-1", "--format=%B", commit)
    subject = message.partition("\n")[0]
    if subject.startswith(("fixup! ", "squash! ", "amend! ")):
        raise GraftError(f"'{subject}' is not folded in yet. Run git rebase -i --autosquash.")
    names = _NAME_LINE.findall(message)
    name = names[0] if names else name_from(subject)
    if leaves_tree(name) or re.search(r"[\s#]", name) or name in ("series", "upstream.sha256"):
        raise GraftError(
            f"'{subject}' would be written to {name!r}. Give it a trailer such as "
            f"'{NAME_TRAILER}: feature/purpose{PATCH_SUFFIXES[0]}'."
        )
    diff = git.run("diff-tree", "--patch", "--no-renames", "--no-commit-id", commit)
    description = _NAME_LINE.sub("", message).strip()
    return Patch(name, f"{description}\n---\n".encode() + _INDEX_LINE.sub(b"", diff))


def name_from(subject: str, folder: str | None = None) -> str:
    """'feature: Do a thing' becomes feature/do-a-thing.patch, unless a folder is given."""
    if folder is None:
        match = re.match(r"(\w+): (.*)", subject)
        folder, subject = (match[1].lower(), match[2]) if match else (OWN_FOLDER, subject)
    words = re.findall(r"[a-z0-9]+", subject.lower())[:8] or ["change"]
    return f"{folder}/{'-'.join(words)}{PATCH_SUFFIXES[0]}"
