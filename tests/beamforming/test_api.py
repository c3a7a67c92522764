"""Input validation, user methods, batches, and the solver's imports."""

import os
import subprocess
import sys

import numpy as np
import pytest

from netsim.beamforming import METHODS, solve, solve_many
from netsim.errors import InputError

H = np.array([[1, 0], [1, 2j], [3, -1]])


@pytest.mark.parametrize(
    ("h", "message"),
    [
        ([[1, 2], [0, 0]], "channel 1 is zero"),
        ([[np.nan, 2], [1, 1]], "channel 0 is not finite"),
        ([[1, 2], [1, complex(0, np.inf)]], "channel 1 is not finite"),
        ([[1e-200, 0]], "out of range"),
        ([[1e-60], [1e60]], "channel 1 is out of range"),
        ([1, 2], r"shape \(K, N\)"),
        (np.ones((0, 4)), r"shape \(K, N\)"),
        ([["a"]], "complex numbers"),
    ],
)
def test_invalid_channels_are_rejected(h, message):
    with pytest.raises(InputError, match=message):
        solve(h)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "sdp"}, "not one of bnb, "),
        ({"method": "missing.py:f"}, "no file missing.py"),
        ({"draws": 5}, "bnb has no option 'draws'"),
        ({"method": "sdr", "draw": 5}, "its options are draws, solver"),
        ({"method": "sdr", "draws": 2.5}, "draws must be"),
        ({"method": "sdr", "solver": "mosek"}, "solver must be"),
        ({"method": "dc", "penalty": 0}, "penalty must be"),
        ({"gap": -1}, "gap must be"),
        ({"gap": np.nan}, "gap must be"),
        ({"max_nodes": 0}, "max_nodes must be"),
        ({"seed": -1}, "seed must be"),
        ({"method": lambda h: h[0], "tilt": 1}, "cannot be called with"),
        ({"method": lambda h: h[:, 0]}, r"shape \(3,\), not \(2,\)"),
        ({"method": lambda h: None}, "shape"),
        ({"method": lambda h: "up"}, "not an array"),
        ({"method": lambda h: [1, np.nan]}, "not finite"),
        ({"method": lambda h: [0, 0]}, "zero"),
        ({"method": lambda h: [0, 1]}, "orthogonal to channel 0"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        solve(H, **arguments)


def test_beam_is_independent_of_memory_layout(draw_rayleigh):
    h = draw_rayleigh(0, 8, 4)
    read_only = h.copy()
    read_only.flags.writeable = False
    for variant in (np.asfortranarray(h), np.repeat(h, 2, axis=1)[:, ::2], h.tolist(), read_only):
        assert np.array_equal(solve(variant).m, solve(h).m)


@pytest.mark.parametrize("size", [1e-300, 1.0, 1e300])
def test_user_method_is_scaled_and_gets_a_copy_of_h(size):
    def overwrite_channels(h, tilt):
        h[:] = 0
        return [size, size * tilt]

    h = H.astype(complex)
    beam = solve(h, overwrite_channels, tilt=2.5)
    assert np.array_equal(h, H)
    assert beam.m == pytest.approx([2, 5]) and beam.method == "overwrite_channels"
    assert not beam.certified and beam.lower_bound <= solve(H).value


def test_user_method_loads_from_file(tmp_path):
    file = tmp_path / "ideas.py"
    file.write_text("def row(h, k=0):\n    return h[k]\n")
    assert solve(H, f"{file}:row", k=1).m == pytest.approx([1, 2j])
    with pytest.raises(InputError, match="IndexError at line 2"):
        solve(H, f"{file}:row", k=9)


@pytest.mark.parametrize("method", METHODS)
def test_batch_equals_single_solves_for_any_thread_count(draw_rayleigh, method):
    h = draw_rayleigh(0, 6 * 8, 3).reshape(6, 8, 3)
    singles = [solve(matrix, method, seed=3) for matrix in h]
    for threads in (1, 3):
        beams = solve_many(h, method, threads=threads, seed=3)
        for beam, single in zip(beams, singles, strict=True):
            assert np.array_equal(beam.m, single.m)
            assert (beam.lower_bound, beam.nodes) == (single.lower_bound, single.nodes)


@pytest.mark.parametrize("threads", [1, 2])
def test_batch_error_names_matrix_index(threads):
    h = np.ones((5, 2, 2))
    h[3, 1] = 0
    with pytest.raises(InputError, match=r"channel 1 is zero.*matrix 3"):
        solve_many(h, threads=threads)


def test_batch_shape_and_threads_are_validated():
    assert solve_many(np.ones((0, 2, 2))) == []
    with pytest.raises(InputError, match=r"shape \(B, K, N\)"):
        solve_many(H)
    with pytest.raises(InputError, match="threads must be"):
        solve_many(H[None], threads=0)


def run_python(code):
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=200
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_solve_imports_no_torch_cvxpy_or_pandas():
    code = """
import sys
from netsim.beamforming import solve
assert solve([[1, 2], [2, 1j]]).certified
print([name for name in ("torch", "cvxpy", "pandas") if name in sys.modules])
"""
    assert run_python(code) == "[]"


@pytest.mark.skipif(os.name != "posix", reason="needs an interval timer")
@pytest.mark.parametrize("threads", [1, 2])
def test_sigint_interrupts_long_search(threads):
    code = f"""
import signal
import numpy as np
from netsim.beamforming import solve, solve_many
h = np.random.default_rng(0).standard_normal((4, 100, 64)).view(complex)
solve(h[0], max_nodes=10)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.5)
try:
    solve_many(h, threads={threads}, max_nodes=10**12)
except KeyboardInterrupt:
    print("stopped")
"""
    assert run_python(code) == "stopped"


def test_user_method_may_have_unresolved_annotations():
    def get_first_row(h: NDArray) -> NDArray:  # noqa: F821
        return h[0]

    assert solve(np.array([[2.0, 0.0]]), method=get_first_row).m == pytest.approx([0.5, 0])
