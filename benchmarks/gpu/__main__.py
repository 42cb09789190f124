"""Benchmarks training steps on a GPU, in TensorFlow or as exported programs in JAX.

`run --programs` and `report` need only Python 3.12, NumPy and JAX, so TensorFlow is imported late.
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu import measurement
from benchmarks.gpu.measurement import Settings, Trainer
from benchmarks.gpu.report import format_report

type Job = tuple[str, Mapping[str, Trainer], Settings, Mapping[str, NDArray]]


def _load_jax_jobs(options: argparse.Namespace) -> Iterator[Job]:
    import jax

    from benchmarks.gpu.jax_trainer import load_trainers

    if options.reference:
        jax.config.update("jax_platforms", "cpu")
    print("device:", jax.devices()[0].device_kind)
    directory = options.programs
    for name, trainers in load_trainers(directory, options.workloads, options.optimizers).items():
        settings = Settings(**json.loads((directory / name / "settings.json").read_text()))
        yield name, trainers, settings, dict(np.load(directory / f"{settings.data_name}.npz"))


def _create_tensorflow_jobs(options: argparse.Namespace) -> Iterator[Job]:
    import tensorflow as tf

    if options.reference:
        tf.config.set_visible_devices([], "GPU")
    print("device:", tf.config.list_logical_devices()[-1].name)

    from benchmarks.gpu.tensorflow_trainer import TensorFlowTrainer
    from benchmarks.gpu.workloads import WORKLOADS

    for name in options.workloads:
        workload = WORKLOADS[name]
        trainers = {x: TensorFlowTrainer(workload, x) for x in options.optimizers}
        for trainer in trainers.values():
            trainer.compile_step()
        yield name, trainers, workload.settings, workload.load_data()


def _run_benchmark(options: argparse.Namespace) -> None:
    jobs = _load_jax_jobs(options) if options.programs else _create_tensorflow_jobs(options)
    for name, trainers, settings, data in jobs:
        job = trainers, settings, data
        if options.reference:
            records = measurement.profile_first_steps(*job, measurement.AGREEMENT_STEP_COUNT)
        else:
            records = itertools.chain(
                measurement.profile_first_steps(*job, measurement.PROFILE_STEP_COUNT),
                measurement.measure_time_to_loss(*job, options.sweep),
            )
        for record in records:
            with options.output.open("a") as file:
                labels = {"workload": name, "is_reference": options.reference}
                print(json.dumps(labels | record), file=file)


def _export_programs(options: argparse.Namespace) -> None:
    from benchmarks.gpu.export import export_workload
    from benchmarks.gpu.workloads import WORKLOADS

    for name in options.workloads:
        export_workload(options.programs, name, WORKLOADS[name], options.optimizers)


def _print_report(options: argparse.Namespace) -> None:
    lines = (line for path in options.paths for line in path.read_text().splitlines())
    print(format_report(map(json.loads, lines)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    commands = parser.add_subparsers(required=True)
    export = commands.add_parser("export", help="write the programs and the data")
    export.add_argument("programs", type=Path, help="the output directory")
    export.set_defaults(command=_export_programs)
    run = commands.add_parser("run", help="measure, and append the results to a file")
    run.add_argument("output", type=Path, help="a JSON Lines file")
    run.add_argument("--programs", type=Path, help="run this export in JAX, without TensorFlow")
    run.add_argument("--sweep", action="store_true", help="search for the baselines' rates")
    run.add_argument("--reference", action="store_true", help="take the first steps on the CPU")
    run.set_defaults(command=_run_benchmark)
    for command in export, run:
        workloads = ["resnet18", "transformer_384", "transformer_768"]
        command.add_argument("--workloads", nargs="+", default=workloads)
        optimizers = ["adam", "muon", "msl_adam", "msl_soap"]
        command.add_argument("--optimizers", nargs="+", default=optimizers)
    report = commands.add_parser("report", help="print the table")
    report.add_argument("paths", type=Path, nargs="+", help="the outputs of `run`")
    report.set_defaults(command=_print_report)
    options = parser.parse_args(arguments)
    if options.command is _run_benchmark and not (
        options.reference or "adam" in options.optimizers
    ):
        run.error(f"--optimizers must include adam. Received: {options.optimizers}")
    options.command(options)


if __name__ == "__main__":
    main()
