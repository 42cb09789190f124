"""The Python examples of each page run in order, and its relative links resolve."""

import re
import runpy
from pathlib import Path

import pytest

import mslfun

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.optimized
@pytest.mark.usefixtures("close_figures")
@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"  # AutoGraph needs the source file of a function
    script.write_text("\n".join(extract_examples(page)), encoding="utf-8")
    namespace = runpy.run_path(str(script))
    assert "mslfun" in namespace
    if page == "README.md":  # its example has no assertion of its own
        assert namespace["model"].history.history["loss"][-1] < 0.1 * namespace["y"].var()


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_reference_covers_every_export():
    reference = "".join(text for page, text in PAGES.items() if page.startswith("docs/reference/"))
    assert sorted(re.findall(r"^::: mslfun\.(\w+)$", reference, re.M)) == sorted(mslfun.__all__)
