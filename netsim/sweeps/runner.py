"""Plan a sweep, and execute the runs that its output directory lacks."""

import json
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netsim.config.sweep_file import Run, Study, load_study
from netsim.core.host import count_cores
from netsim.errors import InputError, RunError
from netsim.sweeps.executor import Executor, OnRound
from netsim.sweeps.gpus import list_gpus
from netsim.sweeps.migration import is_format_1_sweep
from netsim.sweeps.pool import LocalExecutor
from netsim.sweeps.preflight import select_preflight_runs
from netsim.sweeps.progress import SweepProgress

if TYPE_CHECKING:
    from netsim.storage.reader import Trace
    from netsim.sweeps.directory import SweepDirectory

logger = logging.getLogger(__name__)

MAX_JOBS = 1024
MAX_LISTED_FAILURES = 10
SINGLE_THREADED_MODELS = ("convnet", "mlp")
RUNS_TABLE_TIME_FRACTION = 0.05  # the limit on the time spent rewriting runs.parquet


def sweep(
    study: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> "Trace":  # noqa: UP037 (imported late, and inspect.signature evaluates a bare name)
    """Execute the runs of a study file that `out` does not hold yet.

    A run that fails gives a RuntimeWarning, and a row of `Trace.runs` with its `error`. The other
    runs continue, and the next call retries it.

    Parameters
    ----------
    study
        The path of the study's TOML file.
    out
        The output directory. Default: runs/ and the study file's name.
    jobs
        The number of concurrent runs. Default: as many as the cores or the cluster allow.
    scheduler
        The address of a Dask scheduler. Default: run on this machine.
    overrides
        Replaces `seeds`, or a dotted key's value or list of values, in every case.
    progress
        Whether to show progress bars on stderr.

    Returns
    -------
    Trace
        The joined tables of all finished runs.

    Raises
    ------
    InputError
        For bad input, before any run starts.
    RunError
        If the directory cannot be written, or the Dask scheduler is lost.
    """
    trace, failure_message, _ = execute_sweep(study, out, jobs, scheduler, overrides, progress)
    if failure_message:
        warnings.warn(failure_message, RuntimeWarning, stacklevel=2)
    return trace


def execute_sweep(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None,
    jobs: int | None,
    scheduler: str | None,
    overrides: Mapping[str, Any] | None,
    show_progress: bool,
    on_start: Callable[[], None] = lambda: None,
) -> tuple[Trace, str, int]:
    """Implement `sweep`. Return the trace, a message on failed runs, and the reused round count.

    `on_start` is called once the output directory holds a sweep that can be resumed.
    """
    list_gpus.cache_clear()  # free memory changes between sweeps
    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise InputError(f"--jobs must be from 1 to {MAX_JOBS}, not {jobs!r}")
    path = _get_default_path(source) if out is None else Path(out).expanduser()
    progress, is_format_1 = SweepProgress(show_progress), is_format_1_sweep(path)
    study = _plan_study(source, overrides, is_format_1, progress)

    # Imported after planning, so that an invalid study is rejected without loading pyarrow.
    from netsim.storage.reader import Trace
    from netsim.sweeps.directory import SweepDirectory

    directory = SweepDirectory(path, study, is_format_1)
    if is_format_1:
        logger.warning(
            "netsim 0.1.0 began the sweep in %s. It keeps that version's defaults, and the stored "
            "rounds of %d of its %d runs. New rounds use the corrected model (see CHANGELOG.md), "
            "and `netsim_version` in runs.parquet distinguishes them. For results of one version, "
            "choose another --out.",
            path,
            len(directory.format_1_ids),
            len(directory.distinct_runs),
        )
    try:
        with directory.lock(), ExitStack() as stack:
            if missing_runs := directory.list_missing_runs():
                if scheduler is None:
                    jobs = min(jobs or _compute_default_jobs(study), len(missing_runs))
                executor = _create_executor(jobs, scheduler, directory, progress.update_run)
                stack.callback(executor.close)
                _run_preflight(study, executor, missing_runs, progress)
            directory.synchronize_tables()
            on_start()
            if missing_runs:
                _execute_runs(directory, executor, missing_runs, progress)
    except OSError as error:
        raise RunError(f"cannot continue the sweep in {path}: {error}") from error
    trace = Trace(path)
    return trace, _format_failures(study, trace), directory.count_reused_rounds()


def _get_default_path(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    return Path("runs") / (path.stem if path.is_file() else path.name)  # ".toml" may be omitted


def _plan_study(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    is_format_1: bool,
    progress: SweepProgress,
) -> Study:
    defaults = None
    if is_format_1:
        from netsim.storage.migrations import FORMAT_1_DEFAULTS

        defaults = FORMAT_1_DEFAULTS
    with progress.start_stage(desc="planning", unit="setting", leave=False) as bar:

        def update_bar(count: int, total: int) -> None:
            bar.total = total
            bar.update(count - bar.n)

        return load_study(source, overrides, update_bar, defaults=defaults)


def _compute_default_jobs(study: Study) -> int:
    """Return the core count divided by the largest thread count of any run."""
    core_count, max_thread_count = count_cores(), 1
    for setting in study.settings:
        table = json.loads(setting.scenario_json)  # far cheaper than validating it again
        thread_count = table["training"]["threads"] if table["training"]["enabled"] else 1
        if thread_count == "auto":
            may_use_gpu = table["training"]["device"] != "cpu"
            is_small = table["model"]["name"] in SINGLE_THREADED_MODELS
            thread_count = 1 if is_small or (may_use_gpu and list_gpus()) else core_count
        max_thread_count = max(max_thread_count, thread_count)
    return max(core_count // max_thread_count, 1)


def _create_executor(
    jobs: int | None, scheduler: str | None, directory: SweepDirectory, on_round: OnRound
) -> Executor:
    if scheduler is None:
        sources = directory.index_training_sources()
        return LocalExecutor(jobs or 1, directory.get_run_path, on_round, sources)
    from netsim.sweeps.cluster import DaskExecutor

    return DaskExecutor(scheduler, jobs, directory.get_run_path, on_round)


def _run_preflight(
    study: Study, executor: Executor, missing_runs: list[Run], progress: SweepProgress
) -> None:
    """Set up the preflight runs, and raise InputError for a bad data file, plug-in or size."""
    runs, gpu_bytes = select_preflight_runs(missing_runs), 0.0
    with progress.start_stage(total=len(runs), desc="checking", unit="setting", leave=False):
        for run, result in executor.execute_runs(runs, setup_only=True):
            if result.status == "rejected":
                context = f" (with {run.setting.label})" if run.setting.label else ""
                raise InputError(f"{study.path}: {result.error}{context}")
            gpu_bytes = max(gpu_bytes, math.inf if result.error else result.gpu_bytes)
            progress.finish_run(run)
    executor.gpu_bytes = gpu_bytes


def _execute_runs(
    directory: SweepDirectory, executor: Executor, runs: list[Run], progress: SweepProgress
) -> None:
    total, next_write_time = len(directory.distinct_runs), 0.0
    try:
        with progress.start_stage(total=total, initial=total - len(runs), unit="run"):
            for run, result in executor.execute_runs(runs):
                if error := directory.record_result(run, result.error):
                    logger.info("failed: %s: %s", run.label, error.splitlines()[0])
                progress.finish_run(run)
                if (now := time.monotonic()) >= next_write_time:
                    directory.write_runs_table()
                    next_write_time = now + (time.monotonic() - now) / RUNS_TABLE_TIME_FRACTION
    finally:
        directory.write_runs_table()


def _format_failures(study: Study, trace: Trace) -> str:
    errors = trace.runs.error[trace.runs.status == "failed"]
    if errors.empty:
        return ""
    lines = [f"{len(errors)} of {len(study.runs)} runs failed, and are left out of the tables:"]
    for row, error in errors.head(MAX_LISTED_FAILURES).items():
        lines.append(f"  {study.runs[row].label}: {error.splitlines()[0]}")
    if (unlisted_count := len(errors) - MAX_LISTED_FAILURES) > 0:
        lines.append(f"  and {unlisted_count} more: see `error` in runs.parquet")
    return "\n".join(lines)
