"""The surface design against closed forms, enumeration and finite differences."""

import itertools

import numpy as np
import pytest

from netsim.beamforming import combine_channels, solve, solve_surface, surface, surface_descent
from netsim.errors import InputError


@pytest.fixture(scope="module")
def draw_links(draw_rayleigh):
    def draw(seed, device_count, n, element_count, strength=1.0):
        to_surface = draw_rayleigh(seed + 2000, device_count, element_count)
        to_server = draw_rayleigh(seed + 1000, n, element_count)
        return (
            draw_rayleigh(seed, device_count, n),
            to_server,
            to_surface * strength / element_count,
        )

    return draw


def combine_literally(direct, to_server, to_surface, reflection):
    pairs = zip(direct, to_surface, strict=True)
    return np.array([d + to_server @ np.diag(r) @ reflection for d, r in pairs])


@pytest.mark.parametrize("element_count", [1, 16, 1024])
@pytest.mark.parametrize(("direct_scale", "strength"), [(1, 1e-3), (1, 1), (0, 1), (1e-6, 1e-6)])
def test_one_link_adds_all_paths_coherently(draw_links, element_count, direct_scale, strength):
    direct, to_server, to_surface = draw_links(0, 1, 1, element_count, strength)
    amplitude = direct_scale * abs(direct.item()) + np.abs(to_server * to_surface).sum()
    design = solve_surface(direct_scale * direct, to_server, to_surface)
    assert design.value == pytest.approx(amplitude**-2, rel=1e-6)


@pytest.mark.parametrize(("phase_bits", "loss_db"), [(1, 3.92), (2, 0.91), (3, 0.22)])
def test_quantization_loss_of_a_large_surface_matches_theory(draw_links, phase_bits, loss_db):
    _, to_server, to_surface = draw_links(0, 1, 1, 2048)
    design = solve_surface([[0]], to_server, to_surface, phase_bits=phase_bits)
    actual_db = 10 * np.log10(design.value * np.abs(to_server * to_surface).sum() ** 2)
    assert actual_db == pytest.approx(loss_db, rel=0.07)


@pytest.mark.parametrize(("phase_bits", "element_count"), [(1, 10), (1, 6), (2, 4)])
def test_small_surface_matches_enumeration(draw_links, monkeypatch, phase_bits, element_count):
    levels = np.exp(2j * np.pi * np.arange(2**phase_bits) / 2**phase_bits)
    draws, optima = [draw_links(seed, 5, 2, element_count, 2) for seed in range(4)], []
    for links in draws:
        settings = itertools.product(levels, repeat=element_count)
        optima.append(min(solve(combine_literally(*links, theta)).value for theta in settings))
    exact = [solve_surface(*links, phase_bits=phase_bits).value for links in draws]
    assert exact == pytest.approx(optima, rel=2e-5)
    monkeypatch.setattr(surface, "_MAX_SETTINGS", 1)  # the local search, as large surfaces get it
    local = [solve_surface(*links, phase_bits=phase_bits).value for links in draws]
    assert np.mean(10 * np.log10(np.divide(local, optima))) < 0.3


@pytest.mark.parametrize("phase_bits", [None, 1, 3, 8])
@pytest.mark.parametrize("strength", [1e-4, 3])
def test_design_is_valid_and_no_worse_than_the_baselines(draw_links, phase_bits, strength):
    for seed in range(3):
        links, level_count = draw_links(seed, 8, 3, 24, strength), 2 ** (phase_bits or 30)
        levels = np.random.default_rng(seed).integers(level_count, size=24)
        initial = np.exp(2j * np.pi * levels / level_count)
        design = solve_surface(*links, phase_bits=phase_bits, initial_reflection=initial)
        h, (beam,) = combine_literally(*links, design.reflection), design.beams
        assert np.abs(design.reflection) == pytest.approx(1)
        if phase_bits:
            assert design.reflection**level_count == pytest.approx(1)
        assert design.channels == pytest.approx(h)
        assert np.abs(h.conj() @ beam.m).min() == pytest.approx(1)
        assert beam.certified and design.value == beam.value
        assert design.value < solve(combine_literally(*links, initial)).value
        assert design.value < solve(links[0]).value


def test_design_is_no_worse_than_a_good_initial_setting(draw_links):
    links = draw_links(0, 12, 3, 32, 4)
    best = min(
        (solve_surface(*links, phase_bits=1, seed=s) for s in range(6)), key=lambda d: d.value
    )
    design = solve_surface(*links, phase_bits=1, initial_reflection=best.reflection, seed=9)
    assert design.value <= best.value


def test_surface_is_switched_off_if_every_setting_harms_a_device():
    design = solve_surface(np.ones((4, 1)), [[0.1]], [[1], [1j], [-1], [-1j]])
    assert design.reflection.tolist() == [0] and design.value == pytest.approx(1)


def test_blocks_share_one_setting(draw_links):
    direct, to_server, to_surface = zip(*(draw_links(s, 3, 2, 1, 1) for s in range(3)), strict=True)
    links = np.array(direct), to_server[0], np.array(to_surface)
    grid = np.exp(2j * np.pi * np.arange(360) / 360)[:, None]
    values = [np.mean([solve(h).value for h in combine_channels(*links, t)]) for t in grid]
    design = solve_surface(*links)
    assert design.channels.shape == (3, 3, 2) and len(design.beams) == 3
    assert min(values) * 0.995 < design.value <= min(values) * (1 + 1e-4)


@pytest.mark.parametrize("log2_exponent", [1, 5])
def test_gradient_matches_finite_differences(draw_links, log2_exponent):
    links = tuple(map(np.array, zip(*(draw_links(seed, 4, 2, 3) for seed in (0, 1)), strict=True)))
    variables, gradient = np.random.default_rng(0).standard_normal((2, 11))

    def evaluate(point):
        return surface_descent.evaluate_objective(links, point, log2_exponent, gradient)

    steps = 1e-6 * np.eye(11)
    expected = [(evaluate(variables + step) - evaluate(variables - step)) / 2e-6 for step in steps]
    evaluate(variables)
    assert gradient == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"direct": np.ones(3)}, r"direct must have shape \(K, N\)"),
        ({"surface_to_server": np.ones((3, 4))}, r"surface_to_server must have shape \(2, 4\)"),
        ({"surface_to_server": np.ones((2, 0))}, "surface_to_server must have shape"),
        ({"device_to_surface": np.ones((3, 5))}, r"device_to_surface must have shape \(3, 4\)"),
        ({"device_to_surface": np.full((3, 4), np.nan)}, r"\[0, 0\] is not finite"),
        ({"direct": np.eye(3, 2), "device_to_surface": np.zeros((3, 4))}, "device 2 has neither"),
        ({"phase_bits": 0}, "phase_bits must be"),
        ({"initial_reflection": np.ones(3)}, r"shape \(4,\)"),
        ({"initial_reflection": [1, 1, 2, 1]}, r"initial_reflection\[2\]"),
        ({"initial_reflection": [1, 1j, -1, 1], "phase_bits": 1}, r"initial_reflection\[1\]"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    shapes = {"direct": (3, 2), "surface_to_server": (2, 4), "device_to_surface": (3, 4)}
    with pytest.raises(InputError, match=message):
        solve_surface(**{name: np.ones(shape) for name, shape in shapes.items()} | arguments)


def test_node_count_covers_every_evaluated_setting(draw_links, monkeypatch):
    node_counts, solve_many = [], surface.solve_many

    def solve_and_count(*args, **options):
        beams = solve_many(*args, **options)
        node_counts.extend(beam.nodes for beam in beams)
        return beams

    monkeypatch.setattr(surface, "solve_many", solve_and_count)
    design = solve_surface(*draw_links(0, 5, 2, 6, 2), phase_bits=1)
    assert design.nodes == sum(node_counts) > design.beams[0].nodes
