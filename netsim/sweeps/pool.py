"""The local executor: worker processes that are new interpreters, connected by pipes.

A sweep needs workers that do not import the caller's script, that stop in the middle of a run
when the sweep is killed, and whose crash fails only their own run. multiprocessing, and the pools
built on it, import the script. loky does not, but one crash fails all of its pending jobs.
"""

import logging
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from netsim.config.sweep_file import Run
from netsim.core.host import PROCESS_COUNT_VARIABLE
from netsim.errors import RunError
from netsim.sweeps.executor import GetRunPath, OnRound, create_job
from netsim.sweeps.gpus import VISIBLE_DEVICES_VARIABLE, Gpu, list_gpus, select_gpu
from netsim.sweeps.messages import (
    Job,
    JobResult,
    LogMessage,
    ProgressMessage,
    decode_worker_message,
    encode_message,
)

if TYPE_CHECKING:
    from netsim.sweeps.reuse import SourceIndex

logger = logging.getLogger(__name__)

EXIT_TIMEOUT_S = 3.0


class WorkerProcess:
    """The handle of one process, which starts at the first job and restarts after a crash."""

    def __init__(self, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self._environment = dict(os.environ)
        if gpu:
            self._environment[VISIBLE_DEVICES_VARIABLE] = gpu.visible_id
        self._process: subprocess.Popen[str] | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def execute_job(self, job: Job, on_round: Callable[[int], None]) -> JobResult:
        """Send `job`, and block until its result arrives or the process exits."""
        with self._lock:
            if self._is_closed:
                return JobResult(status="failed", error="the sweep was stopped")
            if self._process is None or self._process.poll() is not None:
                self._close_pipes()
                self._process = _start_process(self._environment)
            process = self._process
            assert process.stdin and process.stdout
            with suppress(OSError):  # if the process has just exited, the read below reports it
                print(encode_message(job), file=process.stdin, flush=True)
        while (line := process.stdout.readline()).endswith("\n"):
            match decode_worker_message(line):
                case JobResult() as result:
                    return result
                case LogMessage(level=level, text=text):
                    logger.log(level, "%s", text)
                case ProgressMessage(round_count=round_count):
                    on_round(round_count)
        return JobResult(status="failed", error=_describe_exit(process.wait()))

    def close_stdin(self) -> None:
        """Request that the process exits. Thread-safe."""
        with self._lock, suppress(OSError):
            self._is_closed = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def close(self) -> None:
        """Wait up to EXIT_TIMEOUT_S for the process to exit, and then kill it."""
        self.close_stdin()
        if self._process:
            try:
                self._process.wait(EXIT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
        self._close_pipes()

    def _close_pipes(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                pass


def _start_process(environment: dict[str, str]) -> subprocess.Popen[str]:
    # The worker must find netsim and "module:name" plug-ins wherever this process does.
    python_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "netsim.sweeps.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # The sweep's jobs already occupy the cores.
        env={PROCESS_COUNT_VARIABLE: "1", **environment, "PYTHONPATH": python_path},
        start_new_session=True,  # Ctrl-C reaches only the sweep, which then stops its workers
    )


def _describe_exit(return_code: int) -> str:
    if return_code >= 0:
        return f"its worker process exited with status {return_code}"
    hint = ", as when memory runs out: try fewer --jobs" if -return_code == signal.SIGKILL else ""
    return f"its worker process was killed by signal {-return_code}{hint}"


class WorkerPool:
    """Up to `max_size` worker processes, which start on demand and are reused. Thread-safe.

    A worker for jobs that may use a GPU is restricted to one, and starts only if a GPU has memory
    for it. Otherwise the job waits for an idle worker.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._workers: list[WorkerProcess] = []
        self._idle_workers: list[WorkerProcess] = []
        self._condition = threading.Condition()
        self._is_closed = False

    @contextmanager
    def acquire_worker(self, job: Job) -> Iterator[WorkerProcess]:
        """Block until a worker can execute `job`."""
        with self._condition:
            while (worker := self._take_worker(job)) is None:
                self._condition.wait()
        try:
            yield worker
        finally:
            with self._condition:
                self._idle_workers.append(worker)
                self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for worker in self._workers:
            worker.close_stdin()
        for worker in self._workers:
            worker.close()

    @cached_property
    def _gpus(self) -> list[Gpu]:
        return list_gpus()

    def _take_worker(self, job: Job) -> WorkerProcess | None:
        if self._is_closed:
            raise RunError("the sweep was stopped")
        needs_gpu = job.may_use_gpu and bool(self._gpus)
        for worker in self._idle_workers:
            if worker.gpu or not needs_gpu:
                self._idle_workers.remove(worker)
                return worker
        gpu = None
        if needs_gpu:
            gpu = select_gpu(self._gpus, [worker.gpu for worker in self._workers], job.gpu_bytes)
            if gpu is None:
                return None
        if len(self._workers) == self._max_size:
            if not self._idle_workers:
                return None
            self._workers.remove(replaced := self._idle_workers.pop())  # it has no GPU
            replaced.close()
        self._workers.append(WorkerProcess(gpu))
        return self._workers[-1]


class LocalExecutor:
    """An `Executor` with up to `worker_count` processes on this machine."""

    def __init__(
        self, worker_count: int, get_run_path: GetRunPath, on_round: OnRound, sources: SourceIndex
    ) -> None:
        self.gpu_bytes = math.inf
        self._worker_count, self._sources = worker_count, sources
        self._get_run_path, self._on_round = get_run_path, on_round
        self._pool, self._threads = WorkerPool(worker_count), ThreadPoolExecutor(worker_count)

    def execute_runs(
        self, runs: Sequence[Run], setup_only: bool = False
    ) -> Iterator[tuple[Run, JobResult]]:
        futures = [self._threads.submit(self._execute_run, run, setup_only) for run in runs]
        if setup_only:  # spare workers repeat a job, to import their libraries at the same time
            for _ in range(self._worker_count - len(runs)):
                self._threads.submit(self._execute_run, runs[0], setup_only)
        for future in as_completed(futures):
            yield future.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def _execute_run(self, run: Run, setup_only: bool) -> tuple[Run, JobResult]:
        job = create_job(run, self._get_run_path(run), setup_only, self.gpu_bytes)
        with self._pool.acquire_worker(job) as worker:
            job.reuse_directories = self._sources.list_sources(run)
            result = worker.execute_job(job, lambda count: self._on_round(run, count))
            if not setup_only:  # before this worker's next job, which may reuse it
                self._sources.add_run(run, job.output_directory)
        return run, result
