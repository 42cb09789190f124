"""The training script that a case describes. Only the optimizer class varies between runs."""

import itertools
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.keras.helpers import make_dense, use_dtype_policy

BATCH_SIZE, BATCH_COUNT, EPOCHS = 16, 8, 4


def make_arrays(case):
    """Return the inputs and targets, as arrays or as dicts of them."""
    rows = BATCH_SIZE * BATCH_COUNT - (6 if case["last_batch"] == "short" else 0)
    x = np.random.default_rng(0).normal(size=(rows, 5))
    x = x.astype("float64" if case["precision"] == "float64" else "float32")
    y = np.stack([x[:, 0] - x[:, 3] + 1, np.tanh(x[:, 1] + x[:, 4])], 1)
    if case["structure"] == "dicts":
        return {"left": x[:, :3], "right": x[:, 3:]}, {"price": y[:, :1], "score": y[:, 1:]}
    return x, y


def slice_rows(data, start, stop):
    return tf.nest.map_structure(lambda array: array[start:stop], data)


class BatchDataset(keras.utils.PyDataset):
    def __init__(self, data):
        super().__init__()
        self.read = lambda index: slice_rows(data, index * BATCH_SIZE, (index + 1) * BATCH_SIZE)

    def __len__(self):
        return BATCH_COUNT

    def __getitem__(self, index):
        return self.read(index)


def make_data(case):
    """Return the data in the format that `case` specifies."""
    data = make_arrays(case)
    if case["data"] == "arrays":
        return data
    if case["data"] == "pydataset":
        return BatchDataset(data)
    if case["data"] == "generator":
        return (BatchDataset(data)[i % BATCH_COUNT] for i in itertools.count())
    dataset = tf.data.Dataset.from_tensor_slices(data)
    if case["data"] == "dataset_of_unknown_length":
        dataset = dataset.filter(lambda x, y: True)
    return dataset.batch(BATCH_SIZE)


def iterate_epoch(data):
    if isinstance(data, tuple):
        data = BatchDataset(data)
    if isinstance(data, BatchDataset):
        return (data[i] for i in range(BATCH_COUNT))
    return data if isinstance(data, tf.data.Dataset) else itertools.islice(data, BATCH_COUNT)


def make_hidden_layers(kind):
    if kind == "dense":
        return [make_dense(12, "relu"), make_dense(8, "tanh")]
    stateful_layers = [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.1, seed=1)]
    return [make_dense(12, "relu"), *stateful_layers, make_dense(8, "tanh")]


def make_heads(case):
    dtype = "float64" if case["precision"] == "float64" else "float32"
    if case["structure"] == "dicts":
        return [make_dense(1, dtype=dtype, name="price"), make_dense(1, dtype=dtype, name="score")]
    return [make_dense(2, dtype=dtype)]


def apply_layers(inputs, body, heads, **options):
    x = inputs
    if isinstance(inputs, dict):
        x = keras.ops.concatenate([inputs["left"], inputs["right"]], axis=1)
    for layer in body:
        x = layer(x, **options)
    return {head.name: head(x) for head in heads} if len(heads) > 1 else heads[0](x)


def custom_train_step(self, data):
    x, y = data
    with tf.GradientTape() as tape:
        predicted = self(x, training=True)
        loss = self.compute_loss(y=y, y_pred=predicted)
        scaled = self.optimizer.scale_loss(loss)
    gradients = tape.gradient(scaled, self.trainable_variables)
    self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
    for metric in self.metrics:
        if metric.name == "loss":
            metric.update_state(loss)
    return self.compute_metrics(x, y, predicted)


@keras.saving.register_keras_serializable("differential")
class CustomStepSequential(keras.Sequential):
    train_step = custom_train_step


@keras.saving.register_keras_serializable("differential")
class CustomStepModel(keras.Model):
    train_step = custom_train_step


@keras.saving.register_keras_serializable("differential")
class Regressor(keras.Model):
    def __init__(self, case, **options):
        super().__init__(**options)
        self.get_case = lambda: case
        self.body, self.heads = make_hidden_layers(case["layers"]), make_heads(case)

    def call(self, inputs, training=False):
        return apply_layers(inputs, self.body, self.heads, training=training)

    def get_config(self):
        return super().get_config() | {"case": self.get_case()}


@keras.saving.register_keras_serializable("differential")
class CustomStepRegressor(Regressor):
    train_step = custom_train_step


def make_model(case):
    kind, has_custom_step = case["model"], case["training"] == "custom_train_step"
    if kind == "subclassed":
        return (CustomStepRegressor if has_custom_step else Regressor)(case)
    body = make_hidden_layers(case["layers"])
    if kind.startswith("sequential"):
        first = [keras.Input((5,))] if kind == "sequential_with_input" else []
        return (CustomStepSequential if has_custom_step else keras.Sequential)(
            first + body + make_heads(case)
        )
    if kind == "nested":
        body = [keras.Sequential([keras.Sequential(body[:-1]), body[-1]])]
    if kind == "frozen":
        body[0].trainable = False
    inputs = keras.Input((5,))
    if case["structure"] == "dicts":
        inputs = {"left": keras.Input((3,), name="left"), "right": keras.Input((2,), name="right")}
    outputs = apply_layers(inputs, body, make_heads(case))
    model = (CustomStepModel if has_custom_step else keras.Model)(inputs, outputs)
    return keras.models.clone_model(model) if kind == "cloned" else model


def make_optimizer(case, optimizer_class):
    options = {} if case["clipping"] == "none" else {case["clipping"]: 0.5}
    if case["accumulation"] == "yes":
        options["gradient_accumulation_steps"] = 2
    if case["ema"] == "yes":
        options |= {"use_ema": True, "ema_momentum": 0.5}
    optimizer = optimizer_class(**options)
    if "multi" in case["wrapper"]:
        members = {".*bias": optimizer_class(name="biases", **options)}
        optimizer = keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(optimizer, members)
        )
    if "loss_scale" in case["wrapper"]:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1000.0)
    return optimizer


def make_callbacks(case, output_directory):
    names = [] if case["callback"] == "none" else case["callback"].split("+")
    arguments = {
        "BackupAndRestore": {"backup_dir": str(output_directory / "backup")},
        "CSVLogger": {"filename": str(output_directory / "log.csv")},
        "EarlyStopping": {"monitor": "loss", "patience": 2, "restore_best_weights": True},
        "LambdaCallback": {"on_train_batch_end": lambda batch, logs: float(logs["loss"])},
        "LearningRateScheduler": {"schedule": lambda epoch, rate: 0.9 * rate},
        "ModelCheckpoint": {"filepath": str(output_directory / "{epoch}.keras")},
        "ReduceLROnPlateau": {"monitor": "loss", "factor": 0.5, "patience": 1, "min_delta": 10},
        "RemoteMonitor": {"root": ""},
        "SwapEMAWeights": {"swap_on_epoch": True},
        "TensorBoard": {"log_dir": str(output_directory), "write_graph": False},
    }
    return [getattr(keras.callbacks, name)(**arguments.get(name, {})) for name in names]


def train_with_fit(case, model, output_directory, epochs):
    data = make_data(case)
    options = {"x": data}
    if case["data"] == "arrays":
        options = {"x": data[0], "y": data[1], "batch_size": BATCH_SIZE}
    if case["data"] == "generator":
        options["steps_per_epoch"] = BATCH_COUNT
    if case["callback"].startswith(("EarlyStopping", "SwapEMAWeights")):
        options["validation_data"] = make_arrays(case)
    with mock.patch("requests.post"):  # RemoteMonitor sends nothing
        case_callbacks = make_callbacks(case, output_directory)
        return model.fit(
            **options,
            initial_epoch=epochs.start,
            epochs=epochs.stop,
            callbacks=case_callbacks,
            verbose=0,
        ).history


def train_on_batches(case, model, epochs):
    data, history = make_data(case), {}
    for _ in epochs:
        for x, y in iterate_epoch(data):
            for key, value in model.train_on_batch(x, y, return_dict=True).items():
                history.setdefault(key, []).append(value)
    return history


def compute_squared_error(y, predicted):
    pairs = zip(tf.nest.flatten(y), tf.nest.flatten(predicted), strict=True)
    return sum(tf.reduce_mean((a - tf.cast(b, a.dtype)) ** 2) for a, b in pairs)


def train_with_tape(case, model, strategy, epochs):
    optimizer, replicas = model.optimizer, strategy.num_replicas_in_sync

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = compute_squared_error(y, model(x, training=True)) / replicas
            scaled = optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    def distributed_step(*batch):
        def get_shard(context):
            first = context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda x: x[first::replicas], batch)

        shards = strategy.experimental_distribute_values_from_function(get_shard)
        return strategy.reduce("SUM", strategy.run(step, shards), None)

    train = step if replicas == 1 else distributed_step
    if replicas > 1 or case["mode"] == "xla":  # these cannot create variables in the first step
        with strategy.scope():
            model(tf.nest.map_structure(tf.constant, make_arrays(case)[0]))
            if not optimizer.built:
                optimizer.build(model.trainable_variables)
    if case["mode"] != "eager":
        train = tf.function(train, jit_compile=case["mode"] == "xla")
    data = make_data(case)
    batches = (batch for _ in epochs for batch in iterate_epoch(data))
    losses = [float(train(*tf.nest.map_structure(tf.constant, batch))) for batch in batches]
    optimizer.finalize_variable_values(model.trainable_variables)
    return {"loss": losses}


def list_layers(layer):
    return [layer, *(x for inner in getattr(layer, "layers", ()) for x in list_layers(inner))]


def toggle_first_layer(model):
    layer = next(x for x in list_layers(model) if isinstance(x, layers.Dense))
    layer.trainable = not layer.trainable


def compute_loss_reduction(case, trained):
    """Evaluate on all the data, without dropout and with the data's own batch statistics."""

    evaluation_model, (x, y) = (
        make_model(case),
        tf.nest.map_structure(tf.constant, make_arrays(case)),
    )
    for layer in list_layers(evaluation_model):
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0
    before = compute_squared_error(y, evaluation_model(x, training=True))
    evaluation_model.set_weights(trained.get_weights())
    return float(before - compute_squared_error(y, evaluation_model(x, training=True)))


def build_model(case, model):
    model(tf.nest.map_structure(tf.constant, make_arrays(case)[0]))


def make_compiled_model(case, optimizer_class):
    """A tape loop also uses the compiled optimizer, so that the model's files include it."""
    model, loss, metrics = make_model(case), "mse", ["mae"]
    if case["structure"] == "dicts":
        loss, metrics = ({"price": x, "score": x} for x in (loss, metrics))
    mode = {"run_eagerly": case["mode"] == "eager", "jit_compile": case["mode"] == "xla"}
    model.compile(make_optimizer(case, optimizer_class), loss, metrics=metrics, **mode)
    if case["callback"].startswith("BackupAndRestore"):  # it requires a built model
        build_model(case, model)
    return model


def save_and_load(case, model, optimizer_class, output_directory):
    """Return a new model that is restored from the kind of file that `case` specifies."""
    if case["toggle_trainable"] == "yes":
        toggle_first_layer(model)
    if case["checkpoint"] == "keras":
        model.save(output_directory / "checkpoint.keras")
        return keras.models.load_model(output_directory / "checkpoint.keras")
    restored = make_compiled_model(case, optimizer_class)
    build_model(case, restored)
    if case["toggle_trainable"] == "yes":
        toggle_first_layer(restored)
    restored.optimizer.build(restored.trainable_variables)
    if case["checkpoint"] == "weights_h5":
        model.save_weights(output_directory / "checkpoint.weights.h5")
        restored.load_weights(output_directory / "checkpoint.weights.h5")
    else:
        path = tf.train.Checkpoint(model=model).write(output_directory / "checkpoint")
        tf.train.Checkpoint(model=restored).read(path).expect_partial()
    return restored


def run_case(case, optimizer_class, mirrored_strategy):
    """Train with `optimizer_class`. Return the reduction of the loss, and the logs."""
    keras.utils.set_random_seed(0)
    strategy = mirrored_strategy if case["replicas"] == "2" else tf.distribute.get_strategy()
    with use_dtype_policy(case["precision"]), tempfile.TemporaryDirectory() as temporary:
        output_directory = Path(temporary)

        def train(model, epochs):
            if case["training"] == "tape_loop":
                return train_with_tape(case, model, strategy, epochs)
            if case["training"] == "train_on_batch":
                return train_on_batches(case, model, epochs)
            return train_with_fit(case, model, output_directory, epochs)

        with strategy.scope():
            model = make_compiled_model(case, optimizer_class)
            if case["model"] == "loaded":
                model.save(output_directory / "model.keras")
                model = keras.models.load_model(output_directory / "model.keras")
        if case["checkpoint"] == "none":
            logs = train(model, range(EPOCHS))
        else:
            logs = train(model, range(EPOCHS // 2))
            weights = model.get_weights()
            with strategy.scope():
                model = save_and_load(case, model, optimizer_class, output_directory)
            np.testing.assert_equal(model.get_weights(), weights)
            resumed_logs = train(model, range(EPOCHS // 2, EPOCHS))
            logs = {key: [*values, *resumed_logs[key]] for key, values in logs.items()}
        return compute_loss_reduction(case, model), logs
