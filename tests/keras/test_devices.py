"""Device placement and XLA compilation do not change the result."""

import platform
import types

import keras
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    OPTIMIZERS,
    X,
    Y,
    assert_loss_decreases,
    assert_same_weights,
    compile_and_fit,
    compile_model,
    compute_mse,
    has_xla_call,
    list_graph_nodes,
    make_dense,
    make_model,
    make_stochastic_model,
    make_unbuilt_model,
    mark_slow,
    use_dtype_policy,
)


@pytest.fixture(scope="module")
def reference():
    return compile_and_fit(make_unbuilt_model(), mslfun.MSLAdam(), epochs=3)


@pytest.mark.parametrize("jit_update", ["auto", mark_slow(True)])
@pytest.mark.parametrize("devices", [("CPU:0", "CPU:1"), mark_slow(("CPU:1", "CPU:1"))])
def test_layers_placed_with_tf_device(devices, jit_update, reference):
    model = make_unbuilt_model()
    for layer, device, width in zip(model.layers, devices, (6, 16), strict=True):
        with tf.device(device):
            layer.build((None, width))
    compile_and_fit(model, mslfun.MSLAdam(jit_update=jit_update), epochs=3)
    assert model.layers[1].kernel.value.device.endswith("CPU:1")
    assert_same_weights(model, reference, 1e-3)


@pytest.mark.parametrize(
    "make_strategy",
    [
        lambda: tf.distribute.OneDeviceStrategy("CPU:1"),
        lambda: tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0"),
    ],
    ids=["one_device", "central_storage"],
)
@pytest.mark.slow
def test_strategies_without_mirrored_variables(make_strategy, reference):
    with make_strategy().scope():
        model = compile_and_fit(make_unbuilt_model(), mslfun.MSLAdam(), epochs=3)
    assert_same_weights(model, reference, 1e-3)


class TwoCoreResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Describes a simulated TPU. Its strategy can trace a step, but not run it."""

    def __init__(self):
        super().__init__(tf.train.ClusterSpec({}))
        self.tpu_hardware_feature = None

    def get_tpu_system_metadata(self):
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{i}" for i in range(2)]
        devices = [types.SimpleNamespace(name=name) for name in names]
        return tf.tpu.experimental.TPUSystemMetadata(2, 1, 2, None, devices)


@pytest.fixture
def tpu():
    was_soft = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(True)  # the variables fall back to the CPU
    yield tf.distribute.TPUStrategy(TwoCoreResolver())
    tf.config.set_soft_device_placement(was_soft)


@pytest.mark.parametrize("api", ["fit", mark_slow("loop"), mark_slow("minimize")])
def test_step_can_be_traced_for_a_tpu(api, tpu):
    with tpu.scope():
        model, optimizer = (
            keras.Sequential([keras.Input((6,)), make_unbuilt_model()]),
            mslfun.MSLAdam(),
        )
        model.compile(optimizer, "mse", jit_compile=False)
        optimizer.build(model.trainable_variables)

    def loop(x, y):
        with tf.GradientTape() as tape:
            loss = compute_mse(model(x), y)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))

    def minimize(x, y):
        optimizer.minimize(lambda: compute_mse(model(x), y), model.trainable_variables)

    def step(x, y):
        if api == "fit":
            return model.train_function([(x, y)])
        return tpu.run(loop if api == "loop" else minimize, (x, y))

    with tpu.scope():
        model.make_train_function()
        traced = tf.function(step).get_concrete_function(tf.constant(X), tf.constant(Y))
    op_types = [node.op for node in list_graph_nodes(traced)]
    assert op_types.count("TPUReplicateMetadata") == 1
    assert "CrossReplicaSum" in op_types


@pytest.mark.slow
def test_jit_update_auto_avoids_xla_where_it_is_unavailable(monkeypatch):
    def uses_xla(optimizer):
        model = keras.Sequential(
            [keras.Input((6,)), make_dense(600), make_dense(600), make_dense(1)]
        )

        def step():
            optimizer.minimize(lambda: compute_mse(model(X), Y), model.trainable_variables)

        return has_xla_call(tf.function(step).get_concrete_function())

    assert mslfun.MSLAdam().get_config()["jit_update"] == "auto"
    assert uses_xla(mslfun.MSLAdam(jit_update=True))
    assert not uses_xla(mslfun.MSLAdam(jit_update=False))

    # Simulate an Apple GPU, which has no XLA.
    list_devices, gpu = tf.config.list_physical_devices, tf.config.PhysicalDevice("GPU:0", "GPU")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "processor", lambda: "arm")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(
        tf.config,
        "list_physical_devices",
        lambda device_type=None: list_devices(device_type) + [gpu] * (device_type in (None, "GPU")),
    )
    assert not uses_xla(mslfun.MSLAdam())


@pytest.mark.parametrize("optimizer_class", [OPTIMIZERS[0], *map(mark_slow, OPTIMIZERS[1:])])
def test_mixed_precision_step_compiles_without_host_calls(optimizer_class):
    with use_dtype_policy("mixed_bfloat16"):
        model = mslfun.attach(compile_model(make_stochastic_model(), optimizer_class()))
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=True)
    hlo = step.experimental_get_compiler_ir((tf.constant(X), tf.constant(Y)))("hlo")
    assert " while(" in hlo
    assert "bf16[" in hlo
    for word in ("f64[", "outfeed", "infeed", "is_host_transfer", "callback"):
        assert word not in hlo


@pytest.mark.parametrize("variable_class", [tf.Variable, mark_slow(keras.Variable)])
def test_xla_step_ignores_unused_variables_that_it_cannot_capture(variable_class):
    class Annotated(keras.layers.Identity):
        def __init__(self):
            super().__init__()
            self.label = tf.Variable("text", trainable=False)
            with tf.device("CPU:1"):
                self.version = variable_class(1, dtype="int32", trainable=False)

    assert_loss_decreases(compile_model(make_model(Annotated), jit_compile=True))
