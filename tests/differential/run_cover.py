"""Runs a pairwise cover of training scripts under Adam and under mslfun, and prints each result.

    python tests/differential/run_cover.py [--seed 0] [--size N] [--jobs 1]
    python tests/differential/run_cover.py --case model=nested,mode=xla

XLA never frees compiled code, so each process runs only a few cases.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import runpy
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from combinations import format_case, generate_cover, parse_case, sample_cases

CASES_PER_PROCESS = 20


@functools.cache
def create_strategy():
    """Configure TensorFlow as the test suite does, and return a strategy on its two devices."""
    sys.path.append(str(Path(__file__).parents[2]))
    runpy.run_path(str(Path(__file__).parents[1] / "conftest.py"))
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def run_comparison(case):
    """Print the result of one case, and return its status."""
    strategy, status, detail = create_strategy(), "passed", ""
    from comparison import NoBaseline, compare_with_adam

    try:
        compare_with_adam(case, strategy)
    except NoBaseline as error:
        status, detail = "no baseline", f"\n{error}"
    except Exception:
        status, detail = "FAILED", f"\n{traceback.format_exc()}"
    print(f"{status}: --case {format_case(case)}{detail}", flush=True)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, help="the number of cases; by default one whole cover")
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent processes")
    parser.add_argument("--case", type=parse_case, action="append", help="run only this case")
    args = parser.parse_args()
    cases = sample_cases(args.seed, args.size) if args.size else generate_cover(args.seed)
    counts, context = collections.Counter(), multiprocessing.get_context("spawn")
    for chunk in itertools.batched(args.case or cases, CASES_PER_PROCESS * args.jobs, strict=False):
        with ProcessPoolExecutor(args.jobs, context) as pool:
            counts.update(pool.map(run_comparison, chunk))
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    sys.exit(0 if counts["passed"] and not counts["FAILED"] else 1)


if __name__ == "__main__":
    main()
