"""Writes `format_1.tar.xz`: runs saved partway, and how each one resumed.

The archive was written by mslfun 0.1.0 (commit db0b6f6), and shows that its files still open. Run
this with that version only. The tests import the models and data from here.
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

ARCHIVE = Path(__file__).with_name("format_1.tar.xz")
FILE_NAMES = ("model.keras", "model.weights.h5", "checkpoint")
SAVED_EPOCH, EPOCH_COUNT = 8, 10
SAVED_STEP, STEP_COUNT = 60, 70

# The table is too large to be joined with the other tensors. Its unused rows are 0, and compress.
ROW_COUNT, USED_ROW_COUNT, WIDTH = 4200, 12, 8


def make_array(*shape):
    """Return pseudo-random values that depend on no library's generator."""
    return np.sin(np.arange(1.0, np.prod(shape) + 1) ** 2).reshape(shape)


TOKENS = (
    (np.abs(make_array(128, 3)) * 1000).astype("int32")
    % USED_ROW_COUNT
    * (ROW_COUNT // USED_ROW_COUNT)
)
TARGETS = np.cos(TOKENS).sum(1, keepdims=True).astype("float32")
TABLE = np.zeros((ROW_COUNT, WIDTH), "float32")
TABLE[:: ROW_COUNT // USED_ROW_COUNT] = 0.3 * make_array(USED_ROW_COUNT, WIDTH)


def make_custom_method():
    method = mslfun.tuning_free(mslfun.Adam(beta=0.8), total_steps=120)
    fields = {"hold": 0.5} if hasattr(method.rule, "hold") else {}  # only 0.1.0 has this field
    return attrs.evolve(method, rule=attrs.evolve(method.rule, **fields))


OPTIMIZERS = {
    "msl_adam": mslfun.MSLAdam,
    # 64 batches leave one gradient waiting in the accumulator.
    "msl_adam_with_options": lambda: mslfun.MSLAdam(
        0.02, amsgrad=True, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=3
    ),
    "msl_sgdm": mslfun.MSLSGDM,
    "msl_soap": mslfun.MSLSoap,
    "custom_method": lambda: mslfun.MSLOptimizer(make_custom_method()),
    "paper_msl_adam": lambda: mslfun.MSLOptimizer(paper.msl_adam()),
    "paper_msl_c": lambda: mslfun.MSLOptimizer(paper.msl_c()),
}
METHODS = {
    "functional_adam": lambda: mslfun.tuning_free(mslfun.Adam()),
    "functional_soap": lambda: mslfun.tuning_free(mslfun.Soap()),
    "paper_functional_msl_adam": paper.msl_adam,
    "paper_functional_alg_hb": paper.alg_hb,
}


def compute_digest(tensors):
    """Return each tensor's norm, and its projections on two fixed directions."""
    flat = [np.asarray(x, "float64").ravel() for x in tensors]
    return [[np.linalg.norm(x), *(make_array(2, x.size) @ x)] for x in flat]


def make_model(name):
    stack = [layers.Embedding(ROW_COUNT, WIDTH), layers.Flatten(), layers.Dense(6, "tanh")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack, layers.Dense(1)])
    model.set_weights([TABLE, *(0.3 * make_array(*v.shape) for v in model.weights[1:])])
    model.compile(OPTIMIZERS[name](), "mse", jit_compile=False)
    return model


def fit_model(name, model, **options):
    options = {"epochs": EPOCH_COUNT, "batch_size": 16, "shuffle": False, "verbose": 0} | options
    return model.fit(TOKENS, TARGETS, **options).history["loss"]


def save_model(directory, name):
    model = make_model(name)

    def save(epoch, logs):
        if epoch + 1 == SAVED_EPOCH:
            model.save(directory / name / "model.keras")
            model.save_weights(directory / name / "model.weights.h5")
            checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
            checkpoint.write(str(directory / name / "checkpoint"))

    losses = fit_model(name, model, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)])
    return losses[SAVED_EPOCH:], model.get_weights()


def compute_loss(params, tokens, targets):
    rows = tf.reshape(tf.gather(params["table"], tokens), (-1, 3 * WIDTH))
    hidden = tf.tanh(rows @ params["hidden"][0] + params["hidden"][1])
    return tf.reduce_mean((hidden @ params["out"] - targets) ** 2)


def init_run(name):
    def make_tensor(*shape):
        return tf.constant(0.3 * make_array(*shape), tf.float32)

    params = {
        "table": tf.constant(TABLE),
        "hidden": [make_tensor(24, 6), make_tensor(6)],
        "out": make_tensor(6, 1),
    }
    return params, mslfun.init(METHODS[name](), params)


def take_steps(name, run, steps):
    step, losses = mslfun.compile_step(METHODS[name](), compute_loss), []
    for i in steps:
        rows = slice(i % 4 * 32, i % 4 * 32 + 32)
        *run, info = step(*run, TOKENS[rows], TARGETS[rows])
        losses.append(float(info.loss))
    return tuple(run), losses


def save_run(directory, name):
    run, _ = take_steps(name, init_run(name), range(SAVED_STEP))
    tf.train.Checkpoint(run=mslfun.Variables(run)).write(str(directory / name / "checkpoint"))
    (params, _), losses = take_steps(name, run, range(SAVED_STEP, STEP_COUNT))
    return losses, tf.nest.flatten(params)


def main():
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(ARCHIVE, "w:xz") as archive:
        directory = Path(temporary)
        for name in OPTIMIZERS | METHODS:
            (directory / name).mkdir()
            losses, weights = (save_model if name in OPTIMIZERS else save_run)(directory, name)
            resumed = {"losses": losses, "weights": compute_digest(weights)}
            (directory / name / "resumed.json").write_text(json.dumps(resumed))
            archive.add(directory / name, name)


if __name__ == "__main__":
    main()
