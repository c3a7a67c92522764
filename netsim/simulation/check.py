"""What `netsim check` prints: one round without training, and the link budget behind it."""

import math
from collections import Counter

import numpy as np

from netsim.config import Scenario, load_scenario
from netsim.config.identity import list_input_files
from netsim.config.inert import find_inert_keys, format_inert_keys
from netsim.core.plugins import PluginScope
from netsim.link.grid import Grid
from netsim.simulation.components import build_components
from netsim.simulation.memory import estimate_memory, format_estimate, validate_memory
from netsim.simulation.round import Round
from netsim.simulation.summary import list_idealizations
from netsim.storage.schemas import PHASES
from netsim.storage.vector_store import VectorStore


def check_scenario(scenario: Scenario) -> str:
    """Validate `scenario` with its plug-ins, and describe its first round without training."""
    list_input_files(scenario)
    dry_scenario = load_scenario(scenario, {"training.enabled": False, "stop.accuracy": None})
    with PluginScope():
        parts = build_components(dry_scenario, VectorStore(None, math.inf))
        learner, radio, sizes = parts.learner, parts.radio, parts.sizes
        validate_memory(scenario, learner.dataset_spec, learner.summary)
        first_round = Round(parts)
        result = first_round.finish(first_round.select())
    # The raw columns, since DataFrames would add the import of pandas.
    row, devices, grid = result.totals, result._tables["devices"], radio.data_grid
    status_counts = Counter(np.take(*devices["status"]).tolist()).most_common()
    power_dbm = parts.devices.default_settings["max_power_dbm"]
    data_dbm, control_dbm = _get_noise_dbm(grid), _get_noise_dbm(radio.control_grid)
    payload = parts.uplink.scheme.describe_payload(scenario, sizes.payload_values)
    compute_columns = ("macs", "accumulates", "compute_s", "compute_j")
    computed = {name: devices[name][devices["compute_s"] > 0] for name in compute_columns}
    memory = estimate_memory(scenario, learner.dataset_spec, learner.summary)
    lines = {
        "Link budget": "",
        "  band": f"{grid.rbs} of {scenario.band_rbs} resource blocks at {grid.spacing_khz} kHz",
        "  transmit power": _format_range(power_dbm, ".1f", "dBm"),
        "  path gain": _format_range(devices["gain_db"], ".1f", "dB"),
        "  noise": f"{data_dbm:.1f} dBm on data, {control_dbm:.1f} dBm on control",
        "  SNR per antenna": _format_range(power_dbm + devices["gain_db"] - data_dbm, ".1f", "dB"),
        "Payload": "",
        "  model": f"{scenario.model.name}, {learner.parameter_count:,} parameters",
        "  broadcast": f"{sizes.broadcast_bits:,} bits",
        "  report": f"{sizes.report_bits:,} bits from each device",
        "  upload": f"{scenario.uplink.scheme}: {payload}",
        "Compute, per device": "",
        "  MACs": _format_range(computed["macs"], ".3g", ""),
        "  accumulates": _format_range(computed["accumulates"], ".3g", ""),
        "  time": _format_range(computed["compute_s"], ".4g", "s"),
        "  energy": _format_range(computed["compute_j"], ".4g", "J"),
        "First round": "",
        **{f"  {phase}": f"{row[f'{phase}_s']:.4g} s" for phase in PHASES},
        "  latency": f"{row['latency_s']:.4g} s",
        "  upload airtime": f"{round(row['uplink_s'] / grid.slot_s):,} slots",
        "  devices' energy": f"{row['energy_j']:.4g} J",
        "  devices": ", ".join(f"{n} {name}" for name, n in status_counts),
        "Host memory": format_estimate(memory),
        "Idealized": "; ".join(list_idealizations(scenario, parts.uplink.scheme)),
    }
    if inert_keys := find_inert_keys(scenario):
        lines["No effect"] = format_inert_keys(inert_keys)
    table = "\n".join(f"{label:<18} {text}".rstrip() for label, text in lines.items())
    return f"{table}\nNo data was read: partitions are equal, and spikes come at the stated rate."


def _get_noise_dbm(grid: Grid) -> float:
    return 10 * math.log10(grid.noise_w) + 30


def _format_range(values: np.ndarray, format_spec: str, unit: str) -> str:
    if not len(values):
        return "none: no device computed"
    ends = dict.fromkeys(format(end, format_spec) for end in (values.min(), values.max()))
    return f"{' to '.join(ends)} {unit}"
