"""Randomly initialised `transformers` models of every family that has delta layers."""

import copy
from functools import partial

from .measure import QUICK, in_unit, ratio_of_times, shortened

_QWEN = "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"
#: Their model types.
FAMILIES = [
    *("qwen3_next", *_QWEN, "lara_mini", "olmo_hybrid"),
    *("kimi_linear", "glm5_next_text", "bailing_hybrid"),
]
#: One with a decay for each head, and one with a decay for each channel.
MODELS = ["qwen3_next", "kimi_linear"]


def small_config(name, heads, d, delta_layers=3, **changes):
    """Delta layers and then one of softmax attention, with small MLPs, dense where possible."""
    import transformers

    width, layers = heads * d, delta_layers + 1
    sizes = {"vocab_size": 256, "hidden_size": width, "intermediate_size": width}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"layer_types": ["linear_attention"] * delta_layers + ["full_attention"]}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    sizes |= {"num_key_value_heads": heads, "head_dim": d}
    sizes |= {"linear_key_head_dim": d, "linear_value_head_dim": d, "linear_head_dim": d}
    sizes |= {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
    sizes |= {"linear_num_heads": heads}
    sizes |= {"mlp_only_layers": [*range(layers)], "mlp_layer_types": ["dense"] * layers}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": d}
    sizes |= {"shared_expert_intermediate_size": d}
    sizes |= {"kv_lora_rank": d, "qk_rope_head_dim": d // 2, "qk_nope_head_dim": d // 2}
    sizes |= {"v_head_dim": d, "hc_lowrank": d}
    sizes |= {"indexer_n_heads": heads, "indexer_kv_heads": 1, "indexer_head_dim": d}
    sizes |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
    if name == "glm5_next_text":
        sizes |= {"qk_rope_head_dim": 0, "head_dim": 0, "q_lora_rank": d, "index_head_dim": d}
        sizes |= {"index_n_heads": heads, "hc_sinkhorn_iters": 2}
        sizes["layer_types"][-1] = "indexed_attention"
    kind = transformers.CONFIG_MAPPING[name]
    known = {key: value for key, value in sizes.items() if key in kind.__dataclass_fields__}
    return kind(**known | changes)


def small_model(name, heads, d, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = small_config(name, heads, d, **changes)
    if name != "glm5_next_text":
        return transformers.AutoModelForCausalLM.from_config(config)
    # It comes only with a vision tower.
    vision = {"depth": 1, "hidden_size": d, "num_heads": 1, "intermediate_size": d}
    vision |= {"out_hidden_size": config.hidden_size, "projection_intermediate_size": d}
    whole = transformers.Glm5NextConfig(text_config=config.to_dict(), vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(whole)


def qwen(dtype):
    """One period of Qwen3.5-0.8B's layers, which it has six of, with a small vocabulary."""
    import torch

    if QUICK:
        return small_model("qwen3_5_text", heads=2, d=16).to(getattr(torch, dtype))
    sizes = {"intermediate_size": 3584, "num_key_value_heads": 2, "head_dim": 256}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    return small_model("qwen3_5_text", heads=8, d=128, **sizes).to(getattr(torch, dtype))


def working(module, work, run):
    """A call of ``run(length, cache)`` that does this work. A step of decoding has a past."""
    import torch
    from transformers import DynamicCache

    length = shortened(1024, 64)
    if work == "training step":
        return lambda: (module.zero_grad(), run(length, None).float().square().mean().backward())
    run, new_cache = torch.no_grad()(run), partial(DynamicCache, config=module.config)
    if work == "prefill":
        return lambda: run(length, new_cache())
    run(16, cache := new_cache())
    return partial(run, 1, cache)


def layer_calls(model, work):
    """Its first delta layer's work: stock, accelerated, and that of its projections alone."""
    import torch

    from sfda_numba.transformers import accelerate

    stock = model.model.layers[0].linear_attn
    fast, width = accelerate(copy.deepcopy(stock)), model.config.hidden_size
    inputs = {n: torch.randn(1, n, width, dtype=model.dtype) for n in (1, 16, 64, 1024)}
    calls = [lambda x, cache: stock(x, cache), fast, partial(_projections, fast)]
    return [working(model, work, lambda n, cache, f=f: f(inputs[n], cache)) for f in calls]


def _projections(layer, x, cache=None, **_):
    qkv, gate, *_ = layer.project(x)
    return layer.out_proj(gate + qkv[..., :1] if qkv.requires_grad else gate)


def model_calls(model, work):
    """The same for the whole model. The last has only the projections in its delta layers."""
    import torch

    from sfda_numba.transformers import accelerate

    fast, bound = (accelerate(copy.deepcopy(model)) for _ in range(2))
    for block in bound.model.layers[:-1]:
        block.linear_attn.forward = lambda hidden_states, layer=block.linear_attn, **_: (
            _projections(layer, hidden_states)
        )

    def run(own, length, cache):
        ids = torch.zeros(1, length, dtype=torch.long).random_(256)
        return own(ids, cache=cache, use_cache=cache is not None).logits

    return [working(own, work, partial(run, own)) for own in (model, fast, bound)]


class Layer:
    """A delta layer of Qwen3.5-0.8B's sizes, on 1,024 tokens or one."""

    param_names = ("dtype", "work")
    params = (["bfloat16", "float32"], ["prefill", "decoding"])

    def setup(self, dtype, work):
        self.stock, self.fast, self.projections = layer_calls(qwen(dtype), work)

    @in_unit("times its projections")
    def track_cost(self, dtype, work):
        return ratio_of_times(self.fast, self.projections)

    @in_unit("times the fallback")
    def track_speedup(self, dtype, work):
        return ratio_of_times(self.stock, self.fast)


class Model:
    """Four layers of Qwen3.5-0.8B's sizes. The bound is what their projections allow."""

    param_names = ("dtype", "work")
    params = (["bfloat16", "float32"], ["prefill", "decoding", "training step"])
    timeout = 600

    def setup(self, dtype, work):
        from torch.backends.cpu import get_cpu_capability

        if (dtype, work, get_cpu_capability()) == ("bfloat16", "training step", "AVX2"):
            raise NotImplementedError("PyTorch's own backward pass would take minutes")
        self.stock, self.fast, self.projections = model_calls(qwen(dtype), work)

    @in_unit("times the fallback")
    def track_speedup(self, dtype, work):
        return ratio_of_times(self.stock, self.fast, rounds=3)

    @in_unit("times the fallback")
    def track_bound(self, dtype, work):
        return ratio_of_times(self.stock, self.projections, rounds=3)
