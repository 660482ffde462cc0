"""The manual's examples run, and its links lead somewhere."""

import re
import sys

import pytest
from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that begins with an import is a whole program. The checker's page has tests of its own.
PROGRAMS = {
    f"{page.stem}-{index}": block
    for page in PAGES
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if block.startswith("import ") and page.stem != "check"
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example(run, name):
    source = PROGRAMS[name]
    script = run.write(source, "test_example.py", prelude="")
    if "pytest.mark" in source:
        run.start(sys.executable, "-m", "pytest", script).ends(0).says("1 passed")
    elif "spawn(" in source:
        run.start(sys.executable, script).ends(0)
    else:
        run.launch(script).ends(0)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]


def test_the_architecture_names_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`(_[\w/.]+|\w+\.py)`", text)
    assert paths and [each for each in paths if not (ROOT / "src/adjourn" / each).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_our_own_terms_are_explained_where_they_first_appear(page):
    """By a link, or by a definition in italics. The two pages that define terms are left out."""
    prose = re.sub(
        r"```.*?```|`[^`]*`|\]\([^)]*\)|^#[^\n]*", "]", page.read_text(), flags=re.S | re.M
    )
    for term in "guard", "keeper", "standby", "fork server", "spare", "straggler":
        first = re.search(rf"(\[[^\]]*|\*)?\b{term}s?\b", prose, re.IGNORECASE)
        assert not first or first[1] or page.stem in ("terms", "architecture"), term
