"""What each command does with its arguments. Results go to standard output."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from graft_tool import status as series_status
from graft_tool.errors import GraftError, say
from graft_tool.lint import check_pin
from graft_tool.package.build import build_wheel, replacing_builds
from graft_tool.package.container_engines import Engine
from graft_tool.package.from_source import build_from_source
from graft_tool.package.image import build_image
from graft_tool.package.patched_tree import build_source
from graft_tool.project import Project
from graft_tool.rebase.rebase_range import RebaseRange
from graft_tool.rebase.report import Report, finding_lines
from graft_tool.rebase.steps import Rebase
from graft_tool.rebase.two_releases import Upgrade
from graft_tool.releases.catalog import Catalog
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.own_base import pin_base
from graft_tool.releases.pins import Pin, Pins
from graft_tool.releases.sdist import read_touched
from graft_tool.series.applying import apply_all
from graft_tool.upstream_tests.comparison import FileResult, compare
from graft_tool.worktree.importing import import_patches
from graft_tool.worktree.tree import Tree

# The exit status. An error is 1, and wrong usage 2.
DONE, NEEDS_WORK = 0, 3


def build(project: Project, args: Namespace) -> int:
    print(_image(project, args) if args.product == "image" else _archive(project, args))
    return DONE


def _archive(project: Project, args: Namespace) -> Path:
    if args.out:
        return _build_into(args.out, project, args)
    folder = project.root / "dist"
    with replacing_builds(folder, ".whl" if args.product == "wheel" else ".tar.gz") as made:
        made.append(_build_into(folder, project, args))
    return made[0]


def _build_into(folder: Path, project: Project, args: Namespace) -> Path:
    downloads = _downloads(args)
    if args.product == "source":
        return build_source(project, downloads, folder, only=args.only)
    if args.from_source:
        isolated = not args.no_build_isolation
        return build_from_source(project, downloads, folder, only=args.only, isolated=isolated)
    return build_wheel(project, downloads, folder, architecture=args.arch, only=args.only)


def _image(project: Project, args: Namespace) -> str:
    engine = Engine.find(args.engine, insecure=args.insecure)
    tag = build_image(
        project,
        _downloads(args),
        engine,
        base_name=args.base,
        tag=args.tag,
        only=args.only,
        platforms=list(dict.fromkeys(args.platform or ())),
        source_url=args.source_url,
        wheelhouse=args.wheelhouse,
    )
    if args.oci_archive:
        engine.save(tag, args.oci_archive)
    return engine.push(tag) if args.push else tag


def checkout(project: Project, args: Namespace) -> int:
    tree = _tree(project, args)
    patches = tree.checkout(_downloads(args), args.only)
    say(f"checked out vLLM {project.version().upstream} with {len(patches)} patches")
    print(tree.folder)
    return DONE


def export(project: Project, args: Namespace) -> int:
    patches = _tree(project, args).export(force=args.force)
    say(f"exported {len(patches)} patches to {project.patch_folder}")
    return DONE


def import_(project: Project, args: Namespace) -> int:
    for patch in import_patches(project, _downloads(args), args.files, args.status):
        print(project.patch_folder / patch.name)
    return DONE


def status(project: Project, args: Namespace) -> int:
    rows = series_status.summary(project.all_contents())
    behind = {feature: base.release for feature, base in project.left_behind().items()}
    document = {"version": str(project.version()), "patches": rows, "left_behind": behind}
    _print(args, document, series_status.table(rows, behind))
    return DONE


def check(project: Project, args: Namespace) -> int:
    faults, findings = check_pin(project, project.contents(args.only), _downloads(args))
    document = {"faults": faults, "findings": list(map(asdict, findings))}
    _print(args, document, [*faults, *finding_lines(findings)])
    say(f"{len(faults)} faults in the series, {len(findings)} findings about names")
    return NEEDS_WORK if faults or findings else DONE


def pin(project: Project, args: Namespace) -> int:
    downloads = _downloads(args)
    pins, patches = _target(project, downloads, args, wheels=True), project.contents().patches
    stock = read_touched(downloads.fetch(pins.sdist()), patches)
    try:
        apply_all(stock, patches)
    except GraftError as error:
        cause = str(error).rpartition("\n")[0]  # Its last line is advice for a build.
        raise GraftError(
            f"{cause}\nThe pins stay as they are. "
            "To carry the patches there, give the same arguments to scripts/graft rebase."
        ) from None
    project.write(project.patches(), pins=pins)
    say(f"pinned vLLM {pins.release}; the patches apply. Run scripts/graft check for the names.")
    print(*pins.files, sep="\n")
    return DONE


def rebase(project: Project, args: Namespace) -> int:
    downloads, tree = _downloads(args), _tree(project, args)
    work = Rebase(project, tree, downloads)
    if args.abort:
        work.abort()
        return DONE
    if args.resume:
        report = work.resume(force=args.force)
    else:
        rebase_range = _rebase_range(project, downloads, args)
        if args.dry_run:
            report = Upgrade(project, downloads, rebase_range).dry_run(
                None if args.fresh else tree.folder
            )
            say(f"a rebase to {report.target} needs {'work' if report.needs_work else 'no work'}")
        elif rebase_range.is_empty:
            say(f"VERSION already names {(release := rebase_range.target.release)}")
            report = Report(release, release, [], [], needs_work=False)
        else:
            report = work.start(rebase_range, remembered=not args.fresh)
    _print(args, report.as_json(), report.lines())
    return NEEDS_WORK if report.needs_work else DONE


def test_upstream(project: Project, args: Namespace) -> int:
    logs = (args.logs or Path(tempfile.mkdtemp(prefix="graft-upstream-tests-"))).resolve()
    options = {"only": args.only, "seconds": args.file_timeout, "logs": logs}
    results = []
    for result in compare(project, _downloads(args), args.files, **options):
        regressions = (f"  REGRESSION {test}" for test in result.regressions)
        print(result, *regressions, sep="\n", flush=True)
        results.append(result)
    print(total := FileResult.total(results))
    if not total.passed:
        raise GraftError(f"no test passed on stock, so nothing was compared. See {logs}.")
    return NEEDS_WORK if total.regressions else DONE


def _rebase_range(project: Project, downloads: Downloads, args: Namespace) -> RebaseRange:
    if args.source:
        return RebaseRange.from_release(project, Catalog(downloads), args.source, args.only)
    target = _target(project, downloads, args, wheels=not args.dry_run)
    return RebaseRange(project.pins(), target, args.only)


def _target(project: Project, downloads: Downloads, args: Namespace, *, wheels: bool) -> Pins:
    catalog, pinned = Catalog(downloads), project.pins()
    if not args.wheel:
        return catalog.pins_after(pinned, args.release, wheels=wheels)

    def published_source(release: str) -> Pin:
        is_pinned = release == pinned.name
        return (pinned if is_pinned else catalog.pins(release, wheels=False)).sdist()

    return pin_base(downloads, args.wheel, args.wheel_source, published_source)


def _downloads(args: Namespace) -> Downloads:
    return Downloads.from_environment(args.upstream_dir, args.offline)


def _tree(project: Project, args: Namespace) -> Tree:
    return Tree(project, args.tree or project.root / "upstream")


def _print(args: Namespace, document: object, lines: Iterable[str]) -> None:
    for line in [json.dumps(document, indent=2)] if args.json else lines:
        print(line)
