"""Print the tables of docs/benchmarks/smooth.md. Every solver runs on one core."""

import argparse
import os
from pathlib import Path

if hasattr(os, "sched_setaffinity"):  # before the libraries size their thread pools
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

from benchmarks.smooth import tables
from benchmarks.smooth.bounded import BOUNDED_PROBLEMS
from benchmarks.smooth.classic import PROBLEMS
from benchmarks.smooth.memory import measure_memory
from benchmarks.smooth.networks import NETWORKS
from benchmarks.smooth.solvers import MSLFUN, SOLVERS

SUITES = ["memory", "nist", "bounded", "classic", "networks"]
BASELINES = [name for name in SOLVERS if name != MSLFUN]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
parser.add_argument("--data", type=Path, help="a directory with NIST's .dat files, at any depth")
parser.add_argument("--bounded", nargs="+", choices=BOUNDED_PROBLEMS, default=[*BOUNDED_PROBLEMS])
parser.add_argument("--classic", nargs="+", choices=PROBLEMS, default=[*PROBLEMS])
parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES)
parser.add_argument("--seconds", type=float, default=25, help="per network; doubled if it is large")
parser.add_argument("--seed", type=int, default=1, help="of a network's initial weights")
args = parser.parse_args()
nist_paths = sorted(args.data.rglob("*.dat")) if args.data else []
if "nist" in args.suites and not nist_paths:
    parser.error(f"the nist suite needs --data with .dat files. Received: data={args.data}")

if "memory" in args.suites:
    peak_bytes, state_bytes = measure_memory()
    print(f"Peak memory: +{peak_bytes / 1e6:.0f} MB for {state_bytes / 1e6:.0f} MB of state")
solver_names = [MSLFUN, *args.baselines]
lines_by_suite = {
    "nist": tables.run_nist(nist_paths),
    "bounded": tables.run_bounded(args.bounded),
    "classic": tables.run_classic(args.classic, solver_names),
    "networks": tables.run_networks(args.networks, solver_names, args.seconds, args.seed),
}
for suite in args.suites:
    for line in lines_by_suite.get(suite, ()):
        print(line, flush=True)
