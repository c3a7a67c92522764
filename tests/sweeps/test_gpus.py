"""Assignment of workers to GPUs, with simulated GPUs."""

import math
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import netsim
from netsim.sweeps import gpus, pool
from netsim.sweeps.gpus import Gpu, select_gpu
from netsim.sweeps.messages import Job, JobResult

GPUS = [Gpu("3", 40e9), Gpu("5", 80e9), Gpu("7", 2e9)]


def create_job(**fields):
    return Job(run_id="", scenario={}, output_directory=Path(), **fields)


@pytest.mark.parametrize(
    ("job_bytes", "expected_ids"),
    [(19e9, "535355"), (50e9, "5"), (500e9, "5"), (math.inf, "53"), (1e9, "5375353535")],
)
def test_workers_are_spread_and_fit_in_free_memory(job_bytes, expected_ids):
    assigned = []
    while len(assigned) < 10 and (gpu := select_gpu(GPUS, assigned, job_bytes)):
        assigned.append(gpu)
    assert "".join(gpu.visible_id for gpu in assigned) == expected_ids


@pytest.mark.parametrize(("visible", "expected_ids"), [(None, "0 1"), ("4, GPU-a", "4 GPU-a")])
def test_gpus_keep_the_ids_of_the_environment(monkeypatch, visible, expected_ids):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("shutil.which", lambda name: name)
    probe = subprocess.CompletedProcess([], 0, "[10, 20]\n", "")
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: probe)
    assert gpus.list_gpus.__wrapped__() == list(
        map(Gpu, expected_ids.split(), [10, 20], strict=True)
    )


def test_job_waits_for_gpu_memory_but_a_cpu_job_does_not(monkeypatch):
    monkeypatch.setattr(pool, "list_gpus", lambda: GPUS)
    workers, gpu_job = pool.WorkerPool(4), create_job(may_use_gpu=True, gpu_bytes=50e9)
    with ThreadPoolExecutor(1) as thread, ExitStack() as waiting:
        with workers.acquire_worker(gpu_job) as first, workers.acquire_worker(create_job()) as cpu:
            future = thread.submit(waiting.enter_context, workers.acquire_worker(gpu_job))
            assert (first.gpu, cpu.gpu) == (GPUS[1], None)
        assert future.result(timeout=60) is first


def test_sweep_sizes_its_workers_by_the_setup_estimate(write, tmp_path, monkeypatch):
    barrier, environments = pool.threading.Barrier(6, timeout=60), []

    def execute_job(self, job, on_round):
        if job.setup_only:
            return JobResult(status="finished", gpu_bytes=19e9)
        environments.append((id(self), self._environment["CUDA_VISIBLE_DEVICES"]))
        barrier.wait()  # passes only if six jobs run at once
        return JobResult(status="failed", error="simulated")

    monkeypatch.setattr(pool, "list_gpus", lambda: GPUS)
    monkeypatch.setattr(pool.WorkerProcess, "execute_job", execute_job)
    with pytest.warns(RuntimeWarning, match="12 of 12 runs failed"):
        netsim.sweep(write("study.toml", f"seeds = {list(range(12))}"), tmp_path / "out", jobs=10)
    assert Counter(gpu for _, gpu in set(environments)) == {"5": 4, "3": 2}
