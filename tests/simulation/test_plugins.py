import sys

import numpy as np
import pytest

import netsim
from netsim import metrics

PLUGIN_SOURCE = """
    import numpy as np
    import netsim
    from sibling import SCALE

    def strongest(h, power=1):
        return h[np.argmax(np.linalg.norm(h, axis=1))] * SCALE**power
    def short_beam(h): return h[0, :-1]
    def failing(h): return 1 / 0
    def wrong_shape(paths): return np.ones(3)
    def select_invalid_id(view): return [999]
    def mask(view): return view.samples > 0
    class NegativeWeights:
        def admit(self, view): return view.candidates, -np.ones(len(view.candidates))

    class Signs(netsim.Uplink):
        def receive(self, request, plan, sent):
            return 0.01 * np.sign(sum(np.sign(update) for update in sent.updates))
    class OverPowerLimit(netsim.Uplink):
        def plan(self, request): return netsim.Plan(request.weights, 2 * request.max_power_w)
    class Overlapping(netsim.Uplink):
        def grants(self, request):
            one = np.ones(len(request.devices), int)
            return netsim.Grants(one, one, one, one)
    class ShortResult(netsim.Uplink):
        def receive(self, request, plan, sent): return sent.exact[1:]
    def exit_process(view): raise SystemExit(0)
    """


@pytest.fixture
def plugin_path(write):
    write("my idées/sibling.py", "SCALE = 3")
    return write("my idées/plugins.py", PLUGIN_SOURCE)


def test_beamformer_plugin_is_scaled_and_no_better_than_optimum(simulate, plugin_path):
    full_power = {"uplink.power_control": "zero-forcing"}
    trace = simulate(
        full_power
        | {"uplink.beamformer": f"{plugin_path}:strongest", "uplink.beamformer_options.power": 2}
    )
    assert set(trace.designs.method) == {"plugins.py:strongest"}
    assert (trace.rounds.mse_predicted > simulate(full_power).rounds.mse_predicted).all()
    assert trace.devices.tx_power_w.max() == pytest.approx(10**-0.7)


def test_uplink_plugin_changes_update(train, plugin_path):
    trace = train({"uplink.scheme": f"{plugin_path}:Signs"})
    assert (trace.rounds.mse_measured > 0).all()
    assert trace.blocks.slots.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("key", "name", "cause"),
    [
        ("uplink.beamformer", "missing", "has no attribute 'missing'"),
        ("uplink.beamformer", "short_beam", "shape"),
        ("uplink.beamformer", "failing", "ZeroDivisionError at line 9"),
        ("channel.model", "wrong_shape", r"returned the shape \(3,\)"),
        ("scheduling.policy", "select_invalid_id", "device 999, which is not among"),
        ("scheduling.policy", "exit_process", "SystemExit"),
        ("scheduling.policy", "mask", "not a list of device numbers"),
        ("scheduling.policy", "NegativeWeights", "not negative"),
        ("uplink.scheme", "short_beam", "must subclass netsim.Uplink"),
        ("uplink.scheme", "OverPowerLimit", "powers between 0 and"),
        ("uplink.scheme", "Overlapping", "overlaps"),
        ("uplink.scheme", "ShortResult", r"expected \(922,\) floats"),
    ],
)
def test_faulty_plugin_error_names_key_and_cause(train, plugin_path, key, name, cause):
    with pytest.raises(netsim.InputError, match=f"(?s)^{key}: .*{cause}"):
        train({key: f"{plugin_path}:{name}"})


@pytest.mark.parametrize("source", ["import no_such_module", "def f(:"])
def test_plugin_import_error_leaves_no_directory(simulate, write, tmp_path, source):
    with pytest.raises(netsim.InputError, match=r"scheduling.policy: .*bad.py:f raised"):
        simulate({"scheduling.policy": write("bad.py", source) + ":f"}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_edited_plugin_is_reloaded_in_same_process(simulate, write):
    policy = (
        write("select.py", "from limit import N\ndef select(view): return view.candidates[:N]")
        + ":select"
    )
    for count in (2, 3):
        write("limit.py", f"N = {count}")
        assert simulate({"scheduling.policy": policy}).rounds.participants[0] == count


def test_module_globals_are_restored_on_resume(simulate, write, same_tables, tmp_path, monkeypatch):
    write(
        "counting.py", "CALLS = []\ndef select(view):\n    CALLS.append(0)\n    return [len(CALLS)]"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def run_with_fresh_module(rounds, **options):
        sys.modules.pop("counting", None)
        return simulate({"scheduling.policy": "counting:select", "rounds": rounds}, **options).path

    same_tables(
        run_with_fresh_module(4),
        run_with_fresh_module(4, out=run_with_fresh_module(2), resume=True),
    )


def test_runs_of_edited_plugin_are_not_pooled(simulate, write):
    runs = []
    for seed, row in enumerate([0, 0, 1]):
        path = write("rows.py", f"def select(h): return h[{row}]")
        runs.append(simulate({"uplink.beamformer": f"{path}:select", "seed": seed}))
    assert metrics.totals(runs[:2]).setting.nunique() == 1
    assert metrics.totals(runs[1:]).setting.nunique() == 2


def test_plugin_state_and_global_rngs_are_reproducible_on_resume(simulate, write, same_tables):
    path = write(
        "stateful.py",
        """
        import random
        import numpy as np
        RNG = np.random.default_rng(3)
        def select(view):
            return list({RNG.integers(20), np.random.randint(20), random.randrange(20)})
        class Channel:
            def __init__(self, loss):
                self.loss = loss
            def __call__(self, paths):
                return paths.gaussian() * 1e-5 / self.loss
        class Beam:
            calls = 0
            def __call__(self, h):
                self.calls += 1
                return h[self.calls % len(h)]
        """,
    )
    overrides = {"scheduling.policy": f"{path}:select", "uplink.beamformer": f"{path}:Beam"}
    overrides |= {"channel.model": f"{path}:Channel", "channel.options.loss": 2}
    rng_state = np.random.get_state()[1].copy()
    resumed = simulate(overrides | {"rounds": 7}, out=simulate(overrides).path, resume=True)
    same_tables(resumed.path, simulate(overrides | {"rounds": 7}).path)
    assert (np.random.get_state()[1] == rng_state).all()
