"""A self-contained page: the templates, the style, and the script that sorts tables."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from mmext import __version__

from . import cells


def render_document(package: str, template: str, **values: Any) -> str:
    """Fill one of a package's ``templates``, which may use those here. All text is escaped."""
    loaders = [jinja2.PackageLoader(owner) for owner in (package, __package__)]
    shared = files(__package__) / "templates"
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=cells.figure, layer_name=cells.layer_name)
    script = (shared / "sort.js").read_text(encoding="utf-8")
    return environment.get_template(template).render(
        version=__version__,
        style=Markup((shared / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )
