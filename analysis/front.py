"""Study 5: the latency–energy front at a fixed accuracy, where computing or the radio dominates."""

import pandas as pd
from common import (
    ANALYSIS_DIRECTORY,
    COLORS,
    build_parser,
    create_figure,
    print_table,
    run_sweep,
    save_figure,
)
from matplotlib.ticker import LogLocator, NullFormatter

import netsim
from netsim import metrics

REGIMES = {"computing": "Computing dominates", "radio": "The radio dominates"}
CASES = {
    "aircomp": ("AirComp: band, power", "o"),
    "digital": ("Digital: scheme, bits, band, power", "s"),
    "workload": ("AirComp: clock, local steps, time steps, devices", "^"),
}
COLUMN_NAMES = {
    "uplink.scheme": "scheme",
    "uplink.bits": "bits",
    "uplink.bandwidth_mhz": "MHz",
    "devices.max_power_dbm": "dBm",
    "devices.frequency_ghz": "GHz",
    "training.local_steps": "steps",
    "model.time_steps": "time steps",
    "scheduling.devices_per_round": "devices",
}
QUICK_OVERRIDES = {
    "stop.accuracy": 0.01,
    "seeds": [1],
    "uplink.bits": 4,
    "devices.max_power_dbm": 23,
}
QUICK_OVERRIDES |= {
    "model.time_steps": 2,
    "scheduling.devices_per_round": 2,
    "uplink.bandwidth_mhz": 5,
}


def compute_costs(trace: netsim.Trace, target: float) -> pd.DataFrame:
    """Return each setting's time and energy to `target`, and the compute fraction of both."""
    latency = metrics.latency_by_phase(trace).groupby("setting")[["compute_s", "latency_s"]].sum()
    energy = metrics.energy_by_kind(trace).groupby("setting")[["compute_j", "energy_j"]].sum()
    front = metrics.pareto_front(trace, target).set_index("setting")
    return front.rename(columns=COLUMN_NAMES).assign(
        compute_time=latency.compute_s / latency.latency_s,
        compute_energy=energy.compute_j / energy.energy_j,
    )


def main() -> None:
    args = build_parser(__doc__, runs_sweep=True).parse_args()
    figure, panels = create_figure(2)
    figure.set_figheight(4.6)
    for axes, (regime, title) in zip(panels, REGIMES.items(), strict=True):
        trace = run_sweep(ANALYSIS_DIRECTORY / f"front_{regime}.toml", args, QUICK_OVERRIDES)
        target = netsim.load(trace.path / trace.runs.path[0]).scenario["stop"]["accuracy"]
        table = compute_costs(trace, target).sort_values(["time_s", "energy_j"], ignore_index=True)
        results = ["reached", "rounds", "time_s", "energy_j", "compute_time", "compute_energy"]
        print_table(
            f"{title}: costs to {target:.0%}", table[[*COLUMN_NAMES.values(), *results, "on_front"]]
        )

        for (case, (label, marker)), color in zip(CASES.items(), COLORS, strict=False):
            rows = table[table.case == case]
            axes.scatter(
                rows.time_s, rows.energy_j, s=22, c=color, marker=marker, label=label, lw=0
            )
        front = table[table.on_front].drop_duplicates(["time_s", "energy_j"])
        axes.step(front.time_s, front.energy_j, "k", where="post", lw=1, label="Front", zorder=0)
        for number, point in enumerate(front.itertuples(), 1):
            position = point.time_s, point.energy_j
            axes.annotate(str(number), position, (-9, -9), textcoords="offset points")
        axes.set(title=title, xscale="log", yscale="log", xlabel=f"Time to {target:.0%} (s)")
        axes.set_ylabel(f"Devices' energy to {target:.0%} (J)")
        axes.margins(0.08)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
            axis.set_major_formatter("{x:g}")
    save_figure(figure, "front", args, legend_columns=4)


if __name__ == "__main__":
    main()
