"""`SearchLogger` and `optimizer.counts`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    X,
    Y,
    compile_model,
    fit_model,
    make_model,
)

SOURCES = [source.name.lower() for source in mslfun.StepSizeSource]


@pytest.mark.filterwarnings("ignore:.*batches were skipped")
def test_logs_reach_history_the_progress_bar_and_tensorboard(tmp_path, capsys):
    x, model = X.copy(), compile_model(make_model())
    x[20] = np.nan
    callbacks = [keras.callbacks.TensorBoard(str(tmp_path)), mslfun.SearchLogger()]
    history = fit_model(model, x, epochs=2, batch_size=8, callbacks=callbacks, verbose=1)
    assert history["skips"] == [1, 1]
    assert sum(history["trials"]) == model.optimizer.counts["trials"]
    assert sum(history["repairs"]) == model.optimizer.counts["repairs"]
    progress_bar = capsys.readouterr().out.strip().splitlines()[-1].split("\b")[-1]
    assert "step_size" in progress_bar
    assert "skips" in progress_bar
    events = tf.compat.v1.train.summary_iterator(str(next((tmp_path / "train").glob("events*"))))
    summaries = [value for event in events for value in event.summary.value]
    rates = [tf.make_ndarray(v.tensor) for v in summaries if v.tag == "epoch_learning_rate"]
    assert rates == pytest.approx(history["step_size"])


def test_fractions_match_the_step_size_sources_of_the_functional_api():
    method = mslfun.tuning_free(mslfun.Adam(), total_steps=40)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
    params, sources = model.get_weights(), []
    state = mslfun.init(method, params)
    step = mslfun.compile_step(method, lambda p: tf.reduce_mean((X @ p[0] + p[1] - Y) ** 2))
    for _ in range(40):
        params, state, info = step(params, state)
        sources.append(int(info.step_size_source))
    expected = np.bincount(sources, minlength=len(SOURCES))

    compile_model(model, mslfun.MSLOptimizer(method))
    data = tf.data.Dataset.from_tensors((X, Y)).repeat(40)
    history = fit_model(model, data, None, callbacks=[mslfun.SearchLogger()])
    assert np.count_nonzero(expected) > 1
    assert [model.optimizer.counts[f"{name}_steps"] for name in SOURCES] == expected.tolist()
    assert [history[f"{name}_fraction"][0] for name in SOURCES] == pytest.approx(expected / 40)


def test_logger_requires_an_msl_optimizer():
    with pytest.raises(ValueError, match="MSL optimizer"):
        fit_model(compile_model(make_model(), "sgd"), callbacks=[mslfun.SearchLogger()])
