"""Local training of several devices at once, in forked processes.

A task's result depends only on its arguments, and each process runs single-threaded kernels, so
results are identical for any number of processes. Forking shares the data set, the compiled
kernels and unpicklable plug-ins, where a spawned process would take seconds to import torch.
"""

import mmap
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import torch

from netsim.errors import RunError
from netsim.training.interface import LocalResult, LocalTask, ModelState

type TaskRunner = Callable[[ModelState, LocalTask, int], LocalResult]

# Forking pays off only after this much training, and for tasks longer than their messages.
MIN_TOTAL_S = 0.2
MIN_TASK_S = 0.002

_run_task: TaskRunner  # these two are set in each worker
_shared_state: ModelState


class TaskPool:
    """Runs tasks in this process at first, and in `process_count` workers once that is faster."""

    def __init__(self, process_count: int) -> None:
        # Autograd cannot run in a forked process once it has started an accelerator's threads.
        can_fork = not (
            torch.accelerator.is_available() or multiprocessing.current_process().daemon
        )
        self.process_count = process_count if can_fork else 1
        self._executor: ProcessPoolExecutor | None = None
        self._task_count, self._total_s = 0, 0.0

    def run_tasks(
        self, run_task: TaskRunner, state: ModelState, tasks: Iterable[LocalTask], round_number: int
    ) -> Iterator[LocalResult]:
        """Yield `run_task(state, task, round_number)` for each of `tasks`, in order."""
        remaining = iter(tasks)
        while not self._should_fork():
            if (task := next(remaining, None)) is None:
                return
            start_s = time.perf_counter()
            result = run_task(state, task, round_number)
            if self._task_count:  # the first task also loads the kernels
                self._total_s += time.perf_counter() - start_s
            self._task_count += 1
            yield result
        try:
            yield from self._run_in_workers(run_task, state, remaining, round_number)
        except BrokenProcessPool:
            raise RunError(
                "a training process was killed, as when memory runs out. "
                "NETSIM_TRAINING_PROCESSES=1 in the environment trains in one process."
            ) from None

    def close(self) -> None:
        """Stop the workers. A later call of `run_tasks` starts new ones."""
        if executor := self._executor:
            self._executor = None
            executor.kill_workers()  # they hold no state, and a task may take minutes

    def _should_fork(self) -> bool:
        min_total_s = max(MIN_TOTAL_S, MIN_TASK_S * self._task_count)
        return self.process_count > 1 and self._task_count > 0 and self._total_s >= min_total_s

    def _run_in_workers(
        self, run_task: TaskRunner, state: ModelState, tasks: Iterator[LocalTask], round_number: int
    ) -> Iterator[LocalResult]:
        executor = self._executor or self._start_workers(run_task, state)
        self._state.parameters[:], self._state.buffers[:] = state.parameters, state.buffers
        pending: deque[Future[LocalResult]] = deque()
        try:
            for task in tasks:
                if task.loss_function is None:
                    pending.append(executor.submit(_run_in_worker, task, round_number))
                else:  # a plug-in's method, which may change the plug-in's state
                    pending.append(Future())
                    pending[-1].set_result(run_task(state, task, round_number))
                if len(pending) > 2 * self.process_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BaseException:
            self.close()
            raise

    def _start_workers(self, run_task: TaskRunner, state: ModelState) -> ProcessPoolExecutor:
        sizes = len(state.parameters), len(state.buffers)
        shared = np.frombuffer(mmap.mmap(-1, 4 * sum(sizes)), np.float32)
        self._state = ModelState(*np.split(shared, [sizes[0]]))
        context = multiprocessing.get_context("fork")
        self._executor = executor = ProcessPoolExecutor(
            self.process_count, context, _initialize_worker, (run_task, self._state)
        )
        with warnings.catch_warnings():  # the workers use no lock of this process's other threads
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            executor.submit(int)  # the first task forks all workers
        return executor


def _initialize_worker(run_task: TaskRunner, state: ModelState) -> None:
    global _run_task, _shared_state
    _run_task, _shared_state = run_task, state
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphaned worker would wait forever, and keep the lock on the run's directory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_worker(task: LocalTask, round_number: int) -> LocalResult:
    return _run_task(_shared_state, task, round_number)
