"""Kinds of model and of data under `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mslfun
from tests.keras.helpers import (
    X,
    Y,
    assert_all_close,
    assert_loss_decreases,
    assert_made_trials,
    assert_same_weights,
    compile_and_fit,
    compile_model,
    compute_relative_mse,
    fit_model,
    iterate_batches,
    make_dense,
    make_model,
    make_unbuilt_model,
    mark_slow,
)


@pytest.mark.parametrize("optimizer_class", [mslfun.MSLAdam, mark_slow(mslfun.MSLSoap)])
def test_functional_model_with_many_features(optimizer_class):
    """Dict inputs, masks, repeated indices, two outputs, added losses, weights and constraints."""

    class Penalty(layers.Layer):
        def build(self, shape):
            self.unused = self.add_weight(shape=(2,))

        def call(self, x):
            self.add_loss(1e-3 * ops.mean(x**2))
            return x

    inputs = {"tokens": keras.Input((4,), dtype="int32"), "x": keras.Input((6,))}
    words = layers.GlobalAveragePooling1D()(
        layers.Embedding(5, 3, mask_zero=True)(inputs["tokens"])
    )
    frozen = layers.Dense(8, trainable=False)
    constrained = layers.Dense(
        8, kernel_regularizer="l2", kernel_constraint=keras.constraints.MaxNorm(0.5)
    )
    hidden = Penalty()(constrained(ops.concatenate([words, frozen(inputs["x"])], 1)))
    model = keras.Model(inputs, {"a": layers.Dense(1)(hidden), "b": layers.Dense(1)(hidden)})
    compile_model(model, optimizer_class(), {"a": "mse", "b": "mae"})
    x = {"x": X[:120], "tokens": np.tile([[1, 1, 3, 0], [2, 4, 2, 2]], (60, 1))}
    weight, before = np.linspace(0.5, 1.5, 120), frozen.get_weights()
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        assert_loss_decreases(model, x, {"a": Y[:120], "b": -Y[:120]}, sample_weight=weight)
    assert_made_trials(model.optimizer)
    assert_all_close(frozen.get_weights(), before)
    assert np.linalg.norm(constrained.kernel.numpy(), axis=0).max() <= 0.5 + 1e-6


@pytest.mark.slow
def test_unbuilt_subclassed_model_with_class_weights():
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1)]
            self.head = layers.Dense(1, "sigmoid")

        def call(self, x, training=False):
            for layer in self.stack:
                x = layer(x)
            return self.head(x)

    model = compile_model(Classifier(), loss="binary_crossentropy")
    assert_loss_decreases(model, y=(Y > 0).astype(int), factor=0.5, class_weight={0: 1.0, 1: 2.0})
    assert_made_trials(model.optimizer)


@pytest.mark.slow
def test_steps_per_execution_and_py_dataset_equal_arrays():
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 8

        def __getitem__(self, i):
            return X[16 * i : 16 * i + 16], Y[16 * i : 16 * i + 16]

    reference, model = (
        compile_model(make_model()),
        compile_model(make_model(), steps_per_execution=3),
    )
    fit_model(reference, epochs=2)
    fit_model(model, Batches(), None, epochs=2)
    assert_all_close(model.get_weights(), reference.get_weights(), 1e-6)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.slow
def test_data_of_unknown_length():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16).filter(lambda x, y: True)
    model = compile_model(make_model())
    assert_loss_decreases(model, data, None)
    assert model.optimizer.updater.variables.read_counters_on_host().end_batch == 64  # from epoch 0
    fit_model(model, ((X[:16], Y[:16]) for _ in range(200)), None)
    assert model.evaluate(X[:16], Y[:16], verbose=0) < 0.02


@pytest.mark.slow
def test_freeze_fit_unfreeze_and_recompile_after_another_optimizer():
    model = compile_model(make_model(), "adam")
    fit_model(model)
    model.layers[0].trainable = False
    before = model.layers[0].get_weights()
    assert_loss_decreases(compile_model(model), factor=0.9)
    assert_all_close(model.layers[0].get_weights(), before)
    model.layers[0].trainable = True
    assert_loss_decreases(compile_model(model, mslfun.MSLSGDM(repair="correct")), factor=0.5)
    assert_made_trials(model.optimizer)


@pytest.mark.parametrize("jit_compile", [False, mark_slow(True)])
@pytest.mark.slow
def test_unbuilt_sequential_equals_built_sequential(jit_compile):
    lazy = compile_and_fit(
        make_unbuilt_model(), mslfun.MSLAdam(), jit_compile=jit_compile, build=False
    )
    built = keras.Sequential([keras.Input((6,)), *make_unbuilt_model().layers])
    assert compute_relative_mse(lazy) < 0.1
    assert_same_weights(
        lazy, compile_and_fit(built, mslfun.MSLAdam(), jit_compile=jit_compile), 1e-5
    )


@pytest.mark.slow
def test_paper_method_trains_an_unbuilt_model():
    optimizer = mslfun.MSLOptimizer(mslfun.paper.msl_sgdm_c())
    assert compute_relative_mse(compile_and_fit(make_unbuilt_model(), optimizer, build=False)) < 0.1


@pytest.mark.slow
def test_train_on_batch_with_layers_created_in_build():
    class LazyModel(keras.Model):
        def build(self, shape):
            self.hidden, self.out = make_dense(4 * shape[-1], "relu"), make_dense(1)

        def call(self, x):
            return self.out(self.hidden(x))

    model = LazyModel()
    model.compile(mslfun.MSLAdam(), "mse")
    for x, y in iterate_batches(80):
        model.train_on_batch(x, y)
    assert compute_relative_mse(model) < 0.1
