"""The choices that the author of a training script makes, and a pairwise cover of them.

A case is a dict with one level for each factor.
"""

import itertools
import random

FACTORS = {
    "optimizer": "MSLAdam MSLSGDM MSLSoap",
    "model": "sequential sequential_with_input functional subclassed nested cloned loaded frozen",
    "layers": "dense batchnorm_dropout",
    "training": "fit train_on_batch custom_train_step tape_loop",
    "mode": "eager graph xla",
    "replicas": "1 2",
    "data": "arrays dataset dataset_of_unknown_length generator pydataset",
    "last_batch": "full short",
    "structure": "tensors dicts",
    "precision": "float32 float64 mixed_float16 mixed_bfloat16",
    "accumulation": "no yes",
    "ema": "no yes",
    "clipping": "none clipnorm clipvalue global_clipnorm",
    "wrapper": "none loss_scale multi loss_scale_multi",
    "checkpoint": "none keras weights_h5 tf_checkpoint",  # saved and loaded in mid-run
    "toggle_trainable": "no yes",  # of one layer, between training and saving
    # Two callbacks per level halve the cover. Each is still paired with every other level.
    "callback": "none BackupAndRestore+CSVLogger EarlyStopping+History TensorBoard "
    "LearningRateScheduler+LambdaCallback ModelCheckpoint+ProgbarLogger "
    "ReduceLROnPlateau+RemoteMonitor SwapEMAWeights+TerminateOnNaN",
}
FACTORS = {factor: levels.split() for factor, levels in FACTORS.items()}

# Combinations that are impossible, also under Adam. A rule matches if all its factors do.
EXCLUSIONS = {
    "only fit takes callbacks": {
        "training": ["train_on_batch", "tape_loop"],
        "callback": FACTORS["callback"][1:],
    },
    "a MultiOptimizer has no learning_rate": {
        "wrapper": ["multi", "loss_scale_multi"],
        "callback": ["LearningRateScheduler+LambdaCallback", "ReduceLROnPlateau+RemoteMonitor"],
    },
    "there is no average to swap in": {
        "callback": ["SwapEMAWeights+TerminateOnNaN"],
        "ema": ["no"],
    },
    "Keras cannot accumulate across replicas in a graph": {
        "accumulation": ["yes"],
        "replicas": ["2"],
        "mode": ["graph", "xla"],
    },
    "XLA cannot compile one function for two devices": {
        "training": ["tape_loop"],
        "replicas": ["2"],
        "mode": ["xla"],
    },
    "trainable is toggled before saving, and tf.train.Checkpoint needs equal slots": {
        "toggle_trainable": ["yes"],
        "checkpoint": ["none", "tf_checkpoint"],
    },
    "tf.train.Checkpoint omits the moving statistics of layers in a list attribute": {
        "model": ["subclassed"],
        "layers": ["batchnorm_dropout"],
        "checkpoint": ["tf_checkpoint"],
    },
    "a Sequential has one input and one output": {
        "model": ["sequential", "sequential_with_input"],
        "structure": ["dicts"],
    },
}


def is_allowed(case):
    """Whether no rule excludes `case`, which may lack some factors."""
    return not any(
        all(case.get(factor) in levels for factor, levels in rule.items())
        for rule in EXCLUSIONS.values()
    )


def get_pairs(case):
    return set(itertools.combinations(sorted(case.items()), 2))


def list_possible_pairs():
    choices = sorted((factor, level) for factor in FACTORS for level in FACTORS[factor])
    return {
        (a, b)
        for a, b in itertools.combinations(choices, 2)
        if a[0] != b[0] and is_allowed(dict([a, b]))
    }


def _complete_case(case, order, score_choice):
    """Return `case` with the best allowed level of each missing factor, or None."""
    options = {
        factor: [level for level in FACTORS[factor] if is_allowed(case | {factor: level})]
        for factor in order
        if factor not in case
    }
    if not is_allowed(case) or not all(options.values()):
        return None
    if not options:
        return {factor: case[factor] for factor in FACTORS}
    factor, levels = next(iter(options.items()))
    levels.sort(key=lambda level: -score_choice(case, (factor, level)))
    candidates = (_complete_case(case | {factor: level}, order, score_choice) for level in levels)
    return next(filter(None, candidates), None)


def generate_cover(seed):
    """Yield cases until every pair of levels is covered. The first few use every level."""
    rng, uncovered = random.Random(seed), list_possible_pairs()
    unused = {choice for pair in uncovered for choice in pair}

    def score_choice(case, choice):
        new_pair_count = sum(tuple(sorted([choice, other])) in uncovered for other in case.items())
        is_preferred = choice == ("optimizer", "MSLAdam")
        return 100 * (choice in unused) + new_pair_count + is_preferred + rng.random()

    while uncovered:
        start = max(
            sorted(uncovered), key=lambda pair: len(unused.intersection(pair)) + rng.random()
        )
        case = _complete_case(dict(start), rng.sample(list(FACTORS), len(FACTORS)), score_choice)
        uncovered -= get_pairs(case)
        unused -= set(case.items())
        yield case


def sample_cases(seed, size):
    """Return the first `size` cases of consecutive covers."""
    covers = itertools.chain.from_iterable(map(generate_cover, itertools.count(seed)))
    return list(itertools.islice(covers, size))


def format_case(case):
    return ",".join(f"{factor}={level}" for factor, level in case.items())


def parse_case(text):
    """Invert `format_case`. An omitted factor takes its first level."""
    given = dict(item.split("=") for item in text.split(","))
    for factor, level in given.items():
        if level not in FACTORS.get(factor, ()):
            raise ValueError(f"Unknown factor or level. Received: {factor}={level}")
    return {factor: levels[0] for factor, levels in FACTORS.items()} | given
