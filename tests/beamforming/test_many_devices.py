"""Branch and bound on a working set: exact, and with a cost per node that does not grow with K."""

import numpy as np
import pytest

import netsim
from netsim.beamforming import solve, tree


def test_20000_devices_are_certified_with_few_rows_per_node(monkeypatch):
    h = netsim.draw_channels("circle_120m", draws=3, overrides={"devices.count": 20_000})[2]
    row_counts, search = [], tree._search

    def record_rows(rows, *args):
        row_counts.append(len(rows) // 2)
        return search(rows, *args)

    monkeypatch.setattr(tree, "_search", record_rows)
    beam = solve(h)
    assert beam.certified and beam.nodes > 1000
    assert np.abs(h.conj() @ beam.m).min() == pytest.approx(1, rel=1e-9)
    assert max(row_counts) < 1000


@pytest.mark.parametrize("max_nodes", [None, 1, 10])
def test_devices_that_the_optimum_serves_do_not_change_it(
    draw_rayleigh, reference_optima, max_nodes
):
    for seed, (h, m) in enumerate(reference_optima):
        optimum = np.linalg.norm(m) ** 2
        # These have the smallest norms, so the initial working set lacks the devices that bind.
        extra = m + 0.3 * np.linalg.norm(m) * draw_rayleigh(seed, 1000, len(m))
        extra *= 1.05 / np.abs(extra.conj() @ m)[:, None]
        padded = np.random.default_rng(seed).permutation(np.vstack([h, extra]))
        beam = solve(padded, max_nodes=max_nodes)
        assert beam.lower_bound <= optimum * (1 + 1e-9) <= beam.value * (1 + 1e-8)
        if max_nodes is None:
            assert beam.certified and beam.value <= optimum * (1 + 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_working_set_agrees_with_search_over_all_devices(draw_rayleigh, monkeypatch, seed):
    h = draw_rayleigh(seed, 400, 3) + 0.7
    actual = solve(h)
    monkeypatch.setattr("netsim.beamforming.working_set._MAX_FULL_SIZE", 400)
    expected = solve(h)
    assert actual.certified and expected.certified
    assert actual.value == pytest.approx(expected.value, rel=1e-5)
    assert actual.lower_bound <= expected.value
