"""The code that runs on a Dask worker.

Each job goes to a child process: runs in one process would share torch's generator, and a crash
of one would stop all.
"""

import shutil
import tempfile
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import distributed
import tomli_w

from netsim.config.dotted import locate_value
from netsim.sweeps.gpus import list_gpus
from netsim.sweeps.messages import Job, JobResult
from netsim.sweeps.pool import WorkerPool
from netsim.sweeps.reuse import is_training_source
from netsim.sweeps.transfer import InputArchive, archive_directory, replace_directory

IDLE_TIMEOUT_S = 120.0  # a killed sweep never calls `close_session`
MAX_KEPT_SOURCES = 16  # finished runs whose training the worker's later jobs may reuse


class WorkerSession:
    """One sweep's state on a Dask worker: its extracted input files and its child processes."""

    def __init__(self) -> None:
        worker = distributed.get_worker()
        self.directory = Path(tempfile.mkdtemp(dir=worker.local_directory))
        list_gpus.cache_clear()  # free memory changes between sweeps
        self.pool = WorkerPool(worker.state.nthreads)
        self.training_sources: list[Path] = []  # the newest first
        self.active_task_count = 0
        self.idle_timer: threading.Timer | None = None

    def keep_training_source(self, run_path: Path) -> None:
        """Move a finished run's checkpoint/ into the session, and delete the oldest if needed."""
        source = Path(tempfile.mkdtemp(dir=self.directory))
        (run_path / "checkpoint").rename(source / "checkpoint")
        self.training_sources.insert(0, source)
        if len(self.training_sources) > MAX_KEPT_SOURCES:
            shutil.rmtree(self.training_sources.pop())

    def close(self) -> None:
        self.pool.close()
        shutil.rmtree(self.directory, ignore_errors=True)


# By sweep, since a process that has imported one sweep's modules must not serve another.
_sessions: dict[str, WorkerSession] = {}
_sessions_lock = threading.Lock()


@contextmanager
def acquire_session(session_id: str) -> Iterator[WorkerSession]:
    with _sessions_lock:
        session = _sessions[session_id] = _sessions.get(session_id) or WorkerSession()
        session.active_task_count += 1
        if session.idle_timer:
            session.idle_timer.cancel()
    try:
        yield session
    finally:
        with _sessions_lock:
            session.active_task_count -= 1
            if not session.active_task_count:
                timer = threading.Timer(IDLE_TIMEOUT_S, close_session, [session_id, False])
                session.idle_timer, timer.daemon = timer, True
                timer.start()


def close_session(session_id: str, force: bool = True) -> None:
    """Close the session in the background. Without `force`, do so only if it is idle."""
    with _sessions_lock:
        if session_id in _sessions and (force or not _sessions[session_id].active_task_count):
            threading.Thread(target=_sessions.pop(session_id).close).start()


def execute_task(
    session_id: str, job: Job, inputs: list[InputArchive], run_archive: bytes | None
) -> tuple[JobResult, bytes | None]:
    """Execute `job`, resuming from `run_archive`. Return its result and its new run archive."""
    with (
        acquire_session(session_id) as session,
        session.pool.acquire_worker(job) as process,
        tempfile.TemporaryDirectory(dir=session.directory) as temporary_directory,
    ):
        run_path = Path(temporary_directory, "run")
        job = job.model_copy(update={"output_directory": run_path}, deep=True)
        with _sessions_lock:
            original_paths = _extract_inputs(job, inputs, session.directory)
            job.reuse_directories = list(session.training_sources)
        if run_archive:
            replace_directory(run_path, run_archive)
        result = process.execute_job(job, lambda round_count: None)
        _restore_paths(run_path / "scenario.toml", original_paths)
        run_archive = archive_directory(run_path)
        if result.status == "finished" and is_training_source(run_path):
            with _sessions_lock:
                session.keep_training_source(run_path)
        return result, run_archive


def _extract_inputs(job: Job, inputs: list[InputArchive], directory: Path) -> dict[str, str]:
    """Point `job` at extracted copies of its input files. Return the replaced values by key."""
    original_paths = {}
    for key, root, digest, contents in inputs:
        if not (local_root := directory / digest).exists():
            replace_directory(local_root, contents)
        container, index = locate_value(job.scenario, key)
        if (value := container[index]).startswith(root):
            original_paths[key] = value
            container[index] = str(local_root / value.removeprefix(root).lstrip("/\\"))
        else:  # "module:name"
            job.import_paths.append(str(local_root))
    return original_paths


def _restore_paths(scenario_path: Path, original_paths: dict[str, str]) -> None:
    """Write the client's paths into scenario.toml, so that it can be run on the client."""
    if scenario_path.exists():
        table = tomllib.loads(scenario_path.read_text(encoding="utf-8"))
        for key, value in original_paths.items():
            container, index = locate_value(table, key)
            container[index] = value
        scenario_path.write_text(tomli_w.dumps(table), encoding="utf-8")
