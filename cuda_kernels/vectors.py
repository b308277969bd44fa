"""Loading and storing adjacent values in the fewest accesses, which must be aligned."""

from collections.abc import Iterator, Sequence

from llvmlite import ir

from .extending import F32, F64, I32, I64
from .views import pointer

#: The bytes of the widest access.
WIDEST = 16
BYTES = {I32: 4, F32: 4, F64: 8}


def _accesses(
    builder: ir.IRBuilder, space: int, address: ir.Value, kind: ir.Type, count: int, step: int
) -> Iterator[tuple[ir.Value, slice, int]]:
    """Split `count` values into vectors `step` bytes apart: their pointers, values and sizes."""
    size = min(count, WIDEST // BYTES[kind])
    for number in range(count // size):
        place = builder.add(address, I64(number * step))
        vector = pointer(builder, space, place, ir.VectorType(kind, size))
        yield vector, slice(number * size, (number + 1) * size), size * BYTES[kind]


def load(
    builder: ir.IRBuilder,
    space: int,
    address: ir.Value,
    kind: ir.Type,
    count: int,
    step: int = WIDEST,
) -> list[ir.Value]:
    accesses = _accesses(builder, space, address, kind, count, step)
    vectors = [builder.load(vector, align=size) for vector, _, size in accesses]
    return [builder.extract_element(x, I32(i)) for x in vectors for i in range(x.type.count)]


def store(
    builder: ir.IRBuilder,
    space: int,
    address: ir.Value,
    values: Sequence[ir.Value],
    step: int = WIDEST,
) -> None:
    for target, part, size in _accesses(builder, space, address, values[0].type, len(values), step):
        vector = target.type.pointee(ir.Undefined)
        for place, value in enumerate(values[part]):
            vector = builder.insert_element(vector, value, I32(place))
        builder.store(vector, target, align=size)
