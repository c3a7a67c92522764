"""The SIMD layer against NumPy, and the invalidation of its compilation cache."""

import subprocess
import sys

import numba
import numpy as np
import pytest

from netsim.core import simd


@pytest.mark.parametrize(("dtype", "lane_count"), [(np.float64, 8), (np.float32, 16)])
def test_vector_operations_match_numpy(dtype, lane_count):
    load = simd.create_load(lane_count)

    @numba.njit
    def apply_operations(a, b, out):
        x, y = load(a, 1), load(b, 0)
        simd.store(out, 0, simd.fma(simd.fabs(x), 2, simd.maximum(x, y)) / 4 - (x > y) * y)
        return simd.sum_lanes(x)

    a, b, out = np.random.default_rng(0).integers(-9, 9, (3, lane_count + 1)).astype(dtype)
    x, y, last = a[1:], b[:-1], out[-1]
    assert apply_operations(a, b, out) == x.sum()
    assert out.tolist() == [*((2 * abs(x) + np.maximum(x, y)) / 4 - (x > y) * y), last]
    with pytest.raises((TypeError, numba.TypingError), match="C-contiguous"):
        apply_operations(np.repeat(a, 2)[::2], b, out)


def test_cache_is_invalidated_when_callee_file_changes(tmp_path):
    header = "from netsim.core.simd import compile_cached\n"
    (tmp_path / "caller.py").write_text(
        f"{header}from callee import get_value\n"
        "@compile_cached\ndef call():\n    return get_value()\n"
        "print(call(), len(call.stats.cache_hits))\n"
    )
    outputs = []
    for value in (1, 1, 22):
        source = f"{header}@compile_cached\ndef get_value():\n    return {value}\n"
        (tmp_path / "callee.py").write_text(source)
        outputs.append(subprocess.check_output([sys.executable, tmp_path / "caller.py"], text=True))
    assert [output.strip() for output in outputs] == ["1 0", "1 1", "22 0"]


def test_function_compiles_without_writable_cache():
    namespace = {}
    exec("def double(x):\n    return 2 * x", namespace)  # no file, so Numba has no cache location
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(namespace["double"])
    assert simd.compile_cached(namespace["double"])(4) == 8
