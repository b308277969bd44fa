"""flash-linear-attention's delta rules, with its signatures and meanings, on `sfda`.

A keyword that only tunes FLA's kernels has no effect on the result, and nor has an unknown one,
since models pass their own through. Those in `_UNSUPPORTED` raise. As in FLA, a call on the GPU
never waits for it, so bad values there give NaN and no error.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ._functions import precise, sfda

Results = tuple[Tensor, Tensor | None]

_UNSUPPORTED = (
    *("gv", "cp_context", "return_intermediate_states", "use_graph", "head_first"),
    *("ssm_state_indices", "num_accepted_tokens", "inplace_final_state"),
)
# How transformers names the bounds of packed sequences. Passing over them would join the sequences.
_OTHER_BOUNDS = "cu_seq_lens_q", "seq_idx"


def _log_decay(g: Tensor, options: dict[str, Any]) -> Tensor:
    """The gate's activation, for ``use_gate_in_kernel``."""
    g, a_log, dt_bias = precise(g), options.get("A_log"), options.get("dt_bias")
    if a_log is None and g.ndim == 3:
        raise ValueError("use_gate_in_kernel is True, but A_log is None; expected a tensor")
    if dt_bias is not None:
        g = g + dt_bias.reshape(g.shape[2:])
    rate = 1.0 if a_log is None else precise(a_log).exp().reshape(-1, *[1] * (g.ndim - 3))
    bound: float | None = options.get("lower_bound") if g.ndim == 4 else None
    return -rate * functional.softplus(g) if bound is None else bound * (rate * g).sigmoid()


def _delta_rule(options: dict[str, Any]) -> Results:
    """Any of the four, given all its arguments by name."""
    options = {**options, **options["kwargs"]}
    q, k, v, g, beta, initial, bounds = (
        options[name] for name in ("q", "k", "v", "g", "beta", "initial_state", "cu_seqlens")
    )
    for name in _UNSUPPORTED + (_OTHER_BOUNDS if bounds is None else ()):
        if options.get(name) is not None and options[name] is not False:
            hint = "; pass cu_seqlens" if name in _OTHER_BOUNDS else ""
            raise NotImplementedError(f"{name} is given, but isn't supported{hint}")
    if options["allow_neg_eigval"] and not options["use_beta_sigmoid_in_kernel"]:
        raise ValueError("allow_neg_eigval is True; it needs use_beta_sigmoid_in_kernel=True")

    if options.get("use_gate_in_kernel"):
        g = _log_decay(g, options)
    if options.get("gk") is not None:
        g = options["gk"] if g is None else precise(g)[..., None] + options["gk"]
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    if options["use_beta_sigmoid_in_kernel"]:
        beta = precise(beta).sigmoid() * (1 + options["allow_neg_eigval"])
    is_transposed = options["state_v_first"] or options.get("transpose_state_layout")
    if is_transposed and initial is not None:
        initial = initial.mT

    output, state = sfda(
        q, k, v, g, beta,
        scale=options["scale"], normalize=options["use_qk_l2norm_in_kernel"],
        initial_state=initial, cu_seqlens=bounds, check_values=not q.is_cuda,
    )  # fmt: skip
    if not options["output_final_state"]:
        return output.to(v.dtype), None
    return output.to(v.dtype), state.mT.contiguous() if is_transposed else state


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
