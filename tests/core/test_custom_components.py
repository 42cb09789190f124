"""Components that are defined through `mslfun.extend` work like the built-in ones."""

import collections

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import extend, problems
from tests.core.helpers import QUADRATIC_START, convert_to_bytes, run_steps, take_first_step

Moments = collections.namedtuple("Moments", "v m")


@attrs.frozen
class CustomAdam(extend.Direction):
    decay: float = 0.9


@extend.get_traits.dispatch
def _(direction: CustomAdam):
    return extend.DirectionTraits(beta=direction.decay)


@extend.init_direction_state.dispatch
def _(direction: CustomAdam, params):
    return Moments(tf.zeros_like(params), tf.zeros_like(params))


@extend.compute_direction.dispatch
def _(direction: CustomAdam, state, inputs):
    m = inputs.beta * state.m + (1 - inputs.beta) * inputs.gradient
    v = 0.999 * state.v + 0.001 * inputs.gradient**2
    return m / (tf.sqrt(v / (1 - 0.999**inputs.step)) + 1e-8), Moments(v, m)


@extend.reset_direction_state.dispatch
def _(repair: mslfun.Restart, direction: CustomAdam, state, params):
    return Moments(state.v, tf.zeros_like(params))


def test_custom_adam_that_keeps_second_moment_matches_adam():
    def compute_final_params(direction):
        method = mslfun.Method(direction, mslfun.Constant(0.5), mslfun.Restart("momentum"))
        result = mslfun.minimize(method, problems.quadratic, np.array([3.0, 2.0]), steps=30)
        assert result.history.repaired.numpy().any()
        return result.params

    expected = compute_final_params(mslfun.Adam(debias=False))
    np.testing.assert_allclose(compute_final_params(CustomAdam()), expected, rtol=1e-6)


@attrs.frozen
class DelegatingDirection(extend.Direction):
    inner: extend.Direction


@extend.get_traits.dispatch
def _(direction: DelegatingDirection):
    return extend.get_traits(direction.inner)


@extend.init_direction_state.dispatch
def _(direction: DelegatingDirection, params):
    return extend.init_direction_state(direction.inner, params)


@extend.compute_direction.dispatch
def _(direction: DelegatingDirection, state, inputs):
    return extend.compute_direction(direction.inner, state, inputs)


@extend.reset_direction_state.dispatch
def _(repair: mslfun.Restart, direction: DelegatingDirection, state, params):
    return extend.reset_direction_state(repair, direction.inner, state, params)


def test_direction_that_delegates_to_adam_takes_identical_steps_under_tuning_free():
    def compute_path(direction):
        method = mslfun.tuning_free(direction)
        return mslfun.minimize(
            method, problems.quadratic, QUADRATIC_START, steps=100, keep_path=True
        ).path

    expected = compute_path(mslfun.Adam())
    assert problems.quadratic(expected[-1]) < problems.quadratic(expected[0]) / 10
    np.testing.assert_array_equal(compute_path(DelegatingDirection(mslfun.Adam())), expected)


@pytest.mark.parametrize(
    "rule",
    [mslfun.Constant(0.1), mslfun.SmoothedArmijo(total_steps=7), mslfun.UnitArmijo()],
    ids=lambda rule: type(rule).__name__,
)
def test_momentum_free_forwards_traits(rule):
    actual = attrs.asdict(extend.get_traits(mslfun.MomentumFree(rule)))
    assert actual == attrs.asdict(extend.get_traits(rule)) != attrs.asdict(extend.RuleTraits())


@pytest.mark.slow
def test_momentum_free_forwards_termination_test_to_minimize():
    method = mslfun.Method(
        mslfun.BFGS(), mslfun.MomentumFree(mslfun.UnitArmijo()), mslfun.Restart()
    )
    result = mslfun.minimize(method, problems.rosenbrock, np.array([-1.2, 1.0]), steps=90)
    assert result.reason == "converged"
    np.testing.assert_allclose(result.params, 1, atol=1e-6)


class StaleNorm(extend.Direction):
    """Divides each matrix's gradient by its norm on the most recent even step."""


@extend.get_traits.dispatch
def _(direction: StaleNorm):
    update = extend.PeriodicUpdate(
        lambda step: step % 2 == 0,
        lambda state, inputs: tf.sqrt(tf.reduce_sum(inputs.gradient**2, (1, 2), keepdims=True)),
    )
    return extend.DirectionTraits(
        granularity=extend.Granularity.STACKED, periodic_updates=(update,)
    )


@extend.init_direction_state.dispatch
def _(direction: StaleNorm, params):
    return tf.ones((params.shape[0], 1, 1), params.dtype)


@extend.compute_direction.dispatch
def _(direction: StaleNorm, state, inputs):
    return inputs.gradient / state, state


@pytest.mark.parametrize("interface", ["functional", "keras"])
def test_stacked_direction_with_periodic_update_matches_numpy(interface):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape) for shape in [(2, 3), (4, 1), (2, 3)]]
    expected, norms = params, [1.0] * 3
    for step in range(1, 6):
        gradients = [2 * x for x in expected]
        expected = [x - 0.125 * g / n for x, g, n in zip(expected, gradients, norms, strict=True)]
        norms = norms if step % 2 else [np.linalg.norm(g) for g in gradients]

    def loss_fn(params):
        return sum(map(problems.square, params))

    method = mslfun.Method(StaleNorm(), mslfun.Constant(0.125))
    if interface == "functional":
        train_step = mslfun.compile_step(method, loss_fn)
        actual, state, _ = run_steps(train_step, params, mslfun.init(method, params), [()] * 5)
        assert [norm.shape[0] for norm in state.memory] == [2, 1]
    else:
        actual, optimizer = [tf.Variable(x) for x in params], mslfun.MSLOptimizer(method)
        train_step = tf.function(lambda: optimizer.minimize(lambda: loss_fn(actual), actual))
        for _ in range(5):
            train_step()
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12)


class UndeclaredBeta(extend.Direction):
    pass


@extend.compute_direction.dispatch
def _(direction: UndeclaredBeta, state, inputs):
    return inputs.gradient + inputs.beta * state, state


def test_reading_undeclared_beta_raises():
    with pytest.raises(ValueError, match=r"DirectionTraits\(beta="):
        take_first_step(mslfun.Method(UndeclaredBeta(), mslfun.Constant(0.1)), problems.square, 1.0)


class NormalizedGradient(extend.Direction):
    pass


@extend.get_traits.dispatch
def _(direction: NormalizedGradient):
    return extend.DirectionTraits(granularity=extend.Granularity.GLOBAL)


@extend.compute_direction.dispatch
def _(direction: NormalizedGradient, state, inputs):
    return inputs.gradient / tf.norm(inputs.gradient), state


def test_global_direction_receives_all_tensors():
    def loss_fn(params):
        return sum(tf.cast(problems.square(x), tf.float64) for x in params)

    method = mslfun.Method(NormalizedGradient(), mslfun.Constant(1.0))
    large, small = take_first_step(method, loss_fn, [np.full((300, 300), 0.01), np.float32([4])])[0]
    np.testing.assert_allclose(large, 0.008)
    np.testing.assert_allclose(small, 3.2, rtol=1e-6)
    assert small.dtype == tf.float32


class AlternatingRule(extend.StepSizeRule):
    """Alternates between two step sizes, and counts its steps."""


@extend.init_rule_state.dispatch
def _(rule: AlternatingRule, dtype):
    return {"step_sizes": tf.constant([0.25, 0.125], dtype), "count": 0}


@extend.compute_step_size.dispatch
def _(rule: AlternatingRule, direction, state, problem):
    new_state = {"step_sizes": state["step_sizes"][::-1], "count": state["count"] + 1}
    return extend.LineSearchResult(state["step_sizes"][0], 0, new_state)


def test_rule_with_vector_state_trains_and_is_saved(tmp_path):
    def build_model():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), dense])
        method = mslfun.Method(mslfun.Gradient(), AlternatingRule())
        model.compile(mslfun.MSLOptimizer(method), "mse")
        return model

    original, restored, data = build_model(), build_model(), (np.ones((1, 1)), np.zeros((1, 1)))
    original.fit(*data, epochs=3, verbose=0)
    original.save_weights(tmp_path / "a.weights.h5")
    restored.load_weights(tmp_path / "a.weights.h5")
    restored.fit(*data, verbose=0)
    assert restored.get_weights()[0].item() == (0.5 * 0.75) ** 2


class PythonFloatRule(extend.StepSizeRule):
    pass


@extend.compute_step_size.dispatch
def _(rule: PythonFloatRule, direction, state, problem):
    return extend.LineSearchResult(0.1, 0, state)


def test_python_float_step_size_keeps_float64_precision():
    method = mslfun.Method(mslfun.Gradient(), PythonFloatRule())
    assert float(mslfun.minimize(method, tf.square, np.ones(()), steps=1).params) == 1 - 0.1 * 2


class SingleTrialRule(extend.StepSizeRule):
    pass


@extend.compute_step_size.dispatch
def _(rule: SingleTrialRule, direction, state, problem):
    return extend.LineSearchResult(tf.where(problem.phi(0.1) < problem.loss, 0.1, 0.0), 1, state)


def test_trial_without_loss_function_raises_with_advice():
    x = tf.Variable(1.0)
    optimizer = mslfun.MSLOptimizer(mslfun.Method(mslfun.SGDM(0), SingleTrialRule()))
    with pytest.raises(ValueError, match=r"must re-evaluate the loss.*optimizer\.minimize"):
        optimizer.apply([tf.ones(())], [x])
    optimizer.minimize(lambda: x * x, [x])
    assert float(x) == pytest.approx(0.8)


class CustomRestart(extend.Repair):
    pass


@extend.repair_momentum.dispatch
def _(repair: CustomRestart, settings, is_last_attempt):
    return extend.MomentumSettings(settings.beta, True)


def test_custom_repair_can_request_restart():
    method = mslfun.Method(mslfun.HeavyBall(), mslfun.Constant(0.25), CustomRestart())
    state = attrs.evolve(mslfun.init(method, 1.0), memory=(tf.constant(-100.0),))
    assert float(mslfun.step(method, tf.square, 1.0, state)[0]) == 0.5


class DoubledHeavyBall(extend.Direction):
    pass


@extend.get_traits.dispatch
def _(direction: DoubledHeavyBall):
    return extend.DirectionTraits(beta=0.9)


@extend.compute_direction.dispatch
def _(direction: DoubledHeavyBall, momentum, inputs: extend.DirectionInputs):
    momentum = inputs.gradient + inputs.beta * momentum
    return 2 * momentum, momentum


class HalveBeta(extend.Repair):
    pass


@extend.get_traits.dispatch
def _(repair: HalveBeta):
    return extend.RepairTraits(max_attempts=60)


@extend.repair_momentum.dispatch
def _(repair: HalveBeta, settings: extend.MomentumSettings, is_last_attempt):
    return extend.MomentumSettings(settings.beta / 2, settings.restart)


def test_custom_direction_and_repair_reproduce_msl_c():
    custom = mslfun.Method(DoubledHeavyBall(), mslfun.Armijo(c=0.1, initial=0.5), HalveBeta())
    actual, expected = (
        mslfun.minimize(method, problems.quadratic, QUADRATIC_START, steps=20)
        for method in (custom, mslfun.paper.msl_c(c=0.1))
    )
    assert expected.history.repaired.numpy().any()
    assert convert_to_bytes(actual.params) == convert_to_bytes(expected.params)
