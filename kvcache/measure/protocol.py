"""A verified run: every configuration, warmed up, then timed in shuffled rounds."""

import gc
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from statistics import median
from typing import Any, NamedTuple

from numpy.typing import NDArray

from kvcache.measure.experiment import Experiment
from kvcache.measure.loop import serve
from kvcache.measure.phases import PHASES, phases_ns
from kvcache.measure.working_set import working_set_tokens
from kvcache.models.compare import as_array, error_between
from kvcache.models.model import Model
from kvcache.store.info import Info
from kvcache.store.store import Store
from kvcache.traces.trace import Trace

# An archive keeps as many of a request's last states as fit in this, and at least one.
_KEPT_BYTES = 16 * 1024
# Recomputed states are the same in every round, so up to this much of them is computed once.
_REMEMBERED_BYTES = 1024**3
_PHASE_PASS_NS = 2_000_000


@dataclass(frozen=True)
class Protocol:
    seeds: list[int]
    budgets: list[int]
    traces: list[str]
    policies: list[str]
    repeats: int
    stride: int
    tolerance: float


class Configuration(NamedTuple):
    seed: int
    budget: int
    trace: str
    policy: str


@dataclass
class Measurements:
    traces: list[dict[str, Any]] = field(default_factory=list)
    configurations: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)


class Runner:
    def __init__(
        self,
        protocol: Protocol,
        new_model: Callable[[int], Model],
        traces: dict[tuple[int, str], Trace],
    ) -> None:
        """`new_model` takes a seed, and `traces` is keyed by seed and name."""
        self._protocol = protocol
        self._new_model = new_model
        self._traces = traces
        axes = (protocol.seeds, protocol.budgets, protocol.traces, protocol.policies)
        self._configurations = [Configuration(*each) for each in product(*axes)]
        self._remembered: dict[tuple[int, str, int], tuple[NDArray[Any], Any]] = {}
        self._remembered_bytes = 0
        self.steps = len(self._configurations) * (protocol.repeats + 2)

    def run(self, advance: Callable[[], None]) -> Measurements:
        measurements = Measurements()
        for configuration in self._configurations:
            self._experiment(configuration).elapsed_ns()
            advance()
        for round_index in range(self._protocol.repeats):
            order = self._configurations.copy()
            random.Random(round_index).shuffle(order)
            for configuration in order:
                self._record(round_index, configuration, measurements)
                advance()
        for configuration in self._configurations:
            measurements.configurations.append(self._describe(configuration))
            advance()
        return measurements

    def _experiment(self, configuration: Configuration) -> Experiment:
        seed, budget, trace, policy = configuration
        requests = self._traces[seed, trace].requests
        return Experiment(self._new_model(seed), requests, policy, budget, self._protocol.stride)

    def _record(self, round_index: int, configuration: Configuration, into: Measurements) -> None:
        experiment = self._experiment(configuration)
        served = serve(experiment.new_store(), experiment.model, experiment.requests)
        records = []
        gc.disable()  # a collection would charge one request for this run's own records
        try:
            for index, (states, info, elapsed_ns) in enumerate(served):
                states = as_array(states)
                recomputed, logits = self._recomputed(configuration, experiment, index)
                recomputed = recomputed[info.reused_tokens :]
                record = _counters(experiment.requests[index].scope, info, elapsed_ns)
                record["error"] = _storable(error_between(states, recomputed))
                if logits is not None:
                    served_logits = as_array(info.logits)
                    record["logit_error"] = _storable(error_between(served_logits, logits))
                    record["same_next_token"] = bool(served_logits.argmax() == logits.argmax())
                if round_index == 0:
                    rows = max(1, _KEPT_BYTES // states[0].nbytes)
                    kept = states[-rows:].copy(), recomputed[-rows:].copy()
                    name = f"{len(into.traces)}-{index}"
                    into.arrays[f"{name}-served"], into.arrays[f"{name}-recomputed"] = kept
                    record["kept_error"] = _storable(error_between(*kept))
                records.append(record)
        finally:
            gc.enable()
        into.traces.append({"round": round_index, **configuration._asdict(), "requests": records})

    def _recomputed(
        self, configuration: Configuration, experiment: Experiment, index: int
    ) -> tuple[NDArray[Any], Any]:
        name = (configuration.seed, configuration.trace, index)
        if name in self._remembered:
            return self._remembered[name]
        request = experiment.requests[index]
        states, info = Store(0, "none").query(request.scope, experiment.model, request.tokens)
        outputs = as_array(states), None if info.logits is None else as_array(info.logits)
        self._remembered_bytes += sum(each.nbytes for each in outputs if each is not None)
        if self._remembered_bytes <= _REMEMBERED_BYTES:
            self._remembered[name] = outputs
        return outputs

    def _describe(self, configuration: Configuration) -> dict[str, Any]:
        experiment = self._experiment(configuration)
        passes = [phases_ns(experiment)]
        # One pass over a short trace would mostly show noise.
        while sum(sum(each.values()) for each in passes) < _PHASE_PASS_NS:
            passes.append(phases_ns(experiment))
        tokens = working_set_tokens(experiment.requests, configuration.policy, experiment.stride)
        return {
            **configuration._asdict(),
            "working_set_bytes": tokens * experiment.model.bytes_per_token,
            "phases_ns": {phase: median(each[phase] for each in passes) for phase in PHASES},
        }


def _counters(scope: str, info: Info, elapsed_ns: int) -> dict[str, Any]:
    return {
        "scope": scope,
        "time_ns": elapsed_ns,
        "reused_tokens": info.reused_tokens,
        "computed_tokens": info.computed_tokens,
        "projected_rows": info.projected_rows,
        "evictions": info.evictions,
        "copy_bytes": info.copy_bytes,
        "resident_bytes": info.resident_bytes,
        "events": [event._asdict() for event in info.events],
    }


def _storable(error: float) -> float:
    return min(error, sys.float_info.max)  # JSON has no infinity
