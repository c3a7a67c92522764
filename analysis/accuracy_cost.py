"""Plot accuracy against simulated time and against energy, for the runs or sweeps given.

python analysis/accuracy_cost.py runs/aircomp runs/ofdma --out figures
"""

import argparse
from pathlib import Path

import netsim


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "directories", metavar="DIR", nargs="+", help="a run's or a sweep's directory"
    )
    parser.add_argument("--out", type=Path, default=Path(), help="output directory")
    options = parser.parse_args(arguments)
    try:
        runs = [netsim.load(directory) for directory in options.directories]
        figures = {
            options.out / "accuracy_time.png": netsim.plots.accuracy(runs, "time_s"),
            options.out / "accuracy_energy.png": netsim.plots.accuracy(runs, "energy_j"),
        }
        options.out.mkdir(parents=True, exist_ok=True)
        for path, figure in figures.items():
            figure.savefig(path, dpi=200)
    except (netsim.InputError, OSError) as error:
        parser.error(str(error))

    columns = ["accuracy", "time_s", "energy_j"]
    means = netsim.metrics.mean_ci(runs, columns)
    print(means[["setting", "seeds", *columns]].to_string(index=False))
    print(*figures, sep="\n")


if __name__ == "__main__":
    main()
