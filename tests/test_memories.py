import functools
import math

import numpy as np
import pytest

from sfda_numba import sfda
from sfda_numba.memories import (
    CyclicCounters,
    Dihedral,
    PermutationAutomaton,
    Registers,
    RoutedWrite,
    Stack,
)
from tests.delta.cases import EVERY_WAY, assert_close, each_cpu_kernel

# Each case gives a memory, symbols, values or None, and what a plain Python machine shows.


def wild(rng, length):
    """Values of such different sizes that any trace of an old one would show."""
    return (rng.standard_normal(length) * 10.0 ** rng.integers(-15, 15, length)).astype(np.float32)


def counters(rng, length):
    moduli, steps = [1, 2, 5, 65521, 65536], rng.integers(-(2**62), 2**62, (7, 5))
    symbols, counts, table = rng.integers(7, size=length), [0] * 5, steps.tolist()
    shown = [
        counts := [(x + a) % m for x, a, m in zip(counts, table[symbol], moduli, strict=True)]
        for symbol in symbols.tolist()
    ]
    return CyclicCounters(moduli, steps), symbols, None, shown


def dihedral(rng, length, sides):
    """Follows two neighbouring corners."""
    symbols, corners, shown = rng.integers(2 * sides, size=length), (0, 1), []
    for symbol in symbols.tolist():
        sign = -1 if symbol >= sides else 1
        corners = first, second = [(sign * x + symbol) % sides for x in corners]
        shown.append(first if second == (first + 1) % sides else first + sides)
    return Dihedral(sides), symbols, None, shown


def automaton(rng, length):
    table, state = rng.random((4, 19)).argsort().tolist(), 3
    symbols = rng.integers(4, size=length)
    shown = [state := table[symbol][state] for symbol in symbols.tolist()]
    return PermutationAutomaton(table, start=3), symbols, None, shown


def registers(rng, length, count):
    memory, held, shown = Registers(count), {}, []
    symbols, values = rng.integers(memory.alphabet, size=length), wild(rng, length)
    actions = {memory.reset_all: ("reset_all", None)}
    for action in ("read", "write", "reset"):
        actions |= {symbol: (action, i) for i, symbol in enumerate(getattr(memory, action))}
    for symbol, value in zip(symbols.tolist(), values.tolist(), strict=True):
        action, i = actions[symbol]
        if action == "reset_all":
            held.clear()
        elif action != "read":
            held[i] = value if action == "write" else 0
        shown.append(held.get(i, 0))
    return memory, symbols, values, shown


def stack(rng, length, depth):
    values, held, symbols, shown = wild(rng, length), [], [], []
    for wish, value in zip(rng.integers(3, size=length).tolist(), values.tolist(), strict=True):
        if wish == 0 and len(held) < depth:
            symbols.append(Stack.push)
            held.append(value)
        elif wish == 1 and held:
            symbols.append(Stack.pop)
            held.pop()
        else:
            symbols.append(Stack.peek)
        shown.append(held[-1] if held else 0)
    return Stack(depth), np.array(symbols), values, shown


def routed(rng, length):
    """Each symbol shuffles the rows and empties one. Most write to a row, if it is then free."""
    d, alphabet = 6, 30
    sources = rng.random((alphabet, d)).argsort().tolist()
    emptied, written, read = rng.integers(d, size=(3, alphabet)).tolist()
    written[:2] = None, None
    values, x, symbols, shown = wild(rng, length), [0] * d, [], []
    for wish, value in zip(
        rng.integers(alphabet, size=length).tolist(), values.tolist(), strict=True
    ):
        row = written[wish]
        symbol = wish if row in (None, emptied[wish]) or not x[sources[wish][row]] else wish % 2
        x = [x[i] for i in sources[symbol]]
        x[emptied[symbol]] = 0
        if written[symbol] is not None:
            x[written[symbol]] += value
        symbols.append(symbol)
        shown.append(x[read[symbol]])
    one = np.eye(d)
    writes = [np.zeros(d) if row is None else one[row] for row in written]
    log_decay = np.where(one[emptied], -np.inf, 0)
    memory = RoutedWrite(one[2], writes, one[read], permutation=sources, log_decay=log_decay)
    return memory, np.array(symbols), values, shown


CASES = {
    "counters": counters,
    "triangle": functools.partial(dihedral, sides=3),
    "65536-gon": functools.partial(dihedral, sides=2**16),
    "automaton": automaton,
    "registers": functools.partial(registers, count=17),
    "stack": functools.partial(stack, depth=21),
    "routed": routed,
}
SMALLEST = {
    "one register": functools.partial(registers, count=1),
    "stack of one": functools.partial(stack, depth=1),
}
each_case = pytest.mark.parametrize("case", (CASES | SMALLEST).values(), ids=CASES | SMALLEST)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_exact_for_a_million_steps_in_single_precision(case):
    memory, symbols, values, shown = case(np.random.default_rng(0), 10**6)
    arguments, expected = memory.encode(symbols, values), np.array(shown)
    for method in ("chunk", "recurrent"):
        output, state = sfda(**arguments, method=method)
        assert state.dtype in (np.float32, np.complex64)
        np.testing.assert_array_equal(memory.decode(output).reshape(expected.shape), expected)


@each_case
@pytest.mark.parametrize("length", [1, 5, 100])
def test_every_method_and_backend(case, length):
    memory, symbols, values, shown = case(np.random.default_rng(length), length)
    for way in EVERY_WAY:
        assert memory.run(symbols, values, **way).tolist() == shown


@each_case
def test_batches(case):
    memory, symbols, values, shown = case(np.random.default_rng(1), 50)
    others = np.full(50, Stack.peek if isinstance(memory, Stack) else 1)
    batch = memory.run([others, symbols], None if values is None else [values, values])
    assert batch.tolist() == [memory.run(others, values).tolist(), shown]


@each_case
@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)])
def test_no_symbols(case, shape):
    memory = case(np.random.default_rng(0), 1)[0]
    shown = memory.run(np.zeros(shape, int), np.zeros(shape) if memory.takes_values else None)
    assert shown.shape[: len(shape)] == shape


@each_case
def test_unknown_symbols(case):
    memory, symbols, values, _ = case(np.random.default_rng(0), 9)
    for symbol in (-1, memory.alphabet):
        symbols[[4, 7]] = symbol
        message = rf"symbols\[4\] is {symbol}; expected 0 to {memory.alphabet - 1}"
        with pytest.raises(ValueError, match=message):
            memory.encode(symbols, values)


def test_one_step_repeated_does_not_drift():
    counts = CyclicCounters(65521, [40_000]).run(np.zeros(10**6, np.uint8))
    np.testing.assert_array_equal(counts[:, 0], 40_000 * np.arange(1, 10**6 + 1) % 65521)


def test_steps_of_any_integer_dtype():
    assert CyclicCounters([7, 1000], np.uint64([2**64 - 1])).run([0]).tolist() == [[1, 615]]
    assert CyclicCounters([7, 1000], np.int8([-128])).run([0]).tolist() == [[5, 872]]


def test_smallest_dihedral_groups():
    assert Dihedral(1).run([0, 1, 0, 1]).tolist() == [0, 1, 1, 0]
    assert Dihedral(2).run([1, 2, 3, 3]).tolist() == [1, 3, 0, 3]


@each_cpu_kernel
@pytest.mark.parametrize("name", ["registers", "stack", "routed"])
@pytest.mark.parametrize("factors", [np.float32([1, -2, 0]), 2.0 ** np.arange(40), [1j, 2 - 1j]])
def test_vectors_of_any_dtype_keep_every_bit(way, name, factors):
    memory, symbols, values, shown = CASES[name](np.random.default_rng(2), 300)
    vectors = values[:, None] * factors
    vectors.flags.writeable = symbols.flags.writeable = False
    expected = np.float32(shown)[:, None] * factors
    np.testing.assert_array_equal(memory.run(symbols, vectors, **way), expected, strict=True)


@each_cpu_kernel
def test_a_register_outlasts_a_million_steps(way):
    memory, values = Registers(20), wild(np.random.default_rng(0), 10**6)
    symbols = np.resize(memory.write[1:], 10**6)
    symbols[[0, -1]] = memory.write[0], memory.read[0]
    assert memory.run(symbols, values, **way)[-1] == values[0]


@pytest.mark.parametrize(
    ("symbols", "message"),
    [
        ([1], r"symbols\[0\] is 1; expected no pop.*underflow"),
        ([0, 2, 0, 0, 1], r"symbols\[3\] is 0; expected no push.*depth of 2 \(overflow\)"),
        ([0, 1, 1, 0, 0, 0, 0], r"symbols\[2\] is 1.*underflow"),
        ([[0, 0, 2], [0, 1, 1]], r"symbols\[1, 2\] is 1.*underflow"),
    ],
)
def test_stack_bounds(symbols, message):
    with pytest.raises(ValueError, match=message):
        Stack(2).encode(symbols, np.ones(np.shape(symbols)))


def affine_machine(controls, writes, reads, symbols, values):
    x, shown = np.zeros(controls.shape[1]), []
    for symbol, value in zip(symbols, values, strict=True):
        x = controls[symbol] @ x + writes[symbol] * value
        shown.append(reads[symbol] @ x)
    return np.array(shown)


@each_cpu_kernel
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_route_of_a_dense_key_by_permutations(way, dtype):
    rng = np.random.default_rng(0)
    key, reads = np.array([0, 0.6, 0, -0.8, 0]), rng.standard_normal((8, 5))
    permutation, writes = rng.random((8, 5)).argsort(), key[rng.random((8, 5)).argsort()]
    log_decay = np.where(writes, -np.inf, -rng.random((8, 5)))
    controls = np.exp(log_decay)[..., None] * np.eye(5)[permutation]
    symbols, values = rng.integers(8, size=500), rng.standard_normal(500).astype(dtype)
    memory = RoutedWrite(key, writes, reads, permutation=permutation, log_decay=log_decay)
    expected = affine_machine(controls, writes, reads, symbols, values)
    assert_close([memory.run(symbols, values, **way)], [expected])


@each_cpu_kernel
def test_route_by_rotations_is_exact_for_a_million_steps(way):
    """Symbol 0 empties a plane and writes, 1 turns it and writes at a right angle, 2 reads back."""
    angles = np.array([0.3, 0.3 + 1.1 + math.pi / 2, 0.3 + 1.1 - 2])
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    gates = {"rotation": [[0], [1.1], [-2]], "log_decay": [[-np.inf], [0], [0]]}
    memory = RoutedWrite([0.6, 0.8], directions * [[1], [1], [0]], directions, **gates)
    values = np.random.default_rng(0).integers(-1000, 1000, (333_334, 3)).astype(np.float32)
    shown = memory.run(np.resize([0, 1, 2], values.size), values.ravel(), **way)
    assert_close([shown], [values[:, [0, 1, 0]].ravel()])
    np.testing.assert_array_equal(np.rint(shown), values[:, [0, 1, 0]].ravel())


def test_orthogonality_is_checked():
    memory = RoutedWrite([1, 0], [[1, 0]], [[1, 0]], rotation=[[math.pi / 2]])
    np.testing.assert_allclose(memory.run([0, 0], [3, 4]), [3, 4], rtol=1e-12)
    with pytest.raises(ValueError, match=r"symbols\[1, 2\] is \[-3.\]; expected zero.*orthogonal"):
        memory.run([[0, 0, 0]] * 2, [[0, 4, 5], [3, 4, 5]])
    askew = RoutedWrite([1, 0], [[1, 0]], [[1, 0]], rotation=[[math.pi / 2 + 1e-9]])
    with pytest.raises(ValueError, match=r"symbols\[0, 1\].*orthogonal"):
        askew.run([0, 0], [3, 4])


ROUTED = {"key": [1, 0, 0, 0], "writes": [[0, 1, 0, 0]], "reads": [[1] * 4], "rotation": [[0, 0]]}
PERMUTED = {"rotation": None, "permutation": [[0, 1, 2, 3]]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"writes": [[0, 0, 1, 0]]}, r"writes\[0\] is .*orbit: the key's norm in each pair"),
        ({"writes": [[0, 2, 0, 0]]}, "orbit"),
        (PERMUTED | {"writes": [[0, -1, 0, 0]]}, "orbit: the key's entries in some order"),
        (PERMUTED | {"writes": [[0.6, 0.8, 0, 0]]}, "orbit"),
        (PERMUTED | {"permutation": [[0, 1, 1, 3]]}, r"permutation\[0\] is \[0 1 1 3\]"),
        ({"permutation": [[0, 1, 2, 3]]}, "both given"),
        ({"rotation": None}, "both missing"),
        ({"rotation": [[0, np.inf]]}, r"rotation\[0, 1\] is inf"),
        ({"key": [1, 1, 0, 0]}, "key has norm 1.41"),
        ({"key": [np.nan] * 4}, "key has norm nan"),
        ({"key": [[1, 0, 0, 0]]}, r"key has shape \(1, 4\)"),
        ({"writes": [0, 1, 0, 0]}, r"writes has shape \(4,\); expected \(alphabet, 4\)"),
        ({"writes": [[np.nan] * 4]}, r"writes\[0, 0\] is nan"),
        ({"reads": [1] * 4}, r"reads has shape \(4,\); expected \(1, 4\)"),
        ({"log_decay": [[0, 0.9]]}, r"log_decay\[0, 1\] is 0.9"),
        ({"key": [1], "writes": [[1]], "reads": [[1]]}, "expected an even d"),
    ],
)
def test_bad_routes(change, message):
    with pytest.raises(ValueError, match=message):
        RoutedWrite(**ROUTED | change)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (CyclicCounters, ([5, 0], [1]), ValueError, r"moduli\[1\] is 0; expected 1 to 65536"),
        (CyclicCounters, ([[5]], [1]), ValueError, r"moduli has shape \(1, 1\)"),
        (CyclicCounters, ([5], [[1, 2]]), ValueError, r"steps has shape \(1, 2\)"),
        (CyclicCounters, ([5], [0.5]), TypeError, "steps has dtype float64"),
        (Dihedral, (65537,), ValueError, "sides is 65537; expected 1 to 65536"),
        (PermutationAutomaton, ([[0, 1], [1, 1]],), ValueError, r"table\[1\] is \[1 1\]"),
        (PermutationAutomaton, ([[0, 1]], 2), ValueError, "start is 2"),
        (Registers, (0,), ValueError, "count is 0"),
        (Stack, (2.0,), TypeError, "depth has dtype float64"),
        (Dihedral(3).run, ([0.0],), TypeError, "symbols has dtype float64"),
        (Dihedral(3).run, ([[[0]]],), ValueError, r"symbols has shape \(1, 1, 1\)"),
        (Dihedral(3).run, ([0], [1]), TypeError, "values is given"),
        (Dihedral(3).decode, (np.ones((1, 4, 1, 1)),), ValueError, r"expected \(B, T, 1, 2\)"),
        (Dihedral(3).decode, (np.full((1, 1, 1, 2), np.nan),), ValueError, "is nan"),
        (Stack(2).run, ([0],), TypeError, "values is None"),
        (Stack(2).run, ([0], [1, 2]), ValueError, r"values has shape \(2,\); expected \(1,\)"),
        (Stack(2).run, ([0, 1], [1, np.nan]), ValueError, r"values\[1\] is nan"),
        (Stack(2).run, ([0], [2**53 + 1]), ValueError, r"expected at most 2\*\*53"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_a_large_value_hides_no_erasure_from_a_one_hot_key():
    memory = RoutedWrite([1, 0], np.eye(2), np.eye(2), permutation=[[0, 1]] * 2)
    with pytest.raises(ValueError, match=r"erased at symbols\[0, 2\]"):
        memory.run([0, 1, 1], np.float32([1e5, 2, 1]))


@pytest.mark.parametrize(("dtype", "turns"), [(np.float32, 4), (np.float64, 10**6)])
def test_the_rounding_of_angles_is_no_erasure(dtype, turns):
    rotation = dtype([[0], [np.pi / 2], [0]])
    memory = RoutedWrite([1, 0], [[1, 0], [0, 0], [0, 1]], [[1, 0]] * 3, rotation=rotation)
    assert memory.run([0, *[1] * turns, 2], np.ones(turns + 2))[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("memory", "symbols", "values"),
    [
        (Stack(2), [0, 2, 9, 2], [1, 0, 0, 0]),
        (Stack(2), [0, 2, -1, 2], [1, 0, 0, 0]),
        (Stack(2), [0, 0, 0, 1], [1, 2, 3, 0]),
        (Stack(2), [0, 1, 1, 0], [1, 0, 0, 4]),
        (Stack(2), [0, 1, 0, 1], [1, 0, 2**53 + 1, 0]),
        (Registers(1), [1, 0, 1, 1], [1, 0, np.inf, 4]),
        (RoutedWrite([1, 0], np.eye(2), np.eye(2), permutation=[[0, 1]] * 2), [0, 1] * 2, [1] * 4),
    ],
)
def test_an_unchecked_fault_gives_nan_from_there_on(memory, symbols, values):
    with pytest.raises(ValueError, match=r"2\] is"):
        memory.run(symbols, values)
    expected = [*memory.run(symbols[:2], values[:2]), np.nan, np.nan]
    np.testing.assert_array_equal(memory.run(symbols, values, check_values=False), expected)


def test_an_unchecked_fault_stays_in_its_sequence():
    shown = Stack(2).run([[0, 1], [1, 0]], np.ones((2, 2, 3)), check_values=False)
    np.testing.assert_array_equal(shown, [[[1] * 3, [0] * 3], [[np.nan] * 3] * 2])
    with pytest.raises(ValueError, match=r"symbols\[0\] is 6"):
        Dihedral(3).run([6], check_values=False)
