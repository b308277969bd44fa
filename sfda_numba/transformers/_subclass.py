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

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle can't look up the subclass, but it can look up its bases."""
        if type(self) is not subclass(self.stock, self.mixin):  # the caller's own, derived from it
            return super().__reduce_ex__(protocol)
        return _blank, (self.stock, self.mixin), self.__getstate__()


@functools.cache
def subclass(stock: type, mixin: type) -> type[Accelerated]:
    """It keeps the stock class's full name, which transformers and its relatives look up."""
    members = {"stock": stock, "mixin": mixin, "__module__": stock.__module__}
    return type(stock.__name__, (mixin, stock), members)


def _blank(stock: type, mixin: type) -> Accelerated:
    return object.__new__(subclass(stock, mixin))
