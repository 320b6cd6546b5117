"""The manual's shell commands: run where a test can, and otherwise checked."""

import argparse
import functools
import glob
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from mmext.cli import main as cli
from mmext.compat.patching import environment, replaced
from tests.docs.pages import ROOT

# These take minutes, and their own tests run them on less.
_SLOW = ("benchmark", "demo", "selfcheck")


def commands(code):
    """The words of each command. A quoted word may span lines."""
    lines = iter(code.replace("\\\n", " ").splitlines())
    for line in lines:
        while _is_open(line):
            more = next(lines, None)
            assert more is not None, f"a quote is not closed in {line!r}"
            line += "\n" + more
        if words := shlex.split(line, comments=True):
            assert not {"|", "&&", "||", ";", ">", "<", "&"} & {*words}, "write a command a line"
            yield words


def _is_open(line):
    try:
        shlex.split(line, comments=True)
    except ValueError:
        return True
    return False


def obey(words, *, run=True):
    """Run a command in this process. Without ``run``, or if it cannot run here, check it."""
    variables = {}
    while re.match(r"[A-Z_]+=", words[0]):
        name, variables[name] = words[0].split("=", 1)
        words = words[1:]
    program, *rest = words
    name = Path(program).name
    assert name in _PROGRAMS or name.endswith(".sh"), f"tests/docs/shell.py does not know {program}"
    if run:
        rest = [path for word in rest for path in _expand(word)]
    extra = [os.path.abspath(p) for p in variables.get("PYTHONPATH", "").split(":") if p]
    with environment(**variables), replaced(sys, "path", [*extra, *sys.path]):
        if name.endswith(".sh"):
            _launch_script(program, rest)
        else:
            _PROGRAMS[name](rest, run)


def _expand(word):
    word = re.sub(r"\$\(cat (\S+)\)", lambda match: Path(match[1]).read_text().strip(), word)
    return (sorted(glob.glob(word)) if "*" in word else None) or [word]


def _mmext(words, run):
    try:
        args = cli._parser().parse_args(words)
    except SystemExit as end:
        if end.code:
            raise AssertionError(f"mmext refuses {words}") from None
        return
    on_gpu = str(getattr(args, "device", "")).startswith("cuda")
    if run and args.command not in _SLOW and not on_gpu:
        status = cli.main(words)
        assert status == 0, f"mmext {shlex.join(words)} ends with status {status}"
    else:
        _require_files(words)


def _require_files(words):
    for word in words:
        if re.match(r"(benchmarks|configs|tests|tools)/", word):
            assert (ROOT / word).exists(), f"there is no {word}"


def _python(words, run):
    _require_files(words)
    match words:
        case ["-m", "mmext.apis.cli", *rest]:
            _mmext(rest, run)
        case ["-m", "pip", *rest]:
            _pip(rest, run)
        case ["-m", "pytest" | "venv" as module, *rest]:
            _require_flags(rest, module)
        case ["-c", code]:
            compiled = compile(code, "-c", "exec")
            if run:
                exec(compiled, {})
        case [script, *rest] if script.startswith("tools/"):
            _mmext([Path(script).stem.replace("_", "-"), *rest], run)
        case [script, *rest] if script.startswith(("benchmarks/", "tests/")):
            _parse_as(ROOT / script, rest)
        case [script, *rest] if Path(script).is_file():
            if run:
                with replaced(sys, "argv", words):
                    runpy.run_path(script, run_name="__main__")
        case _:
            pytest.fail(f"tests/docs/shell.py does not know python {words}")


class _Parsed(BaseException):
    """Ends a script once it has accepted its arguments."""


def _parse_as(script, words):
    if "parse_args(" not in script.read_text():
        assert not words, f"{script.name} takes no arguments"
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        parse(parser, *args)
        raise _Parsed

    with ExitStack() as stack:
        stack.enter_context(replaced(argparse.ArgumentParser, "parse_args", parse_and_stop))
        stack.enter_context(replaced(sys, "argv", [str(script), *words]))
        stack.enter_context(replaced(sys, "path", [str(script.parent), *sys.path]))
        stack.enter_context(pytest.raises(_Parsed))
        try:
            if script.parent.name == "benchmarks":
                runpy.run_path(str(script), run_name="__main__")
            else:
                module = ".".join(script.relative_to(ROOT).with_suffix("").parts)
                runpy.run_module(module, run_name="__main__")
        except SystemExit:
            raise AssertionError(f"{script.name} refuses {words}") from None


def _make(words, run):
    makefile = (ROOT / "Makefile").read_text()
    for word in words:
        name, is_variable, value = word.partition("=")
        pattern = rf"\$\({name}\)" if is_variable else rf"^{re.escape(name)}:"
        assert re.search(pattern, makefile, re.MULTILINE), f"the Makefile has no {name}"
        if name == "ARGS" and "benchmark" in words:
            _mmext(["benchmark", *shlex.split(value)], run=False)
        if name == "FAMILIES":
            _parse_as(ROOT / "tests/ecosystem/check.py", shlex.split(value))


def _pip(words, run):
    action, *rest = words
    _require_flags(rest, "pip", action)
    extras = (
        (ROOT / "pyproject.toml").read_text().split("optional-dependencies]")[1].split("\n[")[0]
    )
    for word in rest:
        if ours := re.match(r"(?:\.|.*mmext[^\[]*)\[(.*?)\]", word):
            for extra in ours[1].split(","):
                assert f"\n{extra.strip()} = " in extras, f"mmext has no extra {extra}"
        elif re.match(r"\w[^/]*$", word):
            Requirement(word)


def _require_flags(words, *module):
    for word in words:
        if word.startswith("-"):
            flag = re.escape(word.partition("=")[0])
            assert re.search(rf"\s{flag}\b(?!-)", help_of(*module)), f"{module[0]} has no {word}"


@functools.cache
def help_of(*module):
    return subprocess.check_output([sys.executable, "-m", *module, "--help"], text=True, cwd="/")


def _torchrun(words, run):
    from torch.distributed.run import parse_args

    args = parse_args(words)
    _python([*["-m"] * args.module, args.training_script, *args.training_script_args], run=False)


def _launch_script(script, words):
    """``dist_train.sh CONFIG N ...`` or ``dist_test.sh CONFIG CHECKPOINT N ...``."""
    assert os.access(ROOT / script, os.X_OK), f"{script} is missing, or cannot be executed"
    command = Path(script).stem.removeprefix("dist_")
    place = {"train": 1, "test": 2}[command]
    assert words[place].isdigit(), f"{script} needs the number of processes"
    _mmext([command, *words[:place], *words[place + 1 :]], run=False)


_PROGRAMS = {"make": _make, "mmext": _mmext, "pip": _pip, "python": _python, "torchrun": _torchrun}
