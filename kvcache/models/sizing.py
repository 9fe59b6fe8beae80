"""KV bytes for each token, from a Hugging Face config. Needs no torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from kvcache.errors import InputError, first_line, whole_number

KV_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "int8": 1}

# A new family can change what is cached without any field that says so, so each one is listed.
_KEYS_AND_VALUES = frozenset(
    """
    apertus arcee bloom codegen cohere dots1 ernie4_5 ernie4_5_moe exaone falcon gemma glm glm4
    glm4_moe gpt2 gpt_bigcode gpt_neox gptj granite granitemoe hunyuan_v1_dense internlm2
    internlm3 llama minicpm minimax_m2 mistral ministral3 mixtral nemotron olmo olmo2 olmoe opt
    phi phi3 phimoe qwen2 qwen2_moe qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3
    qwen3_moe qwen3_vl_text qwen3_vl_moe_text seed_oss smollm3 stablelm starcoder2
    """.split()  # noqa: SIM905
)
_LATENT = frozenset(["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "minicpm3"])
_MAX_CONFIG_BYTES = 16 * 1024**2


class KvSize(NamedTuple):
    bytes_per_token: int
    derivation: str


def kv_size(model: str, kv_dtype: str | None = None) -> KvSize:
    """`model` is a config.json, a folder that holds one, or a name on the Hugging Face hub."""
    config = _load_config(model)
    try:
        return _size(config, kv_dtype)
    except InputError as error:
        raise InputError(f"can't size {model}: {error}. Give --bytes-per-token instead") from None


def _load_config(model: str) -> dict[str, Any]:
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    try:
        if not Path(model).exists() and path.suffix.lower() != ".json":
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is too large to be a config.json")
        config = json.loads(path.read_bytes())
    except Exception as error:  # the hub's client has no common base for its errors
        raise InputError(f"can't read the config of {model}: {first_line(error)}") from None
    if not isinstance(config, dict):
        raise InputError(f"the config of {model} is not a JSON object")
    return config


def _size(outer: dict[str, Any], kv_dtype: str | None) -> KvSize:
    config = outer["text_config"] if isinstance(outer.get("text_config"), dict) else outer

    def count(*names: str, default: int | None = None) -> int:
        for name in names:
            if config.get(name) is not None:
                return whole_number(name, config[name], 1)
        if default is None:
            raise InputError(f"its config lacks {names[0]}")
        return default

    _refuse_other_caches(config)
    layers = count("num_hidden_layers", "n_layer", "num_layers")
    if config["model_type"] in _LATENT:
        rank, rope = count("kv_lora_rank"), count("qk_rope_head_dim")
        values, shape = rank + rope, f"({rank} latent + {rope} rotary)"
    else:
        heads = count("num_attention_heads", "n_head")
        kv_heads = count("num_key_value_heads", "num_kv_heads", default=heads)
        multi_query = config.get("multi_query", config["model_type"] in ("falcon", "gpt_bigcode"))
        if multi_query and not config.get("new_decoder_architecture"):
            kv_heads = 1
        head_dim = (
            count("head_dim", default=0) or count("hidden_size", "n_embd", "n_embed") // heads
        )
        values, shape = 2 * kv_heads * head_dim, f"2 × {kv_heads} KV heads × {head_dim}"
    declared = [each.get(name) for each in (config, outer) for name in ("dtype", "torch_dtype")]
    dtype = kv_dtype or str(next(filter(None, declared), "float16"))
    if dtype not in KV_DTYPE_BYTES:
        raise InputError(f"the dtype {dtype!r} is none of {', '.join(KV_DTYPE_BYTES)}")
    origin = "" if kv_dtype else ", from the config" if any(declared) else ", assumed"
    return KvSize(
        layers * values * KV_DTYPE_BYTES[dtype],
        f"{layers} layers × {shape} × {KV_DTYPE_BYTES[dtype]} bytes ({dtype}{origin})",
    )


def _refuse_other_caches(config: dict[str, Any]) -> None:
    family, window = str(config.get("model_type")), config.get("sliding_window")
    kinds = set(map(str, config.get("layer_types") or ())) - {"full_attention"}
    if kinds:
        raise InputError(f"it has layers of {', '.join(sorted(kinds))}, not full attention")
    if window and config.get("use_sliding_window", True):
        context = config.get("max_position_embeddings")
        if not (isinstance(window, int) and isinstance(context, int) and window >= context):
            raise InputError(f"its sliding window of {window} tokens bounds what an engine keeps")
    if family not in _KEYS_AND_VALUES | _LATENT:
        raise InputError(f"the model_type {family!r} is not known to keep plain or latent KV")
    for field in ("index_head_dim", "cross_attention_layers", "num_kv_shared_layers", "use_cla"):
        if config.get(field):
            raise InputError(f"its {field} changes what each layer keeps")
    if config.get("kv_lora_rank") and family not in _LATENT:
        raise InputError(f"it has a kv_lora_rank, which {family} does not use")
