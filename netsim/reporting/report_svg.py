"""Encode figures and files for the report's HTML."""

import base64
import io
import re
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class SvgFigure:
    """A figure as a data URI and, if the page's CSS must reach its series, as inline markup."""

    title: str
    uri: str
    markup: str | None


def create_data_uri(text: str, media_type: str) -> str:
    """Return `text` as a data URI. Unpaired surrogates, as in some paths, become "?"."""
    return f"data:{media_type};base64,{base64.b64encode(text.encode(errors='replace')).decode()}"


def render_svg(figure: Figure, *, inline: bool) -> SvgFigure:
    """Render `figure`. In inline markup, the gid of a series becomes its class."""
    title = figure.get_suptitle().replace("\n", " ").replace(r"\$", "$")
    buffer = io.BytesIO()
    # The salt makes the ids reproducible, and distinct between the figures of a page.
    with matplotlib.rc_context({"svg.hashsalt": title}):
        figure.savefig(buffer, format="svg", metadata=_NO_METADATA)
    svg = buffer.getvalue().decode()
    markup = None
    if inline:  # matplotlib escapes "<" in text, so these patterns match only its own tags
        markup = re.sub(r'<g id="(series-\d+)"', r'<g class="series \1"', svg[svg.index("<svg") :])
        markup = re.sub(r'<g id="[^"]*"', "<g", markup)
    return SvgFigure(title, create_data_uri(svg, "image/svg+xml"), markup)
