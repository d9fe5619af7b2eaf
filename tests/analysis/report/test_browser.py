"""The page as Chromium sees it, at a narrow width, with markup wherever a user can put text."""

import base64
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import gluetune
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.runs.record import Candidate
from gluetune.tasks.task import Example
from tests.analysis.made_up import table_task
from tests.analysis.report.made_up_runs import confident_predictions, write_run

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")

MARKUP = "\"'></title></svg><script>window.ran=1</script><img src=absent.png onerror=window.ran=1>"
NAMES = [MARKUP, r"$\frac{$ and $5", "{{ 7 * 7 }}", "退款", "شكوى", *(f"intent {n}" for n in range(145))]
POLICY = re.compile(r'<meta http-equiv="Content-Security-Policy" content="default-src \'none\';[^>]*>')
PROBE = """<script>
addEventListener("load", () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const seen = {
    ran: "ran" in window,
    scripts: document.scripts.length,
    imageWidths: all("img").map((image) => image.naturalWidth),
    references: all("[src], [href]").map((each) => each.getAttribute("src") ?? each.getAttribute("href")),
    styles: [...document.styleSheets].flatMap((sheet) => [...sheet.cssRules]).map((rule) => rule.cssText),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    names: all(".matrix tbody th").map((cell) => cell.innerText),
    nameSize: parseFloat(getComputedStyle(all(".matrix tbody th")[0]).fontSize),
    texts: all(".errors .text").map((text) => text.textContent),
  };
  document.body.innerHTML = "<pre></pre>";
  document.body.firstChild.textContent = JSON.stringify(seen);
});
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    task = replace(table_task("class", NAMES), name=MARKUP)
    examples = [
        Example(f"{MARKUP}{row}", {"text": MARKUP}, name, tags={MARKUP: MARKUP})
        for row, name in enumerate(NAMES * 2)
    ]
    split = Split("validation", examples, len(examples))
    run = write_run(
        folder / "run",
        task,
        [(split, confident_predictions(task, split))],
        by=MARKUP,
        log=[{"step": step, "loss": 1 / step, "selection_score": step} for step in range(1, 80)],
        arm=MARKUP,
        recipe={MARKUP: MARKUP},
        warnings=[Notice("example", MARKUP)],
        candidates=[Candidate(method=MARKUP, model=MARKUP, score=1, n=1, seconds=1)],
    )
    # Without its policy the page can run the probe, and has only its escaping to protect it.
    page, policies = POLICY.subn(lambda _: PROBE, gluetune.report(run).read_text(encoding="utf-8"))
    assert policies == 1
    (probed := folder / "probed.html").write_text(page, encoding="utf-8")
    command = [
        CHROMIUM,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        f"--user-data-dir={folder / 'profile'}",
        "--window-size=500,900",
        "--dump-dom",
        probed.as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=180).stdout
    return json.loads(html.unescape(re.search(r"<pre>(\{.*)</pre>", document, re.DOTALL)[1]))


def test_the_page_renders(seen):
    assert len(seen["imageWidths"]) == 4
    assert all(seen["imageWidths"])
    assert seen["overflow"] == 0
    assert seen["nameSize"] >= 11


def test_users_text_stays_text(seen):
    assert (seen["ran"], seen["scripts"]) == (False, 1)
    assert sorted(seen["names"]) == sorted(NAMES)
    assert seen["texts"] == [MARKUP] * 50


def test_nothing_outside_the_page_is_referenced(seen):
    assert not re.search(r"url\(|@import", "".join(seen["styles"]))
    for reference in seen["references"]:
        if not reference.startswith("#"):
            kind, _, content = reference.partition(",")
            assert kind == "data:image/svg+xml;base64"
            assert not re.search(rb'(href="|url\()(?!#)|DOCTYPE', base64.b64decode(content))
