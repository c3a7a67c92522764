"""Plot the learning curves of three bundled scenarios, running or resuming each as needed."""

import argparse
from pathlib import Path

import pandas as pd
from common import (
    COLORS,
    QUICK_OVERRIDES,
    build_parser,
    create_figure,
    get_result_path,
    print_table,
    save_figure,
)

import netsim
from netsim.config.loading import parse_assignment

# paper_cifar10 gets the device count of cifar10_tuned.
SCENARIOS = {"paper_cifar10": {"devices.count": 4}, "cifar10_tuned": {}, "fashion_noniid": {}}


def load_evaluations(name: str, args: argparse.Namespace) -> pd.DataFrame:
    overrides = dict(SCENARIOS[name])
    if args.quick:  # on digits, which needs no download
        overrides |= {key: value for key, value in QUICK_OVERRIDES.items() if key != "seeds"}
        overrides |= {"data.dataset": "digits", "training.batch_size": 8}
    elif args.cifar10 and "cifar10" in name:
        overrides |= {"data.dataset": "parquet", "data.path": str(args.cifar10)}
    overrides |= dict(map(parse_assignment, args.set))
    output_directory = get_result_path(name, args)
    try:
        trace = (
            netsim.load(output_directory)
            if args.plot_only
            else netsim.run(name, output_directory, overrides, resume=True)
        )
    except netsim.InputError as error:
        raise SystemExit(f"error: {error}") from None
    return trace.rounds.dropna(subset="accuracy").eval("accuracy = 100 * accuracy")


def main() -> None:
    parser = build_parser(__doc__, runs_sweep=False)
    parser.add_argument("--cifar10", type=Path, help="a directory with CIFAR-10 as Parquet files")
    parser.add_argument("--note", default="", help="note on that copy, for the figure's title")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    curves = {name: load_evaluations(name, args) for name in SCENARIOS}
    last_rounds = pd.DataFrame({name: rounds.iloc[-1] for name, rounds in curves.items()}).T
    print_table(
        "At the last round", last_rounds[["round", "accuracy", "loss", "end_s"]].astype(float)
    )

    figure, (cifar, fashion) = create_figure(2, sharey=True)
    for (name, rounds), color, marker in zip(curves.items(), COLORS, "so^", strict=False):
        axes = cifar if "cifar10" in name else fashion
        axes.plot(rounds["round"], rounds.accuracy, color=color, marker=marker, label=name)
    cifar.set(title=f"Spiking ResNet-18, CIFAR-10 {args.note}", ylabel="Test accuracy (%)")
    fashion.set(title="Spiking convnet, Fashion-MNIST in Dirichlet partitions", ylim=(0, 100))
    for axes in (cifar, fashion):
        axes.axhline(10, color="grey", lw=1, ls=":", label="Chance")
        axes.set(xlabel="Round", xlim=(0, None))
    save_figure(figure, "training_curves", args)


if __name__ == "__main__":
    main()
