"""The optimizers that need no tuning: `mslfun.tuning_free` with Keras's argument names."""

from typing import Any

import attrs
import keras
import tensorflow as tf

from mslfun import _validation
from mslfun.directions.adaptive import Adam, AMSGrad
from mslfun.directions.bfgs import BFGS
from mslfun.directions.momentum import SGDM
from mslfun.directions.soap import Soap
from mslfun.extend import Direction, Repair, Schedule
from mslfun.keras import config
from mslfun.keras.distribution import Variable
from mslfun.keras.optimizer import MSLOptimizer
from mslfun.presets import tuning_free
from mslfun.repairs import Correct

_register = keras.saving.register_keras_serializable(package="mslfun")

_ADAM, _SGDM, _SOAP, _BFGS = Adam(beta_2=0.99), SGDM(), Soap(), BFGS()  # the default arguments
_FIELD_NAMES = {"beta_1": "beta", "momentum": "beta", "beta_2": "beta_2", "epsilon": "epsilon"}
_POSITIONAL_NAMES = (  # those that follow `amsgrad` in Keras's AdamW
    *("clipnorm", "clipvalue", "global_clipnorm", "use_ema", "ema_momentum"),
    *("ema_overwrite_frequency", "loss_scale_factor", "gradient_accumulation_steps", "name"),
)


@attrs.frozen(eq=False)
class _VariableSchedule(Schedule):
    """A β that each step reads from a variable."""

    variable: Variable

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(self.variable), step.dtype)


class _Preset(MSLOptimizer):
    """Saves its arguments instead of its method, so that a saved model follows later defaults."""

    def __init__(
        self, direction: Direction, learning_rate: object, kwargs: dict[str, Any], **arguments: Any
    ) -> None:
        """`arguments` become attributes; any that is a hyperparameter also updates `method`."""
        if not isinstance(direction, BFGS):
            arguments["total_steps"] = kwargs.pop("total_steps", None)
            arguments["repair"] = kwargs.pop("repair", "restart")
        method, repair = tuning_free(direction), arguments.get("repair", "restart")
        if not isinstance(repair, Repair) and repair not in ("restart", "correct"):
            expected = "'restart', 'correct' or a Repair"
            raise _validation.make_value_error(type(self).__name__, "repair", expected, repair)
        if repair != "restart":
            method = attrs.evolve(method, repair=Correct() if repair == "correct" else repair)
        super().__init__(method, learning_rate, **kwargs)
        self._argument_names = tuple(arguments)
        for name, value in arguments.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        """As in Keras, a new hyperparameter value applies to steps that are not yet traced."""
        if name not in getattr(self, "_argument_names", ()):
            return super().__setattr__(name, value)
        owner, direction, rule = type(self).__name__, self.method.direction, self.method.rule
        if (field := _FIELD_NAMES.get(name)) == "beta" and isinstance(value, Schedule):
            direction = attrs.evolve(direction, **{field: value})
        elif field:
            interval = _validation.POSITIVE if name == "epsilon" else _validation.DECAY_RATE
            number = _validation.validate_float(owner, name, value, interval)
            is_variable = field == "beta" and isinstance(value, Variable)
            value = value if is_variable else number
            field_value: Any = _VariableSchedule(value) if is_variable else number
            direction = attrs.evolve(direction, **{field: field_value})
        elif name == "total_steps":
            value = value if value is None else _validation.validate_int(owner, name, value)
            rule = attrs.evolve(rule, **{name: value})
        elif hasattr(self, name):
            raise AttributeError(f"{owner}: `{name}` is read-only. Received: {name}={value!r}")
        self.method = attrs.evolve(self.method, direction=direction, rule=rule)
        # Bypass Keras's tracking, so that a variable does not become part of the saved state.
        return object.__setattr__(self, name, value)

    def get_config(self) -> dict[str, object]:
        common = {key: value for key, value in super().get_config().items() if key != "method"}
        return common | {key: config.serialize(getattr(self, key)) for key in self._argument_names}


@_register
class MSLAdam(_Preset):
    """Adam that finds its own step size η: x ← x − η·m̂ / (√v̂ + ε).

    It accepts all the arguments of `keras.optimizers.Adam`, in the same order.

    Args:
        learning_rate: None, or an upper bound on the step size: a number or a schedule.
        beta_1: the decay rate of the momentum m.
        beta_2: the decay rate of the second moment v.
        epsilon: ε.
        amsgrad: whether the running maximum of v replaces v.
        weight_decay: None, or λ in the decoupled decay x ← x − η·λ·x.
        *args: Keras's remaining arguments, from `clipnorm` on.
        **kwargs: also `total_steps`, the number of steps over which the step size anneals (by
            default the length of each `fit`); `repair`, the response to a momentum that is not a
            descent direction ("restart", "correct" or a `Repair`); and `jit_update`, as for
            `MSLOptimizer`.

    >>> mslfun.MSLAdam(total_steps=500).method.rule.total_steps
    500
    """

    def __init__(
        self,
        learning_rate: object = None,
        beta_1: float | Schedule = _ADAM.beta,
        beta_2: float = _ADAM.beta_2,
        epsilon: float = _ADAM.epsilon,
        amsgrad: bool = False,
        weight_decay: float | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        amsgrad = _validation.validate_bool(type(self).__name__, "amsgrad", amsgrad)
        positional = dict(zip(_POSITIONAL_NAMES[: len(args)], args, strict=True))
        name = "msl_adamw" if isinstance(self, MSLAdamW) else "msl_adam"
        kwargs = {"name": name} | dict(weight_decay=weight_decay, **positional, **kwargs)
        rates = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        direction = AMSGrad() if amsgrad else Adam()
        super().__init__(direction, learning_rate, kwargs, amsgrad=amsgrad, **rates)


@_register
class MSLAdamW(MSLAdam):
    """`MSLAdam` with the argument order and the default decay of `keras.optimizers.AdamW`.

    Args:
        weight_decay: λ in the decoupled decay x ← x − η·λ·x.

    >>> mslfun.MSLAdamW().weight_decay
    0.004
    """

    def __init__(
        self,
        learning_rate: object = None,
        weight_decay: float = 0.004,
        beta_1: float | Schedule = _ADAM.beta,
        beta_2: float = _ADAM.beta_2,
        epsilon: float = _ADAM.epsilon,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if weight_decay is None:
            raise _validation.make_value_error("MSLAdamW", "weight_decay", "a number", None)
        leading = learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay
        super().__init__(*leading, *args, **kwargs)


@_register
class MSLSGDM(_Preset):
    """SGD with momentum that finds its own step size. Other arguments are as for `MSLAdam`.

    Args:
        momentum: β in the moving average of gradients m = (1 − β)·g + β·m.
        nesterov: whether the direction is (1 − β)·g + β·m instead of m.

    >>> mslfun.MSLSGDM(momentum=0.8, nesterov=True).method.direction
    SGDM(beta=0.8, nesterov=True)
    """

    _INITIAL_LEARNING_RATE = 0.1  # gives the steps of Keras's `SGD(0.01, momentum=0.9)`

    def __init__(
        self,
        learning_rate: object = None,
        momentum: float | Schedule = _SGDM.beta,
        nesterov: bool = _SGDM.nesterov,
        **kwargs: Any,
    ) -> None:
        nesterov = _validation.validate_bool(type(self).__name__, "nesterov", nesterov)
        direction, kwargs = SGDM(nesterov=nesterov), {"name": "msl_sgdm"} | kwargs
        super().__init__(direction, learning_rate, kwargs, momentum=momentum, nesterov=nesterov)


@_register
class MSLSoap(_Preset):
    """SOAP that finds its own step size. It needs fewer steps than `MSLAdam`, but each costs more.

    It runs Adam in the eigenbases of each kernel's averaged GGᵀ and GᵀG; see `Soap`. Other
    arguments are as for `MSLAdam`.

    Args:
        beta_1: the decay rate of the momentum m.
        beta_2: the decay rate of the second moment v.
        epsilon: as in `MSLAdam`.
        max_axis: the longest kernel axis that is rotated whole. A longer one is split into blocks.

    >>> mslfun.MSLSoap(max_axis=256).method.direction.max_axis
    256
    """

    _INITIAL_LEARNING_RATE = 3e-3  # the default of SOAP's authors

    def __init__(
        self,
        learning_rate: object = None,
        beta_1: float | Schedule = _SOAP.beta,
        beta_2: float = _SOAP.beta_2,
        epsilon: float = _SOAP.epsilon,
        *,
        max_axis: int = _SOAP.max_axis,
        **kwargs: Any,
    ) -> None:
        max_axis = _validation.validate_int(type(self).__name__, "max_axis", max_axis)
        rates = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        direction, kwargs = Soap(max_axis=max_axis), {"name": "msl_soap"} | kwargs
        super().__init__(direction, learning_rate, kwargs, max_axis=max_axis, **rates)


@_register
class MSLBFGS(_Preset):
    """A quasi-Newton optimizer for a smooth, deterministic loss; see `BFGS` and `UnitArmijo`.

    Every step must use all the data, which may change only occasionally. Arguments that edit the
    gradients or the weights raise `ValueError`, because they would corrupt the curvature estimate.

    Args:
        learning_rate: ignored, as are schedulers, because the search needs step sizes near 1.
        max_dense: as for `BFGS`.
        pairs: as for `BFGS`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile(mslfun.MSLBFGS(), "mse")
    >>> model.fit(x, 3 * x + 1, batch_size=len(x), epochs=20, verbose=0).history["loss"][-1] < 1e-9
    True
    """

    def __init__(
        self,
        learning_rate: object = None,
        *,
        max_dense: int = _BFGS.max_dense,
        pairs: int | None = _BFGS.pairs,
        **kwargs: Any,
    ) -> None:
        bfgs, kwargs = BFGS(max_dense, pairs), {"name": "msl_bfgs"} | kwargs
        super().__init__(bfgs, learning_rate, kwargs, max_dense=bfgs.max_dense, pairs=bfgs.pairs)
