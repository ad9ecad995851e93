"""Laya checkpoints with random heads, written by the laya package, and xDecision's GGUF form of them."""

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from laya.common import DecisionModel
from laya.train import save_checkpoint
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

BASE = "answerdotai/ModernBERT-base"
GGUF_FILES = {
    "agent_config": "rl_agent_config.json",
    "encoder_config": "encoder/config.json",
    "tokenizer_json": "tokenizer/tokenizer.json",
    "tokenizer_config": "tokenizer/tokenizer_config.json",
}


def write_laya(folder, *, trained_encoder, **changes):
    torch.manual_seed(0)
    source = snapshot_download(BASE, allow_patterns=["*.json", *["model.safetensors"] * trained_encoder])
    if trained_encoder:
        encoder = AutoModel.from_pretrained(source)
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "local_attention": 16}
        config = AutoConfig.from_pretrained(source, **sizes)
        config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
        encoder = AutoModel.from_config(config)
    model = DecisionModel(encoder, head_layers=2, n_act=2)
    with torch.no_grad():
        for name, value in model.named_parameters():
            if not (trained_encoder and name.startswith("encoder.")):
                noise = torch.randn_like(value)
                value.copy_(noise * value.shape[-1] ** -0.5 if value.ndim > 1 else value + noise * 0.1)
        model.scorer[3].weight *= 4  # far from uniform
    config = {
        **{"encoder": BASE, "head_layers": 2, "max_len": 512 if trained_encoder else 160, "head_max_len": 64},
        **{"act_costs": {"escalate": 0.5}, "temperature": [0.7, 1.4, 2.0]},
        "temperature_by_options": {"choice:11+": 0.1},
    }
    save_checkpoint(model, AutoTokenizer.from_pretrained(source), config | changes, str(folder))
    return folder


def write_gguf(folder, path):
    """Q8_0. The folder's weights are replaced by what the file's decode to."""
    writer, weights, kind = (
        gguf.GGUFWriter(path, "xdecision"),
        load_file(folder / "model.safetensors"),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for key, name in GGUF_FILES.items():
        writer.add_string(f"xdecision.{key}", (folder / name).read_text())
    for key, tensor in weights.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0:
            blocks = gguf.quantize(tensor.astype(np.float32), kind)
            writer.add_tensor(key, blocks, raw_dtype=kind)
            weights[key] = gguf.dequantize(blocks, kind).astype(np.float16)
        else:
            writer.add_tensor(key, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(weights, folder / "model.safetensors")
    return path
