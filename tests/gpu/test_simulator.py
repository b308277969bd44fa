"""The simulator computes what a GPU does, and catches what a GPU would get wrong in silence.

The tests of results also run on a real GPU, which checks the simulator's reading of the manual.
"""

import math

import cupy
import ml_dtypes
import numpy as np
import pytest

from sfda_numba._cuda import jit, ptx
from sfda_numba._cuda.extending import array, members, primitive
from sfda_numba._cuda.views import atomic_add, shared

# isort: split
from numba import cuda
from numba.cuda import libdevice, types

from tests.gpu.simulator import KernelError

pytestmark = pytest.mark.gpu
kernel = jit.kernel(128)
EVERY_LANE = 0xFFFFFFFF


def run(function, result, *arguments, grid=(1, 32)):
    result = cupy.asarray(result)
    function[grid](result, *map(cupy.asarray, arguments))
    return result.get()


@kernel
def elementary(out, x):
    i = cuda.grid(1)
    y = x[i]
    out[0, i], out[1, i], out[2, i] = math.exp(y), math.log(abs(y)), math.expm1(y)
    out[3, i], out[4, i], out[5, i] = math.sin(y), math.cos(y), math.pow(abs(y), x[0])
    out[6, i], out[7, i], out[8, i] = math.sqrt(abs(y)), math.log1p(abs(y)), math.tanh(y)
    out[9, i], out[10, i] = math.atan2(y, x[0]), x[0] / y
    out[11, i], out[12, i] = libdevice.sincospi(np.float64(y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice(dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=256) * 10 ** rng.uniform(-6, 2, 256)).astype(dtype)
    x[:8] = 1.7, 1e10, -1e22, 3e38, np.inf, -np.inf, np.nan, 0
    found = run(elementary, np.zeros((13, 256), dtype), x, grid=(2, 128))
    y = x.astype(np.float64)
    with np.errstate(all="ignore"):
        expected = [np.exp(y), np.log(abs(y)), np.expm1(y), np.sin(y), np.cos(y), abs(y) ** y[0]]
        expected += [np.sqrt(abs(y)), np.log1p(abs(y)), np.tanh(y), np.arctan2(y, y[0]), y[0] / y]
        expected = np.array(expected, dtype)
        turn = np.exp(1j * np.pi * np.fmod(y, 2))
    eps, tiny = np.finfo(dtype).eps, np.finfo(dtype).smallest_subnormal
    np.testing.assert_allclose(found[:11], expected, rtol=4 * eps, atol=2 * tiny)
    np.testing.assert_allclose(found[11:], [turn.imag, turn.real], atol=8 * eps)


@kernel
def integers(out, x, y):
    i = cuda.grid(1)
    a, b = x[i], y[i]
    out[0, i], out[1, i], out[2, i], out[3, i] = a // b, a % b, a * b, a >> (b & 31)
    out[4, i], out[5, i], out[6, i], out[7, i] = min(a, b), a // 7, cuda.popc(a), a < b


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integers(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, y = rng.integers(limits.min, limits.max, (2, 128), dtype)
    y = y >> rng.integers(0, limits.bits, 128, dtype) | 1
    found = run(integers, np.zeros((8, 128), dtype), x, y, grid=(1, 128))
    ones = np.bitwise_count(x.view(f"u{x.itemsize}"))
    expected = [x // y, x % y, x * y, x >> (y & 31), np.minimum(x, y), x // 7, ones, x < y]
    rows = [0, 1, 2, 3, 4, 6, 7] if dtype == np.uint64 else slice(None)  # 7 is signed
    np.testing.assert_array_equal(found[rows], np.array(expected, dtype)[rows])


@kernel
def copy(out, x):
    i = cuda.grid(1)
    out[i] = x[i]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        x = np.append(exact[:-1] / 2 + exact[1:] / 2, np.float32(1e30))
        x[::3] = np.nextafter(x[::3], np.float32(0))
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(run(copy, np.zeros_like(x), every, grid=(512, 128)), exact)
    found = run(copy, np.zeros_like(every), x, grid=(512, 128))
    np.testing.assert_array_equal(found.astype(np.float32), expected)


@kernel
def collatz(out):
    i = cuda.threadIdx.x
    n, steps = i + 1, 0
    while n != 1:
        n = 3 * n + 1 if n & 1 else n >> 1
        steps += 1
    out[0, i] = steps
    out[1, i] = cuda.shfl_xor_sync(EVERY_LANE, steps, 5)
    out[2, i] = cuda.shfl_up_sync(EVERY_LANE, steps, 3)
    out[3, i] = cuda.shfl_down_sync(EVERY_LANE, steps, 3)
    out[4, i] = cuda.shfl_sync(EVERY_LANE, steps, 26)
    out[5, i] = np.uint32(cuda.ballot_sync(EVERY_LANE, steps > 9))
    out[6, i] = cuda.syncthreads_count(np.int32(steps > 9))


def test_lanes_diverge_and_meet_again():
    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n & 1 else n // 2)

    steps, lane = np.array([count(n + 1) for n in range(64)]).reshape(2, 32), np.arange(32)
    sources = lane, lane ^ 5, lane - 3 * (lane >= 3), lane + 3 * (lane < 29), np.full(32, 26)
    found = run(collatz, np.zeros((7, 64), int), grid=(1, 64)).reshape(7, 2, 32)
    np.testing.assert_array_equal(found[:5], [steps[:, x] for x in sources])
    assert ((steps > 9) @ (1 << lane) == found[5].T).all()
    assert (found[6] == (steps > 9).sum()).all()


@kernel
def histogram(out, x):
    i = cuda.threadIdx.x
    counts = shared(out, (4,), 0)
    if i < 4:
        counts[i] = 0
    cuda.syncthreads()
    atomic_add(counts, x[cuda.grid(1)], 1)
    cuda.syncthreads()
    if i < 4:
        atomic_add(out, i, counts[i])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_atomics(dtype):
    x = np.random.default_rng(0).integers(0, 4, 500)
    found = run(histogram, np.zeros(4, dtype), x, grid=(5, 100, 32))
    np.testing.assert_array_equal(found, np.bincount(x))


def _product(kind):
    @primitive
    def mma(a, b, c):
        def emit(builder, *fragments):
            return array(builder, ptx.mma(builder, kind, *(members(builder, x) for x in fragments)))

        return c, emit

    return mma


mma_bf16, mma_f64 = map(_product, ["bf16", "f64"])


@primitive
def transposed(pair):
    return types.int32, ptx.transpose_halves


@primitive
def exp2(x):
    return types.float32, ptx.exp2


@kernel
def product(c, a, b):
    """`a` and `b` have their summed index last, and in words of two bfloat16."""
    g, t = cuda.laneid // 4, cuda.laneid % 4
    left, right = (a[g, t], a[g + 8, t], a[g, t + 4], a[g + 8, t + 4]), (b[g, t], b[g, t + 4])
    x = c[g, 2 * t], c[g, 2 * t + 1], c[g + 8, 2 * t], c[g + 8, 2 * t + 1]
    x = mma_bf16(left, right, x)
    c[g, 2 * t], c[g, 2 * t + 1], c[g + 8, 2 * t], c[g + 8, 2 * t + 1] = x


@kernel
def double_product(c, a, b):
    g, t = cuda.laneid // 4, cuda.laneid % 4
    c[g, 2 * t], c[g, 2 * t + 1] = mma_f64((a[g, t],), (b[g, t],), (c[g, 2 * t], c[g, 2 * t + 1]))


def test_products():
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(rows, 16)).astype(ml_dtypes.bfloat16) for rows in (16, 8))
    c = rng.normal(size=(16, 8)).astype(np.float32)
    found = run(product, c, a.view(np.int32), b.view(np.int32))
    np.testing.assert_allclose(found, a.astype(float) @ b.astype(float).T + c, atol=4e-6)


def test_products_are_truncated():
    a, b = np.zeros((16, 16), ml_dtypes.bfloat16), np.ones((8, 16), ml_dtypes.bfloat16)
    a[:, 0] = 1.75 * 2.0**-23
    found = run(product, np.ones((16, 8), np.float32), a.view(np.int32), b.view(np.int32))
    assert (found == 1 + 2.0**-23).all()


def test_double_product():
    a, b, c = np.split(np.random.default_rng(0).normal(size=(8, 16)), [4, 8], axis=1)
    np.testing.assert_allclose(run(double_product, c, a, b), a @ b.T + c, atol=1e-14)


def test_transpose():
    @kernel
    def transpose(x):
        x[cuda.laneid] = transposed(x[cuda.laneid])

    x = np.arange(64, dtype=np.int16).reshape(8, 8)
    found = run(transpose, x.view(np.int32).ravel())
    np.testing.assert_array_equal(found.view(np.int16).reshape(8, 8), x.T)


def test_exp2_is_approximate():
    @kernel
    def power(x):
        x[cuda.grid(1)] = exp2(x[cuda.grid(1)])

    x = np.append([0, -np.inf, -130], np.linspace(-20, 20, 1021)).astype(np.float32)
    found = run(power, x, grid=(8, 128))
    assert found[:3].tolist() == [1, 0, 0]
    errors = abs(found - 2 ** x.astype(float))[3:] / np.spacing(found[3:])
    assert 0.6 < errors.max() <= 2.5


@kernel
def exchange(out, distance, syncs):
    """Each thread passes a value on twice. `syncs` has the scopes of the two synchronizations."""
    i, cells = cuda.threadIdx.x, shared(np.int64, (64,), 0)
    cells[i] = -1
    cuda.syncthreads()
    for turn in range(2):
        cells[i] = i + turn
        _synchronize(syncs[0])
        out[i] = cells[i ^ distance[0]]
        _synchronize(syncs[1])


@jit.device
def _synchronize(scope):
    if scope == 64:
        cuda.syncthreads()
    elif scope == 32:
        cuda.syncwarp(EVERY_LANE)


@kernel
def unwritten(out):
    cells = shared(np.int64, (32,), 0)
    if cuda.blockIdx.x != 1:
        cells[cuda.threadIdx.x] = 1
    cuda.syncthreads()
    out[0] = cells[3]


@kernel
def peek(out, place):
    cells, own = shared(np.int32, (1,), place[0]), cuda.local.array(4, np.int32)
    cells[0] = own[place[1]] = 1
    out[0] = own[place[2]]


@kernel
def stranded(out):
    if cuda.threadIdx.x < 16:
        out[0] = cuda.shfl_sync(EVERY_LANE, out[1], 0)
    cuda.syncthreads()


@kernel
def endless(out):
    while not atomic_add(out, 0, 0):
        pass


@pytest.mark.simulated
class TestSanitizer:
    @pytest.mark.parametrize(("distance", "scope"), [(1, 32), (1, 64), (32, 64)])
    def test_synchronized(self, distance, scope):
        found = run(exchange, np.zeros(64, int), [distance], [scope] * 2, grid=(1, 64, 512))
        np.testing.assert_array_equal(found, (np.arange(64) ^ distance) + 1)

    @pytest.mark.parametrize(
        ("distance", "syncs"), [(32, [32, 64]), (32, [64, 32]), (1, [0, 32]), (1, [32, 0])]
    )
    def test_race(self, distance, syncs):
        with pytest.raises(KernelError, match=r"race in shared memory with a \w+ by thread"):
            run(exchange, np.zeros(64, int), [distance], syncs, grid=(1, 64, 512))

    def test_overrun_is_located(self):
        message = r"copy, block 1, thread 31: access outside any .*\n.*line \d+: ld.global"
        with pytest.raises(KernelError, match=message):
            run(copy, np.zeros(64), np.zeros(63), grid=(2, 32))

    def test_other_device(self):
        x = cupy.zeros(32)
        with cupy.cuda.Device(1), pytest.raises(KernelError, match="outside any allocation"):
            copy[1, 32](x, x)

    def test_unwritten(self):
        with pytest.raises(KernelError, match=r"block 1, .* hasn't written"):
            run(unwritten, [0], grid=(4, 32, 256))

    @pytest.mark.parametrize(
        ("place", "message"),
        [([16, 0, 0], "block's shared"), ([2, 0, 0], "misaligned"), ([0, 4, 0], "thread's local")],
    )
    def test_bad_address(self, place, message):
        with pytest.raises(KernelError, match=message):
            run(peek, [0], place, grid=(1, 1, 16))

    def test_deadlock(self):
        with pytest.raises(KernelError, match="deadlock"):
            run(stranded, [0, 0])

    def test_endless_loop(self, gpu, monkeypatch):
        monkeypatch.setattr(gpu, "most_instructions", 1000)
        with pytest.raises(KernelError, match="endless"):
            run(endless, [0])

    @pytest.mark.parametrize(
        ("grid", "message"), [((1, 129), "129 threads"), ((1, 1, 232449), "232449 bytes")]
    )
    def test_bad_launch(self, grid, message):
        with pytest.raises(KernelError, match=message):
            run(copy, np.zeros(200), np.zeros(200), grid=grid)

    @pytest.mark.parametrize("values", [(0,) * 5, (0,) * 5 + (np.int32(0),)])
    def test_bad_parameters(self, gpu, values):
        run(copy, np.zeros(32), np.zeros(32))
        path = gpu.launches[0].ptx.with_suffix(".sm_90.cubin")
        with pytest.raises(KernelError, match="parameters of"):
            cupy.RawModule(path=str(path)).get_function("copy")((1,), (1,), values)

    @pytest.mark.parametrize(
        "line",
        [
            "tex.1d.b32 r, r;",
            "add.novel.s32 r, r, r;",
            "sqrt.approx.f32 r, r;",
            "mov.b32 r, %smid;",
        ],
    )
    def test_unknown_instruction(self, tmp_path, line):
        (tmp_path / "k.ptx").write_text(f".entry k()\n{{\n.reg .b32 r;\n{line}\n}}")
        with pytest.raises(NotImplementedError, match=f"line 4 of the PTX: {line[:-1]}"):
            cupy.RawModule(path=str(tmp_path / "k.sm_90.cubin")).get_function("k")
