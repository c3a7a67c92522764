import re
import runpy
from pathlib import Path

import pytest

import netsim

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["build_pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("module_name", ["", "beamforming", "metrics", "plots"])
def test_public_names_have_docstrings_and_api_entries(module_name):
    module = getattr(netsim, module_name) if module_name else netsim
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [name for name in module.__all__ if callable(getattr(module, name))]
    assert [name for name in names if not getattr(module, name).__doc__] == []
    assert [name for name in names if f"### `{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "name",
    [
        "runs.md",
        "plugins.md",
        "python.md",
        "data.md",
        "training.md",
        "beamforming.md",
        "joint-designs.md",
    ],
)
def test_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.S)
    plugin_blocks = [block for block in blocks if block.startswith("# my_ideas.py")]
    Path("my_ideas.py").write_text("\n".join(plugin_blocks), encoding="utf-8")
    exec("\n".join(block for block in blocks if block not in plugin_blocks), {})
    assert list(tmp_path.glob("runs/*/model.pt")) or "netsim.run" not in "".join(blocks)
