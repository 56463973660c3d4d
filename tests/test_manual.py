"""The manual's examples run, and it leaves out no page, public name or benchmark."""

import doctest
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import agnostic as ag
import manual_setups

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
}
PYTHON = ("python", "pycon")
OTHER_LANGUAGES = ("console", "json", "sh", "text", "toml")
REASONS = ("needs a GPU", "needs several processes", "needs outside data")
HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)|(?:^<!-- not run: (?P<reason>[^\n]*) -->\n)?"
    r"^(?P<fence> *```+| *~~~+)(?P<language>[^\n]*)\n(?P<code>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    language: str
    code: str
    line: int
    heading: str
    reason: str | None


def blocks(text):
    heading = ""
    for found in HEADING_OR_BLOCK.finditer(text):
        if found["heading"]:
            heading = found["heading"]
        else:
            line = text.count("\n", 0, found.start("code"))
            yield Block(found["language"], found["code"], line, heading, found["reason"])


def examples(text):
    return [x for x in blocks(text) if x.language in PYTHON and x.reason is None]


def evasions(text):
    """The lines of blocks that could hold Python, yet neither run nor give a reason that counts."""
    return [
        x.line
        for x in blocks(text)
        if x.reason not in (None, *REASONS)
        or (x.language not in PYTHON and (x.language not in OTHER_LANGUAGES or ">>> " in x.code))
    ]


def run(page, text):
    """Run a page's examples in order, in one namespace, which is returned."""
    names, prepared = {"__name__": "__main__"}, set()
    stem = page.removeprefix("docs/").removesuffix(".md")
    for block in examples(text):
        for place in (stem, f"{stem}__{block.heading}"):
            setup = re.sub(r"\W+", "_", place).lower()
            if setup not in prepared and hasattr(manual_setups, setup):
                prepared.add(setup)
                names |= getattr(manual_setups, setup)()
        if block.code.startswith(">>> "):
            test = doctest.DocTestParser().get_doctest(block.code, {}, page, page, block.line)
            test.globs, report = names, []
            doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
            assert not report, "".join(report)
        else:
            exec(compile("\n" * block.line + block.code, ROOT / page, "exec"), names)
    return names


@pytest.mark.parametrize("page", [x for x in PAGES if examples(PAGES[x])])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(page, PAGES[page])
    if page == "docs/conformance.md":
        names["test_mine"](ag.get_backend("numpy"))


@pytest.mark.parametrize(
    ("code", "error"), [("1 / 0", ZeroDivisionError), (">>> x\n2", AssertionError)]
)
def test_a_wrong_example_fails(code, error):
    with pytest.raises(error):
        run("page.md", f"```python\nx = 1\n```\n\n```python\n{code}\n```\n")


def test_every_block_runs_or_says_why_not():
    assert {page: evasions(text) for page, text in PAGES.items() if evasions(text)} == {}
    for page, text in PAGES.items():
        for block in blocks(text):
            if block.reason:
                compile(block.code, page, "exec")


@pytest.mark.parametrize(
    "opening", ["```", "```py", "```text\n>>> 1", "<!-- not run: it is slow -->\n```python"]
)
def test_a_block_cannot_evade_the_tests(opening):
    assert evasions(f"{opening}\nx = 1\n```\n")


def test_the_cupy_quick_start_runs_on_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = blocks(PAGES["docs/start/cupy.md"].partition("\n## ")[2])
    exec(block.code.replace("cupy", "numpy"), {})
    assert ag.snapshot.load("weights.safetensors")["w"] == pytest.approx([1, -2, 3], abs=0.01)


def test_links_lead_to_files():
    """As they stand in the repository, before the site rewrites them."""
    links = [
        (ROOT / page).parent / target
        for page, text in PAGES.items()
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", text)
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_readme_lists_every_page():
    pages = [x for x in PAGES if x.startswith("docs/") and not x.startswith("docs/api/")]
    assert [x for x in [*pages, "docs/api/index.md"] if f"({x})" not in PAGES["README.md"]] == []


def test_every_benchmark_is_listed():
    listed = re.findall(r"^\| `(bench_\w+\.py)`", PAGES["docs/benchmarks.md"], re.MULTILINE)
    assert listed == sorted(x.name for x in ROOT.glob("tests/benchmarks/bench_*.py"))


def documented(site):
    """The names that have a heading, and each argument in a signature as `heading.argument`."""
    for section in re.split(r'<h\d id="', site)[1:]:
        name = section.partition('"')[0]
        yield name
        if signature := re.search(r'class="doc-signature.*?</pre>', section, re.DOTALL):
            arguments = re.findall(r"(\w+): ", re.sub(r"<.*?>", "", signature[0]))
            yield from (f"{name}.{x}" for x in arguments)


def test_the_site_builds_and_its_reference_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    site = "".join(x.read_text(encoding="utf-8") for x in tmp_path.rglob("*.html"))
    assert re.findall(r'<(?:link|script|img)\b[^>]*"(?:https?:)?//[^>]*>', site) == []

    surface = "".join(x.read_text(encoding="utf-8") for x in ROOT.glob("tests/surface/agn*.txt"))
    # A line "A is B" gives a second name to what is described as B.
    names = set(re.findall(r"^(agnostic[\w.]*)(?:[(:]|$)", surface, re.MULTILINE))
    assert {"agnostic.optim.Adam.lr", "agnostic_torch.Recorder.begin"} <= names
    assert names - set(documented(site)) == set()
