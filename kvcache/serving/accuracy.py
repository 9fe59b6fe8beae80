"""How wrong a prediction may be. docs/scorecard.md has the measurements behind these figures."""

from dataclasses import dataclass

from kvcache.serving.gpus import Gpu
from kvcache.serving.profile import Profile
from kvcache.shapes.model import ModelShape
from kvcache.shapes.weights import quantisation_of, weights_of

# The factor by which a step's time was off, with that GPU's runs left out of the fit. By GPU, and
# the number of them in a replica.
HELD_OUT_FACTORS = {
    ("h100", 1): 1.19,
    ("rtx4090", 1): 1.11,
    ("rtxpro6000", 1): 1.16,
    ("rtxpro6000", 2): 1.28,
    ("t4", 1): 2.2,
}
FITTED_PROFILE_FACTOR = 1.05  # of a profile fitted to two runs, on twelve others


@dataclass(frozen=True)
class Accuracy:
    factor: float  # a range comes from running with every cost this many times higher, and lower
    notes: list[str]


def usual_factor(factors: list[float]) -> float:
    """One that covers all the measured deployments but the worst."""
    return sorted(factors)[-2]


def _range_note(factor: float, reason: str) -> str:
    return f"Ranges come from making every step {factor:.2f} times as slow and as fast. {reason}"


def of_profile(profile: Profile) -> Accuracy:
    if profile.error is not None:
        return Accuracy(
            1 + profile.error, [_range_note(1 + profile.error, "That is the profile's own error.")]
        )
    reason = (
        "This profile states no error and has never been checked here, so that is the error of one "
        "fitted to a real H100."
    )
    return Accuracy(FITTED_PROFILE_FACTOR, [_range_note(FITTED_PROFILE_FACTOR, reason)])


def of_datasheet(model: ModelShape, gpu: Gpu, built_in: bool, eight_bit_kv: bool) -> Accuracy:
    own = HELD_OUT_FACTORS.get((gpu.name, model.gpus)) if built_in else None
    config = model.config
    kinds = {
        f"{model.gpus} × {gpu.name}": own is None,
        "a mixture of experts": weights_of(config).expert_bytes > 0,
        "latent attention": config.family.attention != "heads",
        "sliding windows or recurrent layers": model.kv.checkpoint_bytes > 0,
        "quantised weights": quantisation_of(config.quantisation).weight_bits < 16,
        "8-bit KV": eight_bit_kv,
    }
    unchecked = [kind for kind, applies in kinds.items() if applies]
    if own and not unchecked:
        reason = f"That was the error on a real {gpu.name}, with its runs left out of the fit."
        return Accuracy(own, [_range_note(own, reason)])
    factor = max(own or 0, usual_factor(list(HELD_OUT_FACTORS.values())))
    return Accuracy(
        factor,
        [
            "Predictions have never been checked against a real server for "
            f"{', or for '.join(unchecked)}.",
            _range_note(
                factor, "That covered at least four of the five deployments that were checked."
            ),
        ],
    )
