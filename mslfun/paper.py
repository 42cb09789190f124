"""The MSL paper's methods, its baselines and the textbook momentum methods, exactly as published.

The line searches stall or diverge on ordinary networks; use `mslfun.tuning_free` for those.
"""

from mslfun._validation import POSITIVE, Interval, validate_float
from mslfun.directions.adaptive import AdaBound, Adagrad, Adam, AMSGrad, RMSprop
from mslfun.directions.momentum import SGDM, Gradient, HeavyBall, Nesterov, PolyakMomentum
from mslfun.extend import Schedule
from mslfun.method import Method
from mslfun.repairs import Correct, Restart
from mslfun.rules.armijo import Armijo
from mslfun.rules.constant import Constant
from mslfun.rules.momentum_free import MomentumFree
from mslfun.rules.polyak import PolyakStep
from mslfun.schedules import Ramp

_RAMP = Ramp()
_AT_LEAST_ONE = Interval(1, includes_low=True)


def search(batches_per_epoch: float | None = None, c: float = 0.5, initial: float = 1.0) -> Armijo:
    """The paper's line search: halve η until f(x − η·d) ≤ f(x) − c·η·⟨g, d⟩.

    Args:
        batches_per_epoch: the paper's n/b. None means the epoch's length in `fit`, and otherwise 1.
        c: the fraction of the predicted reduction that a step must achieve.
        initial: the first η of the first search.
    Returns: An `Armijo` rule whose initial step size can double once per epoch.
    >>> mslfun.paper.search(batches_per_epoch=2).growth == 2**0.5
    True
    """
    if batches_per_epoch is None:
        return Armijo(c, initial, growth=2.0, per_epoch=True)
    batch_count = validate_float("search", "batches_per_epoch", batches_per_epoch, _AT_LEAST_ONE)
    return Armijo(c, initial, growth=2 ** (1 / batch_count))


def msl_c(
    batches_per_epoch: float | None = None, beta: float = 0.9, c: float = 0.5, initial: float = 1.0
) -> Method:
    """MSL-C: d = g + β·d, with β halved until d is a descent direction.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `HeavyBall`, `search` and `Correct`.
    >>> float(mslfun.minimize(mslfun.paper.msl_c(), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(HeavyBall(beta), search(batches_per_epoch, c, initial), Correct())


def msl_r(
    batches_per_epoch: float | None = None, beta: float = 0.9, c: float = 0.5, initial: float = 1.0
) -> Method:
    """MSL-R: d = g + β·d, restarted if d is not a descent direction.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `HeavyBall`, `search` and `Restart`.
    >>> float(mslfun.minimize(mslfun.paper.msl_r(), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(HeavyBall(beta), search(batches_per_epoch, c, initial), Restart())


def msl_sgdm_c(
    batches_per_epoch: float | None = None, beta: float = 0.9, c: float = 0.5, initial: float = 1.0
) -> Method:
    """MSL-SGDM-C: d = (1 − β)·g + β·d, with β halved until d is a descent direction.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `SGDM`, `search` and `Correct`.
    >>> float(mslfun.minimize(mslfun.paper.msl_sgdm_c(beta=0.5), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(SGDM(beta), search(batches_per_epoch, c, initial), Correct())


def msl_sgdm_r(
    batches_per_epoch: float | None = None, beta: float = 0.9, c: float = 0.5, initial: float = 1.0
) -> Method:
    """MSL-SGDM-R: d = (1 − β)·g + β·d, restarted if d is not a descent direction.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `SGDM`, `search` and `Restart`.
    >>> float(mslfun.minimize(mslfun.paper.msl_sgdm_r(beta=0.5), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(SGDM(beta), search(batches_per_epoch, c, initial), Restart())


def msl_adam(
    batches_per_epoch: float | None = None,
    beta: float = 0.9,
    c: float = 0.5,
    initial: float = 1.0,
    beta_2: float = 0.999,
) -> Method:
    """MSL-Adam: d = m / (√v̂ + ε), where m has no bias correction. A restart zeroes m and v.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
        beta_2: the decay rate β₂ of the second moment v.
    Returns: A `Method` of `Adam(debias=False)`, `search` and `Restart`.
    >>> mslfun.paper.msl_adam(batches_per_epoch=800 / 128).repair
    Restart(forget='all')
    """
    rule = search(batches_per_epoch, c, initial)
    return Method(Adam(beta, beta_2, debias=False), rule, Restart())


def sls(batches_per_epoch: float | None = None, c: float = 0.5, initial: float = 1.0) -> Method:
    """SLS, the stochastic line search along d = g.

    Args:
        batches_per_epoch: see `search`.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `Gradient` and `search`.
    >>> float(mslfun.minimize(mslfun.paper.sls(), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(Gradient(), search(batches_per_epoch, c, initial))


def sls_polyak(
    batches_per_epoch: float | None = None, beta: float = 0.9, c: float = 0.5, initial: float = 1.0
) -> Method:
    """SLS with Polyak momentum: x ← x − η·g + β·z, where z is the previous displacement.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `PolyakMomentum` and a `search` along g.
    >>> float(mslfun.minimize(mslfun.paper.sls_polyak(beta=0.5), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(PolyakMomentum(beta), MomentumFree(search(batches_per_epoch, c, initial)))


def sls_sgdm(
    batches_per_epoch: float | None = None, beta: float = 0.9, c: float = 0.5, initial: float = 1.0
) -> Method:
    """SLS-SGDM: search along g, and step along d = (1 − β)·g + β·d.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `SGDM` and `MomentumFree(search(...))`.
    >>> float(mslfun.minimize(mslfun.paper.sls_sgdm(beta=0.5), tf.square, 4.0, steps=1).params)
    2.0
    """
    return Method(SGDM(beta), MomentumFree(search(batches_per_epoch, c, initial)))


def sls_adagrad(
    batches_per_epoch: float | None = None, c: float = 0.5, initial: float = 1.0
) -> Method:
    """SLS-Adagrad: search and step along d = g / (√Σg² + ε).

    Args:
        batches_per_epoch: see `search`.
        c: see `search`.
        initial: see `search`.
    Returns: A `Method` of `Adagrad` and `search`.
    >>> float(mslfun.minimize(mslfun.paper.sls_adagrad(), tf.square, 4.0, steps=1).params)
    3.0
    """
    return Method(Adagrad(), search(batches_per_epoch, c, initial))


def sls_amsgrad(
    batches_per_epoch: float | None = None,
    beta: float = 0.9,
    c: float = 0.5,
    initial: float = 1.0,
    beta_2: float = 0.999,
) -> Method:
    """SLS-Amsgrad: `sls_adam` with the running maximum of v in place of v.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
        beta_2: the decay rate β₂ of the second moment v.
    Returns: A `Method` of `AMSGrad(debias=False)` and `MomentumFree(search(...))`.
    >>> mslfun.paper.sls_amsgrad(c=0.1).rule.rule.c
    0.1
    """
    direction = AMSGrad(beta, beta_2, debias=False)
    return Method(direction, MomentumFree(search(batches_per_epoch, c, initial)))


def sls_adam(
    batches_per_epoch: float | None = None,
    beta: float = 0.9,
    c: float = 0.5,
    initial: float = 1.0,
    beta_2: float = 0.999,
) -> Method:
    """SLS-Adam: search along g / (√v̂ + ε), and step along the direction of `msl_adam`.

    Args:
        batches_per_epoch: see `search`.
        beta: the momentum coefficient β.
        c: see `search`.
        initial: see `search`.
        beta_2: the decay rate β₂ of the second moment v.
    Returns: A `Method` of `Adam(debias=False)` and `MomentumFree(search(...))`.
    >>> mslfun.paper.sls_adam().direction == mslfun.paper.msl_adam().direction
    True
    """
    direction = Adam(beta, beta_2, debias=False)
    return Method(direction, MomentumFree(search(batches_per_epoch, c, initial)))


def sps(c: float = 0.5, largest: float | None = None, lower_bound: float = 0.0) -> Method:
    """SPS, the stochastic Polyak step size: d = g, with η = min((f − f*) / (c·‖g‖²), largest).

    Args:
        c: the factor in the denominator of η.
        largest: the maximum of η, or None for no maximum.
        lower_bound: f*, a lower bound on the loss.
    Returns: A `Method` of `Gradient` and `PolyakStep`.
    >>> float(mslfun.minimize(mslfun.paper.sps(), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(Gradient(), PolyakStep(c, largest, lower_bound))


def alg_hb(beta: float = 0.9, lower_bound: float = 0.0) -> Method:
    """ALG-HB: x ← x − η·g + β·z, with η = (f − f* + β·⟨g, z⟩) / ‖g‖².

    Args:
        beta: the momentum coefficient β.
        lower_bound: f*, a lower bound on the loss.
    Returns: A `Method` of `PolyakMomentum`, whose previous displacement is z, and `PolyakStep`.
    >>> float(mslfun.minimize(mslfun.paper.alg_hb(), tf.square, 4.0, steps=1).params)
    2.0
    """
    return Method(PolyakMomentum(beta), PolyakStep(lower_bound=lower_bound))


def alg_mag(beta: float = 0.9, lower_bound: float = 0.0) -> Method:
    """ALG-MAG: d = g + β·d, with η = (f − f*) / ‖d‖².

    Args:
        beta: the momentum coefficient β.
        lower_bound: f*, a lower bound on the loss.
    Returns: A `Method` of `HeavyBall` and `PolyakStep`.
    >>> float(mslfun.minimize(mslfun.paper.alg_mag(), tf.square, 4.0, steps=1).params)
    2.0
    """
    return Method(HeavyBall(beta), PolyakStep(lower_bound=lower_bound))


def alg_smag(
    beta: float = 0.9, c: float = 0.5, largest: float = 1.0, lower_bound: float = 0.0
) -> Method:
    """ALG-SMAG: d = g + β·d, with η = min((f − f*) / (c·‖d‖²), largest).

    Args:
        beta: the momentum coefficient β.
        c: the factor in the denominator of η.
        largest: the maximum of η.
        lower_bound: f*, a lower bound on the loss.
    Returns: A `Method` of `HeavyBall` and `PolyakStep`.
    >>> float(mslfun.minimize(mslfun.paper.alg_smag(), tf.square, 4.0, steps=1).params)
    0.0
    """
    return Method(HeavyBall(beta), PolyakStep(c, largest, lower_bound))


def optimal_heavy_ball(kappa: float = 100.0, curvature: float | None = None) -> Method:
    """Heavy ball with β = ((√κ − 1) / (√κ + 1))² and η = (1 + √β)² / L, optimal on a quadratic.

    Args:
        kappa: κ, the condition number of the quadratic's Hessian.
        curvature: L, the largest eigenvalue of the Hessian. None means L = κ.
    Returns: A `Method` of `HeavyBall` and `Constant`.
    >>> mslfun.paper.optimal_heavy_ball(kappa=9.0).direction.beta
    0.25
    """
    kappa = validate_float("optimal_heavy_ball", "kappa", kappa, _AT_LEAST_ONE)
    curvature = kappa if curvature is None else curvature
    curvature = validate_float("optimal_heavy_ball", "curvature", curvature, POSITIVE)
    root = (kappa**0.5 - 1) / (kappa**0.5 + 1)
    return Method(HeavyBall(root**2), Constant((1 + root) ** 2 / curvature))


def sgd(size: float = 0.01) -> Method:
    """Stochastic gradient descent: x ← x − η·g.

    Args:
        size: the step size η.
    Returns: A `Method` of `Gradient` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.sgd(0.25), tf.square, 4.0, steps=2).params)
    1.0
    """
    return Method(Gradient(), Constant(size))


def sgdm(size: float = 0.01, beta: float | Schedule = 0.9) -> Method:
    """SGD with momentum: d = (1 − β)·g + β·d.

    Args:
        size: the step size η.
        beta: the momentum coefficient β, as a number or a `Ramp`.
    Returns: A `Method` of `SGDM` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.sgdm(0.25, 0.5), tf.square, 4.0, steps=2).params)
    1.75
    """
    return Method(SGDM(beta), Constant(size))


def heavy_ball(size: float = 0.01, beta: float | Schedule = 0.9) -> Method:
    """Polyak's heavy ball: z = β·z + η·g, and x ← x − z.

    Args:
        size: the step size η.
        beta: the momentum coefficient β, as a number or a `Ramp`.
    Returns: A `Method` of `PolyakMomentum` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.heavy_ball(0.25, 0.5), tf.square, 4.0, steps=2).params)
    0.0
    """
    return Method(PolyakMomentum(beta), Constant(size))


def nesterov(size: float = 0.01, beta: float | Schedule = _RAMP) -> Method:
    """Nesterov's accelerated gradient: z = β·z − η·∇f(x + β·z), and x ← x + z.

    Args:
        size: the step size η.
        beta: β, as a number or a `Ramp`. The default is (t − 1) / (t + 2) at step t.
    Returns: A `Method` of `Nesterov` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.nesterov(0.25, 0.5), tf.square, 4.0, steps=2).params)
    0.5
    """
    return Method(Nesterov(beta), Constant(size))


def adagrad(size: float = 0.01) -> Method:
    """Adagrad: x ← x − η·g / (√Σg² + ε).

    Args:
        size: the step size η.
    Returns: A `Method` of `Adagrad` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.adagrad(1.0), tf.square, 4.0, steps=1).params)
    3.0
    """
    return Method(Adagrad(), Constant(size))


def rmsprop(size: float = 1e-3, beta_2: float = 0.9) -> Method:
    """RMSprop: x ← x − η·g / √(v + ε), with v = β₂·v + (1 − β₂)·g².

    Args:
        size: the step size η.
        beta_2: the decay rate β₂ of the second moment v.
    Returns: A `Method` of `RMSprop(epsilon_inside=True)` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.rmsprop(1.0, 0.75), tf.square, 4.0, steps=1).params)
    2.0
    """
    return Method(RMSprop(beta_2, epsilon_inside=True), Constant(size))


def adam(size: float = 1e-3, beta: float = 0.9, beta_2: float = 0.999) -> Method:
    """Kingma and Ba's Adam: x ← x − η·m̂ / (√v̂ + ε).

    Args:
        size: the step size η.
        beta: the momentum coefficient β.
        beta_2: the decay rate β₂ of the second moment v.
    Returns: A `Method` of `Adam` and `Constant`.
    >>> float(mslfun.minimize(mslfun.paper.adam(1.0, 0.5, 0.75), tf.square, 4.0, steps=1).params)
    3.0
    """
    return Method(Adam(beta, beta_2), Constant(size))


def lecture_adam(size: float = 1e-3, beta: float = 0.9, beta_2: float = 0.999) -> Method:
    """Adam with ε inside the square root: x ← x − η·m̂ / √(v̂ + ε).

    Args:
        size: the step size η.
        beta: the momentum coefficient β.
        beta_2: the decay rate β₂ of the second moment v.
    Returns: A `Method` of `Adam(epsilon_inside=True)` and `Constant`.
    >>> mslfun.paper.lecture_adam().direction.epsilon_inside
    True
    """
    return Method(Adam(beta, beta_2, epsilon_inside=True), Constant(size))


def adabound(size: float = 1e-3, beta: float = 0.9, final: float = 0.1) -> Method:
    """AdaBound, which starts as Adam and ends as SGD with momentum.

    Args:
        size: the step size of Adam at the start.
        beta: the momentum coefficient β.
        final: the step size of SGD at the end.
    Returns: A `Method` of `AdaBound` and `Constant`.
    >>> mslfun.paper.adabound(size=0.125, final=0.5).direction.ratio
    4.0
    """
    final, rule = validate_float("adabound", "final", final, POSITIVE), Constant(size)
    return Method(AdaBound(beta, ratio=final / rule.size), rule)
