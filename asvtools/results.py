"""asv's result files, as flat lists of values."""

import ast
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.results import iter_results


@dataclass(frozen=True)
class Run:
    """What one machine measured for one commit in one environment."""

    machine: str
    environment: str
    commit: str
    params: dict[str, str]
    # For each benchmark: its parameters and value. None is a failure; skips are left out.
    values: dict[str, list[tuple[dict[str, Any], float | None]]]

    @property
    def software(self) -> str:
        tracked = self.grouped("environment.Environment.track_numpy_version").get(())
        numpy = self.params.get("numpy") or "(newest)"
        if tracked:
            numpy = ".".join(str(int(tracked[0]) // unit % 100) for unit in (10_000, 100, 1))
        return f"Python {self.params['python']}, NumPy {numpy}"

    def grouped(self, benchmark: str, *names: str) -> dict[tuple[Any, ...], list[float]]:
        """A benchmark's values, pooled over the parameters that are not named."""
        groups = defaultdict(list)
        for params, value in self.values.get(benchmark, []):
            if value is not None:
                groups[tuple(params[name] for name in names)].append(value)
        return dict(groups)


def load_runs(config: Config) -> list[Run]:
    benchmarks = Benchmarks.load(config)
    return [
        Run(
            results.params["machine"],
            results.env_name,
            results.commit_hash,
            results.params,
            {key: _values(results, benchmarks[key]) for key in results.get_result_keys(benchmarks)},
        )
        for results in iter_results(config.results_dir)
    ]


def _values(results: Any, benchmark: dict[str, Any]) -> list[tuple[dict[str, Any], float | None]]:
    axes = results.get_result_params(benchmark["name"])
    values = results.get_result_value(benchmark["name"], axes)
    return [
        (dict(zip(benchmark["param_names"], map(_literal, combination), strict=False)), value)
        for combination, value in zip(itertools.product(*axes), values, strict=True)
        if value is None or not math.isnan(value)
    ]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):  # a user's study may take objects as parameters
        return text
