"""An estimate of a run's peak host memory, so that an oversized run is rejected before it starts.

The coefficients are bytes per element, measured from peak resident memory and rounded up.
"""

import math
import os
from dataclasses import dataclass

from netsim.channel.paths import SINUSOID_COUNT
from netsim.config import Scenario
from netsim.core.plugins import is_plugin
from netsim.core.registry import get_builtin
from netsim.data.samples import DatasetSpec
from netsim.data.sampling import TEST_BATCH_SIZE
from netsim.errors import InputError
from netsim.link.grid import Grid
from netsim.training.counts import ModelSummary
from netsim.training.placement import count_processes, estimate_process_bytes, uses_gpu

LIBRARY_BYTES = 400e6
TORCH_BYTES = 600e6
DEVICE_BYTES = 800  # state arrays and one round's rows
ROW_BUFFER_BYTES = 1.5e9  # rows of fast rounds, between two flushes
ACTIVE_DEVICE_BYTES = 3000  # a process, its events and its grants
STORED_CHANNEL_BYTES = 32  # per device and antenna: the last estimate, and a checkpoint's copy
DRAWN_CHANNEL_BYTES = 80  # per drawn coefficient, with temporaries
SINUSOID_BYTES = 40
TRAINED_PARAMETER_BYTES = 44  # weights, gradients, momentum, and the server's vectors
PROBED_PARAMETER_BYTES = 12
INPUT_BYTES = 12
ACTIVATION_BYTES = {"fused": 14, "plain": 64}  # per output of a convolution or linear layer
TEST_ACTIVATION_BYTES = {"fused": 8, "plain": 24}  # per output of the largest layer


@dataclass(frozen=True)
class MemoryTerm:
    """One part of the estimate, with the keys that set its size."""

    name: str
    size_bytes: float
    keys: tuple[str, ...] = ()


def estimate_memory(
    scenario: Scenario, dataset_spec: DatasetSpec, model: ModelSummary
) -> list[MemoryTerm]:
    """Return the terms of the estimate, largest first."""
    has_torch = scenario.training.enabled or is_plugin(scenario.model.name)
    terms = [MemoryTerm("libraries", LIBRARY_BYTES + TORCH_BYTES * has_torch)]
    terms += _estimate_network(scenario, model.parameter_count)
    if scenario.training.enabled:
        terms += _estimate_training(scenario, dataset_spec, model)
    elif has_torch:
        size_bytes = PROBED_PARAMETER_BYTES * (model.parameter_count + model.frozen_count)
        terms.append(MemoryTerm("parameters", size_bytes, ("model.name", "model.options")))
    return sorted(terms, key=lambda term: -term.size_bytes)


def validate_memory(scenario: Scenario, dataset_spec: DatasetSpec, model: ModelSummary) -> None:
    """Raise InputError if the estimate exceeds `storage.memory_limit_mb` or physical memory."""
    terms = estimate_memory(scenario, dataset_spec, model)
    total_bytes = sum(term.size_bytes for term in terms)
    limit_bytes, physical_bytes = scenario.storage.memory_limit_mb * 1e6, get_physical_bytes()
    if total_bytes <= min(limit_bytes, physical_bytes):
        return
    causes = "; ".join(
        f"{_format_size(term.size_bytes)} for {term.name} ({', '.join(term.keys)})"
        for term in terms
        if term.keys and term.size_bytes >= total_bytes / 10
    )
    if total_bytes > physical_bytes:
        limit = f"this machine's {_format_size(physical_bytes)}"
    else:
        limit = f"storage.memory_limit_mb = {scenario.storage.memory_limit_mb:g}"
    raise InputError(
        f"the run needs an estimated {_format_size(total_bytes)} of memory, which exceeds {limit}"
        + (f": {causes}" if causes else "")
    )


def format_estimate(terms: list[MemoryTerm]) -> str:
    """Return the total and every term of at least 50 MB on one line."""
    parts = (f"{t.name} {_format_size(t.size_bytes)}" for t in terms if t.size_bytes >= 50e6)
    return f"about {_format_size(sum(t.size_bytes for t in terms))} ({', '.join(parts)})"


def get_physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _format_size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB"


def _count_active_devices(scenario: Scenario) -> int:
    """Return how many devices train in a round. A plug-in is assumed to respect its count."""
    scheduler = get_builtin("scheduling.policy", scenario.scheduling.policy)
    if scheduler and not scheduler.selects_subset:
        return scenario.devices.count
    return min(scenario.devices.count, scenario.scheduling.devices_per_round)


def _estimate_network(scenario: Scenario, parameter_count: int) -> list[MemoryTerm]:
    count, antennas = scenario.devices.count, scenario.server.antennas
    channel, scheduling = scenario.channel, scenario.scheduling
    active_count = _count_active_devices(scenario)
    probes = scheduling.probe
    if probes is None:
        probes = getattr(
            get_builtin("scheduling.policy", scheduling.policy), "needs_channels", False
        )

    heard_count = count if probes else active_count
    drawn_bytes = DRAWN_CHANNEL_BYTES * antennas * heard_count
    channel_keys = ["devices.count", "server.antennas", "scheduling.policy"]
    if scheduling.probe:
        channel_keys.append("scheduling.probe")
    if channel.fading == "block":
        grid = Grid.from_scenario(scenario, channel.noise_dbm)
        band_count = math.ceil(grid.rbs / (channel.coherence_rbs or grid.rbs))
        sample_count = heard_count  # pairs of a device and a time at which its channel is drawn
        channel_keys += ["channel.fading", "channel.coherence_rbs"]
        if getattr(get_builtin("uplink.scheme", scenario.uplink.scheme), "designs_beams", True):
            block_count = math.ceil(grid.analog_slots(parameter_count) / channel.coherence_slots)
            sample_count = max(sample_count, active_count * block_count)
            channel_keys += ["channel.coherence_slots", "model.name", "model.options"]
        drawn_bytes = DRAWN_CHANNEL_BYTES * antennas * band_count * sample_count
        drawn_bytes += SINUSOID_BYTES * SINUSOID_COUNT * (antennas * heard_count + sample_count)
    channel_bytes = STORED_CHANNEL_BYTES * antennas * count + drawn_bytes
    device_bytes: float = DEVICE_BYTES * count + ACTIVE_DEVICE_BYTES * active_count
    device_bytes += min(ROW_BUFFER_BYTES, DEVICE_BYTES * count * min(scenario.rounds - 1, 20))
    return [
        MemoryTerm("devices", device_bytes, ("devices.count", "scheduling.policy")),
        MemoryTerm("channels", channel_bytes, tuple(channel_keys)),
    ]


def _estimate_training(
    scenario: Scenario, dataset_spec: DatasetSpec, model: ModelSummary
) -> list[MemoryTerm]:
    training, sample_size = scenario.training, math.prod(dataset_spec.shape)
    step_count = scenario.model.time_steps if scenario.model.spiking else 1
    batch_size = min(training.batch_size, dataset_spec.train_count or training.batch_size)
    test_size = min(TEST_BATCH_SIZE, scenario.evaluation.max_samples or TEST_BATCH_SIZE)
    # A user's model is fused only in part.
    is_plain = training.kernels == "plain" or is_plugin(scenario.model.name)
    kernels = "plain" if is_plain and scenario.model.spiking else "fused"
    activation_bytes = max(
        batch_size * model.activation_count * ACTIVATION_BYTES[kernels],
        test_size * model.largest_activation_count * TEST_ACTIVATION_BYTES[kernels],
    )
    if activation_bytes > 50e6 and uses_gpu(training):
        activation_bytes = 0
    activation_bytes += max(batch_size, test_size) * step_count * sample_size * INPUT_BYTES
    process_count = count_processes(scenario, model) if model.parameter_count else 1
    process_bytes = (process_count > 1) * process_count * estimate_process_bytes(scenario, model)
    model_keys = ("model.name", "model.options")
    parameter_bytes = TRAINED_PARAMETER_BYTES * model.parameter_count
    parameter_bytes += PROBED_PARAMETER_BYTES * model.frozen_count
    stored_count = _count_active_devices(scenario)
    if scenario.uplink.top_k_fraction not in (None, 1):
        stored_count += scenario.devices.count  # residuals
    update_bytes = min(
        scenario.storage.update_budget_mb * 1e6, 4 * model.parameter_count * stored_count
    )
    aggregation = scenario.aggregation
    if aggregation.rule != "mean":  # a cell's separate vectors
        update_bytes += (
            4 * model.parameter_count * (aggregation.group_count or _count_active_devices(scenario))
        )
    if aggregation.edge_rounds > 1:
        update_bytes += 4 * model.parameter_count * len(scenario.sites)
    return [
        MemoryTerm(
            "activations",
            activation_bytes,
            ("training.batch_size", "model.time_steps", *model_keys, "data.dataset"),
        ),
        MemoryTerm("training processes", process_bytes),
        MemoryTerm("parameters", parameter_bytes, model_keys),
        MemoryTerm("updates", update_bytes, ("storage.update_budget_mb", "aggregation.rule")),
        MemoryTerm(
            "data",
            max(dataset_spec.size_bytes, 2 * dataset_spec.train_count * sample_size),
            ("data.dataset",),
        ),
    ]
