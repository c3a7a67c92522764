"""`netsim validate`."""

import pytest

from netsim.cli import main
from netsim.validation import comparisons
from netsim.validation.comparisons import Comparison


def test_all_comparisons_pass(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["validate"]) == 0
    assert "All 40 comparisons passed." in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_wrong_value_fails_the_command(capsys, monkeypatch):
    monkeypatch.setattr(comparisons, "COMPARISONS", (comparisons.compare_privacy,))
    monkeypatch.setattr(comparisons, "compute_epsilon", lambda mu, delta: 4.3772)
    assert main(["validate"]) == 1
    captured = capsys.readouterr()
    assert captured.out.count("FAILED") == 1
    assert "1 of 2 comparisons failed" in captured.err


@pytest.mark.parametrize(
    ("actual", "is_lower_bound", "expected"),
    [(2, False, False), (2, True, True), (0, True, False), (float("nan"), True, False)],
)
def test_lower_bound_is_one_sided(actual, is_lower_bound, expected):
    assert Comparison("", 1, actual, 0.1, is_lower_bound).passed == expected
