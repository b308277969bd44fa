"""Compiled kernels on disk."""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

# In this format, zlib checks the length and a CRC-32.
_GZIP = 16 + zlib.MAX_WBITS


class KernelCache(FunctionCache):
    """Numba's cache, but stale whenever `source_digest` changes, not just the kernel's file."""

    def __init__(self, function: Callable[..., Any], source_digest: str) -> None:
        super().__init__(function)
        stamp = f"{source_digest} {numba.__version__} {llvmlite.__version__}\n".encode()
        self._cache_file = _Entries(self._cache_path, self._impl.filename_base, stamp)


class _Entries(IndexDataCacheFile):
    """A file for each variant, with no index, so processes that compile at once can't mix them up.

    One that is stale or damaged counts as missing. It is checked first, as LLVM would crash on it.
    """

    def __init__(self, folder: str, name: str, stamp: bytes) -> None:
        super().__init__(folder, name, stamp)
        self._stem = Path(folder, name)

    def load(self, key: Any) -> Any:
        try:
            content = zlib.decompress(self._path(key).read_bytes(), _GZIP)
        except (OSError, zlib.error):
            return None
        if not content.startswith(self._source_stamp):
            return None
        return pickle.loads(content.removeprefix(self._source_stamp))

    def save(self, key: Any, data: Any) -> None:
        with self._open_for_write(self._path(key)) as file:
            file.write(zlib.compress(self._source_stamp + self._dump(data), 1, _GZIP))

    def _path(self, key: Any) -> Path:
        """Numba's key has the signature, the processor and the function's bytecode."""
        config = numba.config
        variant = repr((key, config.CPU_NAME, config.CPU_FEATURES, config.BOUNDSCHECK))
        return Path(f"{self._stem}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}.nbc")
