"""Both cells of each row of docs/migrating.md, run as they are written."""

import re

import numpy as np
import pytest
import torch
from KDEpy import FFTKDE, NaiveKDE
from scipy.special import softmax
from scipy.stats import gaussian_kde
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KernelDensity, KNeighborsRegressor
from statsmodels.nonparametric.api import KDEMultivariate, KernelReg
from torch.nn.attention.bias import causal_lower_right

import sfda_numba
import sfda_numba.sklearn
import sfda_numba.stats
from asv_benchmarks.benchmarks.delta_peers import fla_naive
from tests.processes import ROOT


def rows():
    for section in (ROOT / "docs" / "migrating.md").read_text("utf-8").split("\n## ")[1:]:
        library, *lines = section.splitlines()
        for line in [line for line in lines if line.startswith("|")][2:]:
            theirs, ours = re.fullmatch(r"\| `(.+)` \| `(.+)` \|", line).groups()
            yield pytest.param(library, theirs, ours, id=theirs)


def fla_names(rng):
    def chunk_delta_rule(*tensors):
        heads_first = (x.transpose(1, 2) for x in tensors)
        return fla_naive("delta_rule").delta_rule_chunkwise(*heads_first)[0].transpose(1, 2), None

    q, k, v = rng.standard_normal((3, 2, 64, 3, 16), np.float32)
    g, b, w = rng.random((3, *q.shape), np.float32)
    return {
        "chunk_kda": fla_naive("kda").naive_chunk_kda,
        "fused_recurrent_kda": fla_naive("kda").naive_recurrent_kda,
        "chunk_gated_delta_rule": fla_naive("gated_delta_rule").naive_chunk_gated_delta_rule,
        "chunk_delta_rule": chunk_delta_rule,
        "chunk_gdn2": fla_naive("gdn2").naive_recurrent_gdn2,
        **{"q": q, "k": k / np.linalg.norm(k, axis=3, keepdims=True), "v": v, "b": b, "w": w},
        **{"g": -0.1 * g, "g_head": -0.1 * g[..., 0], "beta": b[..., 0]},
        "state": rng.standard_normal((2, 3, 16, 16), np.float32),
    }


def torch_names(rng):
    n, m = 30, 50
    q, k, v = (rng.standard_normal((2, 4, length, 4)) for length in (n, m, m))
    return {
        "torch": torch,
        "sdpa": torch.nn.functional.scaled_dot_product_attention,
        "causal_lower_right": causal_lower_right,
        **{"q": q, "k": k, "v": v, "n": n, "m": m},
        **{"keep": rng.random(m) < 0.5, "bias": rng.standard_normal(m)},
        "padding": rng.random((2, 1, 1, m)) < 0.5,
    }


def estimator_names(rng):
    x, points = rng.standard_normal((2, 60, 2)) @ [[1, 0.5], [0, 2]]
    (a, b, y, w), h = rng.random((4, 60)), 0.7
    peers = softmax, gaussian_kde, KernelDensity, KNeighborsRegressor, LeaveOneOut, cross_val_score
    peers += FFTKDE, NaiveKDE, KDEMultivariate, KernelReg
    return {
        **{peer.__name__: peer for peer in peers},
        **{"np": np, "x": x, "points": points, "a": a, "b": b, "y": y, "w": w, "h": h},
        "grid": np.linspace(-1, 2, 2**12)[:, None],  # FFTKDE cuts its kernel off further out
        "kde": gaussian_kde(points.T, weights=w),
        "gaussian": lambda r: np.exp(-0.5 * (r / h) ** 2),
    }


@pytest.mark.parametrize(("library", "theirs", "ours"), list(rows()))
def test_row(library, theirs, ours):
    on_tensors = {"flash-linear-attention": fla_names, "PyTorch": torch_names}
    names = on_tensors.get(library, estimator_names)(np.random.default_rng(0))
    classes = vars(sfda_numba.stats) | vars(sfda_numba.sklearn)
    got = eval(ours, vars(sfda_numba) | names | classes)
    if library in on_tensors:
        names |= {key: torch.tensor(x) for key, x in names.items() if isinstance(x, np.ndarray)}
    want = eval(theirs, names)
    if isinstance(got, tuple):
        got, want = got[0], want[0]
    tolerance = 1e-5 if got.dtype == np.float32 else 1e-6
    np.testing.assert_allclose(got, np.asarray(want), rtol=0, atol=tolerance, strict=True)
