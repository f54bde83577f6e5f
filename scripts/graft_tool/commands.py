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
from graft_tool.package.build import build_wheel, remove_other_builds
from graft_tool.package.container_engines import Engine
from graft_tool.package.image import build_image
from graft_tool.project import Project
from graft_tool.rebase.plan import Plan
from graft_tool.rebase.report import Report, finding_lines
from graft_tool.rebase.steps import Rebase
from graft_tool.rebase.two_releases import Upgrade
from graft_tool.releases.catalog import Catalog
from graft_tool.releases.downloads import Downloads
from graft_tool.upstream_tests.comparison import FileResult, compare
from graft_tool.worktree.importing import import_patches
from graft_tool.worktree.tree import Tree

# The exit status. An error is 1, and wrong usage 2.
DONE, NEEDS_WORK = 0, 3


def build(project: Project, args: Namespace) -> int:
    print(_image(project, args) if args.product == "image" else _wheel(project, args))
    return DONE


def _wheel(project: Project, args: Namespace) -> str:
    folder = args.out or project.root / "dist"
    path = build_wheel(project, _downloads(args), folder, architecture=args.arch, only=args.only)
    if args.out is None:
        remove_other_builds(path)
    return str(path)


def _image(project: Project, args: Namespace) -> str:
    engine = Engine.find(args.engine)
    tag = build_image(
        project, _downloads(args), engine, base_name=args.base, tag=args.tag, only=args.only
    )
    if args.oci_archive:
        engine.save(tag, args.oci_archive)
    return tag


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
    rows = series_status.summary(project.contents())
    _print(args, {"version": str(project.version()), "patches": rows}, series_status.table(rows))
    return DONE


def check(project: Project, args: Namespace) -> int:
    faults, findings = check_pin(project, project.contents(args.only), _downloads(args))
    document = {"faults": faults, "findings": list(map(asdict, findings))}
    _print(args, document, [*faults, *finding_lines(findings)])
    say(f"{len(faults)} faults in the series, {len(findings)} findings about names")
    return NEEDS_WORK if faults or findings else DONE


def rebase(project: Project, args: Namespace) -> int:
    downloads, tree = _downloads(args), _tree(project, args)
    work = Rebase(project, tree, downloads)
    if args.abort:
        work.abort()
        say("aborted; patches/, the pins and VERSION are as they were")
        return DONE
    if args.resume:
        report = work.resume(force=args.force)
    else:
        plan = _plan(project, Catalog(downloads), args)
        if args.dry_run:
            report = Upgrade(project, downloads, plan).dry_run(None if args.fresh else tree.folder)
            say(f"a rebase to {report.target} needs {'work' if report.needs_work else 'no work'}")
        elif (release := plan.target.release) == plan.source.release:
            say(f"VERSION already names {release}")
            report = Report(release, release, [], [], needs_work=False)
        else:
            report = work.start(plan, remembered=not args.fresh)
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


def _plan(project: Project, catalog: Catalog, args: Namespace) -> Plan:
    if args.source:
        return Plan.from_release(project, catalog, args.source, args.only)
    return Plan.to_release(project, catalog, args.release, args.only, wheels=not args.dry_run)


def _downloads(args: Namespace) -> Downloads:
    return Downloads.from_environment(args.upstream_dir, args.offline)


def _tree(project: Project, args: Namespace) -> Tree:
    return Tree(project, args.tree or project.root / "upstream")


def _print(args: Namespace, document: object, lines: Iterable[str]) -> None:
    for line in [json.dumps(document, indent=2)] if args.json else lines:
        print(line)
