"""The manual's links lead somewhere, the README lists every page, and the example loop trains."""

import re
from collections import Counter

import pytest
from support.harness import LOCAL, ROOT, program

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, *ROOT.glob("CONTRIBUTING.md"), ROOT / "launch/README.md", *DOCS]


def prose(page):
    """The page without its code blocks, in which a comment would pass for a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the headings. A repeated one gets -1, -2 and so on."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def links(page):
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), f"{target} does not exist"
        assert not anchor or anchor in anchors(target), f"{target} has no heading for #{anchor}"


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(README)}
    assert [page for page in DOCS if page.resolve() not in linked] == []


def test_the_loop_in_the_manual_trains(cli):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/worker.md").read_text(), re.DOTALL)[1]
    (cli.folder / "train.py").write_text(source)
    cli.run(LOCAL, "run.steps=20", *program(cli.folder / "train.py"))
    assert cli.losses()[-1][1] < cli.losses()[0][1] / 2
