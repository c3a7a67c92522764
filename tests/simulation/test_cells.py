import pytest
import torch

import netsim

TWO_CELLS = {
    "cells": {"west": {"position_m": [0, 0, 20]}, "east": {"position_m": [240, 40, 20]}},
    "devices.count": 7,
}


def test_two_ideal_cells_give_single_cell_model(train):
    overrides = {
        "uplink.scheme": "ideal",
        "data.partition": "unequal",
        "devices.count": 7,
        "rounds": 1,
    }
    single_cell, two_cells = train(overrides), train(overrides | TWO_CELLS)
    assert set(two_cells.devices.cell) == {"west", "east"}
    assert two_cells.devices.weight.tolist() == pytest.approx(single_cell.devices.weight.tolist())
    torch.testing.assert_close(
        torch.load(single_cell.path / "model.pt"), torch.load(two_cells.path / "model.pt")
    )


def test_multi_cell_mse_matches_prediction(train):
    trace = train(TWO_CELLS | {"rounds": 10, "channel.noise_dbm": -60})
    assert len(trace.designs) == len(trace.blocks) == 20
    assert (trace.rounds.mse_measured / trace.rounds.mse_predicted).mean() == pytest.approx(
        1, rel=0.06
    )


def test_moving_device_hands_over_at_midpoint(simulate, write):
    path = write("path.csv", "device,time_s,x_m,y_m\n0,0,100,20\n0,0.2,140,20\n")
    trace = simulate(TWO_CELLS | {"devices.count": 1, "devices.positions_file": path, "rounds": 12})
    assert (trace.devices.cell == "east").tolist() == (trace.devices.x_m > 120).tolist()
    assert trace.events.query("kind == 'handover'")["round"].tolist() == [
        trace.devices.query("cell == 'east'")["round"].min()
    ]


def test_backhaul_uses_fastest_paths_and_merges_sums(simulate):
    def create_link(endpoints, mbps, delay_s):
        return {
            "between": endpoints.split(),
            "rate_mbps": mbps,
            "delay_s": delay_s,
            "energy_j_per_bit": 1e-6,
        }

    links = {
        "a": create_link("west hub", 10, 0.001),
        "b": create_link("east hub", 20, 0.001),
        "c": create_link("hub cloud", 100, 0.002),
        "slow parallel link": create_link("cloud hub", 1, 0.002),
        "direct but slow": create_link("west cloud", 1, 0),
    }
    linear = {"model.name": "mlp", "model.options.hidden": [], "model.spiking": False}
    row = simulate(
        TWO_CELLS | linear | {"backhaul": {"routers": ["hub"], "links": links}}
    ).rounds.iloc[0]
    bits = 650 * 32
    assert row.backhaul_s == pytest.approx(2 * (bits / 10e6 + 0.001 + bits / 100e6 + 0.002))
    assert row.backhaul_j == pytest.approx(2 * 3 * bits * 1e-6)


def test_cell_without_backhaul_path_is_rejected(simulate):
    with pytest.raises(netsim.InputError, match="no path joins the cell 'east'"):
        simulate(TWO_CELLS | {"backhaul.links.a.between": ["west", "cloud"]})
