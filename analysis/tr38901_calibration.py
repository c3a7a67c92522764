"""The coupling gain of channel.model = "umi" against 3GPP's large-scale calibration (R1-165974).

    python analysis/tr38901_calibration.py [DEVICES]

6 GHz, 19 sites of three sectors 200 m apart, masts of 10 m, and 80% of the devices indoors, half of
them in high-loss buildings. netsim's antennas are isotropic, so the sectors' gain toward each
device is added here. Devices lie in the central site's hexagon, which stands in for wrap-around.
"""

import sys
from dataclasses import replace

import numpy as np

from netsim import load_scenario
from netsim.channel.channels import Propagation
from netsim.channel.placement import build_mobility

PERCENTILES = (5, 50, 95)
PUBLISHED_DB = (-142.3, -112.2, -74.8)  # as transcribed in QuaDRiGa
SITE_DISTANCE_M, MAST_M, TILT_DEG, ROW_COUNT = 200, 10, 12, 10
# Fraction of the devices, indoor fraction, building loss.
POPULATIONS = ((0.2, 0, "low"), (0.4, 1, "low"), (0.4, 1, "high"))


def build_sites():
    """Return the 19 sites of a hexagonal grid, as complex numbers."""
    steps = [(i, j) for i in range(-2, 3) for j in range(-2, 3) if abs(i + j) <= 2]
    axes = SITE_DISTANCE_M * np.exp(1j * np.radians([30, 90]))
    return np.array(steps) @ axes


def sample_positions(rng, sites, count, is_indoor):
    """Return (count, 3) points nearest to the central site, on TR 36.873's floors if indoors."""
    points = rng.uniform(-SITE_DISTANCE_M, SITE_DISTANCE_M, (20 * count, 2)) @ [1, 1j]
    is_central = np.abs(points) <= np.abs(points[:, None] - sites).min(axis=1)
    points = points[is_central & (np.abs(points) >= 10)][:count]
    floor = rng.integers(rng.integers(4, 9, count)) * is_indoor
    return np.column_stack([points.real, points.imag, 1.5 + 3 * floor])


def compute_sector_gain_db(offset_m):
    """Return the best sector's gain: table 7.3-1's element, in a tilted half-wavelength column."""
    zenith = np.arccos(offset_m[:, 2] / np.linalg.norm(offset_m, axis=1))
    azimuth_deg = (np.degrees(np.arctan2(offset_m[:, 1], offset_m[:, 0])) + 30) % 120 - 60
    element_db = 8 - np.minimum(12 * (azimuth_deg**2 + (np.degrees(zenith) - 90) ** 2) / 65**2, 30)
    step = np.pi * (np.cos(zenith) - np.cos(np.radians(90 + TILT_DEG)))
    column = np.abs(np.exp(1j * np.outer(step, np.arange(ROW_COUNT))).sum(axis=1)) ** 2 / ROW_COUNT
    return element_db + 10 * np.log10(column)


def compute_coupling_gains_db(device_count):
    sites, rng, gains_db = build_sites(), np.random.default_rng(0), []
    cells = {f"site{i}": {"position_m": [s.real, s.imag, MAST_M]} for i, s in enumerate(sites)}
    for seed, (fraction, indoor_fraction, building_loss) in enumerate(POPULATIONS):
        count = round(fraction * device_count)
        channel = {"model": "umi", "carrier_ghz": 6, "indoor_fraction": indoor_fraction}
        channel["building_loss"] = building_loss
        scenario = load_scenario(
            {"seed": seed, "cells": cells, "devices": {"count": count}, "channel": channel}
        )
        position_m = sample_positions(rng, sites, count, indoor_fraction)
        motion = replace(build_mobility(scenario).advance_to(0.0), position_m=position_m)
        propagation = Propagation(scenario, np.ones(1, np.intp))
        channels = propagation.create_channels(1, 0.0, motion)
        links = [channels.build_paths(np.arange(count), np.zeros(1), i) for i in range(len(sites))]
        by_site = [
            propagation.model.compute_gain_db(paths) + compute_sector_gain_db(paths.offset_m)
            for paths in links
        ]
        gains_db.append(np.max(by_site, axis=0))
    return np.concatenate(gains_db)


if __name__ == "__main__":
    gains_db = compute_coupling_gains_db(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)
    print("| Percentile | netsim | 3GPP |\n|---|---:|---:|")
    for percentile, published_db in zip(PERCENTILES, PUBLISHED_DB, strict=True):
        print(
            f"| {percentile}% | {np.percentile(gains_db, percentile):.1f} dB | {published_db} dB |"
        )
