"""What a server says about itself."""

import re
from dataclasses import dataclass

from kvcache.live.client import Client
from kvcache.live.stream import at, count_at

_USUAL_VOCAB = 30_000  # below the vocabulary of any model in use


@dataclass(frozen=True)
class Server:
    """None means that it does not tell."""

    kind: str  # "vllm", "sglang", "llamacpp", or whatever else owns its models
    model: str | None
    vocab: int
    context_tokens: int | None
    kv_tokens: int | None
    page_tokens: int | None
    step_tokens: int | None
    max_requests: int | None


async def describe(client: Client, model: str | None) -> Server:
    listed = at(await client.json("/v1/models"), "data")
    entries = listed if isinstance(listed, list) else []
    entry = next((each for each in entries if at(each, "id") == model), at(entries, 0))
    kind, name = client.without_key(at(entry, "owned_by") or ""), at(entry, "id")
    context_tokens = count_at(entry, "max_model_len")
    kv_tokens = page_tokens = step_tokens = max_requests = None
    if kind == "llamacpp":
        told = await client.json("/props")
        context_tokens = count_at(told, "default_generation_settings", "n_ctx")
        page_tokens, max_requests = 1, count_at(told, "total_slots")
        kv_tokens = context_tokens and context_tokens * (max_requests or 1)
    elif kind == "sglang":
        told = await client.json("/get_server_info")
        kv_tokens, page_tokens = count_at(told, "max_total_num_tokens"), count_at(told, "page_size")
        step_tokens = count_at(told, "chunked_prefill_size")
        max_requests = count_at(told, "max_running_requests")
    elif info := re.search(r"(?m)^vllm:cache_config_info\{(.*)\}", await client.page("/metrics")):
        labels = {key: int(value) for key, value in re.findall(r'(\w+)="(\d{1,12})"', info[1])}
        page_tokens, pages = labels.get("block_size"), labels.get("num_gpu_blocks")
        kv_tokens = page_tokens and pages and page_tokens * (pages - 1)  # one is never usable
    return Server(
        kind,
        model or (client.without_key(name) if name else None),
        min(count_at(entry, "meta", "n_vocab") or _USUAL_VOCAB, _USUAL_VOCAB),
        context_tokens,
        kv_tokens,
        page_tokens,
        step_tokens,
        max_requests,
    )


async def hit_tokens_so_far(client: Client) -> float | None:
    """vLLM counts them for the whole server, even where it tells no request its own."""
    pattern = r"(?m)^vllm:prefix_cache_hits_total(?:\{.*\})? (\d+(?:\.\d+)?(?:e\+?\d\d?)?)"
    counts = re.findall(pattern, await client.page("/metrics"))
    return sum(map(float, counts)) if counts else None
