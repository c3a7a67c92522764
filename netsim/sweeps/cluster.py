"""The Dask executor.

A task carries a run's input files and checkpoint, and returns the run's directory. A long run is
split into time slices, so that a lost worker costs at most one slice.
"""

import asyncio
import hashlib
import itertools
import logging
import math
import secrets
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from netsim.config.dotted import locate_value
from netsim.config.identity import list_input_files
from netsim.config.sweep_file import Run
from netsim.core.plugins import is_library
from netsim.errors import InputError, RunError
from netsim.sweeps.executor import GetRunPath, OnRound, create_job
from netsim.sweeps.messages import JobResult
from netsim.sweeps.transfer import (
    InputArchive,
    archive_directory,
    create_archive,
    replace_directory,
)

try:
    import distributed
except ImportError:
    raise InputError("--scheduler needs Dask: pip install 'netsim[dask]'") from None

from netsim.sweeps.dask_task import close_session, execute_task

logger = logging.getLogger(__name__)

TIME_SLICE_S = 300.0  # wall-clock time between the checkpoints that a run returns
CONNECT_TIMEOUT_S = 10
MAX_PENDING_TASKS = 1000
MAX_INLINE_BYTES = 100_000  # a larger input is sent to the cluster once, not with every task
MAX_TRANSFER_BYTES = 1_000_000_000  # a larger input must be at the same path on the workers


class DaskExecutor:
    """An `Executor` that keeps up to `task_limit` tasks on the Dask scheduler at `address`."""

    def __init__(
        self, address: str, task_limit: int | None, get_run_path: GetRunPath, on_round: OnRound
    ) -> None:
        self._address, self._task_limit = address, task_limit or MAX_PENDING_TASKS
        self._get_run_path, self._on_round = get_run_path, on_round
        self.gpu_bytes = math.inf
        self._session_id = secrets.token_hex(8)
        self._archives: dict[tuple[Path, ...], tuple[str, Any]] = {}  # digest and contents
        if not address.strip():  # Dask would start a local cluster
            raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"--scheduler {address}: cannot connect to a Dask scheduler ({error})"
            ) from None
        distributed.client.logger.addFilter(self._filter_log_record)
        if not self._client.nthreads():
            logger.warning("Waiting for a worker to join %s", address)

    def execute_runs(
        self, runs: Sequence[Run], setup_only: bool = False
    ) -> Iterator[tuple[Run, JobResult]]:
        queued_runs, run_by_future = iter(runs), {}
        completed_futures = distributed.as_completed(loop=self._client.loop)

        def submit_runs(next_runs: Iterable[Run]) -> None:
            for run in next_runs:
                run_by_future[future := self._submit_task(run, setup_only)] = run
                completed_futures.add(future)

        submit_runs(itertools.islice(queued_runs, self._task_limit))
        for future in completed_futures:
            run = run_by_future.pop(future)
            result = self._collect_result(run, future)
            if result.status == "paused":
                self._on_round(run, result.round_count)
                submit_runs([run])
            else:
                submit_runs(itertools.islice(queued_runs, 1))
                yield run, result

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be unreachable, or lack netsim
            if self._client.status == "running":
                self._client.run(close_session, self._session_id, on_error="ignore")
        self._client.close(timeout=CONNECT_TIMEOUT_S)
        distributed.client.logger.removeFilter(self._filter_log_record)

    def _filter_log_record(self, record: logging.LogRecord) -> bool:
        """Drop the traceback of Dask's failed reconnection, which RunError reports in one line."""
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(error, OSError | asyncio.CancelledError)

    @contextmanager
    def _wrap_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except CancelledError, distributed.client.ClosedClientError:
            raise RunError(f"lost the Dask scheduler at {self._address}") from None

    def _submit_task(self, run: Run, setup_only: bool) -> distributed.Future:
        run_path = self._get_run_path(run)
        job = create_job(run, run_path, setup_only, self.gpu_bytes)
        job.time_slice_s = TIME_SLICE_S
        run_archive = None if setup_only else archive_directory(run_path)
        key = f"netsim-{'check' if setup_only else 'run'}-{secrets.token_hex(16)}"
        with warnings.catch_warnings(), self._wrap_connection_errors():
            warnings.filterwarnings("ignore", "Sending large graph")
            inputs = list(self._iter_input_archives(run, job.scenario))
            return self._client.submit(
                execute_task, self._session_id, job, inputs, run_archive, key=key
            )

    def _iter_input_archives(self, run: Run, table: dict[str, Any]) -> Iterator[InputArchive]:
        for key, files in list_input_files(run.setting.build_scenario()).items():
            container, index = locate_value(table, key)
            value = container[index]
            if not files or (not Path(value).is_absolute() and _is_installed(value, files[0])):
                continue
            root = (Path(value) if Path(value).is_dir() else files[0]).parent
            if tuple(files) not in self._archives:
                if sum(file.stat().st_size for file in files) > MAX_TRANSFER_BYTES:
                    continue
                contents: Any = create_archive(root, files)
                digest = hashlib.sha256(contents).hexdigest()[:32]
                if len(contents) > MAX_INLINE_BYTES:  # unlike scattered data, it outlives a worker
                    contents = self._client.submit(bytes, contents, key=f"netsim-input-{digest}")
                self._archives[tuple(files)] = digest, contents
            yield InputArchive(key, str(root), *self._archives[tuple(files)])

    def _collect_result(self, run: Run, future: distributed.Future) -> JobResult:
        try:
            with self._wrap_connection_errors():
                result, run_archive = future.result()
        except RunError:
            raise
        except Exception as error:  # such as KilledWorker, after Dask's own retries
            cause = f"on the cluster: {type(error).__name__}: {error}"
            return JobResult(status="failed", error=cause)
        finally:
            future.release()
        if run_archive:
            replace_directory(self._get_run_path(run), run_archive)
        return result


def _is_installed(plugin: str, file: Path) -> bool:
    """Whether the "module:name" `plugin` is in a package, which the workers must have installed."""
    is_in_package = "." in plugin.rpartition(":")[0] or file.name == "__init__.py"
    return is_in_package or is_library(file)
