"""flash-linear-attention's delta rules, with its signatures and meanings, on `sfda`.

As in FLA, a call on the GPU never waits for it, so bad values there give NaN and no error.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._functions import padded_sfda, sfda
from ._passes import at_least_single
from ._rounding import rounded

Results = tuple[Tensor, Tensor | None]

# What FLA reads from ``**kwargs``, to the same effect as here.
_UNDECLARED = "use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout"
# These tune FLA's kernels, and have no effect on its results.
_TUNING = "chunk_size", "chunk_indices", "disable_recompute", "max_num_seqs"
# A model of transformers passes these to every layer.
_OF_TRANSFORMERS = (
    *("use_cache", "position_ids", "is_causal", "num_items_in_batch"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
_UNSUPPORTED = (
    *("gv", "cp_context", "return_intermediate_states", "use_graph", "head_first"),
    *("ssm_state_indices", "num_accepted_tokens", "inplace_final_state"),
)
# Other names for the bounds of packed sequences. Ignoring them would join the sequences.
_OTHER_BOUNDS = "cu_seqlens_cpu", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"
_KNOWN = frozenset(_UNDECLARED + _TUNING + _OF_TRANSFORMERS + _UNSUPPORTED + _OTHER_BOUNDS)

# The cap on the log rate. Beyond it, either softplus equals the exponential or the decay is 0.
_SATURATING_LOG_RATE = 40.0


def _checked(declared: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, with those of ``**kwargs`` that are known."""
    options = dict(declared)
    for name, value in declared["kwargs"].items():
        if name in _KNOWN:
            options[name] = value
        elif value is not None:
            # Not an error, since a model passes on any keyword that its own caller gives it.
            message = f"the keyword {name!r} has no effect, as it has none in fla-core 0.6"
            warnings.warn(message, stacklevel=4)
    for name in _UNSUPPORTED + (_OTHER_BOUNDS if options["cu_seqlens"] is None else ()):
        if options.get(name) is not None and options[name] is not False:
            hint = "; pass cu_seqlens" if name in _OTHER_BOUNDS else ""
            raise NotImplementedError(f"{name} is given, but isn't supported{hint}")
    if options.get("is_causal") is False:
        raise NotImplementedError("is_causal is False, but the delta rule is always causal")
    if declared["kwargs"] and options["cu_seqlens"] is not None:
        _check_packing(options)
    if options["allow_neg_eigval"] and not options["use_beta_sigmoid_in_kernel"]:
        raise ValueError("allow_neg_eigval is True; it needs use_beta_sigmoid_in_kernel=True")
    if options["state_v_first"] and "transpose_state_layout" in options:
        raise ValueError("state_v_first and transpose_state_layout are both given; expected one")
    return options


def _check_packing(options: dict[str, Any]) -> None:
    """A model of transformers runs a short convolution first, which only `seq_idx` can split."""
    if options.get("seq_idx") is None:
        for name in _OF_TRANSFORMERS:
            if options.get(name) is not None and len(options["cu_seqlens"]) > 2:
                raise ValueError(
                    f"cu_seqlens comes with transformers' keyword {name!r} but no seq_idx, so the "
                    "model's convolution has mixed the packed sequences; pad the batch instead, or "
                    "pass seq_idx too (the collator's return_seq_idx=True)"
                )


def _log_decay(g: Tensor | None, options: dict[str, Any]) -> Tensor:
    """The gate's activation, for ``use_gate_in_kernel``."""
    a_log, dt_bias, bound = options.get("A_log"), options.get("dt_bias"), options.get("lower_bound")
    if g is None or (a_log is None and g.ndim == 3):
        missing = "g" if g is None else "A_log"
        raise ValueError(f"use_gate_in_kernel is True, but {missing} is None; expected a tensor")
    if dt_bias is not None:
        dt_bias = at_least_single(dt_bias).reshape(g.shape[2:])
    if a_log is None:
        g = at_least_single(g) if dt_bias is None else g + dt_bias
        return -functional.softplus(g) if bound is None else g.sigmoid().mul(bound)

    # An infinite rate would give NaN wherever it met a zero, in either pass.
    a_log = at_least_single(a_log).reshape(-1, *[1] * (g.ndim - 3))
    if bound is not None:
        rate = a_log.clamp(max=math.floor(math.log(torch.finfo(a_log.dtype).max))).exp()
        return (rate * (g if dt_bias is None else g + dt_bias)).sigmoid().mul(bound)
    log_rate = a_log.clamp(max=_SATURATING_LOG_RATE)
    shift = a_log - log_rate  # the rest of the rate, which the gate carries with no loss
    return -log_rate.exp() * functional.softplus(
        g + (shift if dt_bias is None else shift + dt_bias)
    )


def _delta_rule(declared: dict[str, Any]) -> Results:
    """Any of the four, given all its arguments by name."""
    options = _checked(declared)
    q, k, v, g, beta, initial, bounds = (
        options[name] for name in ("q", "k", "v", "g", "beta", "initial_state", "cu_seqlens")
    )
    if options.get("use_gate_in_kernel"):
        g = _log_decay(g, options)
    if options.get("gk") is not None:
        g = options["gk"] if g is None else at_least_single(g)[..., None] + options["gk"]
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    if options["use_beta_sigmoid_in_kernel"]:
        beta = at_least_single(beta).sigmoid()
    if options["allow_neg_eigval"]:
        beta = 2 * beta
    is_transposed = options["state_v_first"] or options.get("transpose_state_layout")
    if is_transposed and initial is not None:
        initial = initial.mT

    output, state = (sfda if bounds is None else padded_sfda)(
        q, k, v, g, beta,
        scale=options["scale"], normalize=options["use_qk_l2norm_in_kernel"],
        initial_state=initial, cu_seqlens=bounds, check_values=not q.is_cuda,
    )  # fmt: skip
    output = rounded(output, v.dtype)
    if not options["output_final_state"]:
        return output, None
    return output, state.mT.contiguous() if is_transposed else state


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention, as ``fla.ops.kda.chunk_kda``. `g` is (B, T, HV, K)."""
    return _delta_rule(locals())


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """The same, as ``fla.ops.kda.fused_recurrent_kda``. Here it has gradients too."""
    return _delta_rule(locals())


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Gated DeltaNet, as ``fla.ops.gated_delta_rule.chunk_gated_delta_rule``. `g` is (B, T, HV)."""
    return _delta_rule(locals())


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """The same, as FLA's function of this name, but with no `gv` and one `beta` for each head."""
    return _delta_rule(locals())
