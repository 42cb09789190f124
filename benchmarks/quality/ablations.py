"""The default method with one term removed. Each runs as the optimizer `ablation_NAME`."""

import attrs

import mslfun

# The method of `MSLAdam()`. Creating the optimizer would initialize TensorFlow's thread pools.
DEFAULT_METHOD = mslfun.tuning_free(mslfun.Adam(beta_2=0.99))
_UNLIMITED = 1e12


def _replace_fields(**fields: float) -> mslfun.Method:
    return attrs.evolve(DEFAULT_METHOD, rule=attrs.evolve(DEFAULT_METHOD.rule, **fields))


ABLATIONS: dict[str, mslfun.Method] = {
    "no_search": _replace_fields(noise_tolerance=_UNLIMITED),
    "no_upper_bound": _replace_fields(max_relative_step=4.5),
    "no_lower_bound": _replace_fields(min_relative_step=0),
    "no_allowance": _replace_fields(noise_tolerance=1e-9),
    "no_direction_rms": _replace_fields(max_direction_rms=_UNLIMITED),
    "no_clipping": _replace_fields(max_gradient_ratio=_UNLIMITED),
    "no_gradient_weight": _replace_fields(gradient_weight=0),
    "no_repair": attrs.evolve(DEFAULT_METHOD, repair=mslfun.NoRepair()),
    "beta_2_0.999": attrs.evolve(DEFAULT_METHOD, direction=mslfun.Adam(beta_2=0.999)),
}
