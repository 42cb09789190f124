"""A script that trains under Adam trains under mslfun. `run_cover.py` runs many more cases."""

import comparison
import pytest
from combinations import (
    FACTORS,
    format_case,
    generate_cover,
    get_pairs,
    is_allowed,
    list_possible_pairs,
    parse_case,
    sample_cases,
)

from tests.keras.helpers import mark_slow

SAMPLE = sample_cases(seed=0, size=9)
SOAP_WITH_SCHEDULER = parse_case(
    "optimizer=MSLSoap,mode=graph,accumulation=yes,callback=LearningRateScheduler+LambdaCallback"
)
QUICK_CASE = parse_case("mode=graph,wrapper=loss_scale,checkpoint=keras,toggle_trainable=yes")
SLOW_CASES = [*SAMPLE, SOAP_WITH_SCHEDULER]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", [QUICK_CASE, *map(mark_slow, SLOW_CASES)], ids=format_case)
def test_loss_decreases_wherever_it_does_under_adam(case, strategy):
    comparison.compare_with_adam(case, strategy)


def test_sample_uses_every_level():
    for factor, levels in FACTORS.items():
        assert {case[factor] for case in SAMPLE} == set(levels)


def test_cover_has_every_possible_pair_and_is_mostly_msl_adam():
    cases = list(generate_cover(seed=1))
    assert set().union(*map(get_pairs, cases)) == list_possible_pairs()
    assert all(is_allowed(case) and parse_case(format_case(case)) == case for case in cases)
    assert sum(case["optimizer"] == "MSLAdam" for case in cases) > len(cases) / 2


def test_unlisted_error_under_adam_fails_the_comparison(monkeypatch):
    def raise_error(*args):
        raise RuntimeError("example error")

    monkeypatch.setattr(comparison, "run_case", raise_error)
    with pytest.raises(AssertionError, match="unlisted error"):
        comparison.compare_with_adam(SAMPLE[0], None)
    monkeypatch.setattr(comparison, "KNOWN_ADAM_ERRORS", ["example"])
    with pytest.raises(comparison.NoBaseline):
        comparison.compare_with_adam(SAMPLE[0], None)
