"""A table of results, and its formats: display strings, CSV and LaTeX."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from netsim.reporting.escaping import escape_formula, escape_latex, replace_control_characters
from netsim.reporting.settings import get_setting_columns

NOT_MEASURED = "–"
MAX_CELL_LENGTH = 600
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Column:
    """A displayed column, and the `fields` of the table's frame that CSV exports for it."""

    header: str
    fields: Sequence[str]
    format_cell: Callable[[Row], str]
    is_numeric: bool = False


@dataclass(frozen=True)
class Table:
    """One row per row of `frame`. `name` is the stem of the exported files' names."""

    name: str
    title: str
    note: str
    frame: pd.DataFrame
    columns: Sequence[Column]
    collapsed: bool = False

    def format_rows(self, max_count: int | None = None) -> list[list[str]]:
        """Return the cells of the first `max_count` rows, rounded for display."""
        records = self.frame.iloc[:max_count].to_dict("records")
        return [[column.format_cell(record) for column in self.columns] for record in records]

    def to_csv(self) -> str:
        """Return the unrounded values under the metrics' column names, after the setting's keys."""
        fields = [field for column in self.columns for field in column.fields]
        fields = list(dict.fromkeys([*get_setting_columns(self.frame), *fields]))
        frame = self.frame[[field for field in fields if field in self.frame]]
        escaped = {
            name: frame[name].map(lambda cell: escape_formula(cell) if type(cell) is str else cell)
            for name in frame.select_dtypes(exclude=["number", "bool"])
        }
        return frame.assign(**escaped).to_csv(index=False, lineterminator="\n")

    def to_latex(self) -> str:
        """Return a `tabular` environment for the booktabs package."""
        header, *rows = (
            " & ".join(escape_latex(replace_control_characters(cell)) for cell in row) + r" \\"
            for row in [[column.header for column in self.columns], *self.format_rows()]
        )
        alignment = "".join("r" if column.is_numeric else "l" for column in self.columns)
        lines = [
            "% " + replace_control_characters(f"{self.title}. {self.note}").rstrip(),
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"),
        ]
        return "\n".join(lines) + "\n"


def create_text_column(header: str, field: str) -> Column:
    """Return a column that shows `field` as it is."""

    def format_cell(row: Row) -> str:
        return NOT_MEASURED if pd.isna(row[field]) else str(row[field])[:MAX_CELL_LENGTH]

    return Column(header, [field], format_cell)


def create_number_column(header: str, field: str, factor: float = 1) -> Column:
    """Return a column that shows `factor` × `field`, ± its interval's half-width if it has one."""

    def format_cell(row: Row) -> str:
        if pd.isna(row[field]):
            return NOT_MEASURED
        mean = factor * row[field]
        half_width = factor * row.get(f"{field}_high", math.nan) - mean
        if not half_width > 1e-9 * abs(mean):  # one seed, or seeds equal up to rounding error
            return format_number(mean)
        # Use the interval's precision, or the rounded mean could lie outside the interval.
        decimals = max(0, 1 - math.floor(math.log10(half_width)))
        return f"{mean:z,.{decimals}f} ± {half_width:,.{decimals}f}".replace("-", "−")

    return Column(header, [field, f"{field}_low", f"{field}_high"], format_cell, is_numeric=True)


def format_number(value: Any, unit: str = "") -> str:
    """Format `value` with four significant digits, or as an integer from 1,000."""
    if pd.isna(value):
        return NOT_MEASURED
    text = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return text.replace("-", "−") + unit
