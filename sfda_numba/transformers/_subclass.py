"""A subclass of one of transformers' modules, to which a single instance can be changed.

Unlike a replaced ``forward`` attribute, it makes no reference cycle, and holds in shallow copies.
"""

import functools
from typing import Any, ClassVar

from torch import nn


class Accelerated(nn.Module):
    """The base of the mixins, which override methods of a `stock` class and add no state."""

    stock: ClassVar[Any]
    mixin: ClassVar[type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle can't look up the subclass, but it can look up its bases."""
        return _blank, (self.stock, self.mixin), self.__getstate__()


@functools.cache
def subclass(stock: type, mixin: type) -> type[Accelerated]:
    """It keeps the stock class's name, by which transformers and its relatives find layers."""
    members = {"stock": stock, "mixin": mixin, "__module__": __package__}
    return type(stock.__name__, (mixin, stock), members)


def _blank(stock: type, mixin: type) -> Accelerated:
    return object.__new__(subclass(stock, mixin))
