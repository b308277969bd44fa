"""What both estimators share: their data, their threads and their stored form."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from .._core.problems import Array

Evaluator = TypeVar("Evaluator")


class KernelEstimator(BaseEstimator, Generic[Evaluator]):
    """The fitted attributes are plain arrays. The evaluator derived from them isn't stored."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "bandwidth": [
            Interval(Real, 0, None, closed="neither"),
            StrOptions({"scott", "silverman", "cv"}),
            "array-like",
        ],
        "period": [None, Interval(Real, 0, None, closed="neither"), "array-like"],
        "n_jobs": [
            None,
            Interval(Integral, 1, None, closed="left"),
            Interval(Integral, None, -1, closed="right"),
        ],
    }

    #: The parameters that the evaluator reads, so that a change of one needs no new fit.
    _live_parameters: ClassVar[tuple[str, ...]]

    n_jobs: int | None
    bandwidth_: float | Array
    #: The settings from which the evaluator was made, and the evaluator.
    _prepared: tuple[list[Any], Evaluator]

    def _new_evaluator(self) -> Evaluator:
        raise NotImplementedError

    def _prepare(self) -> None:
        self._prepared = self._settings(), self._new_evaluator()

    def _settings(self) -> list[Any]:
        live = [getattr(self, name) for name in self._live_parameters]
        return [np.asarray(self.bandwidth_).tolist(), *live]

    def _evaluator(self) -> Evaluator:
        """For the present settings: scikit-learn reads them at each call, as unpickling does."""
        if self._prepared[0] != self._settings():
            self._validate_params()
            self._prepare()
        return self._prepared[1]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_prepared")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # A fit that failed may have left a bandwidth, which marks a stored estimator as fitted.
        dropped = "_prepared" if "_prepared" in state else "bandwidth_"
        return {name: value for name, value in state.items() if name != dropped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "bandwidth_" in state:
            self._prepare()

    @property
    def _workers(self) -> int:
        return self.n_jobs or -1

    def _start_fit(self) -> None:
        """Check the parameters and forget any fit, so that a failure leaves it unfitted."""
        self._validate_params()
        for name in "_prepared", "bandwidth_":
            self.__dict__.pop(name, None)

    def _queries(self, X: ArrayLike) -> Array:
        # scikit-learn's checks take longer than a query, so an array that would pass skips them.
        if (
            type(X) is np.ndarray
            and self.__sklearn_is_fitted__()
            and not hasattr(self, "feature_names_in_")
            and (X.dtype, X.shape[1:]) == (np.float64, (self.n_features_in_,))
            and len(X)
            and np.isfinite(X).all()
        ):
            return X
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, dtype=np.float64, reset=False))


def weighted_rows(sample_weight: ArrayLike | None, X: Array) -> tuple[Array, Array | None]:
    """The indices of the rows that have weight, and their weights if any were given."""
    if sample_weight is None:
        return np.arange(len(X)), None
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    (rows,) = weights.nonzero()
    if not len(rows):
        raise ValueError("sample_weight is zero in every row; expected some weight to be positive")
    return rows, weights[rows]
