"""Arrays as users have them, and the errors for bad ones."""

import ml_dtypes
import numpy as np
import pytest

from sfda_numba import sfda
from tests.delta.cases import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    each_control,
    each_device,
    each_kernel,
    every_way,
    problem,
)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(bytes(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "every other batch entry": lambda x: x.repeat(2, axis=0)[::2],
    "every other channel": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "Fortran": np.asfortranarray,
    "read-only": read_only,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "masked nowhere": np.ma.array,
}


@each_kernel
@each_control
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("T", [2, 19])
def test_layout_does_not_matter(way, controls, form, T):
    arguments = problem(T, 18, 21, B=2, controls=controls)
    odd = {name: FORMS[form](x) for name, x in arguments.items()}
    assert_identical(sfda(**odd, **way), sfda(**arguments, **way))
    assert all(np.array_equal(odd[name], x) for name, x in arguments.items())


@every_way
@pytest.mark.parametrize("axis", range(4))
def test_broadcast_views_and_axes_of_size_one(way, axis):
    full = problem(19, 18, 21, B=2, controls=("phase", "erase"))
    small = {n: x.take([0], axis) if x.ndim > axis else x for n, x in full.items()}
    small["k"], small["erase"] = small["k"] / 4, small["erase"] / 4
    views = {name: np.broadcast_to(x, full[name].shape) for name, x in small.items()}
    expected = sfda(**{name: x.copy() for name, x in views.items()}, **way)
    gates = {name: small[name] for name in ("log_decay", "beta", "phase", "erase")}
    assert_close(sfda(**views, **way), expected)
    assert_close(sfda(**views | gates, **way), expected)


@every_way
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "uint32", "uint64"])
def test_any_integers_permute(way, dtype):
    arguments = problem(controls=("permutation",))
    narrow = arguments | {"permutation": arguments["permutation"].astype(dtype)}
    assert_identical(sfda(**narrow, **way), sfda(**arguments, **way))


@each_device
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "float32"),
        (dict.fromkeys("qkv", "float16"), "float32"),
        (dict.fromkeys("qkv", ml_dtypes.bfloat16), "float32"),
        (dict.fromkeys(["log_decay", "beta", "erase", "initial_state"], "float64"), "float32"),
        ({"beta": "bool", "log_decay": "int8"}, "float32"),
        ({"q": "float64"}, "float64"),
        ({"v": "int16"}, "float64"),
        ({"v": "object"}, "float64"),
        ({"k": "longdouble"}, "float64"),
        ({"v": "complex64"}, "complex64"),
        ({"erase": "complex128"}, "complex64"),
        ({"initial_state": "complex128"}, "complex64"),
        ({"q": "float64", "k": "complex64"}, "complex128"),
    ],
)
def test_result_dtype(backend, changes, expected):
    arguments = problem(controls=("erase",))
    arguments |= {name: arguments[name].astype(dtype) for name, dtype in changes.items()}
    assert sfda(**arguments, backend=backend)[0].dtype == expected
    assert_matches_reference(arguments, backend=backend)


@every_way
@each_control
def test_one_head_may_drop_its_axes(way, controls):
    arguments = problem(H=1, controls=controls)
    output, state = sfda(**arguments, **way)
    initial = arguments.pop("initial_state")
    bare = {name: x[0, :, 0] for name, x in arguments.items()}
    assert_identical(
        sfda(**bare, initial_state=initial[0, 0], **way), [output[0, :, 0], state[0, 0]]
    )
    packed = sfda(**bare, initial_state=initial[:, 0], cu_seqlens=[0, 20], **way)
    assert_identical(packed, [output[0, :, 0], state[:, 0]])


@every_way
@each_control
@pytest.mark.parametrize("T", [0, 1, 10, 40])
@pytest.mark.parametrize("form", ["Fortran", "every other batch entry", "every other channel"])
def test_overwrite_state(way, controls, T, form):
    arguments = problem(T, B=2, dtype="complex64", controls=controls)
    expected = sfda(**arguments, **way)
    state = FORMS[form](arguments["initial_state"])
    results = sfda(**arguments | {"initial_state": state}, overwrite_state=True, **way)
    assert results[1] is state
    assert_identical(results, expected)


def last_entry(name, value):
    """A change to the very last entry, which a kernel meets when it has done all the rest."""

    def change(arguments):
        array = arguments[name].astype(np.result_type(arguments[name], type(value)))
        array.flat[-1] = array.flat[-2] if value is True else value
        return {name: array}

    return change


BAD_VALUES = [
    (last_entry("log_decay", 0.9), "log_decay .* 0.9.* logarithm"),
    (last_entry("log_decay", np.inf), "log_decay .* inf"),
    (last_entry("phase", 1e30), "phase has a step of 1e.30"),
    (last_entry("permutation", True), "permutation is .* head 1; expected each of 0 to 5 once"),
    (last_entry("permutation", -1), "permutation is"),
    (last_entry("permutation", 2**40), "permutation is"),
    (lambda a: {"cu_seqlens": [1, a["q"].shape[1]]}, "cu_seqlens runs from 1"),
    (lambda a: {"cu_seqlens": [0, 99]}, "cu_seqlens runs from 0 to 99"),
    (lambda a: {"cu_seqlens": [0, -5]}, "cu_seqlens falls from 0 to -5"),
]
BAD_ARGUMENTS = [
    *((change, ValueError, message) for change, message in BAD_VALUES),
    (lambda a: {"q": a["q"][0]}, ValueError, r"q\[None\].*q\[:, :, None\]"),
    (lambda a: {"q": 1.0}, ValueError, r"q has shape \(\)"),
    (lambda a: {"q": None}, TypeError, "q is None"),
    (lambda a: {"q": [[1], [1, 2]]}, ValueError, "q is not a rectangular"),
    (lambda a: {"k": a["k"][..., 1:]}, ValueError, "k has shape"),
    (lambda a: {"k": a["k"].astype(str)}, TypeError, "k has dtype"),
    (lambda a: {"v": a["v"][:, 1:]}, ValueError, "v has shape"),
    (lambda a: {"v": a["v"][:, :, [0, 0, 0]]}, ValueError, "v has 3 heads"),
    (lambda a: {"v": np.ma.masked_greater(a["v"].real, 0)}, ValueError, "v has masked"),
    (lambda a: {"log_decay": -0.1}, ValueError, r"log_decay has shape \(\)"),
    (lambda a: {"log_decay": a["log_decay"] + 0j}, TypeError, "log_decay .* real"),
    (lambda a: {"beta": a["log_decay"]}, ValueError, "beta has shape .* or a scalar"),
    (lambda a: {"beta": 1j}, TypeError, "beta .* real"),
    (lambda a: {"phase": a["beta"]}, ValueError, "phase has shape"),
    (lambda a: {"rotation": a["phase"][..., :3]}, ValueError, "rotation and phase"),
    (lambda a: {"rotation": 0, "phase": None}, ValueError, "rotation and permutation"),
    (lambda a: {"permutation": a["phase"]}, TypeError, "permutation .* integers"),
    (lambda a: {"erase": a["v"]}, ValueError, "erase has shape"),
    (lambda a: {"cu_seqlens": [0.0, 1.0]}, TypeError, "cu_seqlens .* integers"),
    (lambda a: {"cu_seqlens": []}, ValueError, "cu_seqlens has shape"),
    (lambda a: {"cu_seqlens": [0, 1, 2]}, ValueError, "initial_state has shape"),
    (lambda a: {"scale": np.nan}, ValueError, "scale is nan"),
    (lambda a: {"scale": [1, 2]}, ValueError, "scale has shape"),
    (lambda a: {"normalize": "no"}, TypeError, "normalize is 'no'"),
    (lambda a: {"method": "fast"}, ValueError, "method is 'fast'"),
    (lambda a: {"backend": "gpu"}, ValueError, "backend is 'gpu'"),
    (lambda a: {"workers": 0}, ValueError, "workers is 0"),
    (lambda a: {"workers": -(10**6)}, ValueError, "workers is -1000000"),
    (lambda a: {"workers": 1.5}, TypeError, "workers is 1.5"),
    (lambda a: {"initial_state": None}, ValueError, "initial_state is None"),
    (lambda a: {"initial_state": a["initial_state"].tolist()}, TypeError, "is a list"),
    (lambda a: {"initial_state": np.zeros((1, 2, 6, 5))}, TypeError, "float64.*complex64"),
    (lambda a: {"initial_state": read_only(a["initial_state"])}, ValueError, "read-only"),
]


@every_way
@pytest.mark.parametrize("T", [2, 30])
@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named_and_leaves_the_state_alone(way, T, change, error, message):
    arguments = problem(T, dtype="complex64", controls=("phase", "permutation"))
    before = arguments["initial_state"].copy()
    with pytest.raises(error, match=message):
        sfda(**arguments | way | change(arguments), overwrite_state=True)
    np.testing.assert_array_equal(arguments["initial_state"], before)


def test_errors_that_need_other_shapes():
    with pytest.raises(ValueError, match="d is 5; expected an even d"):
        sfda(**problem(d=5, controls=("rotation",)))
    with pytest.raises(ValueError, match="expected B = 1"):
        sfda(**problem(B=2), cu_seqlens=[0, 10, 20])
    with pytest.raises(ValueError, match="cu_seqlens falls from 15 to 10"):
        sfda(**problem(N=3), cu_seqlens=[0, 15, 10, 20])


@every_way
@pytest.mark.parametrize("T", [2, 30])
@pytest.mark.parametrize(("change", "_"), BAD_VALUES)
def test_unchecked_bad_values_give_nan(way, T, change, _):
    arguments = problem(T, controls=("phase", "permutation"))
    output, _ = sfda(**arguments | change(arguments), check_values=False, **way)
    assert np.isnan(output[0, -1, -1]).all()


def unstable(T=400):
    arguments = problem(T, 64, 8)
    return arguments | {"k": 8 * arguments["k"]}


@every_way
def test_overflow_names_its_cause_and_leaves_the_state_alone(way):
    arguments = unstable()
    before = arguments["initial_state"].copy()
    with pytest.raises(OverflowError, match=r"beta·\|k\|² ≤ 2.*normalize=True"):
        sfda(**arguments, overwrite_state=True, **way)
    np.testing.assert_array_equal(arguments["initial_state"], before)
    assert not np.isfinite(sfda(**arguments, check_values=False, **way)[0]).all()
    assert np.isfinite(sfda(**arguments, normalize=True, **way)[0]).all()


@every_way
@pytest.mark.parametrize(("name", "index"), [("q", (0, 0)), ("k", (0, 0, 0)), ("v", (0, -1))])
def test_an_unrelated_nan_does_not_hide_an_overflow(way, name, index):
    arguments = unstable()
    arguments[name][index] = np.nan
    with pytest.raises(OverflowError):
        sfda(**arguments, **way)


@every_way
@pytest.mark.parametrize("T", [1, 10, 30])
def test_decoding_tells_an_old_fault_from_an_overflow(way, T):
    arguments = unstable(T) | {"overwrite_state": True, **way}
    arguments["initial_state"][0, 1, 3, 2] = np.inf
    output, _ = sfda(**arguments | {"beta": 0})
    assert np.isfinite(output[0, :, 0]).all()
    assert not np.isfinite(output[0, :, 1, 2]).any()

    arguments["initial_state"][:] = 3e38
    with pytest.raises(OverflowError):
        sfda(**arguments | {"beta": 1})


@every_way
def test_a_state_beyond_single_precision_overflows_even_with_no_tokens(way):
    with pytest.raises(OverflowError):
        sfda(**problem(0) | {"initial_state": np.full((1, 2, 6, 5), 1e300)}, **way)
