import json

import pytest


@pytest.mark.parametrize(
    "overrides, expected",
    [({"model.threshold": 1e6}, 2), ({}, 0), ({"model.spiking": False}, 0)],
)
def test_run_counts_rounds_without_spikes(train, overrides, expected):
    trace = train(overrides)
    assert json.loads((trace.path / "run.json").read_text())["silent_rounds"] == expected
