"""The README and docs/: their blocks work, and what they name exists.

``make docs`` checks the links of docs/.
"""

import re
import runpy
from pathlib import Path

import pytest
from markdown.extensions.toc import slugify

from tests.docs.names import COMMANDS, unknown_names
from tests.docs.pages import PAGES, README, ROOT, Page

every_page = pytest.mark.parametrize("page", PAGES, ids=str)


def follow(page, reader):
    for block in page.blocks():
        print(f"Following {block}")
        reader.follow(block)


@pytest.mark.parametrize("page", [page for page in PAGES if any(page.blocks())], ids=str)
def test_the_blocks_work(page, reader):
    follow(page, reader)


@every_page
def test_flags_commands_names_and_paths_exist(page):
    lines = [line for block in page.blocks() if block.language == "sh" for line in block.lines()]
    assert [name for code in page.code_spans() + lines for name in unknown_names(code)] == []


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    links = dict.fromkeys(re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", README.text))
    for file, anchor in links:
        assert (ROOT / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / file).read_text(), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings]
    assert {*ROOT.glob("docs/*/*.md")} - {ROOT / file for file, _ in links} == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_described(command):
    assert f"`mmext {command}" in (ROOT / "docs/reference/commands.md").read_text()
    flags = {a.option_strings[0] for a in COMMANDS[command]._actions if a.option_strings}
    described = {flag for page in PAGES for flag in re.findall(r"--[a-z0-9-]+", page.text)}
    assert flags - described - {"-h", "--local-rank"} == set()


def test_the_drawing_of_the_angles_is_current():
    drawing = runpy.run_path(str(ROOT / "docs/reference/draw_angles.py"))["drawing"]()
    assert (ROOT / "docs/reference/angles.svg").read_text(encoding="utf-8") == drawing


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("```\nmmext demo\n```", "language must be"),
        ("```sh\nwget x\n```", "cannot follow wget"),
        ("```sh\nmmext test my_config.py absent.pth\n```", "ends with status 1"),
        ("<!-- not run: slow -->\n```sh\nmmext train --fast\n```", "^2$"),
        ("<!-- not run: -->\n```python\nassert False, 'it ran'\n```", "it ran"),
        ("<!-- run by tests/conftest.py -->\n```python\n```", "does not read this page"),
        ("```python\nhook = dict(type='OpProfilerHook')\n```", "no registry has"),
        ("```python\nhooks = [dict(type='mmext.OpProfilerHook', every=1)]\n```", "takes no"),
    ],
)
def test_a_wrong_block_fails(block, message, reader):
    Path("page.md").write_text(block)
    with pytest.raises((AssertionError, SystemExit), match=message):
        follow(Page(Path("page.md")), reader)


def test_wrong_names_are_found():
    wrong = {
        "mmext fly --amp": "fly",
        "make coffee": "coffee",
        "make test SUGAR=1": "SUGAR",
        "pip install '.[lite,heavy]'": "lite,heavy",
        "python benchmarks/bandwidth.py --every 3": "--every",
        "mmext.S2ANet or mmext.ops.absent": "mmext.ops.absent",
        "tools/NAME.py or tests/absent.py": "tests/absent.py",
    }
    assert {code: " ".join(unknown_names(code)) for code in wrong} == wrong
