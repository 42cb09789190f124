"""Each tutorial runs with `--short`, and writes the figures that the manual shows."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# For each tutorial, a pattern in its output and the names of its figures.
EXPECTED = {
    "quadratic": (
        r"optimal heavy ball +86",
        ["quadratic-curves", "quadratic-paths", "quadratic-sweeps"],
    ),
    "logistic": (r"correction and 0 after it", [f"logistic-0.05-figure{n}" for n in "1245"]),
    "momentum_methods": (r"MSL-Adam +\d\.\de", ["momentum-methods", "momentum-methods-variants"]),
    "keras_fit": (r"MSLAdam\(\) +0\.\d+ +0\.[89]", ["keras-search", "keras-sweep"]),
    "custom_loop": (r"(?s)Keras loop, MSLAdam.*(has identical weights.*){2}", ["custom-loop"]),
    "physics_informed": (r"MSLBFGS\(\) +\d\.\de-0[2-9]", ["physics-informed"]),
}
# tests/paper/test_claims.py runs the experiments of the first two.
SLOW = {"quadratic", "logistic", "physics_informed"}


@pytest.mark.usefixtures("close_figures")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in EXPECTED]
)
def test_tutorial_prints_results_and_writes_figures(name, tmp_path, monkeypatch, capsys):
    output_pattern, figure_names = EXPECTED[name]
    monkeypatch.setattr(sys, "argv", [name, "--short", "--out", str(tmp_path / "new")])
    runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"), run_name="__main__")
    assert re.search(output_pattern, capsys.readouterr().out)
    assert sorted(path.stem for path in tmp_path.glob("new/*.png")) == figure_names
    page = (ROOT / "docs/tutorials.md").read_text(encoding="utf-8")
    assert [x for x in figure_names if f"(figures/{x}.png)" not in page] == []


def test_quickstart_reaches_lower_loss_than_adam(capsys):
    runpy.run_path(str(ROOT / "tutorials/quickstart.py"))
    adam_loss, msl_loss = map(float, re.findall(r"training loss (\S+),", capsys.readouterr().out))
    assert msl_loss < adam_loss
