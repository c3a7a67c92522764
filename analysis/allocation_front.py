"""Study 6: time and energy to a target accuracy, under optimal and fixed resource allocation."""

from common import (
    ANALYSIS_DIRECTORY,
    COLORS,
    build_parser,
    create_figure,
    print_table,
    run_sweep,
    save_figure,
)

import netsim
from netsim import metrics

SCHEMES = {"aircomp": "AirComp", "ofdma": "OFDMA, 8 bits"}
CASES = {
    "optimal": {"label": "Optimal, with probes", "marker": "o", "color": COLORS[0]},
    "unprobed": {"label": "Optimal, without probes", "marker": "o", "color": COLORS[2]},
    "fixed": {"label": "Fixed clock and power", "marker": "s", "ls": "", "color": "0.55"},
}
POLICIES = {"oort": ("Oort", COLORS[1]), "lyapunov": ("Lyapunov", COLORS[3])}
COLUMN_NAMES = {
    "uplink.scheme": "scheme",
    "scheduling.policy": "policy",
    "scheduling.time_weight_w": "weight_w",
    "devices.frequency_ghz": "GHz",
    "devices.max_power_dbm": "dBm",
}
QUICK_OVERRIDES = {
    "seeds": [1],
    "rounds": 1,
    "stop.accuracy": 0.01,
    "devices.count": 6,
    "model.name": "mlp",
    "devices.max_power_dbm": 23,
    "scheduling.time_weight_w": 1,
}


def main() -> None:
    args = build_parser(__doc__, runs_sweep=True).parse_args()
    trace = run_sweep(ANALYSIS_DIRECTORY / "allocation_front.toml", args, QUICK_OVERRIDES)
    target = netsim.load(trace.path / trace.runs.path[0]).scenario["stop"]["accuracy"]
    table = metrics.pareto_front(trace, target).rename(columns=COLUMN_NAMES)
    table = table.sort_values(["scheme", "case", "time_s"])
    columns = [name for name in COLUMN_NAMES.values() if name in table]
    results = ["reached", "rounds", "time_s", "energy_j"]
    print_table(f"Costs to {target:.0%}", table[["case", *columns, *results]])

    figure, panels = create_figure(2, sharey=True)
    for axes, (scheme, title) in zip(panels, SCHEMES.items(), strict=True):
        rows = table[table.scheme == scheme]
        for case, style in CASES.items():
            axes.plot(rows.time_s[rows.case == case], rows.energy_j[rows.case == case], **style)
        for policy, (name, color) in POLICIES.items():
            for case, suffix, fill in (
                ("baselines", "fixed", "none"),
                ("combined", "optimal", None),
            ):
                point = rows[(rows.case == case) & (rows.policy == policy)]
                style = {"color": color, "markerfacecolor": fill, "label": f"{name}, {suffix}"}
                axes.plot(point.time_s, point.energy_j, "^", markersize=7, **style)
        axes.set(title=title, xlabel=f"Time to {target:.0%} (s)")
    panels[0].set_ylabel(f"Devices' energy to {target:.0%} (J)")
    save_figure(figure, "allocation_front", args, legend_columns=4)


if __name__ == "__main__":
    main()
