"""The CSV and LaTeX forms of a table."""

import csv
import io
import shutil
import subprocess

import pandas as pd
import pytest

from netsim.reporting.tables import Table, create_number_column, create_text_column

NAMES = ["[a_b] & 50% of $x^2$ #1", r"*\input{file} ~ <x> | y--z", 'say "a",\nthen b', "=1+1", "@x"]


@pytest.fixture
def table():
    frame = pd.DataFrame(
        {"setting": NAMES, "value": -1 / 3, "value_low": -0.5, "value_high": -1 / 6}
    )
    columns = [
        create_text_column("Setting", "setting"),
        create_number_column("Gain (%)", "value", 100),
    ]
    return Table("gains", "Gains", "A note\nin two lines.", frame, columns)


def test_csv_is_unrounded_and_has_no_formulas(table):
    header, *rows = csv.reader(io.StringIO(table.to_csv()))
    assert header == ["setting", "value", "value_low", "value_high"]
    assert [row[0] for row in rows] == [*NAMES[:3], "'=1+1", "'@x"]
    assert [float(cell) for cell in rows[0][1:]] == [-1 / 3, -0.5, -1 / 6]


def test_latex_escapes_special_characters(table):
    assert table.to_latex().splitlines()[:7] == [
        "% Gains. A note in two lines.",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Setting & Gain (\%) \\",
        r"\midrule",
        r"{[}a\_b{]} \& 50\% of \$x\textasciicircum{}2\$ \#1 & $-$33 $\pm$ 17 \\",
        r"{*}\textbackslash{}input\{file\} \textasciitilde{} \textless{}x\textgreater{} "
        r"\textbar{} y-{}-z & $-$33 $\pm$ 17 \\",
    ]


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler"
)
def test_latex_typesets_names_literally(table, tmp_path):
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs}"
    document = f"{preamble}\\begin{{document}}\n{table.to_latex()}\\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, "utf-8")
    for command in (["pdflatex", "-halt-on-error", "paper"], ["pdftotext", "-layout", "paper.pdf"]):
        subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    text = "".join((tmp_path / "paper.txt").read_text("utf-8").split())
    assert [name for name in NAMES if "".join(name.split()) not in text] == []
