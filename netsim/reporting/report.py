"""Write one offline HTML page for a run, several runs or a sweep."""

import os
import warnings
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib.style

from netsim.errors import InputError, RunError
from netsim.reporting.comparison import Comparison, TraceLike, load_comparison
from netsim.reporting.report_sections import build_sections
from netsim.reporting.report_summary import build_headline, build_summary
from netsim.reporting.report_svg import create_data_uri
from netsim.reporting.report_tables import build_tables
from netsim.reporting.statistics import Baseline
from netsim.storage.files import write_text
from netsim.storage.run_directory import REPORT_MARK
from netsim.version import VERSION

__all__ = ["report"]

MAX_TABLE_ROWS = 1000  # on the page; the exported files have all rows
MAX_EXPANDED_ROWS = 24


def report(
    paths: TraceLike | Iterable[TraceLike],
    out: str | os.PathLike[str] | None = None,
    *,
    target_accuracy: float | None = None,
    baseline: Baseline | None = None,
    labels: Mapping[str, str] | None = None,
    tables: str | os.PathLike[str] | None = None,
) -> Path:
    """Write an offline HTML report, and optionally its tables as CSV and LaTeX.

    Parameters
    ----------
    paths : Trace, path, or list of them
        Runs and sweeps.
    out : path, optional
        The output file. Default: report.html in the directory of a single stored source, and
        otherwise in the working directory.
    target_accuracy : float, optional
        Also report the costs of reaching this test accuracy, in (0, 1].
    baseline : str or dict, optional
        The baseline of the paired differences, as for `metrics.paired_differences`.
        Default: the first setting with a finished run.
    labels : dict of str to str, optional
        Names to show for settings, by label. They are literal text.
    tables : path, optional
        A directory in which to write each table as netsim-NAME.csv and netsim-NAME.tex.

    Returns
    -------
    Path
        The HTML file.

    Raises
    ------
    InputError
        If an argument is invalid, or if `out` exists and is not a netsim report.
    """
    comparison = load_comparison(paths)
    path = _resolve_output_path(comparison, out)
    if unknown := [label for label in labels or {} if label not in comparison.settings]:
        raise InputError(
            f"labels has {unknown[0]!r}; expected keys among {comparison.settings[:20]}"
        )
    comparison.display_names.update(labels or {})
    report_tables = build_tables(comparison, target_accuracy, baseline)
    exports = {
        table.name: {"csv": table.to_csv(), "tex": table.to_latex()} for table in report_tables
    }
    # After a reset, the page does not depend on the user's rcParams.
    style = matplotlib.style.context("netsim.reporting.report", after_reset=True)
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser has other fonts
        sections = build_sections(comparison, target_accuracy)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["data_uri"] = create_data_uri
    template = files("netsim.reporting").joinpath("report_template.html").read_text("utf-8")
    page = environment.from_string(template).render(
        version=VERSION,
        title=", ".join(comparison.names)
        if len(comparison.names) <= 4
        else f"{len(comparison.runs)} runs",
        summary=build_summary(comparison),
        headline=build_headline(comparison),
        unfinished_count=int((comparison.runs["status"] != "finished").sum()),
        tables=report_tables,
        exports=exports,
        max_rows=MAX_TABLE_ROWS,
        max_expanded_rows=MAX_EXPANDED_ROWS,
        sections=sections,
    )
    if tables is not None:
        for name, texts in exports.items():
            for suffix, text in texts.items():
                _write_file(Path(tables).expanduser() / f"netsim-{name}.{suffix}", text, "--tables")
    _write_file(path, page, "--out")
    return path


def _resolve_output_path(comparison: Comparison, out: str | os.PathLike[str] | None) -> Path:
    first, *others = comparison.traces
    directory = first.path if first.is_stored and not others else Path()
    path = directory / "report.html" if out is None else Path(out).expanduser()
    try:
        if not path.exists():
            return path
        if not path.is_file():
            raise InputError(f"--out {path} must name a file, such as {path / 'report.html'}")
        with path.open("rb") as file:
            start = file.read(1000)
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}") from None
    if start and REPORT_MARK not in start:
        raise InputError(f"{path} is not a netsim report, so it is kept. Choose another --out.")
    return path


def _write_file(path: Path, text: str, option: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text.encode(errors="replace").decode())  # a path may be invalid Unicode
    except (OSError, RunError) as error:
        raise InputError(f"{error}. Choose another {option}.") from None
