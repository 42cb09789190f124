"""The GPU benchmark's two routes, on the CPU with a tiny model."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from benchmarks.gpu import measurement, workloads
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.report import format_report
from benchmarks.quality.data import split_rows

ROOT = Path(__file__).parents[2]
RUN_WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(tensorflow=None, keras=None, mslfun=None)
from benchmarks.gpu.__main__ import main
main()
"""


def create_tiny_model():
    layers = [keras.layers.Rescaling(0.1, -0.5), keras.layers.Dense(8, "tanh")]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *layers, keras.layers.Dense(4)])


def load_tiny_data():
    x = np.random.default_rng(0).integers(10, size=(500, 4))
    return workloads.name_arrays(split_rows(x, x.argmax(1)))


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    "optimizers", [["adam"], pytest.param(["adam", "msl_soap"], marks=pytest.mark.slow)], ids=str
)
def test_exported_programs_train_like_tensorflow(optimizers, tmp_path, monkeypatch):
    settings = measurement.Settings("tiny", 32, 100, {"adam": 0.0316})
    workload = workloads.Workload(create_tiny_model, load_tiny_data, settings, "float32")
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", workload)
    selection = ["--workloads", "tiny", "--optimizers", *optimizers]
    main(["run", str(tmp_path / "direct"), *selection])
    main(["export", str(tmp_path), *selection])
    arguments = ["run", tmp_path / "exported", "--programs", tmp_path, *selection]
    subprocess.run([sys.executable, "-c", RUN_WITHOUT_TENSORFLOW, *arguments], cwd=ROOT, check=True)

    direct, exported = read_records(tmp_path / "direct"), read_records(tmp_path / "exported")
    assert len(exported) == 2 * len(optimizers)
    assert exported[-1]["held_out"] < 0.8 * exported[0]["losses"][0]
    for expected, actual in zip(direct, exported, strict=True):
        key = "losses" if "losses" in expected else "held_out"
        assert actual[key] == pytest.approx(expected[key], rel=1e-2)


def test_jax_route_parses_as_python_3_12():
    for name in "__main__", "jax_trainer", "measurement", "report":
        source = (ROOT / "benchmarks" / "gpu" / f"{name}.py").read_text()
        assert ast.parse(source, feature_version=(3, 12)).body


def test_rate_search_skips_diverged_runs():
    def get_loss(rate):
        return np.nan if rate > 0.02 else abs(np.log(rate / 1e-3))

    assert measurement._find_best_rate(get_loss, 0.0316) == 1e-3


def test_report_compares_with_adam_and_with_the_cpu():
    def make_record(optimizer, seconds, held_out):
        timings = {"compile_seconds": 7, "step_seconds": [0.002], "seconds": seconds}
        labels = {"workload": "net", "optimizer": optimizer, "is_reference": False}
        return labels | timings | {"losses": [2.002], "held_out": held_out, "step_count": 1000}

    records = [make_record("adam", 4, 1.0), make_record("a", 3, 0.9), make_record("b", 2, 1.1)]
    records.append(records[1] | {"is_reference": True, "losses": [2.0]})
    text = " ".join(format_report(records).split())
    assert "| net | a | 7 | 2.0 | 3.0 | 0.900 | 1000 | 0.75 | 1e-03 |" in text
    assert "| 1.100 | 1000 | not reached |" in text
