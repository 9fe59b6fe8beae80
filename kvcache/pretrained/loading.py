"""Load a causal language model whose KV can be reused, or say why it can't."""

import copy
import hashlib
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from kvcache.errors import InputError
from kvcache.shapes.config import hub_trouble

# The store keeps every token's KV for these, and the model's own mask applies any window.
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no GPU {name}: torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", device.index or 0)


def has_random_weights(source: object) -> bool:
    return not isinstance(source, (str, Path)) or Path(source).suffix.lower() == ".json"


def load_network(source: Any, device: torch.device, dtype: torch.dtype, seed: int) -> Any:
    try:
        config = _load_config(source)
        _refuse_unsafe_reuse(config)
        if has_random_weights(source):
            with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
                torch.manual_seed(seed)
                build: Any = AutoModelForCausalLM.from_config
                network = build(config, dtype=dtype, trust_remote_code=False)
        else:
            network = _load_weights(source, dtype)
            for tensor in chain(network.parameters(), network.buffers()):
                # A copy, since weights mapped from a file would change when the file does.
                tensor.data = tensor.data.to(device, copy=True)
    except Exception as error:  # transformers has no common base for its errors
        name = source if isinstance(source, (str, Path)) else "this config"
        raise InputError(f"can't use {name}: {hub_trouble(error)}") from None
    network.config.return_dict = True
    return network.eval().requires_grad_(False)


def _load_config(source: Any) -> Any:
    if isinstance(source, PreTrainedConfig):
        return copy.deepcopy(source)
    if isinstance(source, dict):
        return AutoConfig.for_model(**copy.deepcopy(source))
    if has_random_weights(source):
        return AutoConfig.for_model(**json.loads(Path(source).read_bytes()))
    return AutoConfig.from_pretrained(source, trust_remote_code=False)


def _load_weights(source: Any, dtype: torch.dtype) -> Any:
    load: Any = AutoModelForCausalLM.from_pretrained
    network, loaded = load(
        source, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if loaded["missing_keys"]:  # transformers would fill them with random numbers
        raise InputError(f"its files lack weights, such as {min(loaded['missing_keys'])}")
    return network


def _refuse_unsafe_reuse(config: Any) -> None:
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{config.model_type} is not a causal language model")
    text = config.get_text_config(decoder=True)
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if others or getattr(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], "_is_stateful", False):
        raise InputError(
            f"{config.model_type} is recurrent or hybrid: its state can't be cut back to a prefix"
        )
    rope = getattr(text, "rope_parameters", None) or {}
    for rule in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if rule.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            raise InputError(
                f"its {rule['rope_type']} position rule depends on the prompt's length, "
                "so a prefix's KV differs between prompts"
            )


def decoder_of(network: Any) -> Any:
    """The part that gives the final hidden states. Llama 4 names the whole network as that."""
    decoder = network.get_decoder()
    while any(each is network.get_output_embeddings() for each in decoder.modules()):
        decoder = next(each for each in decoder.children() if isinstance(each, PreTrainedModel))
    return decoder


def cache_keyword(network: Any) -> str:
    """transformers renamed this argument within the releases that we support."""
    return (
        "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    )


def digest(network: Any) -> str:
    """Covers the weights' content, the config, the dtype and the device; not the name or path."""

    def describe(item: tuple[str, torch.Tensor]) -> str:
        name, tensor = item
        content = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
        return f"{name} {tensor.dtype} {tensor.shape} {hashlib.sha256(content.data).hexdigest()}"

    config = network.config.to_dict()
    config.pop("_name_or_path", None)
    with ThreadPoolExecutor(8) as pool:
        tensors = list(
            pool.map(describe, chain(network.named_parameters(), network.named_buffers()))
        )
    described = json.dumps([config, str(network.device), tensors], default=str)
    return hashlib.sha256(described.encode()).hexdigest()
