"""Put a replica together from a model and a GPU, or from a profile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike

from kvcache.errors import InputError, whole_number
from kvcache.serving import accuracy, datasheet
from kvcache.serving.engine import Limits
from kvcache.serving.gpus import Gpu, find_gpu
from kvcache.serving.profile import Profile, read_profile
from kvcache.serving.scenario import Deployment
from kvcache.serving.tiers import DISK_LINK, HOST_LINK, Link
from kvcache.shapes.kv import KvShape
from kvcache.shapes.model import ModelShape, load_shape

_PROFILE_LIMITS = Limits(step_tokens=8192, max_requests=256)
_HOST_LINK_SHARE = 0.75  # of the data sheet's speed


@dataclass(frozen=True)
class Hardware:
    """What each replica runs on. Give `model` and `gpu`, or a `profile`. None is the default."""

    model: str | None = None
    gpu: str | None = None
    tp: int = 1
    profile: Profile | str | PathLike[str] | None = None
    kv_tokens: int | None = None  # the pool, in the first KV dtype
    step_tokens: int | None = None
    max_requests: int | None = None
    stride: int | None = None
    host_link: float | None = None  # bytes a second
    disk_link: float | None = None
    host_latency_s: float = HOST_LINK.latency_s
    disk_latency_s: float = DISK_LINK.latency_s
    host_policy: str = "paged-lru"
    disk_policy: str = "paged-lru"


@dataclass(frozen=True)
class Setup:
    description: str
    deployments: dict[str, Deployment]  # by KV dtype
    accuracy: accuracy.Accuracy
    context_tokens: int | None


def set_up(hardware: Hardware, kv_dtypes: Sequence[str]) -> Setup:
    if not hardware.profile and not (hardware.model and hardware.gpu):
        raise InputError("give --model and --gpu, or a --profile, so that a step has a cost")
    if not hardware.model and (list(kv_dtypes) != ["auto"] or hardware.tp != 1):
        raise InputError("--kv-dtype and --tp need --model")
    for name in ("kv_tokens", "step_tokens", "max_requests", "stride"):
        if (value := getattr(hardware, name)) is not None:
            whole_number(name, value, 1)
    gpu = find_gpu(hardware.gpu) if hardware.gpu else None
    given = hardware.profile
    profile = given if isinstance(given, Profile) or given is None else read_profile(given)
    models = (
        [load_shape(hardware.model, hardware.tp, each) for each in kv_dtypes]
        if hardware.model
        else []
    )
    first = models[0] if models else None
    deployments = {
        name: _deployment(hardware, gpu, profile, models[index] if models else None, first)
        for index, name in enumerate(kv_dtypes)
    }
    context_tokens = first.config.context_tokens if first else None
    if profile:
        source = "a profile" if isinstance(given, Profile) else f"the profile {given}"
        name = f"{first.name}, by {source}" if first else f"a server with {source}"
        return Setup(name, deployments, accuracy.of_profile(profile), context_tokens)
    assert first
    assert gpu
    built_in = ".toml" not in str(hardware.gpu).lower()
    known = accuracy.of_datasheet(
        first, gpu, built_in, any(each.kv.value_bytes == 1 for each in models)
    )
    return Setup(f"{first.name} on {first.gpus} × {gpu.name}", deployments, known, context_tokens)


def _deployment(
    hardware: Hardware,
    gpu: Gpu | None,
    profile: Profile | None,
    model: ModelShape | None,
    first: ModelShape | None,
) -> Deployment:
    # Without a model, a byte stands for a token.
    shape, first_shape = (each.kv if each else KvShape(1) for each in (model, first))
    if profile:
        ratio = shape.bytes_per_budget_token / first_shape.bytes_per_budget_token
        profile = replace(profile, context_s=profile.context_s * ratio)
    else:
        assert model
        assert gpu
        profile = datasheet.profile_of(model, gpu)
    shape = replace(shape, page_tokens=hardware.stride or profile.page_tokens or shape.page_tokens)
    usual = datasheet.default_limits(gpu) if gpu else _PROFILE_LIMITS
    limits = Limits(
        hardware.step_tokens or profile.step_tokens or usual.step_tokens,
        hardware.max_requests or profile.max_requests or usual.max_requests,
    )
    if kv_tokens := hardware.kv_tokens or profile.kv_tokens:
        pool_bytes = kv_tokens * first_shape.bytes_per_budget_token
    elif model and gpu:
        pool_bytes = datasheet.pool_bytes(model, gpu, limits)
    else:
        raise InputError("the profile does not say how large the KV pool is: give --kv-tokens")
    each_bytes_per_s = gpu.host_link_gb_s * 1e9 * _HOST_LINK_SHARE if gpu else HOST_LINK.bytes_per_s
    host_bytes_per_s = each_bytes_per_s * hardware.tp  # each GPU has a link of its own
    return Deployment(
        profile,
        shape,
        pool_bytes,
        limits,
        Link(hardware.host_link or host_bytes_per_s, hardware.host_latency_s),
        Link(hardware.disk_link or DISK_LINK.bytes_per_s, hardware.disk_latency_s),
        hardware.host_policy,
        hardware.disk_policy,
    )
