"""Read any mix of runs and sweeps as one set of runs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from netsim.config.dotted import get_config_value
from netsim.errors import InputError
from netsim.reporting import settings
from netsim.storage.reader import Trace
from netsim.storage.schemas import TABLES

TraceLike = Trace | str | os.PathLike[str]
CHUNK_ROWS = 250_000


class Comparison:
    """The runs of several traces, grouped into settings.

    Attributes
    ----------
    traces : list of Trace
        The distinct sources.
    names : list of str
        A distinct name for each of `traces`.
    runs : DataFrame
        One row per run. Its index is the `id` of the frames that the methods return.
    setting_columns : list of str
        The columns of `runs` that identify a setting.
    """

    def __init__(self, sources: Iterable[TraceLike]) -> None:
        traces = map(_open_trace, sources)
        self.traces = list({trace.path.resolve(): trace for trace in traces}.values())
        if not self.traces:
            raise InputError("source is empty; expected at least one run or sweep")
        self.names = _create_distinct_names(self.traces)
        is_only_source = len(self.traces) == 1
        parts, standalone = [], {}
        for index, (trace, name) in enumerate(zip(self.traces, self.names, strict=True)):
            if trace.is_sweep:
                rows = settings.build_sweep_rows(trace, name, is_only_source=is_only_source)
                parts.append(rows.assign(source=index))
            else:
                standalone[index] = trace
        if standalone:
            parts.append(
                settings.build_standalone_rows(standalone, self.names, label_by_keys=not parts)
            )
        self.runs = pd.concat(parts, ignore_index=True).rename_axis("id")
        if len(parts) > 1:
            self._add_unswept_keys()
        self.setting_columns = settings.get_setting_columns(self.runs)

    @cached_property
    def settings(self) -> list[str]:
        """The settings' labels, in order of appearance."""
        return list(self.runs["setting"].unique())

    @cached_property
    def display_names(self) -> dict[str, str]:
        """The readable name of each setting, by label."""
        return dict(zip(self.runs["setting"], self.runs["display_name"], strict=True))

    @property
    def started_runs(self) -> pd.DataFrame:
        """The rows of `runs` that have at least one round."""
        return self.runs[self.runs.index.isin(self.rounds.index)]

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """The `rounds` rows of all runs, indexed by id, with cumulative energies in joules."""
        columns = list(TABLES["rounds"])
        parts = [
            self._add_run_ids(
                index, trace.table("rounds", ["run", *columns]) if trace.is_sweep else trace.rounds
            )
            for index, trace in enumerate(self.traces)
        ]
        rounds = pd.concat(parts).sort_values(["id", "round"]).set_index("id")[columns]
        total_j = rounds[["energy_j", "server_j", "backhaul_j"]].sum(axis=1)
        return rounds.assign(
            cumulative_energy_j=rounds["energy_j"].groupby("id").cumsum(),
            cumulative_total_j=total_j.groupby("id").cumsum(),
        )

    def add_labels(self, values: pd.DataFrame, *extra_columns: str) -> pd.DataFrame:
        """Prepend the run, setting and seed columns to `values`, which is indexed by id."""
        labels = self.runs.loc[values.index, ["run", *self.setting_columns, "seed", *extra_columns]]
        return pd.concat([labels.reset_index(drop=True), values.reset_index(drop=True)], axis=1)

    def get_trace(self, run_id: int) -> Trace:
        """Return the trace of one run. For a sweep's run, open its subdirectory."""
        row = self.runs.loc[run_id]
        source = self.traces[row["source"]]
        return Trace(source.path / row["path"]) if source.is_sweep else source

    def scan_table(
        self, table: str, columns: Mapping[str, ds.Expression], where: ds.Expression | None = None
    ) -> Iterator[pd.DataFrame]:
        """Yield `columns` and `id` in chunks, since a sweep's table may not fit in memory."""
        for index, trace in enumerate(self.traces):
            # While a run is in progress, the other tables can be ahead of `rounds`.
            complete = ds.scalar(True) if trace.is_sweep else ds.field("round") <= len(trace.rounds)
            try:
                batches = trace.get_dataset(table).to_batches(
                    columns=({"run": ds.field("run")} if trace.is_sweep else {}) | dict(columns),
                    filter=complete if where is None else complete & where,
                )
                for chunk in _concatenate_batches(batches):
                    yield self._add_run_ids(index, chunk.to_pandas())
            except (OSError, pa.ArrowException) as error:
                raise InputError(f"cannot read table {table} of {trace.path}: {error}") from None

    def _add_unswept_keys(self) -> None:
        """Fill in the keys that a sweep holds constant and in which the other sources differ."""
        cases = []
        for (source, _), rows in self.runs.groupby(["source", "case"], dropna=False):
            trace, finished = self.traces[source], rows.index[rows["status"] == "finished"]
            if len(finished) or not trace.is_sweep:
                run = self.get_trace(finished[0]) if trace.is_sweep else trace
                swept_keys = list(trace.runs) if trace.is_sweep else []
                cases.append((rows.index, settings.get_setting_config(run), swept_keys))
        differing_keys = settings.find_differing_keys([config for _, config, _ in cases])
        for key in dict.fromkeys([*(name for name in self.runs if "." in name), *differing_keys]):
            values = self.runs.get(key, pd.Series(None, self.runs.index, object)).astype(object)
            for run_ids, config, swept_keys in cases:
                if key not in swept_keys:
                    values[run_ids] = get_config_value(config, key)
            self.runs = self.runs.assign(**{key: values.infer_objects()})

    def _add_run_ids(self, source: int, rows: pd.DataFrame) -> pd.DataFrame:
        source_runs = self.runs[self.runs["source"] == source]
        if not self.traces[source].is_sweep:
            return rows.assign(id=source_runs.index[0])
        return rows.merge(source_runs[["run"]].reset_index(), on="run").drop(columns="run")


Source = Comparison | TraceLike | Iterable[TraceLike]


def load_comparison(source: Source) -> Comparison:
    """Open a run, a sweep or a list of them. Raise InputError for any other `source`."""
    if isinstance(source, Comparison):
        return source
    if isinstance(source, str | pd.DataFrame) or not isinstance(source, Iterable):
        return Comparison([source])
    return Comparison(source)


def _open_trace(source: TraceLike) -> Trace:
    if not isinstance(source, Trace | str | os.PathLike):
        type_name = type(source).__name__
        raise InputError(f"expected a Trace, a directory or a list of them, got {type_name}")
    return source if isinstance(source, Trace) else Trace(source)


def _concatenate_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    pending, row_count = [], 0
    for batch in batches:
        pending.append(batch)
        if (row_count := row_count + len(batch)) >= CHUNK_ROWS:
            yield pa.Table.from_batches(pending)
            pending, row_count = [], 0
    if row_count:
        yield pa.Table.from_batches(pending)


def _create_distinct_names(traces: list[Trace]) -> list[str]:
    """Return the shortest path suffixes that are distinct."""
    paths = [trace.path for trace in traces]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            break
    return names
