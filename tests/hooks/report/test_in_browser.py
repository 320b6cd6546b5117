"""The page as a reader sees it, in Chromium."""

import os
import shutil

import pytest

from mmext.hooks.breakdown import Breakdown
from mmext.hooks.report import write_report
from tests.hooks.report.runs import call, check, event, layer, score, step, write_run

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


def whole_model(folder, count=1, slow=12.0):
    at = {"iter": count, "phase": "train"}
    layers = [
        record
        for i in range(1, count + 1)
        for record in (
            layer(i, "", 1.0, flops=0),
            layer(i, "neck.conv", 4.0 + 3 * (i % 2) * (slow > 12), saved_bytes=2**20),
            layer(i, "backbone.stem", 6.0, saved_bytes=3 * 2**20),
            layer(i, "backbone.stage.0", 8.0),
            layer(i, "backbone.stage.0", slow, "backward"),
            layer(i, "head.<loss>", 4.0, flops=0, type=""),
        )
    ]
    sizes = {"peak": 64, "resident": 32, "saved": 4, "weight": 2, "gradient": 2, "optimizer": 8}
    advice = {
        "setting": "workers",
        "config": "num_workers = 4",
        "gain": 0.25,
        "reason": "It waits.",
    }
    groups = {
        "classes": {"bicycle": {"objects": 12, "ap": 0.02, "positives_per_object": None}},
        "sizes": {"tiny": {"objects": 9, "recall": 0.5, "positives_per_object": 1.5}},
    }
    return write_run(
        folder,
        step_profile=[step(i, step_ms=23.0 + slow) for i in range(1, count + 1)],
        layer_profile=layers,
        memory_profile=[{**at, **{f"{name}_bytes": n * 2**20 for name, n in sizes.items()}}],
        transform_profile=[
            {**at, "transform": name, "position": position, "calls": 4, "ms": ms}
            for name, position, ms in (("Rotate", 1, 12.0), ("Load", 0, 4.0))
        ],
        advice=[{**at, **advice, "iter": 0, "setting": "outdated"}, {**at, **advice}],
        model_accuracy=[{**score(count, mAP=0.5), **groups}],
        layer_updates=[{**at, "layer": "neck.conv", "grad_norm": 0.0, "weight_norm": 2.0}],
        losses=[{**at, "iter": i, "loss": slow, "batch": 1} for i in (count, count + 1)],
        validation=[score(i, **{"dota/mAP": slow / 100}) for i in (1, 2)],
        settings=[{**at, "config": {"<b>lr": str(slow)}, "versions": {}, "data": {}}],
    )


def tree(page):
    cells = (
        "rows => rows.map(row => [...row.querySelectorAll('bdi, .number')].map(c => c.innerText))"
    )
    return page.locator(".tree .row:not(.heading):visible").evaluate_all(cells)


def test_the_whole_model(show, tmp_path):
    page = show(whole_model(tmp_path))
    assert page.inner_text("h1").startswith("The bottleneck is backbone.stage.0 (Conv2d), with 50%")
    assert page.locator(".advice li").count() == 1
    assert page.locator(".advice li > b, .advice code").all_inner_texts() == [
        "25%",
        "num_workers = 4",
    ]
    tops = [page.locator(one).bounding_box()["y"] for one in ("h1", ".advice", ".tree", ".parts")]
    assert tops == sorted(tops)

    assert tree(page)[0] == ["backbone", "14.0", "12.0", "74.3%", "2.31", "3.00"]
    names = ["backbone", "backbone.stage", "backbone.stage.0", "backbone.stem", "neck", "head"]
    assert [row[0] for row in tree(page)] == [*names, "outside any layer"]
    page.locator("summary", has_text="head").click()
    assert tree(page)[-2][:2] == ["head.<loss>", "4.00"]

    assert page.inner_text(".named li") == "backbone.stage.0 backward: 12.0 ms"
    assert page.locator(".roofline .legend li").all_inner_texts()[:2] == ["backbone", "neck"]
    assert rows(page, "memory")[-1] == ["peak", "64.0"]
    assert rows(page, "keepers") == [
        ["backbone.stem (Conv2d)", "3.00"],
        ["neck.conv (Conv2d)", "1.00"],
    ]
    assert rows(page, "transforms") == [
        ["Load", "4", "1.00", "25.0%"],
        ["Rotate", "4", "3.00", "75.0%"],
    ]
    assert rows(page, "classes") == [["bicycle", "12", "0.0200"]]
    assert rows(page, "sizes") == [["tiny", "9", "0.500", "1.50"]]
    assert rows(page, "updates") == [["neck.conv", "0", "2.0e+00", DASH]]

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    page.set_viewport_size({"width": 1280, "height": 800})


@pytest.mark.parametrize("count", [1, 6])
def test_only_a_difference_beyond_the_noise_is_red(show, tmp_path, count):
    page = show(whole_model(tmp_path / "a", count), whole_model(tmp_path / "b", count, slow=313.0))
    red = page.locator(".tree .row:has(.bad):visible bdi, tr:has(.bad) td:first-child")
    slower = [
        "backbone",
        "backbone.stage",
        "backbone.stage.0",
        "rest of the step",
        "whole iteration",
    ]
    # The neck takes 1.4 times as long too, which is within its noise.
    assert red.all_inner_texts() == (slower if count > 1 else [])
    assert ("may be noise" in page.inner_text("hgroup")) == (count == 1)
    assert ("backbone.stage.0 (Conv2d) changed most" in page.inner_text("hgroup")) == (count > 1)
    assert f"The runs part at iteration {count}." in page.inner_text(".differences")
    assert rows(page, "settings") == [["Config", "<b>lr", "12.0", "313.0"]]
    assert page.locator(".metrics span").all_inner_texts()[:4] == ["12.0", "313", "0.120", "3.13"]
    assert page.locator(".metrics svg").count() == 2
