"""Fills the HTML templates. Whatever a user wrote stays text."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from typing import Any

import jinja2
import markupsafe
import numpy as np
from PIL import Image

from tfrobust.faults import printable


def render(template: str, context: Mapping[str, Any], package: str | None = None) -> str:
    """Returns the page made from a file in the `templates/` of `package`, or of this one."""
    packages = filter(None, (package, __package__))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(list(map(jinja2.PackageLoader, packages))),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template(template).render(context)


def data_uri(picture: np.ndarray) -> str:
    """Returns a picture as JPEG text for the `src` of an `img`."""
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _as_text(value: object) -> object:
    """Spells out control characters, and the bytes of a file name that are not UTF-8."""
    if isinstance(value, str) and not isinstance(value, markupsafe.Markup):
        return value if value.isprintable() else "\n".join(map(printable, value.split("\n")))
    return value
