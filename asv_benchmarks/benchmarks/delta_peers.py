"""Other implementations of delta attention, for the benchmarks and the tests."""

import importlib.util
from pathlib import Path

import numba
import numpy as np


def onnxruntime_kda(q, k, v, log_decay, beta, *, state=None, scale=None, threads=1, spins=False):
    """A function that runs onnxruntime's ``LinearAttention`` on these real float32 arguments.

    With `spins`, which is onnxruntime's own default, short calls find its threads awake. They then
    stay busy for 30 ms, through the start of whatever is timed next.
    """
    import onnxruntime
    from onnx import TensorProto, helper

    batch, length, heads, d = q.shape
    if state is None:
        state = np.zeros((batch, heads, d, v.shape[3]))
    q, k, flat_v, log_decay = (x.reshape(batch, length, -1) for x in (q, k, v, log_decay))
    arrays = {"q": q, "k": k, "v": flat_v, "past": state, "decay": log_decay, "beta": beta}
    feed = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}

    def declare(name, shape=None):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    node = helper.make_node(
        "LinearAttention",
        list(feed),
        ["output", "present"],
        domain="com.microsoft",
        update_rule="gated_delta",
        scale=d**-0.5 if scale is None else scale,
        q_num_heads=heads,
        kv_num_heads=heads,
    )
    inputs = [declare(name, array.shape) for name, array in feed.items()]
    model = helper.make_model(
        helper.make_graph([node], "kda", inputs, [declare(name) for name in node.output]),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "0" if spins else "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run():
        output, final = session.run(None, feed)
        return output.reshape(v.shape), final

    return run


def realify(q, k, v, log_decay, beta, phase):
    """Real arguments with 2T tokens and 2d channels, whose odd outputs are a complex problem's.

    A complex write is two real ones, under the orthogonal keys k and ik. The outputs are the real
    parts; those for the query ``-1j * q`` are the imaginary parts.
    """
    unwind = np.exp(-1j * phase.astype(np.float64).cumsum(axis=1))
    q, k, v = (x.repeat(2, axis=1) for x in (q * unwind, k * unwind, v.conj()))
    log_decay = np.tile(log_decay, 2).repeat(2, axis=1)
    k[:, 1::2] *= 1j
    v[:, 1::2] *= -1j
    log_decay[:, 1::2] = 0
    q, k = (np.concatenate([x.real, x.imag], axis=3) for x in (q, k))
    return q, k, v.real, log_decay, beta.repeat(2, axis=1)


def fla_naive(operator):
    """flash-linear-attention's PyTorch reference, loaded by path as the package needs Triton."""
    (root,) = importlib.util.find_spec("fla").submodule_search_locations
    spec = importlib.util.spec_from_file_location(operator, Path(root, "ops", operator, "naive.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# Numba's cache holds the module's name, which is another one outside asv.
@numba.njit(parallel=True, fastmath=True, cache=__package__ == "benchmarks")
def plain_loop(q, k, v, log_decay, beta):
    """The real recurrence in ordinary Numba, with a thread for each head."""
    batch, length, heads, d = q.shape
    dv, scale = v.shape[3], np.float32(d**-0.5)
    output, final = np.zeros_like(v), np.empty((batch, heads, d, dv), v.dtype)
    for job in numba.prange(batch * heads):
        b, h = job // heads, job % heads
        state, write = np.zeros((d, dv), v.dtype), np.empty(dv, v.dtype)
        for t in range(length):
            for j in range(dv):
                write[j] = v[b, t, h, j]
            for i in range(d):
                decay, key = np.exp(log_decay[b, t, h, i]), k[b, t, h, i]
                for j in range(dv):
                    state[i, j] *= decay
                    write[j] -= key * state[i, j]
            for i in range(d):
                key, query = beta[b, t, h] * k[b, t, h, i], scale * q[b, t, h, i]
                for j in range(dv):
                    state[i, j] += key * write[j]
                    output[b, t, h, j] += query * state[i, j]
        for i in range(d):
            for j in range(dv):
                final[b, h, i, j] = state[i, j]
    return output, final
