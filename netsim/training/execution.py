"""The host's device, precision, kernels and threads. No simulated cost depends on them."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from netsim.config.learning import ModelConfig, TrainingConfig
from netsim.core.host import count_cores
from netsim.errors import InputError

# Below this many MACs in an SGD step, a second thread or bfloat16 gains less than it costs.
LARGE_STEP_MACS = 2e9
MAX_AUTO_THREADS = 16


@dataclass(frozen=True)
class ExecutionConfig:
    """The [training] keys of the same names, with "auto" resolved."""

    device: str = "cpu"
    precision: str = "float32"
    kernels: str = "plain"
    threads: int = 1

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the thread count and cuDNN flags inside the block, and then restore them."""
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            if self.device == "cuda":
                with torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
                    yield
            else:
                yield
        finally:
            torch.set_num_threads(previous_thread_count)


def resolve_execution(
    config: TrainingConfig, step_macs: float, has_norse_cells: bool
) -> ExecutionConfig:
    """Resolve each "auto" for a model that takes `step_macs` in an SGD step."""
    is_large = step_macs >= LARGE_STEP_MACS
    device = resolve_device(config)
    precision = config.precision
    if precision == "auto":
        # Norse's cells would store their potentials in bfloat16. LIF layers use float32.
        use_bfloat16 = is_large and not has_norse_cells and has_bfloat16(device)
        precision = "bfloat16" if use_bfloat16 else "float32"
    threads = config.threads
    if threads == "auto":
        threads = min(count_cores(), MAX_AUTO_THREADS) if is_large and device == "cpu" else 1
    return ExecutionConfig(device, precision, resolve_kernels(config, device), threads)


def resolve_device(config: TrainingConfig) -> str:
    """Resolve `training.device`."""
    if config.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("training.device: torch finds no CUDA device on this machine")
    return config.device


def resolve_kernels(config: TrainingConfig, device: str) -> str:
    """Resolve `training.kernels` for `device`."""
    if config.kernels == "auto":
        return "plain" if device == "cuda" and find_triton_error(device) else "fused"
    needs_triton = config.kernels == "graphs" or (config.kernels, device) == ("fused", "cuda")
    if needs_triton and (error := find_triton_error(device)):
        raise InputError(
            f"training.kernels: {config.kernels} needs Triton on a GPU, and a kernel failed with "
            f"training.device={device!r}. {error}"
        )
    return config.kernels


@cache
def find_triton_error(device: str) -> str | None:
    """Return the error that running a Triton kernel on `device` raises, or None."""
    currents = torch.zeros(1, 1, device=device)  # a CUDA error is not caught as a Triton error
    try:
        from netsim.training.kernels.triton_neurons import CudaLIF

        CudaLIF(ModelConfig(time_steps=1))(currents)
    except Exception as error:  # from the import, the compiler or the driver
        return f"{type(error).__name__}: {error}"
    return None


def describe_processor(device: str) -> str:
    """Identify the hardware on which rounding depends: the CPU, and the GPU if `device` is one."""
    from llvmlite.binding import get_host_cpu_name

    gpu_name = torch.cuda.get_device_name() if device == "cuda" else ""
    return f"{get_host_cpu_name()} {torch.backends.cpu.get_cpu_capability()} {gpu_name}"


def has_bfloat16(device: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_native = has_cpu_feature("avx512bf16") or has_cpu_feature("amx-bf16")
    return is_native and torch.backends.mkldnn.is_available()


@cache
def has_cpu_feature(name: str) -> bool:
    """Whether the processor has the extension that LLVM calls `name`."""
    from llvmlite.binding import get_host_cpu_features

    try:
        return bool(get_host_cpu_features().get(name))
    except RuntimeError:  # LLVM cannot query every architecture
        return False


@cache
def _load_glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, which it otherwise unmaps and faults in again every step."""
    if libc := _load_glibc():
        m_trim_threshold, m_mmap_max = -1, -4
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**30)


def release_freed_memory() -> None:
    """Return what `keep_freed_memory` has kept to the system."""
    if libc := _load_glibc():
        libc.malloc_trim(0)
