"""The README and docs/: their blocks work, and what they link to or name exists."""

import pkgutil
import re
import runpy
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from mmext.cli import main as cli
from tests.docs.pages import PAGES, ROOT, Page
from tests.docs.reader import find_types
from tests.docs.shell import help_of

every_page = pytest.mark.parametrize("page", PAGES, ids=str)
(COMMANDS,) = (action.choices for action in cli._parser()._actions if action.dest == "command")
# The manual says that these of MMDetection's are missing.
ABSENT_FLAGS = {"--tta"}


def follow(page, reader):
    for block in page.blocks():
        print(f"Following {block}")
        reader.follow(block)


@every_page
def test_the_blocks_work(page, reader):
    follow(page, reader)


def broken_links(page):
    for link in page.links():
        parts = urlsplit(link)
        if not parts.scheme:
            target = page.path.parent / unquote(parts.path) if parts.path else page.path
            if not target.exists() or (
                parts.fragment and parts.fragment not in Page(target).anchors()
            ):
                yield link


@every_page
def test_links_and_anchors_exist(page):
    assert list(broken_links(page)) == []


def is_flag(flag):
    scripts = [
        *ROOT.glob("benchmarks/*.py"),
        *ROOT.glob("tools/*.sh"),
        *ROOT.glob("tests/*/check*"),
    ]
    return (
        flag in ABSENT_FLAGS
        or any(
            flag in parser._option_string_actions for parser in (cli._parser(), *COMMANDS.values())
        )
        or any(re.search(rf"{flag}(?![\w-])", path.read_text()) for path in scripts)
        or re.search(rf"{flag}(?![\w-])", help_of("pip", "install"))
    )


def is_name(name):
    try:
        return any(find_types(name)) or pkgutil.resolve_name(name) is not None
    except (AttributeError, ImportError):
        return False


def unknown_names(page):
    makefile = (ROOT / "Makefile").read_text()
    kinds = {
        r"(?<![\w-])--[a-z][a-z-]*": is_flag,
        r"(?<=^mmext )[a-z][a-z-]*": COMMANDS.__contains__,
        r"(?<=^make )[a-z-]+": lambda target: f"\n{target}:" in makefile,
        r"(?<![\w./-])mmext(?:\.(?!NAME)\w+)+": is_name,
        r"(?<![\w./:-])(?:benchmarks|configs|csrc|mmext|tests)/[a-z\d_./]*(?![\w./<*{-])": (
            lambda path: (ROOT / path).exists()
        ),
    }
    for span in page.code_spans():
        for pattern, exists in kinds.items():
            yield from (name for name in re.findall(pattern, span) if not exists(name))


@every_page
def test_flags_commands_names_and_paths_in_the_text_exist(page):
    assert list(unknown_names(page)) == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    linked = {ROOT / link for link in readme.links()}
    assert [page.path for page in others if page.path not in linked] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_described(command):
    assert f"`mmext {command}" in (ROOT / "docs/reference/commands.md").read_text()
    flags = {a.option_strings[0] for a in COMMANDS[command]._actions if a.option_strings}
    described = {flag for page in PAGES for flag in re.findall(r"--[a-z-]+", page.text)}
    assert flags - described - {"-h", "--local-rank"} == set()


def test_the_drawing_of_the_angles_is_current():
    drawing = runpy.run_path(str(ROOT / "docs/reference/draw_angles.py"))["drawing"]()
    assert (ROOT / "docs/reference/angles.svg").read_text(encoding="utf-8") == drawing


def page_of(text):
    Path("page.md").write_text(text)
    return Page(Path("page.md"))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("```\nmmext demo\n```", "language must be"),
        ("    mmext demo", "language must be"),
        ("```sh\nwget x\n```", "does not know wget"),
        ("```sh\nmmext demo --fast\n```", "mmext refuses"),
        ("```sh\nmmext test my_config.py absent.pth\n```", "ends with status 1"),
        ("```sh\nmmext demo && mmext demo\n```", "a command a line"),
        ("```sh\nmake coffee\n```", "Makefile has no coffee"),
        ("```sh\nmake benchmark ARGS=--fast\n```", "mmext refuses"),
        ("```sh\npip install '.[heavy]'\n```", "no extra heavy"),
        ("```sh\npython benchmarks/absent.py\n```", "no benchmarks/absent.py"),
        ("```sh\npython benchmarks/bandwidth.py --fast\n```", "bandwidth.py refuses"),
        ("<!-- not run: slow -->\n```sh\nmmext train --fast\n```", "mmext refuses"),
        ("<!-- not run: -->\n```python\nassert False, 'it ran'\n```", "it ran"),
        ("<!-- run by tests/conftest.py -->\n```python\n```", "does not read this page"),
        ("```python\nhook = dict(type='OpProfilerHook')\n```", "no registry has"),
        ("```python\nhooks = [dict(type='mmext.OpProfilerHook', every=1)]\n```", "takes no"),
    ],
)
def test_a_wrong_or_unknown_block_fails(block, message, reader):
    with pytest.raises(AssertionError, match=message):
        follow(page_of(block), reader)


def test_wrong_links_and_names_are_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    links = "# It's `a` title\n[a](#its-a-title) [b](#title) [c](page.md) ![d](absent.png)"
    assert list(broken_links(page_of(links))) == ["#title", "absent.png"]
    wrong = ["--fast", "fly", "coffee", "mmext.ops.absent", "mmext.AbsentHook", "tests/absent.py"]
    spans = "`{} --amp` `mmext {}` `make {}` `{}` `{}` `{}` `mmext.S2ANet` `tests/docs/`"
    assert list(unknown_names(page_of(spans.format(*wrong)))) == wrong
