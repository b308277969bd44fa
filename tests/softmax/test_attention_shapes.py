"""Padding masks, grouped heads and calls without values, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sfda_numba import attention, attention_vjp
from tests.softmax.cases import each_backend


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def assert_close(got, want):
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=0, atol=1e-7, strict=True)


@each_backend
@pytest.mark.parametrize("shape", [(3, 1, 1, 7), (3, 6, 1, 7), (1, 6, 1, 7), (1, 7)])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(6, 6), (2, 2), (3, 1), (6, 3)])
def test_masks_and_grouped_heads(backend, shape, k_heads, v_heads):
    *arrays, g = normal((3, 6, 5, 2), (3, k_heads, 7, 2), (3, v_heads, 7, 4), shape, (3, 6, 5, 4))
    mask = np.arange(7) < np.reshape([7, 2, 5], (3, 1, 1, 1))
    q, k, v, bias = tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    terms = bias.masked_fill(torch.tensor(~mask), -torch.inf)
    want = scaled_dot_product_attention(q, k, v, terms, enable_gqa=True)
    want.backward(torch.tensor(g))
    options = {"bias": arrays[3], "mask": mask, "enable_gqa": True, "backend": backend}
    output, pullback = attention_vjp(*arrays[:3], **options)
    assert_close(output, want)
    for gradient, x in zip(pullback(g).values(), tensors, strict=True):
        assert_close(gradient, x.grad)


def test_a_mask_with_one_axis_fewer_than_the_scores_has_no_axis_for_queries():
    q, k, v = normal(*[(2, 2, 3, 2)] * 3)
    mask = np.array([[[True, True, False]], [[True, False, False]]])
    want = attention(q, k, v, mask=mask[:, None])
    np.testing.assert_array_equal(attention(q, k, v, mask=mask), want)


def test_a_bad_key_is_named_by_its_own_head():
    q, k = normal((2, 4, 3, 2), (2, 2, 5, 2))
    k[0, 1, 3] = np.nan
    with pytest.raises(ValueError, match=r"k isn't finite at key \[0, 1, 3\]"):
        attention(q, k, k, enable_gqa=True)


@each_backend
@pytest.mark.parametrize("method", ["dense", "halfspace"])
def test_lse_alone(backend, method):
    *arrays, d_lse = normal((4, 30, 2), (2, 40, 2), (4, 30))
    q, k = (torch.tensor(x, requires_grad=True) for x in arrays)
    want = (q @ k.repeat_interleave(2, 0).mT).logsumexp(-1)
    want.backward(torch.tensor(d_lse))
    options = {"scale": 1, "enable_gqa": True, "method": method, "backend": backend}
    (output, lse), pullback = attention_vjp(*arrays, None, return_lse=True, **options)
    assert output is None
    assert attention(*arrays, None, return_lse=True, **options)[0] is None
    assert_close(lse, want)
    gradients = pullback(None, d_lse)
    assert list(gradients) == ["q", "k"]
    assert_close(gradients["q"], q.grad)
    assert_close(gradients["k"], k.grad)
    with pytest.raises(TypeError, match=r"pullback\(None, d_lse\)"):
        pullback(1)
