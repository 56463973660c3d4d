"""The manual's interactive examples are true, and its links lead somewhere."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if ">>> " in PAGES[x]), ids=lambda x: x.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted
    assert not failed


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page, text in PAGES.items()
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", text)
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [x.name for x in PAGES if x.parent != ROOT and f"(docs/{x.name})" not in readme] == []
