"""Rounding an operator's output further, with the same check for overflow."""

from typing import Any

import torch
from torch import Tensor

from .._core.rounding import check_fits
from ._operators import is_unobserved


def _check(output: Tensor, dtype: torch.dtype) -> None:
    check_fits(output.numpy(force=True), dtype, torch.finfo)


@torch.library.custom_op("sfda_numba::one_if_fits", mutates_args=())
def _one_if_fits(output: Tensor, dtype: torch.dtype) -> Tensor:
    """A compiler would drop a check that had no result."""
    _check(output, dtype)
    return output.new_ones(())


@_one_if_fits.register_fake
def _(output: Tensor, dtype: torch.dtype) -> Tensor:
    return output.new_empty(())


@_one_if_fits.register_vmap
def _(info: Any, axes: Any, output: Tensor, dtype: torch.dtype) -> tuple[Tensor, None]:
    return _one_if_fits(output, dtype), None


def rounded(output: Tensor, dtype: torch.dtype) -> Tensor:
    """The output in this dtype. An overflow raises, but only on the CPU, so as not to wait."""
    if output.dtype == dtype:
        return output
    is_narrower = dtype.is_floating_point and dtype.itemsize < output.itemsize
    if is_narrower and output.is_floating_point() and not output.is_cuda:
        if is_unobserved([output]):
            _check(output, dtype)
        else:
            output = output * _one_if_fits(output.detach(), dtype)
    return output.to(dtype)
