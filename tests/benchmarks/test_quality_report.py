import re

import pytest

from benchmarks.quality.__main__ import main
from benchmarks.quality.cache import CacheEntry, hash_sources
from benchmarks.quality.registry import OPTIMIZERS


def save_run(results_directory, task, name, train, held_out=None, **metrics):
    run = {"train": train, "held_out": held_out or train, "seconds": 1, "cpu_seconds": 1}
    OPTIMIZERS[name].get_cache_entry(results_directory, task).save_run(None, 0, run | metrics)


def get_report(results_directory, capsys, *arguments):
    main(["--report-only", "--results", str(results_directory), *arguments])
    return re.sub(" +", " ", capsys.readouterr().out)


def test_hash_ignores_comments_and_docstrings():
    expected = hash_sources(["def f():\n    return 1"])
    assert hash_sources(['"""A."""\ndef f():\n    """B."""\n    return (1)  # C']) == expected
    assert hash_sources(["def f():\n    return 2"]) != expected


def test_results_of_another_version_are_not_reported(tmp_path, capsys):
    save_run(tmp_path, "mlp", "tuned_adam", 1)
    entry = CacheEntry(tmp_path, "mlp", "msl_adam", "0123456789")
    entry.save_run(None, 0, {"train": 1, "held_out": 1})
    assert "no results" in get_report(tmp_path, capsys, "--optimizers", "msl_adam")


def test_tables_and_plot(tmp_path, capsys):
    for task, loss, soap_loss in (("mlp", 2.2, 1.8), ("cnn", 2.6, 1.9), ("batch_2000", 1.8, 2.1)):
        save_run(tmp_path, task, "tuned_adam", 2)
        save_run(tmp_path, task, "adam", 2.3)
        save_run(tmp_path, task, "msl_adam", 1, loss, trials=0.2, bounded=loss / 10)
        save_run(tmp_path, task, "msl_soap_half", soap_loss, seconds=0.6)
    save_run(tmp_path, "separable", "tuned_adam", 0, steps=100)
    save_run(tmp_path, "separable", "msl_adam", 0, steps=900)

    text = get_report(tmp_path, capsys, "--plot", str(tmp_path / "plot.png"))
    summary = "3 | 0.900 | 0.900 (batch_2000) | 1.200 | 1.300 (cnn) | 1.100 | 1.300 (cnn) |"
    assert f"| MSLAdam() ÷ tuned Adam | {summary}" in text
    assert "| fit | 0.900 | 1.200 | | 1 of 3: cnn 1.13 |" in text
    assert "| MSLAdam() | 900 (9.00) |" in text
    assert "| MSLAdam(): bounded | 0.200 | 0.260 (cnn) |" in text
    assert "training loss | 0 of 1 (0%) | 2 of 2 (100%) | 2 of 3 (67%) |" in text
    assert "batch ≥ 128, median | ∞ | 0.600 | ∞ |" in text
    assert (tmp_path / "plot.png").stat().st_size > 10_000
    assert "| cnn | 1.300 |" in get_report(tmp_path, capsys, "--contenders", "msl_adam")


def test_mode_table_reports_the_worst_accuracy_difference(tmp_path, capsys):
    for task, accuracy in (("resnet18_full", 0.6), ("minilm_full", 0.9)):
        save_run(tmp_path, task, "tuned_adam", 1, accuracy=0.8)
        save_run(tmp_path, task, "adam", 1, accuracy=0.6)
        save_run(tmp_path, task, "tape", 1, accuracy=accuracy)
    text = get_report(tmp_path, capsys, "--optimizers", "modes")
    assert "| tape loop | | 1.111 | -20.0 (resnet18_full, of 2) | 0 of 2 |" in text
    assert "| minilm_full | 90.0% (+10.0) |" in text


def test_unknown_name_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit):
        get_report(tmp_path, capsys, "--tasks", "mlp,missing")
    assert "unknown name 'missing'" in capsys.readouterr().err
