"""The manual agrees with the data files, and its links lead somewhere."""

import ast
import re

import figures


def test_the_figures_are_those_of_the_data_files():
    pages = figures.pages()
    stale = [path.name for path, text in pages.items() if text != path.read_text()]
    assert stale == [], "run scripts/figures --from-data"
    assert {*re.findall(r"<!-- figures: (\w+)", "".join(pages.values()))} == {*figures._BLOCKS}


def test_links_and_anchors_exist():
    for page, text in figures.pages().items():
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
                ]


def test_troubleshooting_quotes_real_messages():
    folders = (figures.ROOT / "vllm_overlay", figures.ROOT / "scripts/graft_tool")
    trees = (ast.parse(path.read_bytes()) for folder in folders for path in folder.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (figures.ROOT / "docs/troubleshooting.md").read_text()
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.M)
    assert quotes and [quote for quote in quotes if quote not in strings] == []
