"""`accelerate` on a tiny model of every family, against the stock model."""

import contextlib
import copy
import functools
import inspect
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from transformers import DataCollatorWithFlattening, DynamicCache

from asv_benchmarks.benchmarks.models import FAMILIES, MODELS, small_config, small_model
from sfda_numba.transformers import _layer, _packing, accelerate, restore
from sfda_numba.transformers._families import LAYERS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

each_family = pytest.mark.parametrize("name", FAMILIES)
each_kind = pytest.mark.parametrize("name", MODELS)

PER_LAYER_EMBEDDING = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 1}
PER_LAYER_EMBEDDING |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 1, "eos_token_id": 0}
CHANGES = {
    "qwen3_5_text": {"linear_value_head_dim": 40, "linear_conv_kernel_dim": 3},
    "qwen4_text": {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": PER_LAYER_EMBEDDING,
    "qwen4_exp_text": PER_LAYER_EMBEDDING,
}
IDS = torch.randint(1, 256, (2, 21), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
GREEDY |= {"return_dict_in_generate": True, "output_logits": True}


@functools.cache
def _stock(name):
    """With weights large enough, and decays weak enough, for the states to matter."""
    model = small_model(name, heads=2, d=16, delta_layers=2, **CHANGES.get(name, {}))
    for key, x in model.named_parameters():
        if key.endswith("A_log"):
            x.data.uniform_(-3, 0)
        else:
            x.data += (0.3 if "conv1d" in key else 0.1) * torch.randn_like(x)
    return model.eval()


def pair(name):
    """The stock model and an accelerated one."""
    return copy.deepcopy(_stock(name)), accelerate(copy.deepcopy(_stock(name)))


def delta_layers(model):
    return [x for x in model.modules() if type(x).__name__ in LAYERS]


def assert_close(found, expected, tolerance=1e-4):
    for got, want in zip(found, expected, strict=True):
        assert got.shape == want.shape
        assert (got - want).abs().max() <= tolerance * want.abs().max()


def with_gradients(model, logits):
    model.zero_grad()
    logits.sin().sum().backward()
    return logits, *(x.grad.clone() for x in model.parameters() if x.grad is not None)


def trained(model, *arguments, **keywords):
    return with_gradients(model, model(*arguments, **keywords).logits)


@contextlib.contextmanager
def counting_steps():
    """Whether each step of decoding took the fused kernel."""
    steps, try_decode = [], _layer.try_decode

    def counted(*arguments):
        output = try_decode(*arguments)
        steps.append(output is not None)
        return output

    with mock.patch.object(_layer, "try_decode", counted):
        yield steps


def test_every_delta_layer_of_transformers_is_known():
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    uses = re.compile(r'"chunk_(gated_delta_rule|kda)"')
    found = {x.parent.name for x in sources if uses.search(x.read_text("utf-8"))}
    assert found == {name.removesuffix("_text") for name in FAMILIES}
    assert len(LAYERS) == len(FAMILIES)


@each_family
def test_logits_and_gradients_with_left_padding(name):
    stock, fast = pair(name)
    mask = torch.arange(21) >= torch.tensor([[0], [6]])
    with torch.profiler.profile(acc_events=True) as profile:
        found = trained(fast, IDS, attention_mask=mask.long())
    assert_close(found, trained(stock, IDS, attention_mask=mask.long()))
    names = [event.name.removeprefix("sfda_numba::") for event in profile.events()]
    assert [names.count(x) for x in ("causal_conv1d", "sfda", "gated_rms_norm")] == [2, 2, 2]


@each_family
@torch.no_grad()
def test_a_cache_through_chunks_and_single_tokens(name):
    def run(*models):
        cache, parts = (
            DynamicCache(config=models[0].config),
            IDS.tensor_split([2, 3, 12, 19, 20], 1),
        )
        logits = [models[n % len(models)](x, cache=cache).logits for n, x in enumerate(parts)]
        first = cache.layers[0]
        assert first.get_seq_length() == 21
        return *logits, first.conv_states[0], first.recurrent_states[0]

    stock, fast = pair(name)
    expected = run(stock)
    with counting_steps() as steps:
        assert_close(run(fast), expected)
    assert sum(steps) == 3 * 2
    assert_close(run(stock, fast), expected)


@each_family
@pytest.mark.parametrize("how", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generation(name, how):
    """The looked-up tokens are mostly wrong, so the cache is rolled back."""
    ids, mask = IDS, torch.arange(21) >= torch.tensor([[0], [6]])
    if "num_beams" not in how:
        ids, mask = torch.arange(256).repeat(2)[None, 200:460], torch.ones(1, 260)
    expected, found = (
        model.generate(ids, attention_mask=mask.long(), **GREEDY, **how) for model in pair(name)
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)


@each_kind
@pytest.mark.parametrize("how", ["assistant", "static cache"])
def test_other_ways_to_generate(name, how):
    stock, fast = pair(name)
    ids, mask = IDS[:1], torch.arange(21)[None] >= (0 if how == "assistant" else 4)
    options = {"cache_implementation": "static"}
    if how == "assistant":
        options = {"assistant_model": accelerate(small_model(name, heads=2, d=8, delta_layers=1))}
    expected = stock.generate(ids, attention_mask=mask.long(), **GREEDY)
    found = fast.generate(ids, attention_mask=mask.long(), **GREEDY, **options)
    assert_close(found.logits, expected.logits)


@each_kind
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_second_turn_with_padding_between(name, side):
    def run(model):
        first = model.generate(IDS, attention_mask=mask, prefill_chunk_size=8, **GREEDY)
        ids = torch.cat([first.sequences, IDS[:, :4]], 1)
        later = torch.cat([mask, torch.ones(2, 5).long(), torch.tensor([[1] * 4, [0, 0, 1, 1]])], 1)
        second = model.generate(ids, attention_mask=later, cache=first.cache, **GREEDY)
        uncached = model.generate(IDS, attention_mask=mask, use_cache=False, **GREEDY)
        return first.logits + second.logits + uncached.logits

    mask = (torch.arange(21) >= torch.tensor([[0], [6]])).long().flip([1] * (side == "right"))
    assert_close(*map(run, reversed(pair(name))))


DOCUMENTS = [IDS[0, :9], IDS[0, 9:10], IDS[1, :2], IDS[1, 5:]]


def packed(**options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": x} for x in DOCUMENTS])
    return {key: x for key, x in batch.items() if key != "labels"}


def apart(model):
    return with_gradients(model, torch.cat([model(x[None]).logits for x in DOCUMENTS], 1))


@each_family
def test_a_packed_batch_matches_its_documents(name):
    stock, fast = pair(name)
    assert_close(trained(fast, **packed()), apart(stock))


@each_kind
@torch.no_grad()
def test_the_text_model_alone_and_called_by_its_forward(name):
    """PEFT calls it so. transformers finds the outputs to record by the name of its class."""
    stock, fast = (x.base_model for x in pair(name))
    assert inspect.signature(fast.forward) == inspect.signature(stock.forward)
    batch = packed()
    found = fast.forward(batch.pop("input_ids"), **batch, output_hidden_states=True).hidden_states
    alone = [stock(x[None], output_hidden_states=True).hidden_states for x in DOCUMENTS]
    assert_close(found, [torch.cat(x, 1) for x in zip(*alone, strict=True)])


@torch.no_grad()
def test_a_subclass_of_the_text_model_that_passes_its_arguments_on():
    stock = _stock("qwen3_next").base_model

    class Own(type(stock)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    own, batch = copy.deepcopy(stock), packed()
    own.__class__ = Own
    found = accelerate(own)(batch.pop("input_ids"), **batch).last_hidden_state
    assert_close([found], [torch.cat([stock(x[None])[0] for x in DOCUMENTS], 1)])


@each_family
@torch.no_grad()
def test_several_packed_rows(name):
    stock, fast = pair(name)
    positions = torch.stack([torch.arange(21) % 8, torch.arange(21)])
    if "indexed_attention" in fast.config.get_text_config().layer_types:
        with pytest.raises(NotImplementedError, match="pack it into one row"):
            fast(IDS, position_ids=positions)
        return
    first = torch.cat([stock(x).logits for x in IDS[:1].split(8, 1)], 1)
    assert_close(fast(IDS, position_ids=positions).logits, [first[0], stock(IDS[1:]).logits[0]])


@pytest.mark.parametrize("bounds", [[0, 42], [0, 21, 21, 42]], ids=str)
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_bounds_that_split_no_row(bounds, use_cache):
    stock, fast = pair("qwen3_next")
    found = fast(IDS, cu_seq_lens_q=torch.tensor(bounds), use_cache=use_cache).logits
    assert_close(found, stock(IDS).logits)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen4_text"])
@pytest.mark.parametrize("marks", [{}, {"seq_idx": torch.arange(42)[None] // 21}], ids=len)
@torch.no_grad()
def test_packed_multimodal_positions(name, marks):
    """Each document starts with an image of 2 by 2 tokens, and has no row of text positions."""
    stock, fast = pair(name)
    image = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])
    positions = torch.cat([image, torch.arange(2, 19).expand(3, -1)], 1)[:, None]
    found = fast(IDS.view(1, -1), position_ids=positions.repeat(1, 1, 2), **marks).logits
    expected = stock(IDS, position_ids=positions.expand(3, 2, -1)).logits
    assert_close(found.view_as(expected), expected)


def test_documents_with_padding_between_are_refused():
    positions = torch.arange(21)[None] % 12
    with pytest.raises(ValueError, match="has padding too"):
        pair("qwen3_next")[1](IDS[:1], position_ids=positions, attention_mask=positions < 9)


@torch.no_grad()
def test_a_model_with_a_vision_tower():
    """An image's positions repeat, but start no document."""
    text = small_config("qwen3_5_text", heads=2, d=16, delta_layers=1).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=0)
    stock = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    fast, is_image = accelerate(copy.deepcopy(stock)), (torch.arange(21) // 4 == 1)[None]
    batch = {"input_ids": IDS[:1] * ~is_image, "mm_token_type_ids": is_image.long()}
    batch |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    assert_close(fast(**batch).logits, stock(**batch).logits)
    assert_close(*(x.generate(**batch, **GREEDY).logits for x in (fast, stock)))
    assert_close(fast(**packed()).logits, torch.cat([stock(x[None]).logits for x in DOCUMENTS], 1))


@each_kind
@pytest.mark.parametrize(
    "batch",
    [
        packed(return_flash_attn_kwargs=True, return_seq_idx=True),
        packed(return_flash_attn_kwargs=True, return_position_ids=False),
        packed(return_seq_idx=True, return_position_ids=False),
        packed() | {"attention_mask": torch.ones(1, 28, dtype=torch.long)},
    ],
    ids=["all", "cu_seq_lens", "seq_idx", "mask of ones"],
)
def test_other_marks_of_documents_with_checkpointing(name, batch):
    stock, fast = pair(name)
    fast.train().activation_checkpointing_enable()
    assert_close(trained(fast, **batch), apart(stock))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_cache": True}, "pass use_cache=False"),
        ({"cache": DynamicCache()}, "pass use_cache=False"),
        ({"cache": DynamicCache(), "attention_mask": {"linear_attention": None}}, "no cache"),
        ({"cache": DynamicCache(), "attention_mask": torch.ones(1, 1, 28, 28)}, "no cache"),
        ({"attention_mask": (torch.arange(28) < 25)[None]}, "has padding too"),
        ({"seq_idx": torch.zeros(1, 28)}, "seq_idx and position_ids mark different documents"),
        ({"cu_seq_lens_q": torch.tensor([0, 9, 20])}, "cu_seq_lens_q is"),
    ],
)
def test_packed_batches_that_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        pair("qwen3_next")[1](**packed() | changes)


class Adapted(nn.Module):
    """As PEFT wraps a projection."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.a = nn.Linear(base.in_features, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.b(self.a(x))


@pytest.mark.parametrize("name", [*MODELS, "qwen3_5_text", "olmo_hybrid", "bailing_hybrid"])
def test_adapters_and_hooks(name):
    def run(model):
        torch.manual_seed(0)
        for layer in delta_layers(model.requires_grad_(False)):
            for key, child in [*layer.named_modules()]:
                if isinstance(child, nn.Linear):
                    layer.set_submodule(key, Adapted(child))
                    child.register_forward_hook(lambda _, __, output: 0.9 * output)
        norm = next(x for x in model.modules() if type(x).__name__.endswith("RMSNormGated"))
        norm.register_forward_hook(lambda _, __, output: output.flip(0))
        return *trained(model, IDS), *model.generate(IDS, **GREEDY).logits

    assert_close(*map(run, reversed(pair(name))))


@each_kind
def test_gradients_through_a_cache(name):
    stock, fast = pair(name)
    cache = DynamicCache(config=fast.config)
    logits = torch.cat([fast(x, cache=cache).logits for x in IDS.tensor_split([9, 10], 1)], 1)
    assert_close(with_gradients(fast, logits), trained(stock, IDS))


@each_kind
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float64, "autocast"], ids=str
)
@torch.no_grad()
def test_other_precisions(name, dtype):
    """They are about as near to float32 as the stock model is."""

    def run(model):
        cache = DynamicCache(config=model.config)
        return torch.cat([model(x, cache=cache).logits for x in IDS.split([18, 1, 1, 1], 1)], 1)

    expected = run(_stock(name))
    with torch.autocast("cpu", enabled=dtype == "autocast"), counting_steps() as steps:
        models = pair(name) if dtype == "autocast" else (x.to(dtype) for x in pair(name))
        theirs, ours = ((run(model) - expected).norm() / expected.norm() for model in models)
    assert ours <= 1.3 * theirs + 1e-5
    assert sum(steps) == 3 * 2


@torch.inference_mode()
def test_decoding_on_several_threads():
    def run(layer, threads):
        cache = DynamicCache(config=model.config)
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            return torch.cat([layer(part, cache) for part in x.split([3, 1, 1], 1)], 1)

    model = small_model("qwen3_5_text", heads=4, d=128, delta_layers=1)
    (layer,), x = delta_layers(model), torch.randn(8, 5, 512)
    expected, one, many = run(layer, 1), run(accelerate(layer), 1), run(layer, 2)
    assert_close(one, expected)
    assert torch.equal(one, many)


@torch.no_grad()
def test_nan_stays_in_its_own_sequence_in_decoding():
    layer = delta_layers(pair("qwen3_5_text")[1])[0]
    cache, x = DynamicCache(config=_stock("qwen3_5_text").config), torch.randn(2, 3, 32)
    x[0, 0, 0] = torch.nan
    layer(x[:, :2], cache)
    assert layer(x[:, 2:], cache).isnan().any(-1).tolist() == [[True], [False]]


@pytest.mark.parametrize("key", ["in_proj_z.weight", "A_log", "norm.weight"])
@torch.no_grad()
def test_decoding_drops_no_tangent(key):
    model = pair("qwen3_5_text")[1]
    layer, cache, x = (
        delta_layers(model)[0],
        DynamicCache(config=model.config),
        torch.ones(1, 1, 32),
    )
    layer(x, cache)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(weight := layer.get_parameter(key), weight)
        with pytest.raises(NotImplementedError, match="jvp"):
            torch.func.functional_call(layer, {key: dual}, (x, cache))


@torch.no_grad()
def test_compiled():
    stock, fast = pair("qwen3_5_text")
    compiled = torch.compile(fast, fullgraph=True, backend="eager")
    assert_close(compiled(IDS, use_cache=False).logits, stock(IDS).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_restoring(duplicate):
    stock, fast = pair("qwen4_moe_text")
    classes = [*map(type, fast.modules())]
    assert [*map(type, accelerate(fast).modules())] == classes
    assert [*fast.state_dict()] == [*stock.state_dict()]
    twin, expected = duplicate(fast), fast(**packed()).logits
    assert torch.equal(twin(**packed()).logits, expected)
    assert restore(restore(twin)) is twin
    assert [*map(type, twin.modules())] == [*map(type, stock.modules())]
    assert torch.equal(twin(**packed()).logits, stock(**packed()).logits)
    assert torch.equal(fast(**packed()).logits, expected)


def test_a_copy_keeps_a_later_subclass():
    layer = delta_layers(pair("qwen3_next")[1])[0]
    layer.__class__ = type("Own", (type(layer),), {})
    assert type(copy.deepcopy(layer)) is type(layer)


def test_a_saved_model_is_a_stock_one(tmp_path):
    stock, fast = pair("qwen3_next")
    fast.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("function", [accelerate, restore])
def test_a_model_with_no_delta_layer(function):
    with pytest.raises(ValueError, match="Linear, which has no delta layer"):
        function(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is a str"):
        function("Qwen/Qwen3.5-0.8B")


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ("activation", "activation 'gelu'"),
        ("forward", "forward replaced"),
        ("__class__", "subclass"),
    ],
)
def test_an_unsupported_layer_leaves_the_model_unchanged(attribute, message):
    model = copy.deepcopy(_stock("qwen3_next"))
    first, last = delta_layers(model)
    kind = type(first)
    values = {"activation": "gelu", "forward": print, "__class__": type("Own", (kind,), {})}
    setattr(last, attribute, values[attribute])
    with pytest.raises(NotImplementedError, match=message):
        accelerate(model)
    assert type(first) is kind


def test_a_subclass_names_its_own_leading_arguments():
    class Own(transformers.Qwen3NextModel):
        def forward(self, input_ids, position_ids=None, *args, **kwargs): ...

    assert _packing._parameter_names(Own)[:3] == ["input_ids", "position_ids", "attention_mask"]
