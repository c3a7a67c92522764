"""docs/tutorial.md, followed word for word from the step after the install."""

import os
import re
import subprocess
import sys
from pathlib import Path

import netsim

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_tutorial_runs_and_prints_its_stated_results(tmp_path):
    install, *blocks = re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL)
    assert "pip install" in install[1]
    script = []
    for language, code in blocks:
        name = code.splitlines()[0].removeprefix("# ")
        script.append(code if language == "sh" else f"cat > {name} <<'END'\n{code}END\n")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-e", "-c", "".join(script)],
        cwd=tmp_path,
        env=os.environ | {"PATH": search},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert "Proven optimal: 100 of 100" in done.stdout
    assert float(re.search(r"Excess error: mean (\S+) dB", done.stdout)[1]) > 0

    directory = tmp_path / "my_study"
    assert (directory / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert (
        len(
            netsim.metrics.pareto_front(directory / "runs" / "policies", 0.7).dropna(
                subset="time_s"
            )
        )
        == 5
    )
    assert "my_ideas.py:reweighted" in (directory / "report.html").read_text("utf-8")
    rounds = netsim.load(directory / "runs" / "mine").rounds
    first = rounds[rounds["round"] == 1].pivot(
        index=["channel.noise_dbm", "seed"], columns="uplink.beamformer", values="mse_predicted"
    )
    assert len(first) == 4
    assert (first["bnb"] < first["my_ideas.py:reweighted"]).all()
