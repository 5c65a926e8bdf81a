"""The page of `grug report --html`, as headless Chromium draws it."""

import re
import tarfile

import pytest
from support.browser import seen_by
from support.harness import ROOT
from support.large_run import LEAKING_RANK, RANKS, SLOW_RANK, write_large_run

from grug.cli.main import main
from grug.rundir.directory import RunDirectory
from grug.storage import open_store

HOSTILE = '<img src=x onerror="alert(1)"></title></style><script>x</script>'
# The page allows no script, so a page around it does the looking.
LOOK = """<iframe src="report.html" width="%d" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const box = element => element.getBoundingClientRect();
  const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const steps = page.querySelector("svg[aria-label='Step time']");
  const apart = (a, b) => a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top;
  const clash = svg => [...svg.querySelectorAll("text")].filter((text, n, texts) =>
    !inside(box(text), box(svg)) || texts.slice(n + 1).some(other => !apart(box(text), box(other))));
  const picture = new Image();
  picture.onload = picture.onerror = () => {
    const canvas = Object.assign(document.createElement("canvas"), {width: picture.width, height: picture.height});
    canvas.getContext("2d").drawImage(picture, 0, 0);
    const column = canvas.getContext("2d").getImageData(picture.width / 2, 0, 1, picture.height).data;
    const opacity = [...column].filter((_, n) => n %% 4 == 3);
    document.querySelector("pre").textContent = JSON.stringify({
      text: page.body.innerText,
      headings: all("h2").map(each => each.textContent),
      marks: [...steps.querySelectorAll("line title")].map(each => each.textContent),
      spike: box(steps.querySelector(".band")).height / box(steps).height,
      hottest: 1 - opacity.indexOf(Math.max(...opacity)) / opacity.length,
      clashes: all("svg").flatMap(clash).map(each => each.textContent),
      foreign: all("script, img, link, iframe").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      height: page.documentElement.scrollHeight,
    });
  };
  picture.src = all("image")[0].getAttribute("href");
};
</script>"""


def look(folder, width):
    return seen_by(folder, LOOK % width)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    write_large_run(folder / "run", cause=HOSTILE)
    assert main(["report", str(folder / "run"), "--html", str(folder / "report.html")]) == 0
    return folder


@pytest.mark.slow
def test_a_page_of_704_workers_is_short_and_shows_what_stands_out(folder):
    seen = look(folder, 1000)
    assert seen["headings"] == [
        *("Where the wall time went", "Step time", "Host memory", "Loss", "Dropped tokens", "Expert load"),
        *("Slowest ranks", "Failures", "Recoveries", "grug set at step 2,500", "Cadence", "Settings", "Environment"),
    ]
    assert {"save of step 200", "attempt 2", "allocator.dirty_decay_ms: 10000 -> 0"} <= set(seen["marks"])
    assert seen["spike"] > 0.4, "one slow step among thousands is lost"
    assert seen["hottest"] == pytest.approx(LEAKING_RANK / RANKS, abs=0.02)
    assert f"GiB of rank {LEAKING_RANK}." in seen["text"]
    assert f"rank {SLOW_RANK} on node22" in seen["text"] and "expert 300 has" in seen["text"]
    assert re.search(r"allocator.dirty_decay_ms\s+0\s+grug set", seen["text"])
    assert HOSTILE in seen["text"]
    assert (seen["foreign"], seen["clashes"], seen["overflow"]) == (0, [], 0)
    assert seen["height"] < 6000 and (folder / "report.html").stat().st_size < 300_000


@pytest.mark.slow
def test_the_page_fits_a_phone(folder):
    assert look(folder, 380)["overflow"] == 0


def test_a_run_that_never_began_and_a_stored_one_share_a_page(tmp_path):
    RunDirectory(open_store(str(tmp_path / "new"))).establish(HOSTILE)
    with tarfile.open(ROOT / "tests/data/format-1/run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert main(["report", str(tmp_path / "new"), str(tmp_path / "run"), f"--html={tmp_path}/both.html"]) == 0
    page = (tmp_path / "both.html").read_text()
    assert page.count("<article>") == 2 and "<h2>Loss</h2>" in page and "<script>" not in page
