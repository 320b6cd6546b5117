"""The page as a reader sees it, in Chromium."""

import os
import shutil

import pytest

from mmext.hooks.breakdown import Breakdown
from mmext.hooks.report import write_report
from tests.hooks.report.runs import call, check, event, score, step, write_run

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="There is no Chromium on the PATH.")

DASH, TIMES = "\N{EN DASH}", "\N{MULTIPLICATION SIGN}"
STEPS = [
    step(1, step_ms=40.0, operators_ms=21.5, torch_ms={"convolution": 10.5}),
    step(2, step_ms=40.0, operators_ms=21.5),
]


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=CHROMIUM,
            # Chromium's sandbox does not start for root.
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            args=["--disable-gpu", "--disable-quic"],
        )
        yield browser.new_page(offline=True)
        browser.close()


@pytest.fixture
def show(tab):
    """Opens the page of some folders. It may load nothing but itself, and must log nothing."""
    pages, seen = [], []
    listeners = {
        "request": lambda request: seen.append(request.url),
        "console": lambda message: seen.append(message.text),
        "pageerror": lambda error: seen.append(str(error)),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)

    def open_page(*folders):
        pages.append(write_report(folders).as_uri())
        tab.goto(pages[-1])
        return tab

    yield open_page
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert seen == pages


def rows(page, kind):
    cells = "table => [...table.rows].slice(1).map(row => [...row.cells].map(c => c.textContent))"
    return page.locator(f"table.{kind}").first.evaluate(cells)


def calls(slow=12.0):
    return [
        record
        for i in (1, 2)
        for record in (
            call(i, layer="head.10", ms=9.0, step_ms=40.0),
            call(i, layer="head.9", ms=slow, direction="backward"),
            call(i, layer="", op="copy", ms=0.5, flops=0, compute_efficiency=0.0),
        )
    ]


def test_one_run(show, tmp_path):
    write_run(
        tmp_path,
        op_profile=calls(),
        step_profile=STEPS,
        op_accuracy=[check(1, error=1e-6), check(2, error=1e-3, passed=False)],
        model_accuracy=[score(1, mAP=0.25), score(2, mAP=0.5)],
        events=[event(1, "novel"), event(2, "op_mismatch", "It is wrong.", replay="call.bin")],
    )
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write('{"version":1,"ra')
    page = show(tmp_path)

    logged = Breakdown()
    for record in STEPS:
        logged.add(record)
    assert page.text_content("hgroup") == logged.sentence({"conv": 21.0, "copy": 0.5})
    assert [(row[0], row[3]) for row in rows(page, "parts")] == [
        ("conv", "9.00"),
        ("conv", "12.0"),
        ("copy", "0.500"),
        ("torch convolution", "10.5"),
        ("Python and waiting", "7.00"),
        ("data loading", "5.00"),
        ("optimiser", "1.00"),
        ("whole iteration", "45.0"),
    ]
    assert rows(page, "checks") == [["conv", "forward", "float32", "2", "1", "1.0e-03", "1.0e-05"]]
    assert page.locator(".tiles dd").all_inner_texts() == ["45.0 ms", "47.8%", "1 of 2", "0.500"]
    assert "the run was killed" in page.inner_text(".notes")
    assert "novel" in page.inner_text(".warnings")
    assert "call.bin" in page.inner_text(".failures")

    def box(selector):
        return page.locator(selector).bounding_box()

    assert box(".failures")["y"] < box("h1")["y"]
    assert (
        box(".errors g:has(> title:text('conv failed'))")["y"]
        < box(".errors text:text-is('threshold')")["y"]
    )
    # With the same arithmetic, the layer that takes less time lies higher.
    faster, slower = (box(f".roofline g:has(> title:text('head.{n}'))") for n in (10, 9))
    assert faster["y"] < slower["y"]
    ids = page.eval_on_selector_all("[id]", "all => all.map(one => [one.id, one.outerHTML])")
    assert len(dict(ids)) == len(set(map(tuple, ids)))

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    page.set_viewport_size({"width": 1280, "height": 800})


def test_sorting(show, tmp_path):
    page = show(write_run(tmp_path, op_profile=calls()))

    def click(heading):
        page.locator("table.layers").get_by_role("button", name=heading).click()
        return [row[0] for row in rows(page, "layers")]

    assert click("Layer") == ["(the model)", "head.9", "head.10"]
    assert click("ms") == ["head.9", "head.10", "(the model)"]
    assert click("ms") == ["(the model)", "head.10", "head.9"]
    assert click("GFLOP/s") == ["head.10", "head.9", "(the model)"]
    assert click("GFLOP/s") == ["head.9", "head.10", "(the model)"]
    assert page.locator("th[aria-sort=ascending]").all_text_contents() == ["GFLOP/s"]


def test_two_runs_of_which_one_has_no_step_records(show, tmp_path):
    old = write_run(tmp_path / "old", op_profile=calls(), model_accuracy=[score(2, mAP=0.25)])
    steps = [step(i, step_ms=30.0, operators_ms=12.0) for i in (1, 2)]
    faster = [record for record in calls(slow=3.0) if record["op"] == "conv"]
    for rank in 0, 1:
        files = {"op_profile": faster, "step_profile": steps, "model_accuracy": [score(2, mAP=0.5)]}
        new = write_run(tmp_path / "new", rank, **files)
    page = show(old, new)
    assert f"0.750{TIMES} the time of run A's: 30.0 ms against 40.0 ms" in page.inner_text("h1")
    assert rows(page, "parts")[1:] == [
        ["conv", "backward", "12.0", "3.00", f"0.250{TIMES}"],
        ["copy", "forward", "0.500", DASH, DASH],
        ["rest of the step", "", "18.5", "18.0", f"0.973{TIMES}"],
        ["whole step", "", "40.0", "30.0", f"0.750{TIMES}"],
    ]
    assert rows(page, "layers")[0] == [
        "head.9",
        "conv",
        "backward",
        "12.0",
        "3.00",
        f"0.250{TIMES}",
    ]
    assert rows(page, "ranks") == [[rank, "2", "5.00", "30.0", "12.0"] for rank in "01"]
    assert page.locator(".metrics span").all_inner_texts() == ["0.250", "0.500"]


@pytest.mark.filterwarnings("error:Glyph")
def test_names_stay_text(show, tmp_path):
    name = "_<img src=x>\"'</title></svg><script>alert(1)</script> &amp; $\\bad{$ {{ 7 }} 层 שלום"
    site = {"op": name, "layer": name, "direction": name, "dtype": name, "phase": name}
    folder = write_run(
        tmp_path / "_<img src=x>\"' $a$ 层",
        op_profile=[call(i, **site) for i in (1, 2)],
        step_profile=[step(i, torch_ms={name: 1.0}, phase=name) for i in (1, 2)],
        op_accuracy=[check(1, **site)],
        model_accuracy=[score(1, **{name: 0.5})],
        events=[event(1, name, name, images=[name, "\udcff.png"], replay=name, **site)],
    )
    for folders in [folder], [folder, folder]:
        page = show(*folders)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
        assert folder.name in page.title()
        assert folder.name in page.text_content(".runs")
        for place in [
            *(".kind", ".message", ".files", "figcaption", "table.parts", "table.layers"),
            *("table.checks", ".roofline .legend", ".roofline svg title", ".errors svg title"),
        ]:
            assert name in page.locator(place).first.text_content(), place
        assert name in page.locator(".bar span").first.get_attribute("title")
        assert "\\udcff.png" in page.locator(".files").first.text_content()
