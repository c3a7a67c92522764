"""The report, as a file and in a real browser."""

import base64
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import netsim
from netsim import InputError
from netsim.cli import main

MARKUP = "<script>document.title='hacked'</script>"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OVERRIDES = {"training.enabled": False, "rounds": 2, "devices.count": 3, "uplink.scheme": "tdma"}
# The report forbids scripts, so an enclosing page inspects it.
VIEWER = """<!DOCTYPE html><pre id="seen"></pre>
<iframe src="report.html" width="1000" height="600" onload="
  const page = this.contentDocument;
  const getVisibleSeries = () => [...page.querySelectorAll('figure svg')].map(svg => [...new Set(
    [...svg.querySelectorAll('.series')].filter(g => g.getBoundingClientRect().width > 0)
      .map(g => g.classList[1]))]);
  const visible = [getVisibleSeries()];
  for (const label of [0, 1, 0].map(index => page.querySelectorAll('label')[index])) {
    label.click();
    visible.push(getVisibleSeries());
  }
  seen.textContent = JSON.stringify({
    visible,
    title: page.title,
    text: page.body.innerText,
    scripts: page.scripts.length,
    widths: [...page.images].map(image => image.naturalWidth),
    requests: this.contentWindow.performance.getEntriesByType('resource').map(each => each.name),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  })"></iframe>"""


def extract_figures(page):
    """Return each figure's SVG by title."""
    matches = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    figures = {title: base64.b64decode(data).decode() for title, data in matches}
    figures |= dict(re.findall('<figure aria-label="([^"]*)">(.*?</svg>)', page, re.DOTALL))
    return {html.unescape(title): svg for title, svg in figures.items()}


def extract_table(page, title):
    body = page.split(f"<summary>{title}")[1].split("</table>")[0]
    rows = [re.findall("<td[^>]*>(.*?)</td>", row, re.DOTALL) for row in body.split("<tr>")[2:]]
    return [[html.unescape(cell) for cell in row] for row in rows]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A sweep with low noise, high noise, and a beamformer that raises."""
    directory = tmp_path_factory.mktemp("report")
    (directory / "plugin.py").write_text(f"def broken(h):\n    raise ValueError({MARKUP!r})\n")
    (directory / "study.toml").write_text(
        'base = "circle_120m"\nseeds = [1, 2]\nrounds = 4\n"devices.count" = 3\n'
        '"model.name" = "mlp"\n"model.spiking" = false\n"uplink.beamformer" = "matched-filter"\n'
        f'[cases."{MARKUP}".grid]\n"channel.noise_dbm" = ["none", 0]\n'
        '[cases.broken.grid]\n"uplink.beamformer" = ["plugin.py:broken"]\n'
    )
    with pytest.warns(RuntimeWarning, match="2 of 6 runs failed"):
        netsim.sweep(directory / "study.toml", out=directory / "sweep", jobs=1)
    return netsim.load(directory / "sweep")


@pytest.fixture(scope="module")
def page(sweep):
    assert (
        main(
            [
                "report",
                str(sweep.path),
                "--target",
                "0.5",
                "--tables",
                str(sweep.path.parent / "tables"),
            ]
        )
        == 0
    )
    return (sweep.path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def run(tmp_path):
    return netsim.run("circle_120m", out=tmp_path / "run", overrides=OVERRIDES)


def test_sweep_report_has_all_figures_and_is_self_contained(page):
    titles = " | ".join(extract_figures(page))
    for title in (
        *("against round", "against simulated time", "against devices' energy"),
        *("Latency of a mean round", "energy of a mean round", "Measured against predicted"),
        *("by channel.noise_dbm", "Devices and servers", "Timeline", "Batteries"),
        *("Transmit power by device and round", "energy at the end, by channel.noise_dbm"),
    ):
        assert title in titles
    assert f'<meta name="generator" content="netsim {netsim.__version__}">' in page[:1000]
    for text in (page, *extract_figures(page).values()):
        assert "<script" not in text
        assert not re.findall(r'(?:src|href)="(?!data:|#)', text)


def test_report_starts_with_what_was_simulated(page):
    description = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page.split("</dl>")[0]))
    assert description["Devices"].startswith("3 devices; hardware mobile-cpu")
    assert description["Uplink"].startswith("AirComp; beamformer matched-filter")
    assert "model mlp; spiking off" in description["Learning"]
    assert "time steps" not in description["Learning"] and "bits" not in description["Uplink"]
    assert "channel.noise_dbm: none or 0 dBm" in description["Varied"]
    assert description["Seeds"] == "1 and 2"


def test_learning_curves_are_bands(page):
    svg = next(svg for title, svg in extract_figures(page).items() if "against round" in title)
    assert svg.count("fill-opacity: 0.15") == 2 and "opacity: 0.35" not in svg


def test_plots_that_show_nothing_become_notes(page, run):
    assert "Not drawn (the front at the target): it would be a single point" in page
    assert "(time by channel.noise_dbm): the key does not change it" in page
    assert re.search(r"\(clock[^)]*\): it is the same for all devices and rounds", page)
    titles = " | ".join(extract_figures(netsim.report(run).read_text("utf-8")))
    assert "Uplink grants" in titles
    assert "Time and energy" not in titles and "statuses" not in titles


def test_exported_tables_match_metrics_and_page(sweep, page):
    directory = sweep.path.parent / "tables"
    links = re.findall('download="(netsim-[a-z-]+.(?:csv|tex))" href="[^,]*,([^"]*)"', page)
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert {name: base64.b64decode(data) for name, data in links} == files
    results = pd.read_csv(directory / "netsim-results.csv")
    columns = ["setting", "channel.noise_dbm", "seeds", "accuracy", "accuracy_low", "energy_j"]
    pd.testing.assert_frame_equal(
        results[columns], netsim.metrics.mean_ci(sweep)[columns], check_dtype=False
    )

    accuracy = sweep.runs["accuracy"].to_numpy()
    differences = pd.read_csv(directory / "netsim-differences.csv")
    assert differences["accuracy"][0] == pytest.approx((accuracy[2:4] - accuracy[:2]).mean())
    cell = extract_table(page, "At the end")[0][2].replace("±", r"$\pm$")
    assert f" & 2 of 2 & {cell} & " in files["netsim-results.tex"].decode()


def test_in_memory_traces_are_reported_with_labels_and_baseline(run, tmp_path, monkeypatch):
    tables = {
        name: run.get_dataset(name).to_table() for name in ("rounds", "devices", "blocks", "events")
    }
    traces = [
        netsim.Trace.from_tables(
            tables,
            run.info
            | {"netsim_version": version, "versions_by_round": [{"netsim_version": version}]},
            run.scenario | {"rounds": count},
        )
        for count, version in ((2, "0.1.0"), (3, "0.2.0"))
    ]
    monkeypatch.chdir(tmp_path)
    assert netsim.report(traces[0]) == Path("report.html")
    page = netsim.report(traces, baseline="rounds=3", labels={"rounds=3": "Reference"}).read_text(
        "utf-8"
    )
    assert extract_table(page, "Paired differences")[0][:4] == ["rounds 2", "Reference", "1", "0"]
    assert "several versions of netsim (0.1.0, 0.2.0)" in page


def test_tables_match_sweep_results(sweep, page):
    noiseless, noisy, broken = extract_table(page, "To reach 50%")
    assert noiseless[:2] == [f"{MARKUP}: noise none", "2 of 2"]
    assert noisy[1:] == ["0 of 2", "–", "–", "–", "–", "rounds (2 runs)"]
    assert broken[-1] == "failed (2 runs)"

    first, second = 100 * sweep.runs["accuracy"][:2]
    row = extract_table(page, "At the end")[0]
    mean, half_width = map(float, row[2].split(" ± "))
    assert mean == pytest.approx((first + second) / 2, abs=0.05 * half_width)
    assert half_width == pytest.approx(12.706 * abs(first - second) / 2, rel=0.05)
    # The servers' energy is large and the same for both seeds, so this interval is narrow.
    mean, half_width = map(float, row[6].split(" ± "))
    expected = netsim.metrics.totals(sweep)["total_j"][:2].mean()
    assert mean == pytest.approx(expected, abs=0.05 * half_width)
    assert [MARKUP in row[-1] for row in extract_table(page, "Runs that are not finished")] == [
        True
    ] * 2


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")
def test_report_renders_in_chromium(page, tmp_path):
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    (tmp_path / "viewer.html").write_text(VIEWER)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--allow-file-access-from-files"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [CHROMIUM, *flags, "--dump-dom", (tmp_path / "viewer.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom)[1]))
    assert seen["title"] == "sweep · netsim" and MARKUP in seen["text"]
    expected = [["series-0", "series-1"], ["series-1"], [], ["series-0"]]
    assert seen["visible"] == [[series] * 3 for series in expected]
    assert (seen["scripts"], seen["requests"], seen["overflow"]) == (0, [], 0)
    assert len(seen["widths"]) == page.count("<img ") and min(seen["widths"]) > 0


def test_report_without_training_is_reproducible_and_lists_omissions(run):
    path = netsim.report(run.path)
    page = path.read_text(encoding="utf-8")
    assert path == run.path / "report.html"
    assert "training is off" in page and "Test accuracy" not in page
    assert f"<dd>{run.rounds['energy_j'].sum():.4g} J</dd>" in page
    assert netsim.report([run]).read_text(encoding="utf-8") == page
    netsim.run("circle_120m", out=run.path, overrides=OVERRIDES, overwrite=True)
    assert not path.exists()


def test_runs_are_labeled_by_differing_keys(run, tmp_path, monkeypatch):
    other = netsim.run("circle_120m", out=tmp_path / "b", overrides=OVERRIDES | {"uplink.bits": 2})
    monkeypatch.chdir(tmp_path)
    assert netsim.report([run, other]) == Path("report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert [row[0] for row in extract_table(page, "At the end")] == [
        "uplink bits 8",
        "uplink bits 2",
    ]


def test_report_of_run_without_rounds(run):
    for part in run.path.glob("*.parquet/part-*"):
        pq.write_table(pq.read_table(part).slice(0, 0), part)
    (run.path / "run.json").unlink()
    (run.path / "checkpoint" / "state.npz").unlink()
    page = netsim.report(run.path, target_accuracy=0.5).read_text(encoding="utf-8")
    assert "1 run is not finished" in page and not extract_figures(page)


def test_file_size_is_independent_of_device_count(run, tmp_path):
    overrides = OVERRIDES | {"devices.count": 2000, "rounds": 1}
    large = netsim.run("circle_120m", out=tmp_path / "large", overrides=overrides)
    assert netsim.report(large).stat().st_size < 2 * netsim.report(run).stat().st_size


def test_invalid_input_writes_no_file(run, tmp_path):
    scenario = (run.path / "scenario.toml").read_text()
    for out, message in [
        (run.path / "scenario.toml", "not a netsim report"),
        (run.path / "scenario.toml" / "report.html", "--out"),
        (tmp_path, "must name a file"),
    ]:
        with pytest.raises(InputError, match=message):
            netsim.report(run, out)
    with pytest.raises(InputError, match="target accuracy is 90"):
        netsim.report(run, target_accuracy=90)
    with pytest.raises(InputError, match="labels has 'other'"):
        netsim.report(run, labels={"other": "Other"})
    with pytest.raises(InputError, match="another --tables"):
        netsim.report(run, tables=run.path / "scenario.toml")
    assert main(["report", str(run.path), "--baseline", "other"]) == 2
    assert main(["report", str(tmp_path)]) == 2
    assert (run.path / "scenario.toml").read_text() == scenario
    assert not list(tmp_path.rglob("*.html"))


def test_documented_examples_run(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/metrics.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(re.findall("```python\n(.*?)```", text, re.DOTALL)), namespace)
    assert len(netsim.metrics.cheapest(namespace["runs"], 0.4, within_s=1.0)) == 2
    assert Path("accuracy.pdf").exists() and Path("schemes.html").exists()
