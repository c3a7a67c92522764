"""The figure, title, labels and legend of one plot, sized from matplotlib's rcParams."""

import io
import textwrap
from collections.abc import Mapping
from typing import Any

from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.textpath import text_to_path
from matplotlib.transforms import offset_copy

from netsim.errors import InputError
from netsim.reporting.escaping import escape_latex, replace_control_characters

Labels = Mapping[str, str] | None
POINTS_PER_INCH = 72
MAX_TEXT_LINES = 6


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi="figure")
        return image.getvalue()


class Canvas:
    """The axes of one plot: the caller's `ax`, or those of a new figure.

    Parameters
    ----------
    ax, labels
        As passed to the plot function.
    height_em : float, optional
        Height of a new figure in multiples of the font size. Default: that of `figure.figsize`.
    panel_count : int
        Number of stacked axes in a new figure.
    """

    def __init__(
        self, ax: Axes | None, labels: Labels, height_em: float | None = None, panel_count: int = 1
    ) -> None:
        if ax is not None and not isinstance(ax, Axes):
            raise InputError(f"ax is of type {type(ax).__name__}; expected one matplotlib Axes")
        if labels is not None and not isinstance(labels, Mapping):
            raise InputError(f"labels is of type {type(labels).__name__}; expected a dict")
        self._labels, self._owns_figure = labels or {}, ax is None
        self._entries: list[tuple[Artist, str]] = []
        if ax is None:
            self.figure: Figure = NotebookFigure(layout="constrained")
            if height_em is not None:
                self.figure.set_figheight(height_em * rcParams["font.size"] / POINTS_PER_INCH)
            grid = self.figure.subplots(panel_count, sharex=True, sharey=True, squeeze=False)
            self.panels: list[Axes] = list(grid.flat)
        else:
            self.figure, self.panels = ax.figure.figure, [ax]  # the root of any subfigure
        self.axes = self.panels[-1]
        width_px = (self.figure if ax is None else ax).bbox.width
        self._width_pt = width_px / self.figure.dpi * POINTS_PER_INCH

    def format_text(
        self, text: str, key: str = "", width: float = 0.9, size: str | float = "medium"
    ) -> str:
        """Return the caller's label for `key` or `text`, or else `text` wrapped and escaped.

        `width` is a fraction of the canvas's width, and `size` the font size.
        """
        for name in (key, text):
            if name in self._labels:
                return self._labels[name]
        lines = _wrap(replace_control_characters(text), width * self._width_pt, size)
        if rcParams["text.usetex"]:
            return "\n".join(map(escape_latex, lines))
        wrapped = "\n".join(lines)
        return wrapped.replace("$", r"\$") if rcParams["text.parse_math"] else wrapped

    def add_entry(self, handle: Artist, text: str, key: str = "") -> None:
        """Add a legend entry. The caller's `labels` may refer to it by `key` or `text`."""
        label = self.format_text(text, key, 0.75, rcParams["legend.fontsize"])
        self._entries.append((handle, label))

    def finish(self, title: str, x_label: str, y_label: str = "") -> Figure:
        """Add the title, the axis labels and the legend. Return the figure."""
        self.axes.set_xlabel(self.format_text(x_label, size=rcParams["axes.labelsize"]))
        if len(self.panels) == 1:
            self.axes.set_ylabel(self.format_text(y_label, size=rcParams["axes.labelsize"]))
        else:
            self.figure.supylabel(self.format_text(y_label), size=rcParams["axes.labelsize"])

        size = rcParams["figure.titlesize" if self._owns_figure else "axes.titlesize"]
        title = self.format_text(title, "title", size=size)
        if not self._owns_figure:
            self.axes.set_title(title)
        elif title:
            line_height_pt = 1.2 * self.figure.suptitle(title).get_fontproperties().get_size()
            self.increase_height(title.count("\n") * line_height_pt / POINTS_PER_INCH)
        if self._entries:
            self._add_legend()
        return self.figure

    def _add_legend(self) -> None:
        """Add the legend below the axes, in as many columns as fit, if there can be room for it."""
        legend = self._create_legend(self.axes)
        if self.figure.get_layout_engine() is None:
            return  # outside the axes, it would be cut off
        legend.set_loc("center")  # measuring it at "best" would search all the data
        column_width_pt = legend.get_window_extent().width / self.figure.dpi * POINTS_PER_INCH
        gap_pt = legend.columnspacing * legend.prop.get_size()
        legend.remove()
        column_count = max(1, int((0.97 * self._width_pt + gap_pt) // (column_width_pt + gap_pt)))
        if self._owns_figure:
            legend = self._create_legend(
                self.figure, loc="outside lower center", ncols=column_count
            )
            self.increase_height(legend.get_window_extent().height / self.figure.dpi)
        else:
            offset_pt = -3.4 * self.axes.xaxis.label.get_fontproperties().get_size()
            below_label = offset_copy(self.axes.transAxes, self.figure, y=offset_pt, units="points")
            anchor = {"bbox_to_anchor": (0.5, 0), "bbox_transform": below_label}
            self._create_legend(self.axes, loc="upper center", ncols=column_count, **anchor)

    def _create_legend(self, parent: Figure | Axes, **options: Any) -> Legend:
        handles, labels = zip(*self._entries, strict=True)
        legend = parent.legend(handles, labels, **options)
        # The report hides an entry together with its series, by their common gid.
        for handle, *artists in zip(handles, legend.legend_handles, legend.texts, strict=True):
            for artist in filter(None, artists):
                artist.set_gid(handle.get_gid())
        return legend

    def increase_height(self, height_in: float) -> None:
        """Make a new figure taller by `height_in` inches. The caller's figure keeps its size."""
        if self._owns_figure:
            self.figure.set_figheight(self.figure.get_figheight() + height_in)


def _wrap(text: str, width_pt: float, size: str | float) -> list[str]:
    """Break `text` into lines of at most `width_pt`. Truncate it after MAX_TEXT_LINES."""
    font = FontProperties(size=size)
    text = text[:600]
    lines, max_length = [text], len(text)
    while text and max_length > 8:
        widest_pt = max(
            text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]
            for line in lines
        )
        if widest_pt <= width_pt:
            break
        max_length = max(8, int(max_length * min(0.95, width_pt / widest_pt)))
        lines = textwrap.wrap(text, max_length, max_lines=MAX_TEXT_LINES, placeholder=" …") or [""]
    return lines
