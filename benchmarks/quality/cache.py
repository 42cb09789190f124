"""The results cache: one JSON file per task, optimizer and source version."""

import ast
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.quality.training import RunResult

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
_NODES_WITH_DOCSTRINGS = (ast.Module, ast.ClassDef, ast.FunctionDef)


def hash_sources(sources: Iterable[str]) -> str:
    """Hash Python source code, ignoring comments, docstrings and formatting."""
    trees = [ast.parse(source) for source in sources]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, _NODES_WITH_DOCSTRINGS) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256("\n".join(map(ast.unparse, trees)).encode()).hexdigest()[:10]


class CacheEntry:
    """The runs of one optimizer on one task by learning rate and seed, and the selected rate."""

    def __init__(
        self, results_directory: Path, task_name: str, optimizer_name: str, version: str = ""
    ) -> None:
        stem = f"{optimizer_name}.{version}" if version else optimizer_name
        self.path = results_directory / task_name / f"{stem}.json"

    def _read_file(self) -> dict[str, Any]:
        try:
            return json.loads(self.path.read_text())
        except FileNotFoundError:
            return {"rate": None, "runs": {}}

    def _write_file(self, content: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.path.with_suffix(f".{os.getpid()}.tmp")
        temporary_path.write_text(json.dumps(content, indent=1))
        temporary_path.replace(self.path)

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)

    def get_selected_rate(self) -> float | None:
        return self._read_file()["rate"]

    def select_rate(self, learning_rate: float | None) -> None:
        if learning_rate != self.get_selected_rate():
            self._write_file(self._read_file() | {"rate": learning_rate})

    def get_run(self, learning_rate: float | None, seed: int) -> RunResult | None:
        return self._read_file()["runs"].get(f"rate {learning_rate} seed {seed}")

    def save_run(self, learning_rate: float | None, seed: int, run: RunResult) -> None:
        content = self._read_file()
        content["runs"][f"rate {learning_rate} seed {seed}"] = run
        self._write_file(content)

    def get_selected_runs(self) -> list[RunResult]:
        """Return the runs at the selected rate, from seed 0 up to the first missing seed."""
        learning_rate, runs = self.get_selected_rate(), list[RunResult]()
        while (run := self.get_run(learning_rate, len(runs))) is not None:
            runs.append(run)
        return runs
