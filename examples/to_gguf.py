"""Convert SmolLM2-135M-Instruct for llama.cpp: python to_gguf.py OUT.gguf [LAYERS]

It needs `pip install gguf`. With only a few layers it talks nonsense, but quickly.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import snapshot_download


def convert(folder: Path, out: str, layers: int | None) -> None:
    config, vocabulary, chat = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    layers = layers or config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    ids = vocabulary["model"]["vocab"]
    special = {each["content"] for each in vocabulary["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens]
    )
    writer.add_token_merges(
        [
            each if isinstance(each, str) else " ".join(each)
            for each in vocabulary["model"]["merges"]
        ]
    )
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    weights = (folder / "model.safetensors").read_bytes()
    for name, tensor in safetensors.deserialize(weights):  # type: ignore[no-untyped-call]
        if own_name := names.get_name(name, try_suffixes=[".weight"]):
            # A bfloat16 is the upper half of a float32.
            bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
            values = bits.view(np.float32).reshape(tensor["shape"])
            if count := heads.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring rows, and transformers the two halves of a head.
                values = (
                    values.reshape(count, 2, -1, values.shape[1])
                    .swapaxes(1, 2)
                    .reshape(values.shape)
                )
            writer.add_tensor(own_name, values.astype(np.float16) if values.ndim > 1 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    convert(Path(source), sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None)
