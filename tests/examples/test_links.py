"""Every link in the manual leads to a file and a heading, and the README leads to every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to its headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert not [
        (path, anchor) for path, anchor in links(page) if not path.exists() or (anchor and anchor not in anchors(path))
    ]


def test_the_readme_links_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert not [page for page in PAGES if page.name != "README.md" and page.resolve() not in linked]


def test_the_pages_that_the_source_names_exist():
    folders = ("aotriton", "attnmux", "cuda", "examples", "hip", "tests", "tools")
    sources = [
        path
        for each in folders
        for path in (ROOT / each).rglob("*")
        if path.suffix in {".py", ".h", ".cuh", ".cu", ".cpp"}
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named and not [name for name in named if not (ROOT / name).exists()]
