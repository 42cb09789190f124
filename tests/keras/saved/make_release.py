"""Writes `release.tar.xz`: runs that commit 2a4e966 saved partway, and how each one resumed.

Run it with that commit on PYTHONPATH. The tests import the models and the data from here.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import attrs
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import mslfun
from mslfun import paper

ARCHIVE = Path(__file__).with_name("release.tar.xz")
FILE_NAMES = ("model.keras", "model.weights.h5", "checkpoint")
SAVED_EPOCH, EPOCH_COUNT = 20, 24
SAVED_STEP, STEP_COUNT = 40, 48


def make_array(*shape):
    """Return pseudo-random values that depend on no library's generator."""
    return np.sin(np.arange(1.0, np.prod(shape) + 1) ** 2).reshape(shape)


X = make_array(64, 4, 2)
Y = np.tanh(X[:, 0, :1] + X[:, 1, 1:] * X[:, 2, :1])
# With max_axis=4, Soap rotates no axis of the first kernel and one axis of the next two.
KERNEL_SHAPES = [(3, 2, 5), (1, 5, 3), (6, 4), (4, 4), (4, 4), (4, 4), (4, 1)]
WEIGHTS = [
    0.6 * make_array(index + 1, *shape)[-1]
    for index, kernel_shape in enumerate(KERNEL_SHAPES)
    for shape in (kernel_shape, kernel_shape[-1:])
]


@attrs.frozen
class UserDirection(getattr(mslfun, "extend", mslfun).Direction):
    """A custom direction whose slots have names that format 2 changed in the built-in ones."""

    __module__ = "user_code"
    decay: float = 0.5


def init_user_state(direction: UserDirection, params: object):
    return {"square": tf.ones_like(params), "x": [tf.zeros((), params.dtype)]}


def compute_user_direction(direction: UserDirection, state: object, inputs: object):
    square = direction.decay * state["square"] + inputs.gradient**2
    count = state["x"][0] + 1
    return inputs.gradient / (1 + square + 1 / count), {"square": square, "x": [count]}


def make_custom_method():
    rule = mslfun.SmoothedArmijo(total_steps=200)
    if hasattr(rule, "hold"):  # fields that only 2a4e966 has
        rule = attrs.evolve(rule, hold=0.5, prior=0.01, period=8)
    return mslfun.Method(mslfun.RMSprop(), rule)


def make_multi_optimizer():
    members = {
        ".*bias": keras.optimizers.Adam(0.01),
        ".*dense.*kernel": mslfun.MSLSoap(beta_2=0.95, max_axis=4),
    }
    return keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(mslfun.MSLSGDM(), optimizer_map=members)
    )


METHODS = {
    "adam": lambda: mslfun.tuning_free(mslfun.Adam()),
    "soap": lambda: mslfun.tuning_free(mslfun.Soap(beta_2=0.95, max_axis=4)),
    "exact_bfgs_dense": lambda: mslfun.tuning_free(mslfun.BFGS()),
    "exact_bfgs_limited": lambda: mslfun.tuning_free(mslfun.BFGS(max_dense=10, pairs=64)),
    "exact_msl_adam": paper.msl_adam,
    "exact_alg_hb": paper.alg_hb,
    "exact_sls_sgdm": paper.sls_sgdm,
    "exact_soap": lambda: mslfun.Method(
        mslfun.Soap(beta_2=0.95, max_axis=8), mslfun.Constant(0.003)
    ),
    "exact_user": lambda: mslfun.Method(UserDirection(), mslfun.Armijo()),
}
OPTIMIZERS = {
    "adam": mslfun.MSLAdam,
    # 80 batches leave two gradients in the accumulators.
    "adam_options": lambda: mslfun.MSLAdam(
        amsgrad=True, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=3
    ),
    "adam_bound": lambda: mslfun.MSLAdam(0.002),
    "adam_scheduler": mslfun.MSLAdam,
    "adam_float16": mslfun.MSLAdam,
    "sgdm": mslfun.MSLSGDM,
    "soap": lambda: mslfun.MSLSoap(beta_2=0.95, max_axis=4),
    "multi": make_multi_optimizer,
    "multi_float16": make_multi_optimizer,
    "custom": lambda: mslfun.MSLOptimizer(make_custom_method()),
    "exact_bfgs_dense": mslfun.MSLBFGS,
    "exact_bfgs_limited": lambda: mslfun.MSLBFGS(max_dense=10, pairs=64),
} | {
    name: lambda name=name: mslfun.MSLOptimizer(METHODS[name]())
    for name in ("exact_msl_adam", "exact_alg_hb", "exact_soap", "exact_user")
}


def make_model(name):
    dtype = "mixed_float16" if "float16" in name else "float64" if "bfgs" in name else "float32"
    stack = [layers.Conv1D(n, size, activation="tanh", dtype=dtype) for n, size in [(5, 3), (3, 1)]]
    stack += [layers.Flatten(dtype=dtype), *(layers.Dense(4, "tanh", dtype=dtype) for _ in "1234")]
    model = keras.Sequential([keras.Input((4, 2)), *stack, layers.Dense(1, dtype=dtype)])
    model.set_weights(WEIGHTS)
    optimizer = OPTIMIZERS[name]()
    if "float16" in name:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=50)
        optimizer.initial_scale = 64.0
    model.compile(optimizer, "mse", jit_compile=False)
    return model


def fit_model(name, model, **options):
    batch_size = len(X) if "bfgs" in name else 16
    options = {"epochs": EPOCH_COUNT, "shuffle": False, "verbose": 0} | options
    return model.fit(X, Y, batch_size=batch_size, **options).history["loss"]


def save_model(directory, name):
    model = make_model(name)

    def save_files(epoch, logs):
        if epoch + 1 == SAVED_EPOCH:
            model.save(directory / "model.keras")
            model.save_weights(directory / "model.weights.h5")
            checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
            checkpoint.write(str(directory / "checkpoint"))

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=save_files)]
    if "scheduler" in name:
        callbacks += [
            keras.callbacks.LearningRateScheduler(lambda i, rate: rate * (0.5 if i == 9 else 1.0))
        ]
    losses = fit_model(name, model, callbacks=callbacks)
    return losses[SAVED_EPOCH:], model.get_weights()


def compute_loss(params, x, y):
    for kernel, bias in zip(params[:4:2], params[1:4:2], strict=True):
        x = tf.tanh(tf.nn.conv1d(x, kernel, 1, "VALID") + bias)
    x = tf.reshape(x, (-1, 6))
    for kernel, bias in zip(params[4::2], params[5::2], strict=True):
        x = tf.tanh(x @ kernel + bias)
    return tf.reduce_mean((x - y) ** 2)


def init_run(name):
    params = [tf.constant(x, tf.float64 if "bfgs" in name else tf.float32) for x in WEIGHTS]
    return params, mslfun.init(METHODS[name](), params)


def take_steps(name, run, steps):
    step, losses = mslfun.compile_step(METHODS[name](), compute_loss), []
    for index in steps:
        rows = slice(None) if "bfgs" in name else slice(index % 4 * 16, index % 4 * 16 + 16)
        *run, info = step(*run, *(tf.constant(x[rows], run[0][0].dtype) for x in (X, Y)))
        losses.append(float(info.loss))
    return tuple(run), losses


def save_run(directory, name):
    run, _ = take_steps(name, init_run(name), range(SAVED_STEP))
    tf.train.Checkpoint(run=mslfun.Variables(run)).write(str(directory / "checkpoint"))
    if "soap" in name:
        tf.train.Checkpoint(run=mslfun.Variables(run[1])).write(str(directory / "state_only"))
    (params, _), losses = take_steps(name, run, range(SAVED_STEP, STEP_COUNT))
    return losses, params


def main():
    mslfun.fresh.dispatch(init_user_state)
    mslfun.advance.dispatch(compute_user_direction)
    cases = [("keras", name, save_model) for name in OPTIMIZERS]
    cases += [("functional", name, save_run) for name in METHODS]
    with tempfile.TemporaryDirectory() as root, tarfile.open(ARCHIVE, "w:xz") as archive:
        for interface, name, save in cases:
            (directory := Path(root, interface, name)).mkdir(parents=True)
            losses, weights = save(directory, name)
            resumed = {"losses": losses, "norms": [float(np.linalg.norm(x)) for x in weights]}
            (directory / "resumed.json").write_text(json.dumps(resumed))
            archive.add(directory, f"{interface}/{name}")
            print(interface, name, losses, flush=True)


if __name__ == "__main__":
    main()
