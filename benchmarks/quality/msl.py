"""The specifications of the MSL optimizers, their training modes, studies and ablations."""

import functools
from pathlib import Path
from typing import Any

import keras
from keras.optimizers import Optimizer

import mslfun
from benchmarks.quality import fit_modes
from benchmarks.quality.ablations import ABLATIONS
from benchmarks.quality.cache import hash_sources
from benchmarks.quality.optimizer_spec import OptimizerSpec
from benchmarks.quality.task import Task
from benchmarks.quality.training import OptimizerFactory

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "mslfun"
_RULE_PATTERNS = "rules/*smoothed*.py", "directions/adaptive.py"


def compute_version(*patterns: str, source: str = "") -> str:
    """Hash the default rule, the package files that match `patterns`, and `source`."""
    paths = {path for p in (*_RULE_PATTERNS, *patterns) for path in PACKAGE_DIRECTORY.glob(p)}
    return hash_sources([*(path.read_text() for path in sorted(paths)), source])


def _create_factory(class_name: str, **arguments: Any) -> OptimizerFactory:
    return lambda task, model, **kwargs: getattr(mslfun, class_name)(**arguments, **kwargs)


def _create_paper_adam(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    batch_count = max(1, round(len(task.load_data().train[1]) / task.batch_size))
    return mslfun.MSLOptimizer(mslfun.paper.msl_adam(batches_per_epoch=batch_count), **kwargs)


def _create_half_length_adam(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return mslfun.MSLAdam(total_steps=task.step_count // 2, **kwargs)


def _create_ablation_spec(name: str, method: mslfun.Method) -> OptimizerSpec:
    return OptimizerSpec(
        f"ablation_{name}",
        name.replace("_", " "),
        _create_factory("MSLOptimizer", method=method),
        is_study=True,
        reference="msl_adam",
        replaces="adam",
        version=compute_version(source=repr(repr(method))),
    )


_adam, _sgdm, _soap = map(_create_factory, ("MSLAdam", "MSLSGDM", "MSLSoap"))
_create_spec = functools.partial(OptimizerSpec, replaces="adam", version=compute_version())
_create_study = functools.partial(_create_spec, is_study=True)
_create_soap_spec = functools.partial(
    _create_spec,
    version=compute_version("directions/soap.py", "presets.py"),
    requires_hidden_layers=True,
)

# The training modes of `MSLAdam()`, by their label in the report.
MODE_SPECS = {
    "fit": _create_spec("msl_adam", "MSLAdam()", _adam),
    "EarlyStopping": _create_spec(
        "early_stopping", "MSLAdam(), EarlyStopping", _adam, fit=fit_modes.fit_early_stopping
    ),
    "unknown length": _create_spec(
        "unknown_size", "MSLAdam(), unknown length", _adam, fit=fit_modes.fit_unknown_size
    ),
    "tape loop": _create_spec("tape", "MSLAdam(), tape loop", _adam, loop="tape"),
}
MSL_SPECS = [
    MODE_SPECS["fit"],
    _create_spec(
        "msl_adamw", "MSLAdamW()", _create_factory("MSLAdamW"), reference="adamw", replaces="adamw"
    ),
    _create_spec("msl_sgdm", "MSLSGDM()", _sgdm, replaces="sgd"),
    _create_spec(
        "msl_nesterov",
        "MSLSGDM(nesterov=True)",
        _create_factory("MSLSGDM", nesterov=True),
        reference="nesterov",
        replaces="nesterov",
    ),
    _create_soap_spec("msl_soap", "MSLSoap()", _soap),
    _create_soap_spec("msl_soap_half", "MSLSoap(), half the steps", _soap, step_fraction=0.5),
    _create_spec(
        "paper_adam",
        "the paper's MSL-Adam",
        _create_paper_adam,
        version=compute_version("paper.py"),
    ),
]
STUDY_SPECS = [
    _create_study("beta_0.5", "β = 0.5", _create_factory("MSLAdam", beta_1=0.5)),
    _create_study("beta_0.99", "β = 0.99", _create_factory("MSLAdam", beta_1=0.99)),
    _create_study("gradients", "gradients only", _adam, loop="gradients", reference="tape"),
    _create_study(
        "sgdm_tape", "MSLSGDM(), tape loop", _sgdm, loop="tape", reference="sgd", replaces="sgd"
    ),
    _create_soap_spec("soap_tape", "MSLSoap(), tape loop", _soap, loop="tape", is_study=True),
    _create_study("ten_fits", "ten calls of fit", _adam, fit=fit_modes.fit_ten_times),
    _create_study("overtime", "twice total_steps", _create_half_length_adam),
]
ABLATION_SPECS = [_create_ablation_spec(name, method) for name, method in ABLATIONS.items()]
