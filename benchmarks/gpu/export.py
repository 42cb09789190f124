"""Writes a training step as StableHLO with its initial state, for `jax_trainer` to run."""

import dataclasses
import gzip
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.gpu.measurement import Record
from benchmarks.gpu.tensorflow_trainer import TensorFlowTrainer
from benchmarks.gpu.workloads import Workload
from benchmarks.time_to_loss.search import STEP_FRACTIONS

_MAX_LITERAL_SIZE = 4096


def _describe_value(value: tf.Tensor | tf.Variable, is_weight: bool) -> Record:
    """Describe a large weight by its mean and deviation, and a large optimizer slot as zeros."""
    description = {"shape": value.shape.as_list(), "dtype": value.dtype.name}
    if value.shape.num_elements() <= _MAX_LITERAL_SIZE:
        return description | {"value": value.numpy().tolist()}
    if not is_weight:
        return description | {"value": 0}  # a zeroed optimizer equals a new one
    return description | {"mean": float(np.mean(value)), "std": float(np.std(value))}


def _export_function(
    trainer: TensorFlowTrainer, function: tf.types.experimental.Callable
) -> Record:
    """Return the program, and the value of each of its arguments after the batch, by name."""
    trace = function.get_concrete_function(*trainer.example_batch)
    variables = {id(variable.handle): variable for variable in trace.variables}
    names = {id(x.value.handle): f"weight {i}" for i, x in enumerate(trainer.model.weights)}
    names[id(trainer.schedule.peak.handle)] = "learning_rate"
    arguments = {
        names.get(id(x), f"{trace.name} {i}"): variables.get(id(x), x)
        for i, x in enumerate(trace.captured_inputs)
    }

    def describe_arguments(fraction: float) -> dict[str, Record]:
        trainer.set_run_length(fraction)
        others = {name: x for name, x in arguments.items() if not name.startswith("weight")}
        return {name: _describe_value(x, False) for name, x in others.items()}

    initial = describe_arguments(1.0)
    overrides = {
        fraction: {
            name: x for name, x in describe_arguments(fraction).items() if x != initial[name]
        }
        for fraction in STEP_FRACTIONS
    }
    get_ir = function.experimental_get_compiler_ir(*trainer.example_batch)
    # Only the HLO text says which output is the new value of which variable.
    aliases = re.findall(r"\{(\d+)\}: \((\d+), \{\}", get_ir("hlo").split("\n", 1)[0])
    return {
        "module": get_ir("stablehlo"),
        "output_indices": {int(argument): int(output) for output, argument in aliases},
        "arguments": {
            name: initial.get(name) or _describe_value(x, True) for name, x in arguments.items()
        },
        "overrides": overrides,
    }


def export_workload(
    directory: Path, name: str, workload: Workload, optimizer_names: Sequence[str]
) -> None:
    """Write the data, the settings, each optimizer's step and, with Adam's, the evaluation."""
    (directory / name).mkdir(parents=True, exist_ok=True)
    if not (data_path := directory / f"{workload.settings.data_name}.npz").exists():
        np.savez_compressed(data_path, allow_pickle=False, **workload.load_data())
    settings = dataclasses.asdict(workload.settings)
    (directory / name / "settings.json").write_text(json.dumps(settings))
    for optimizer_name in optimizer_names:
        trainer = TensorFlowTrainer(workload, optimizer_name)
        functions = {optimizer_name: trainer.train_function}
        if optimizer_name == "adam":
            functions["evaluation"] = trainer.loss_function
        for stem, function in functions.items():
            text = json.dumps(_export_function(trainer, function))
            (directory / name / f"{stem}.json.gz").write_bytes(gzip.compress(text.encode(), 4))
