"""The command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from graft_tool import commands
from graft_tool.errors import GraftError, say
from graft_tool.package.container_engines import ENGINES
from graft_tool.project import Project
from graft_tool.releases.pins import ARCHITECTURES

_Parser = argparse.ArgumentParser


def _features(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("name at least one feature")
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
    parser.add_argument("product", nargs="?", choices=("wheel", "image"), default="wheel")
    wheel = parser.add_argument_group("for a wheel")
    wheel.add_argument("--arch", choices=ARCHITECTURES, help="default: this machine's")
    wheel.add_argument(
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


def _rebase(parser: _Parser) -> None:
    step = parser.add_mutually_exclusive_group(required=True)
    step.add_argument("release", nargs="?", metavar="RELEASE", help="such as 0.36.0, or latest")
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
    "build": (commands.build, "make the wheel or an image", (_build, _only, _sources)),
    "checkout": (commands.checkout, "make a git tree of the patches", (_only, _sources, _tree)),
    "export": (commands.export, "write its commits to patches/", (_export, _tree)),
    "import": (commands.import_, "add patch files to the series", (_import, _sources)),
    "status": (commands.status, "list the patches", (_json,)),
    "check": (commands.check, "lint the series and check our names", (_only, _json, _sources)),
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

    if args.command == "build" and args.product == "wheel":
        refuse("a wheel", "base", "tag", "oci_archive", "engine")
    elif args.command == "build":
        refuse("an image", "arch", "out")
    elif args.command == "rebase" and (args.resume or args.abort):
        refuse("--continue or --abort", "dry_run", "fresh", "only")
    elif args.command == "rebase":
        refuse("the start of a rebase", "force")
        if args.source and not args.only:
            args.usage_error(
                "--from needs --only, with the features that are still on that release"
            )


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    _check_usage(args)
    # Unwind as for Ctrl-C, so that partial files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return args.run(Project.open(), args)
    except (GraftError, OSError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return 130
