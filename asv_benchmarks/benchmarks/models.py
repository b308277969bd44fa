"""Small, randomly initialised `transformers` models, with and without the library's delta rules."""

import contextlib
import importlib
from unittest import mock

MODELS = ["qwen3_next", "kimi_linear"]

# For each model, its fallbacks' names and those of their replacements.
_FUNCTIONS = {
    "qwen3_next": {
        "torch_chunk_gated_delta_rule": "chunk_gated_delta_rule",
        "torch_recurrent_gated_delta_rule": "fused_recurrent_gated_delta_rule",
    },
    "kimi_linear": {
        "chunk_kimi_delta_attention": "chunk_kda",
        "recurrent_kimi_delta_attention": "fused_recurrent_kda",
    },
}


def small_model(name, heads, d):
    """Three layers of delta attention and one of softmax attention, with small dense MLPs."""
    import torch
    import transformers

    width = heads * d
    sizes = {"vocab_size": 256, "hidden_size": width, "intermediate_size": width}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": heads, "num_key_value_heads": heads}
    sizes |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    if name == "qwen3_next":
        sizes |= {"linear_key_head_dim": d, "linear_value_head_dim": d, "head_dim": d}
        sizes |= {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
        sizes |= {"mlp_only_layers": [0, 1, 2, 3]}
    else:
        sizes |= {"linear_head_dim": d, "linear_num_heads": heads, "mlp_layer_types": ["dense"] * 4}
        sizes |= {"kv_lora_rank": d, "qk_rope_head_dim": d // 2, "qk_nope_head_dim": d // 2}
        sizes |= {"v_head_dim": d}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@contextlib.contextmanager
def plugged_in(name):
    import sfda_numba.torch

    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    functions = {old: getattr(sfda_numba.torch, new) for old, new in _FUNCTIONS[name].items()}
    with mock.patch.multiple(module, **functions):
        yield
