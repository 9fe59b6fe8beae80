"""A model's weights: how many there are, how many one token uses, and the bytes that they take."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvcache.shapes.config import Config, section
from kvcache.shapes.layers import (
    Attention,
    Latent,
    Layer,
    layer_count,
    layers_of,
    listed_layer_names,
)

_PLAIN_BYTES = 2
_SCALES_BITS = 0.25  # for each 4-bit weight, what its group's scale adds


@dataclass(frozen=True)
class Quantisation:
    weight_bits: float = 16
    compute_bits: int = 16  # below 16 only where the activations are quantised too
    spares_attention: bool = False


@dataclass(frozen=True)
class Weights:
    layers: int
    width: int
    compute_bits: int
    active_count: int  # that a token passes through, the output head aside
    head_count: int
    shared_bytes: float  # that every step reads
    expert_bytes: float  # all routed experts together
    expert_share: float  # of those, that one token uses
    total_bytes: float


def quantisation_of(fields: Mapping[str, object]) -> Quantisation:
    method = f"{fields.get('quant_method')} {fields.get('quant_algo')}".lower()
    groups = section(fields, "config_groups")
    group = section(groups, *groups)
    left_out = (
        fields.get(name) for name in ("modules_to_not_convert", "ignore", "exclude_modules")
    )
    spares_attention = any(
        str(name).rstrip("*").endswith("self_attn")
        for each in left_out
        if isinstance(each, list)
        for name in each
    )
    bits = section(group, "weights").get("num_bits") or fields.get("bits")
    compute_bits = section(group, "input_activations").get("num_bits")
    if not isinstance(bits, int):
        four = any(mark in method for mark in ("fp4", "awq", "int4", "w4a")) or fields.get(
            "load_in_4bit"
        )
        eight = any(mark in method for mark in ("fp8", "int8")) or fields.get("load_in_8bit")
        bits = 4 if four else 8 if eight else 16
        compute_bits = 4 if "nvfp4" in method else 8 if "fp8" in method else 16
    return Quantisation(
        bits + _SCALES_BITS * (bits < 8),
        compute_bits if isinstance(compute_bits, int) else 16,
        spares_attention,
    )


def weights_of(config: Config) -> Weights:
    """Of the language model. Norms, biases and routers are too small to count."""
    width, quantisation = config.width, quantisation_of(config.quantisation)
    mixing = sum(_mixing_count(config, layer) for layer in layers_of(config))
    experts = config.optional(
        "n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"
    )
    dense_width, routed_width = _mlp_widths(config, experts or 0)
    dense, routed = (
        config.family.mlp_matrices * width * each for each in (dense_width, routed_width)
    )
    chosen = config.optional("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_k")
    share = min(1.0, (chosen or 1) / experts) if experts else 0.0
    head = width * (config.optional("vocab_size") or 0)

    weight_bytes = quantisation.weight_bits / 8
    mixing_bytes = mixing * (_PLAIN_BYTES if quantisation.spares_attention else weight_bytes)
    shared_bytes = mixing_bytes + dense * weight_bytes + head * _PLAIN_BYTES
    embedding_bytes = 0 if config.fields.get("tie_word_embeddings") else head * _PLAIN_BYTES
    return Weights(
        layers=layer_count(config),
        width=width,
        compute_bits=quantisation.compute_bits,
        active_count=round(mixing + dense + routed * share),
        head_count=head,
        shared_bytes=shared_bytes,
        expert_bytes=routed * weight_bytes,
        expert_share=share,
        total_bytes=shared_bytes + routed * weight_bytes + embedding_bytes,
    )


def _mixing_count(config: Config, layer: Layer) -> int:
    """The projections around one layer's attention or recurrence."""
    width = config.width
    if isinstance(layer, Attention):
        gated = config.family.other_layers == "deltanet"
        return width * layer.head_dim * ((2 + gated) * layer.heads + 2 * layer.kv_heads)
    if isinstance(layer, Latent):
        queries = layer.heads * (config.count("qk_nope_head_dim") + layer.rotary_dim)
        query_rank, values = config.optional("q_lora_rank"), layer.heads * value_dim(config)
        query_count = query_rank * (width + queries) if query_rank else width * queries
        keys = layer.heads * config.count("qk_nope_head_dim")
        return (
            query_count
            + width * (layer.rank + layer.rotary_dim + values)
            + layer.rank * (keys + values)
        )
    return width * (3 * layer.heads * layer.head_dim + 2 * layer.groups * layer.key_dim)


def value_dim(config: Config) -> int:
    return config.count("v_head_dim", "qk_nope_head_dim")


def _mlp_widths(config: Config, experts: int) -> tuple[int, int]:
    """Summed over the layers: the MLPs that every token uses, and the routed experts."""
    count = layer_count(config)
    plain = config.optional(
        "intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"
    )
    plain = plain or 4 * config.width
    expert = config.optional("moe_intermediate_size", "intermediate_size") or plain
    if config.family_name == "nemotron_h":  # its MLPs are layers of their own
        names = listed_layer_names(config) or []
        plain_layers, sparse_layers = (
            sum(map(names.count, each)) for each in (["-", "mlp"], ["E", "moe"])
        )
    else:
        leading = config.optional("first_k_dense_replace", "moe_layer_start_index") or 0
        every = config.optional("interleave_moe_layer_step", "decoder_sparse_step") or 1
        sparse_layers = (count - leading) // every if experts else 0
        # Gemma 4 runs its plain MLP beside the experts.
        plain_layers = count if config.fields.get("enable_moe_block") else count - sparse_layers
    shared_experts = config.optional("n_shared_experts", "moe_num_shared_experts")
    shared = config.optional(
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
    )
    shared = shared or expert * (shared_experts or config.family_name == "llama4_text")
    return plain_layers * plain + sparse_layers * shared, sparse_layers * experts * expert
