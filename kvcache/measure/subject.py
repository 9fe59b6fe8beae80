"""The model that a verified run times."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from kvcache.archive.schema import ModelFacts
from kvcache.errors import InputError
from kvcache.models.decoder import Decoder
from kvcache.models.model import Model
from kvcache.tokens import encode
from kvcache.traces.trace import Trace

_MAX_DECODER_WEIGHTS = 2**28


@dataclass(frozen=True)
class Subject:
    new_model: Callable[[int], Model]  # from a seed
    tolerance: float
    facts: ModelFacts


def decoder_subject(traces: Collection[Trace], dim: int, layers: int, vocab: int | None) -> Subject:
    largest = max(np.max(each.tokens) for trace in traces for each in trace.requests)
    words = vocab or max(32, int(largest) + 1)
    if (words + 3 * layers * dim) * dim > _MAX_DECODER_WEIGHTS:
        raise InputError(
            f"a decoder of width {dim}, {layers} layers and a vocabulary of {words:,} "
            f"is past the limit of {_MAX_DECODER_WEIGHTS:,} weights"
        )
    _check_prompts(traces, words, None)
    name = f"the NumPy decoder (width {dim}, {layers} layers, vocabulary {words})"
    example = Decoder(0, dim, layers, 1)
    facts = ModelFacts(name, 3 * layers, [], example.bytes_per_token)
    return Subject(lambda seed: Decoder(seed, dim, layers, words), example.tolerance, facts)


def pretrained_subject(
    traces: Collection[Trace], source: str, device: str, dtype: str | None
) -> Subject:
    from kvcache.pretrained import PretrainedModel

    dtype = dtype or ("bfloat16" if device.startswith("cuda") else "float32")
    model = PretrainedModel(source, device, dtype)
    _check_prompts(traces, model.vocab, model.max_tokens)
    model.reserve(max(max(each.lengths) for each in traces))
    padded_lengths = list(model.padded_lengths)
    facts = ModelFacts(
        model.description, 3 * model.layers, padded_lengths, model.bytes_per_token, model.identity
    )
    # Loading takes long and the model never changes, so every trace uses this one.
    return Subject(lambda _: model, model.tolerance, facts)


def _check_prompts(traces: Collection[Trace], vocab: int, max_tokens: int | None) -> None:
    for trace in traces:
        for number, request in enumerate(trace.requests, 1):
            try:
                encode(request.tokens, vocab)
            except InputError as error:
                raise InputError(f"{trace.name}, request {number}: {error}") from None
            if max_tokens and request.length > max_tokens:
                raise InputError(
                    f"{trace.name}, request {number}: {request.length:,} tokens are past the "
                    f"model's limit of {max_tokens:,}; cut prompts with --max-tokens"
                )
