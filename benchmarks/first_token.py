"""Time to first token on a pretrained model, by the length of the shared prefix.

These skip without kvcache[pretrained]. `python -m benchmarks.first_token Llama8bGpu` prints one
class's figures without asv.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

from . import adapter
from .support import measures, titled

_SHAPES = Path(__file__).parent / "shapes"
_POLICIES = ["paged-lru", "adaptive"]
_METHODS = [
    "none",
    "recipe",
    "bare suffix",
    *(f"{policy} {outcome}" for policy in _POLICIES for outcome in ("hit", "miss")),
]
_SECONDS_A_PREFIX = 12

Samples = dict[tuple[str, int], list[int]]  # nanoseconds, by method and prefix


def _timers(model: Any, prefix: int) -> dict[str, Any]:
    timers: dict[str, Any] = {}
    for policy in _POLICIES:
        probe = adapter.prefix_probe(model, policy, prefix, stride=16)
        timers |= {f"{policy} hit": probe.hit_ns, f"{policy} miss": probe.miss_ns}
    tokens = probe.prompt(prefix)
    recipe = adapter.recipe(model, tokens[:prefix])
    return timers | {
        "none": probe.none_ns,
        "recipe": partial(recipe.elapsed_ns, tokens[prefix:]),
        "bare suffix": probe.bare_suffix_ns,
    }


class _FirstToken:
    params: tuple[list[str], list[int]]
    param_names = ("method", "prefix")
    version = "1"
    timeout = 1800

    def measure(self, source: str, device: str, dtype: str) -> Samples:
        """Every method in shuffled turns in one process, since loading the model takes long."""
        if not (find_spec("torch") and find_spec("transformers")):
            return {}
        if device == "cuda" and not import_module("torch").cuda.is_available():
            return {}
        model = adapter.pretrained_model(source, device, dtype)
        samples: Samples = {}
        for prefix in self.params[1]:
            duration_s = _SECONDS_A_PREFIX if device == "cpu" else 2
            # The warm-up rounds capture graphs and warm the allocator.
            times_ns = adapter.turns().in_turns(_timers(model, prefix), 7, duration_s, warmups=2)
            samples |= {(method, prefix): each for method, each in times_ns.items()}
        return samples

    def setup(self, samples: Samples, method: str, prefix: int) -> None:
        if not samples:
            raise NotImplementedError("needs kvcache[pretrained] and this device")

    @measures("Time to first token", "ms")
    def track_first_token(self, samples: Samples, method: str, prefix: int) -> float:
        """The median for a 32-token suffix. The recipe is transformers' deep copy of a cache."""
        return median(samples[method, prefix]) / 1e6

    @measures("Time to first token, against recomputation", "ratio")
    def track_time_vs_none(self, samples: Samples, method: str, prefix: int) -> float:
        """The median ratio within a round. Below 1 wins."""
        return float(median(map(truediv, samples[method, prefix], samples["none", prefix])))


# asv shares a `setup_cache` between the classes that inherit it, so each has its own.
@titled("SmolLM2 135M on CPU")
class SmolLm2Cpu(_FirstToken):
    params = (_METHODS, [32, 128, 512, 1024])

    def setup_cache(self) -> Samples:
        return self.measure("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", "float32")


@titled("SmolLM2 135M shape on GPU")
class SmolLm2Gpu(_FirstToken):
    params = (_METHODS, [128, 512, 2048, 8192])

    def setup_cache(self) -> Samples:
        return self.measure(str(_SHAPES / "smollm2-135m.json"), "cuda", "bfloat16")


@titled("Llama 8B shape on GPU")
class Llama8bGpu(_FirstToken):
    params = (_METHODS, [128, 512, 2048, 8192])

    def setup_cache(self) -> Samples:
        return self.measure(str(_SHAPES / "llama-8b.json"), "cuda", "bfloat16")


if __name__ == "__main__":
    study = globals()[sys.argv[1]]()
    measured = study.setup_cache()
    study.setup(measured, "none", 0)
    for method, prefix in sorted(measured, key=lambda name: (name[1], _METHODS.index(name[0]))):
        print(f"{prefix:5} {method:15} {study.track_first_token(measured, method, prefix):8.2f} ms")
