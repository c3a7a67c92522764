import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(os.name != "posix", reason="assumes the layout of a POSIX environment")
def test_wheel_is_complete_and_runs_from_a_read_only_directory(tmp_path):
    source, environment, work = tmp_path / "source", tmp_path / "env", tmp_path / "work"
    for directory in ("netsim", "scenarios"):
        shutil.copytree(
            ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    files = [str(p.relative_to(source)) for p in source.rglob("*") if p.is_file()]
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {name if name.startswith("netsim") else f"netsim/{name}" for name in files}
    assert expected <= set(zipfile.ZipFile(wheel).namelist())

    # The new environment borrows the dependencies, which are gigabytes, but not this checkout.
    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-compile", wheel], check=True, capture_output=True)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    # Root ignores permissions, so a file takes the place of each cache directory.
    for directory in [site / "netsim", *filter(Path.is_dir, (site / "netsim").rglob("*"))]:
        (directory / "__pycache__").touch()

    work.mkdir()
    variables = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "PYTHONPATH")}
    variables |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path / "cache")}
    for words in ("init", "circle_120m --set rounds=1 --out run --quiet", "report run"):
        command = [environment / "bin" / "netsim", *words.split()]
        done = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    assert (work / "scenarios" / "circle_120m.toml").exists()
    assert (work / "run" / "report.html").exists()
    assert list((tmp_path / "cache").rglob("*.nbi"))
