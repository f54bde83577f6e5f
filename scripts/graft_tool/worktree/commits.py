"""Upstream's source and the patches as git commits, and commits as patches again."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from graft_tool.errors import GraftError
from graft_tool.files import encode, leaves_tree
from graft_tool.git import Git
from graft_tool.series.applying import SourceFile, say_left_out
from graft_tool.series.listing import PATCH_SUFFIXES
from graft_tool.series.messages import as_header, trailers, with_trailer, without_trailer
from graft_tool.series.patch import Patch

NAME_TRAILER = "Graft-Patch"
OWN_FOLDER = "local"
# A binary file's part cannot be applied without its hashes.
_INDEX_LINE = re.compile(rb"^index [0-9a-f]+\.\.[0-9a-f]+.*\n(?!GIT binary)", re.MULTILINE)
_RESERVED_NAMES = ("series", "upstream.sha256", "left-behind")

# A fixed author and date: the same series gives the same commits.
_NAME, _EMAIL, _DATE = "Graft", "graft@localhost", "946684800 +0000"
IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", _NAME), ("EMAIL", _EMAIL), ("DATE", _DATE))
}


def upstream_tag(release: str) -> str:
    return f"upstream/{release}"


def import_release(
    git: Git, release: str, files: Iterable[tuple[str, SourceFile]], sha256: str = ""
) -> str:
    """Store the files as a commit with no parent, unless that was done before. Returns its tag."""
    # A pin that was edited by hand may give the same name to another archive.
    tag, same = upstream_tag(release), ("", f"sha256: {sha256}")
    if git.resolve(tag) and git.text("log", "-1", "--format=%b", tag) in same:
        return tag
    message = encode(f"Import vLLM {release}\n" + (sha256 and f"\nsha256: {sha256}\n"))
    stream = [
        encode(f"feature done\ncommit refs/tags/{tag}\ncommitter {_NAME} <{_EMAIL}> {_DATE}\n")
    ]
    stream.append(b"data %d\n%s" % (len(message), message))
    for path, file in files:
        mode = 755 if file.executable else 644
        stream += [encode(f"M {mode} inline {path}\ndata {len(file.data)}\n"), file.data, b"\n"]
    # Without the last word, git knows that a killed command cut the stream short.
    command = ("-c", "pack.compression=1", "fast-import", "--force", "--depth=0")
    git.run(*command, stdin=b"".join([*stream, b"done\n"]))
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
                say_left_out(patch, "do not all apply")
            description = without_trailer(patch.description, NAME_TRAILER) or Path(patch.name).stem
            message = with_trailer(description, f"{NAME_TRAILER}: {patch.name}\n")
            tree = staging.text("write-tree")
            tip = staging.text("commit-tree", tree, "-p", tip, stdin=encode(message))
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
    names = trailers(message, NAME_TRAILER)
    name = str(PurePosixPath(names[0])) if names else name_from(subject)
    if leaves_tree(name) or re.search(r"[\s#]", name) or name in _RESERVED_NAMES:
        raise GraftError(
            f"'{subject}' would be written to {name!r}. Give it a trailer such as "
            f"'{NAME_TRAILER}: feature/purpose{PATCH_SUFFIXES[0]}'."
        )
    header = as_header(without_trailer(message, NAME_TRAILER))

    def written_with(renames: str) -> Patch:
        diff = git.run("diff-tree", "--patch", "--binary", renames, "--no-commit-id", commit)
        return Patch(name, header + _INDEX_LINE.sub(b"", diff))

    patch = written_with("--no-renames")
    # A binary file that ships can move only by a rename.
    if b"\nGIT binary patch\n" in patch.data and patch.ships_binary:
        return written_with("--find-renames=100%")
    return patch


def name_from(subject: str, folder: str | None = None) -> str:
    """'feature: Do a thing' becomes feature/do-a-thing.patch, unless a folder is given."""
    if folder is None:
        match = re.match(r"(\w+): (.*)", subject)
        folder, subject = (match[1].lower(), match[2]) if match else (OWN_FOLDER, subject)
    words = re.findall(r"[a-z0-9]+", subject.lower())[:8] or ["change"]
    return f"{folder}/{'-'.join(words)}{PATCH_SUFFIXES[0]}"
