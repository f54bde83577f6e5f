"""The command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from graft_tool import commands
from graft_tool.errors import GraftError, explain, say
from graft_tool.package.container_engines import ENGINES, PLATFORMS
from graft_tool.project import Project
from graft_tool.releases.pins import ARCHITECTURES

_Parser = argparse.ArgumentParser


def _features(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("name at least one feature")
    return names


def _platforms(text: str) -> list[str]:
    names = [name.removesuffix("/v8") for name in text.replace(",", " ").split()]
    if not names or not {*names} <= {*PLATFORMS.values()}:
        raise argparse.ArgumentTypeError(f"name one or both of {','.join(PLATFORMS.values())}")
    return names


def _sources(parser: _Parser) -> None:
    parser.add_argument(
        "--upstream-dir",
        type=Path,
        metavar="DIR",
        help="take upstream's files from this folder alone (GRAFT_UPSTREAM_DIR)",
    )
    parser.add_argument(
        "--offline", action="store_true", help="use the cache alone (GRAFT_OFFLINE=1)"
    )


def _tree(parser: _Parser) -> None:
    parser.add_argument(
        "--tree", type=Path, metavar="DIR", help="the git tree (default: upstream/)"
    )


def _only(parser: _Parser) -> None:
    parser.add_argument(
        "--only",
        type=_features,
        action="extend",
        metavar="FEATURE,...",
        help="leave out the other features",
    )


def _json(parser: _Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _build(parser: _Parser) -> None:
    parser.add_argument(
        "product",
        nargs="?",
        choices=("wheel", "source", "image"),
        default="wheel",
        help="source is the patched tree with the overlay, as an sdist",
    )
    wheel = parser.add_argument_group("for a wheel")
    wheel.add_argument("--arch", choices=ARCHITECTURES, help="default: this machine's")
    wheel.add_argument(
        "--from-source", action="store_true", help="compile it, by upstream's own build"
    )
    wheel.add_argument(
        "--no-build-isolation",
        action="store_true",
        help="with --from-source: use this Python's torch and build tools",
    )
    parser.add_argument_group("for a wheel or the source").add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="write here and keep earlier builds (default: dist/, which keeps only the last)",
    )
    image = parser.add_argument_group("for an image")
    image.add_argument(
        "--base", metavar="IMAGE", help="default: vllm/vllm-openai of the pinned release"
    )
    image.add_argument("--tag", metavar="NAME", help="default: graft-vllm:VERSION")
    image.add_argument(
        "--oci-archive", type=Path, metavar="FILE", help="also write the image there"
    )
    image.add_argument("--engine", choices=ENGINES, help="default: the first of these on PATH")
    image.add_argument(
        "--platform",
        type=_platforms,
        action="extend",
        metavar="linux/amd64,linux/arm64",
        help="for both, the tag names a manifest of two images (default: this machine's)",
    )
    image.add_argument(
        "--push", action="store_true", help="push it to --tag, and print its name by digest"
    )
    image.add_argument(
        "--insecure", action="store_true", help="pull and push without TLS, or without checking it"
    )
    image.add_argument(
        "--source-url", metavar="URL", help="for the source label (default: git's origin)"
    )
    image.add_argument(
        "--wheelhouse",
        type=Path,
        metavar="DIR",
        help="install new requirements from this folder (default: pip's indexes)",
    )


def _export(parser: _Parser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="overwrite changes made to patches/ since checkout"
    )


def _import(parser: _Parser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="from git format-patch or git diff"
    )
    parser.add_argument(
        "--status", help="as in 'Backport [link]' (default: the file's own, or Pending)"
    )


def _base(parser: _Parser) -> argparse._MutuallyExclusiveGroup:
    """Returns the group of which exactly one must be given."""
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("release", nargs="?", metavar="RELEASE", help="such as 0.36.0, or latest")
    choice.add_argument(
        "--wheel",
        action="append",
        metavar="FILE|URL",
        help="any build of vLLM; repeat it for another architecture",
    )
    parser.add_argument(
        "--source",
        dest="wheel_source",
        metavar="FILE|URL",
        help="the tar archive that --wheel was built from (default: its release's sdist)",
    )
    return choice


def _rebase(parser: _Parser) -> None:
    step = _base(parser)
    step.add_argument(
        "--from", dest="source", metavar="RELEASE", help="carry features that --only left there"
    )
    step.add_argument("--continue", dest="resume", action="store_true", help="go on after a stop")
    step.add_argument("--abort", action="store_true", help="give up")
    parser.add_argument("--dry-run", action="store_true", help="report, and change nothing")
    parser.add_argument("--fresh", action="store_true", help="do not use remembered resolutions")
    parser.add_argument(
        "--force", action="store_true", help="with --continue: finish whatever the name check finds"
    )


def _test_upstream(parser: _Parser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="as in tests/test_envs.py (default: by the patches)",
    )
    parser.add_argument(
        "--file-timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="after this, the rest of a file is left out (default: 600)",
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="default: a new temporary folder")


_COMMANDS = {
    "build": (commands.build, "make the wheel, its source or an image", (_build, _only, _sources)),
    "checkout": (commands.checkout, "make a git tree of the patches", (_only, _sources, _tree)),
    "export": (commands.export, "write its commits to patches/", (_export, _tree)),
    "import": (commands.import_, "add patch files to the series", (_import, _sources)),
    "status": (commands.status, "list the patches", (_json,)),
    "check": (commands.check, "lint the series and check our names", (_only, _json, _sources)),
    "pin": (commands.pin, "build on another base that the patches fit", (_base, _sources)),
    "rebase": (commands.rebase, "move to another vLLM", (_rebase, _only, _json, _sources, _tree)),
    "test-upstream": (
        commands.test_upstream,
        "run upstream's tests on stock and on our build",
        (_test_upstream, _only, _sources),
    ),
}


def _parser() -> _Parser:
    parser = _Parser(prog="graft", description="Build Graft, edit its patches and upgrade vLLM.")
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    for name, (run, purpose, options) in _COMMANDS.items():
        command = subparsers.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run, usage_error=command.error)
        for add_options in options:
            add_options(command)
    return parser


def _check_usage(args: argparse.Namespace) -> None:
    """An option that would do nothing here is a mistake."""

    def refuse(form: str, *names: str) -> None:
        for name in names:
            if getattr(args, name):
                args.usage_error(f"--{name.replace('_', '-')} is not for {form}")

    for_image = ["base", "tag", "oci_archive", "engine", "platform"]
    for_image += ["push", "insecure", "source_url", "wheelhouse"]
    for_wheel = ("arch", "from_source", "no_build_isolation")
    if args.command in ("pin", "rebase") and args.wheel_source and not args.wheel:
        args.usage_error("--source needs --wheel")
    if args.command == "build" and args.product == "wheel":
        refuse("a wheel", *for_image)
        if args.from_source:
            refuse("--from-source, which builds for this machine", "arch")
        else:
            refuse("a build without --from-source", "no_build_isolation")
    elif args.command == "build" and args.product == "source":
        refuse("the source", *for_image, *for_wheel)
    elif args.command == "build":
        refuse("an image", "out", *for_wheel)
        if args.push and not args.tag:
            args.usage_error("--push needs --tag, with the registry's name in it")
    elif args.command == "rebase" and (args.resume or args.abort):
        refuse("--continue or --abort", "dry_run", "fresh", "only")
    elif args.command == "rebase":
        refuse("the start of a rebase", "force")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    _check_usage(args)
    # Unwind as for Ctrl-C, so that partial files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return args.run(Project(), args)
    except (GraftError, OSError) as error:
        say(f"error: {explain(error)}")
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return 130
