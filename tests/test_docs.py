"""The manual names only files that exist, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = r"\.ci|benchmarks|cli|configs|deploy|docs|export|runtime|scripts|server|tests|trt_plugins"

REPOSITORY_PATH = re.compile(rf"(?<![\w./-])(?:{FOLDERS})/(?:[\w./-]*[\w/])?")
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")

on_every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@on_every_page
def test_repository_paths_exist(page):
    paths = REPOSITORY_PATH.findall(page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@on_every_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in RELATIVE_LINK.findall(without_code_blocks(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path, _ in RELATIVE_LINK.findall(without_code_blocks(ROOT / "README.md"))}
    assert set(PAGES[1:]) - linked == set()
