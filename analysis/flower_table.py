"""Two cells of Flower's published Fashion-MNIST table: FedAvg and SCAFFOLD, 469,000 steps each."""

import pandas as pd
from common import ANALYSIS_DIRECTORY, build_parser, print_table, run_sweep

# Test accuracy in percent, from Flower's baselines/niid_bench, for Dirichlet(0.5).
PUBLISHED = pd.DataFrame(
    {"published": [88.09, 88.44], "published_std": [0.29, 0.25]}, index=["fedavg", "scaffold"]
)


def main() -> None:
    args = build_parser(__doc__, runs_sweep=True).parse_args()
    quick_overrides = {"seeds": [1], "training.local_epochs": "none"}
    runs = run_sweep(ANALYSIS_DIRECTORY / "flower_table.toml", args, quick_overrides).runs
    accuracy = 100 * runs.groupby("training.algorithm").accuracy.mean()
    print_table("Test accuracy (%)", PUBLISHED.assign(netsim=accuracy))


if __name__ == "__main__":
    main()
