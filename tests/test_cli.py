import os
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import netsim
from netsim.cli import main
from netsim.config.loading import get_bundled_directory
from netsim.core.compilation import compilation_callbacks
from netsim.simulation import compilation

NETSIM_COMMAND = [sys.executable, "-m", "netsim"]
SCENARIO_NAMES = [
    "aircomp_vs_digital",
    "stragglers",
    "battery_lifetime",
    "asynchronous",
    "several_cells",
    "private_aircomp",
    "byzantine_aircomp",
]


def test_main_scenario_reaches_90_percent_with_every_beam_certified(tmp_path):
    process = subprocess.run(
        [*NETSIM_COMMAND, "circle_120m"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    (directory,) = (tmp_path / "runs").iterdir()
    trace = netsim.load(directory)
    assert trace.rounds.accuracy.iloc[-1] >= 0.9
    assert trace.designs.certified.tolist() == [True] * 30
    spent_j = 50 * 20 - trace.devices.query("round == 30").battery_j.sum()
    assert trace.rounds.energy_j.sum() == pytest.approx(spent_j)
    for expected_text in (
        f"{trace.rounds.accuracy.iloc[-1]:.1%}",
        f"{spent_j:.4g} J",
        "perfect channel",
        directory.name,
    ):
        assert expected_text in process.stdout
    lines = filter(str.strip, process.stderr.splitlines())
    assert all("/30" in line or line.startswith("Compiling") for line in lines)  # no warning


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_bundled_scenario_runs(name, tmp_path, capsys):
    assert main([name, "--set", "rounds=3", "--out", str(tmp_path), "--quiet"]) == 0
    assert netsim.load(tmp_path).rounds.participants.min() > 0
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("circle_120m --set devices.cuont=3", "Did you mean 'devices.count'"),
        ("circle_120m --set rounds", "KEY=VALUE"),
        ("circle_120m --resume", "--resume needs --out"),
        ("circle_120m --set uplink.beamformer=absent.py:f", "uplink.beamformer: there is no file"),
        ("circle_120m --set devices.count=5000", "5000"),
        ("absent.toml", "no such file"),
        ("check circle_120m --set uplink.resource_blocks=99", "holds 51"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err.replace(",", "")
    assert not list(tmp_path.iterdir())


def test_invalid_setting_is_rejected_before_any_heavy_import():
    code = """
import sys, netsim.cli
assert netsim.cli.main(["circle_120m", "--set", "rounds=-1"]) == 2
assert not {"torch", "numba", "pandas", "pyarrow", "cvxpy", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_check_prints_the_budget_without_data(capsys):
    resnet = ["--set", "model.name=resnet18", "--set", "data.dataset=cifar10"]
    assert main(["check", "circle_120m", *resnet, "--set", "devices.battery_j=none"]) == 0
    stdout = capsys.readouterr().out
    for expected_text in (
        "51 of 51",
        "-96.4 dBm",
        "11,181,642 parameters",
        "762 slots",
        "20 uploaded",
    ):
        assert expected_text in stdout


def test_init_copies_the_scenarios_and_keeps_edits(tmp_path):
    (tmp_path / "circle_120m.toml").write_text("seed = 9")
    assert main(["init", str(tmp_path)]) == 0
    assert {p.name for p in tmp_path.iterdir()} == {
        p.name for p in get_bundled_directory().glob("*.toml")
    }
    assert (tmp_path / "circle_120m.toml").read_text() == "seed = 9"


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 1)])
def test_signal_stops_the_run_and_prints_the_resume_command(write, tmp_path, signal_number, status):
    policy = write(
        "stop.py",
        f"""
        import os
        def select(view):
            if view.round == 3 and "STOP" in os.environ:
                os.kill(os.getpid(), {int(signal_number)})
            return view.candidates
        """,
    )
    out = tmp_path / "a b"
    arguments = [
        "circle_120m",
        "--out",
        out,
        "--set",
        "training.enabled=false",
        "--set",
        f"scheduling.policy={policy}:select",
    ]
    process = subprocess.run(
        [*NETSIM_COMMAND, *arguments], env=os.environ | {"STOP": ""}, capture_output=True, text=True
    )
    assert process.returncode == status and "Traceback" not in process.stderr
    assert netsim.load(out).info["status"] == "interrupted"
    assert main(shlex.split(process.stderr.splitlines()[-1])[3:]) == 0
    assert len(netsim.load(out).rounds) == 30


def test_resume_command_works_for_a_directory_name_with_a_leading_dash(
    tmp_path, monkeypatch, capsys
):
    def fail_round(*arguments):
        raise netsim.RunError("injected failure")

    monkeypatch.chdir(tmp_path)
    settings = ["--set", "training.enabled=false", "--set", "rounds=2"]
    with monkeypatch.context() as patch:
        patch.setattr("netsim.simulation.round.Round.finish", fail_round)
        assert main(["circle_120m", "--out=-name", *settings]) == 1
    assert main(shlex.split(capsys.readouterr().err.splitlines()[-1])[3:]) == 0
    assert len(netsim.load("-name").rounds) == 2


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [("check circle_120m --set uplink.scheme=ideal", "1"), ("init", ""), ("--help", "")],
)
def test_closed_stdout_prints_no_traceback(arguments, unbuffered, tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as stdout:
        process = subprocess.run(
            [*NETSIM_COMMAND, *arguments.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert (process.returncode, process.stderr) == (1, "")


@pytest.mark.parametrize(("command", "expected_count"), [("run", 1), ("sweep", 1), ("--quiet", 0)])
def test_compilation_is_announced_once(command, expected_count, write, tmp_path):
    write(
        "compiled.py",
        """
        import numba
        import netsim.core.simd
        def select(view):
            return view.candidates[: numba.njit(lambda: 2)()]
        """,
    )
    text = 'rounds = 2\ntraining.enabled = false\nuplink.scheme = "ideal"\n'
    text += 'scheduling.policy = "compiled.py:select"\n' + "seeds = [1, 2]" * (command == "sweep")
    arguments = [*NETSIM_COMMAND, command, write("input.toml", text)]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stderr.count("Compiling kernels") == expected_count


@pytest.mark.parametrize(
    ("command", "unused_modules"), [("check", {"pandas"}), ("run", {"matplotlib"})]
)
def test_network_without_beams_imports_no_compiler_and_no_torch(command, unused_modules, tmp_path):
    settings = "--set training.enabled=false --set rounds=1 --set uplink.scheme=ofdma"
    code = f"""
import sys, netsim.cli
assert netsim.cli.main("{command} circle_120m {settings}".split()) == 0
loaded = ({unused_modules} | {{"torch", "numba", "scipy", "sklearn", "cvxpy"}}) & set(sys.modules)
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_solver_is_compiled_in_a_child_process_only_after_a_training_kernel(monkeypatch):
    def notify(module):
        for callback in compilation_callbacks:
            callback(SimpleNamespace(__module__=module))

    monkeypatch.setattr(compilation, "count_cores", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", popen := Mock())
    with compilation.compile_solver_concurrently(netsim.load_scenario()):
        notify("netsim.beamforming.tree")
        assert not popen.called
        notify("netsim.training.kernels.cpu.neurons")
        notify("netsim.training.kernels.cpu.neurons")
        assert popen.call_count == 1 and not popen.return_value.wait.called
        notify("netsim.beamforming.tree")
        assert popen.return_value.wait.called
    assert not compilation_callbacks


def test_exit_prints_nothing_with_triton_loaded(tmp_path):
    pytest.importorskip("triton")
    code = "import triton, netsim.cli; netsim.cli.run_program()"
    command = [sys.executable, "-c", code, "init", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
