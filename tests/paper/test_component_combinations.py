"""Every pair of components either trains in one trace or raises `ValueError` with a reason."""

import inspect

import pytest
import tensorflow as tf

import mslfun
from tests.core.helpers import convert_to_bytes, run_steps


def list_public_subclasses(base):
    exports = (getattr(mslfun, name) for name in mslfun.__all__)
    return [x for x in exports if inspect.isclass(x) and issubclass(x, base)]


ARGUMENTS = {mslfun.Constant: (0.05,), mslfun.MomentumFree: (mslfun.Armijo(),)}
INCOMPATIBLE = {
    "Armijo": {"PolyakMomentum"},
    "SmoothedArmijo": {"PolyakMomentum", "Nesterov", "BFGS"},
    "UnitArmijo": {cls.__name__ for cls in list_public_subclasses(mslfun.extend.Direction)}
    - {"BFGS"},
    "MomentumFree": {"Nesterov"},
    "PolyakStep": {"SGDM", "Adagrad", "RMSprop", "Adam", "AMSGrad", "AdaBound", "Soap"},
}
INITIAL, CURVATURE = (
    tf.constant([[1.0, -2.0], [0.5, 1.5]]),
    tf.constant([[1.0, 2.0], [3.0, 4.0]]),
)


@tf.autograph.experimental.do_not_convert
def loss_fn(x):
    return tf.reduce_sum(CURVATURE * x * x) / 2


def generate_combinations():
    """Pair each direction with each rule, and rotate the repairs through both."""
    repairs = list_public_subclasses(mslfun.extend.Repair)
    for i, direction in enumerate(list_public_subclasses(mslfun.extend.Direction)):
        for j, rule in enumerate(list_public_subclasses(mslfun.extend.StepSizeRule)):
            # By default, a direction trains with one or two of the rules.
            is_compatible = direction.__name__ not in INCOMPATIBLE.get(rule.__name__, ())
            marks = [pytest.mark.slow] * (is_compatible and (i + j) % 4 != 0)
            yield pytest.param(direction, repairs[(i + j) % len(repairs)], rule, marks=marks)


@pytest.mark.parametrize(("direction", "repair", "rule"), list(generate_combinations()))
def test_combination_trains_or_raises(direction, repair, rule):
    components = direction(), rule(*ARGUMENTS.get(rule, ())), repair()
    if direction.__name__ in INCOMPATIBLE.get(rule.__name__, ()):
        with pytest.raises(ValueError, match=r"not compatible with `direction`: .+\. Use "):
            mslfun.Method(*components)
        return
    method = mslfun.Method(*components)
    train_step = mslfun.compile_step(method, loss_fn)
    final, _, _ = run_steps(train_step, INITIAL, mslfun.init(method, INITIAL), [()] * 60)
    assert loss_fn(final) < 0.8 * loss_fn(INITIAL)
    assert train_step.experimental_get_tracing_count() == 1


def test_momentum_free_has_no_effect_without_momentum():
    def run_rule(rule):
        method = mslfun.Method(mslfun.RMSprop(), rule)
        train_step = mslfun.compile_step(method, loss_fn)
        return convert_to_bytes(
            run_steps(train_step, INITIAL, mslfun.init(method, INITIAL), [()] * 70)
        )

    rule = mslfun.SmoothedArmijo(total_steps=70)
    assert run_rule(mslfun.MomentumFree(rule)) == run_rule(rule)


def test_momentum_free_checks_inner_rule_without_momentum():
    method = mslfun.Method(mslfun.SGDM(), mslfun.MomentumFree(mslfun.PolyakStep()))
    assert loss_fn(mslfun.minimize(method, loss_fn, INITIAL, steps=100).params) < 0.01
