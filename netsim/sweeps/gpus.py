"""Find this machine's GPUs, and assign worker processes to them by their free memory."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from netsim.errors import RunError

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
CONTEXT_BYTES = 1e9  # a process's CUDA context and library workspaces
_PROBE_SOURCE = """
import torch
print([torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())])
"""


@dataclass(frozen=True)
class Gpu:
    visible_id: str  # the value of CUDA_VISIBLE_DEVICES that selects it
    free_bytes: float


@cache
def list_gpus() -> list[Gpu]:
    """Return the GPUs that torch may use. A child process asks, to leave no CUDA context here."""
    if not shutil.which("nvidia-smi"):  # installed with the driver; saves importing torch
        return []
    probe = subprocess.run([sys.executable, "-c", _PROBE_SOURCE], capture_output=True, text=True)
    if probe.returncode:
        raise RunError(
            f"cannot query the GPUs: {probe.stderr.strip().rpartition('\n')[2]}. To run without "
            f'them, set {VISIBLE_DEVICES_VARIABLE}="".'
        )
    free_bytes = json.loads(probe.stdout.splitlines()[-1])
    visible = os.environ.get(VISIBLE_DEVICES_VARIABLE)
    ids = visible.split(",") if visible else map(str, range(len(free_bytes)))
    return [Gpu(name.strip(), size) for name, size in zip(ids, free_bytes, strict=False)]


def select_gpu(gpus: Sequence[Gpu], assigned: Sequence[Gpu | None], job_bytes: float) -> Gpu | None:
    """Return the GPU for one more worker, or None if none has memory for it.

    `assigned` is the GPU of each existing worker. `job_bytes` is one job's peak memory, or infinity
    if it is unknown. The GPU with the most free memory always takes a first worker, and so does any
    other with half as much if `job_bytes` is unknown.
    """
    most_bytes = max(gpu.free_bytes for gpu in gpus)

    def has_memory(gpu: Gpu) -> bool:
        worker_count = assigned.count(gpu)
        if (worker_count + 1) * (job_bytes + CONTEXT_BYTES) <= gpu.free_bytes:
            return True
        min_bytes = most_bytes / 2 if job_bytes == float("inf") else most_bytes
        return not worker_count and gpu.free_bytes >= min_bytes

    candidates = filter(has_memory, gpus)
    return min(candidates, key=lambda gpu: (assigned.count(gpu), -gpu.free_bytes), default=None)
