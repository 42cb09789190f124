"""The constants of `SmoothedArmijo`. docs/algorithms/default-rule.md gives their reasons."""

import attrs
import tensorflow as tf

from mslfun._tree_utils import cast_like
from mslfun.extend import ScheduleState

# The bounds on the step size η.
REFERENCE_STEPS = 2000  # the run length at which the rule's fields apply unscaled
LENGTH_EXPONENT = -0.4  # both bounds are proportional to this power of the run length
MIN_RUN_LENGTH = 100  # assumed for a run of unknown length
MIN_WEIGHT_SCALE = 0.08
MAX_LOWER_BOUND_WEIGHT_SCALE = 0.25
UPPER_BOUND_WEIGHT_COUNT = 1e5  # each bound decreases above its count of weights
LOWER_BOUND_WEIGHT_COUNT = 4e6
MIN_BOUND_RATIO = 1e-4  # lower bound / upper bound
SAMPLE_SIZE = 2**17  # the elements per tensor from which the statistics are estimated

# The search.
INCREASE_FACTOR = 1.2
DECREASE_FACTOR = 0.7
NONFINITE_DECREASE_FACTOR = 0.1
MAX_TRIALS = 16
RANDOM_LOSS_THRESHOLD = 1 / 8  # of the allowance in the Armijo condition
INITIAL_SEARCH_STEPS = 32  # each of these steps searches
INITIAL_SEARCH_RATIO = 16  # the minimum of a run's remaining steps / its initial search steps
EARLY_STEPS, EARLY_INTERVAL = 256, 8  # the steps between searches until step 256
LATE_INTERVALS = 16, 32, 16  # the steps between later searches, by `StepSizeSource`

# The schedule.
WARMUP_STEPS = 60
NO_WARMUP_FRACTION = 0.25  # a `learning_rate` below this fraction of the upper bound needs none
STAGE_EXPONENT = 1 / 3  # a further fit is scaled by this power of its fraction of all steps

# The running means, in which step t has the weight rate / t.
SLOW_RATE, FAST_RATE = 3, 8
MIN_MEAN_WEIGHT = 0.02
MAX_WINDOW = 1000  # of Adam's second moment


@attrs.frozen
class RunConstants:
    """The constants that depend on the kind of run."""

    upper_bound_factor: float = 1.0
    min_upper_bound_weight_scale: float = 0.0
    initial_fraction: float = 1 / 32  # the first step size / the upper bound
    noise_factor: float = 1.0  # the weights of the two terms of the allowance
    progress_factor: float = 1.5
    min_warmup_factor: float = 0.0
    hold_fraction: float = 0.2  # of the run, before the step size anneals
    gradient_weight_factor: float = 1.0
    window_factor: float = 0.0  # Adam's second-moment window / the step count


_ANNEALED_RUN = RunConstants()
_STRICT_ANNEALED_RUN = RunConstants(
    min_upper_bound_weight_scale=0.35, noise_factor=0.25, progress_factor=0.375, hold_fraction=0.6
)
_AVERAGED_FIT = RunConstants(
    upper_bound_factor=0.3,
    initial_fraction=0.5,
    noise_factor=0.25,
    progress_factor=3.75,
    min_warmup_factor=0.4,
    gradient_weight_factor=4,
)
_CUSTOM_LOOP = attrs.evolve(
    _AVERAGED_FIT, upper_bound_factor=0.2, initial_fraction=1, window_factor=0.5
)


def get_run_constants(clock: ScheduleState, is_strict: tf.Tensor | bool) -> RunConstants:
    """Return, as tensors, those of a run of fixed length, any other `fit`, or a custom loop."""
    runs = _ANNEALED_RUN, _STRICT_ANNEALED_RUN, _AVERAGED_FIT, _CUSTOM_LOOP
    table = cast_like([attrs.astuple(run) for run in runs], clock.max_step_size)
    unannealed_index = tf.where(clock.early_stopping, 2, 3)
    index = tf.where(clock.has_fixed_length, tf.cast(is_strict, tf.int32), unannealed_index)
    return RunConstants(*tf.unstack(tf.gather(table, index)))
