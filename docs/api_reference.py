"""What MkDocs needs for the API reference. It reads the source, and imports nothing of mmext's."""

import json
import logging
import re
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]


class SphinxStyle(griffe.Extension):
    """Rewrites the Sphinx markup of MMCV-style docstrings for Markdown."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            text = re.sub(r":(?:attr|class|data|exc|func|meth|mod):`~?", "`", obj.docstring.value)
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)


class ShadowedModules(griffe.Extension):
    """Lets ``mmext.ops.nms`` mean the function, as in Python, and not the module that holds it."""

    def on_package(self, *, pkg, **kwargs):
        for package in pkg.modules.values():
            public = {name: package[name] for name in package.exports or ()}
            # All are resolved first, since the modules cannot be reached by name afterwards.
            targets = {
                name: member[name] if member.is_module else member.final_target
                for name, member in public.items()
                if member.is_alias or member.is_module
            }
            for name, target in targets.items():
                package.members[name] = griffe.Alias(name, target, parent=package)


def public_names():
    """Each package's ``__all__``, and all that a release has had."""
    for package in griffe.load("mmext", search_paths=[ROOT]).modules.values():
        yield from (f"{package.path}.{name}" for name in package.exports or ())
    for file in ROOT.glob("tests/data/released/*/api.json"):
        yield from (name for name in json.loads(file.read_text())["names"] if ":" not in name)


def on_post_build(config):
    """Warn of each public name that no page describes, which fails a strict build."""
    described = config.plugins["mkdocstrings"].handlers.inventory
    for name in sorted({*public_names()} - {*described}):
        logging.getLogger("mkdocs").warning("docs/reference/api lacks %s", name)
