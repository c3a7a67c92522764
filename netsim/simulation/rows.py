"""Finished rounds' rows, which are converted to Arrow only when they are needed."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from netsim.storage.schemas import TABLES, build_batch

if TYPE_CHECKING:
    import pandas as pd

type Columns = dict[str, Any]  # lists, arrays and Labels, by column name

# Conversion costs as much for one short round as for many, and copies a long one to join it.
BATCH_ROWS = 4096


class Labels(NamedTuple):
    """A column of strings, as indices into `names`."""

    names: Sequence[str]
    indices: np.ndarray


class RoundResult:
    """One round's rows of each table.

    Attributes
    ----------
    rounds, devices, blocks, designs, events : pandas.DataFrame
        Built on first use.
    totals : dict
        The row of `rounds` by column, with None for null. It is faster to read than a DataFrame.
    """

    def __init__(self, tables: dict[str, Columns]) -> None:
        self._tables = tables

    @cached_property
    def totals(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self._tables["rounds"].items()}

    @cached_property
    def rounds(self) -> pd.DataFrame:
        return self._build_frame("rounds")

    @cached_property
    def devices(self) -> pd.DataFrame:
        return self._build_frame("devices")

    @cached_property
    def blocks(self) -> pd.DataFrame:
        return self._build_frame("blocks")

    @cached_property
    def designs(self) -> pd.DataFrame:
        return self._build_frame("designs")

    @cached_property
    def events(self) -> pd.DataFrame:
        return self._build_frame("events")

    def _build_frame(self, name: str) -> pd.DataFrame:
        columns = self._tables.get(name) or {column: [] for column in TABLES[name]}
        return _join_rounds(name, [columns]).to_pandas()


class RowBuffer:
    """Collects rounds, and converts several short ones at a time."""

    def __init__(self) -> None:
        self._rounds: list[dict[str, Columns]] = []
        self._row_count = 0

    @property
    def is_full(self) -> bool:
        return self._row_count >= BATCH_ROWS

    def append(self, result: RoundResult) -> None:
        self._rounds.append(result._tables)
        self._row_count += sum(len(columns["round"]) for columns in result._tables.values())

    def drain(self) -> dict[str, pa.RecordBatch]:
        """Return the collected rows by table, and forget them."""
        rounds, self._rounds, self._row_count = self._rounds, [], 0
        parts = {name: [tables[name] for tables in rounds if name in tables] for name in TABLES}
        return {name: _join_rounds(name, columns) for name, columns in parts.items() if columns}


def _join_rounds(table: str, rounds: list[Columns]) -> pa.RecordBatch:
    return build_batch(
        table, {name: _join([columns[name] for columns in rounds]) for name in rounds[0]}
    )


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], Labels):
        return pa.array(parts[0].names).take(_join([part.indices for part in parts]))
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else list(chain(*parts))
