"""The estimators under scikit-learn's checks and tools, and as they are stored."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from sfda_numba.sklearn import KernelDensity, KernelRegression

#: Written by release 0.1.0: queries, and fitted estimators with their results. Never rewrite it.
STORED = Path(__file__).with_name("stored_estimators.pkl")

both = pytest.mark.parametrize("estimator", [KernelDensity, KernelRegression])


def evaluate(model, x):
    method = next(name for name in ("predict", "score_samples", "logpdf") if hasattr(model, name))
    return getattr(model, method)(x.T if method == "logpdf" else x)


def data(m=200):
    x = np.random.default_rng(0).uniform(-2, 2, (m, 3))
    return x[:, :2], np.sin(2 * x[:, 0]) + x[:, 2] / 4


@both
def test_scikit_learns_checks(estimator):
    results = check_estimator(estimator(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@both
def test_a_parallel_search_over_a_pipeline(estimator):
    name, pipeline = estimator.__name__.lower(), make_pipeline(StandardScaler(), estimator())
    search = GridSearchCV(pipeline, {f"{name}__bandwidth": [0.01, 0.3, 30]}, cv=3, n_jobs=2)
    assert search.fit(*data()).best_estimator_[-1].bandwidth_ == 0.3


@both
def test_frames(estimator):
    x, y = data()
    frame = pd.DataFrame(x, columns=["a", "b"])
    model = estimator(bandwidth=0.3).fit(frame, y)
    assert_allclose(evaluate(model, frame), evaluate(estimator(bandwidth=0.3).fit(x, y), x))
    with pytest.raises(ValueError, match="must be in the same order"):
        evaluate(model, frame[["b", "a"]])


@both
def test_layouts_threads_and_later_writes_change_nothing(estimator):
    x, y = data(5000)
    x = x.astype(np.float32).astype(float)
    want = evaluate(estimator(bandwidth=0.3, n_jobs=2).fit(x, y), x[:500])
    for given in x.copy(), x.astype(">f4"), np.asfortranarray(x):
        model, queries = estimator(bandwidth=0.3, n_jobs=1).fit(given, y), given[:500].copy()
        given[:] = 0
        assert_array_equal(evaluate(model, queries), want)


@both
def test_a_failed_fit_leaves_it_unfitted(estimator):
    x, y = data()
    model = estimator(bandwidth=0.3).fit(x, y)
    with pytest.raises(ValueError, match="bandwidth has shape"):
        model.set_params(bandwidth=[1, 2, 3]).fit(x, y)
    with pytest.raises(NotFittedError):
        evaluate(model, x)


def test_a_fit_that_fails_late_is_stored_as_unfitted():
    model = KernelRegression(period=9, bandwidth=[[2, 1], [1, 2]])
    with pytest.raises(ValueError, match="correlates a periodic"):
        model.fit(*data())
    with pytest.raises(NotFittedError):
        pickle.loads(pickle.dumps(model)).predict([[0, 0]])


@both
def test_a_changed_bandwidth_is_seen(estimator):
    x, y = data()
    model = estimator(bandwidth="scott").fit(x, y)
    evaluate(model, x)
    model.bandwidth_ *= 3
    want = evaluate(estimator(bandwidth=model.bandwidth_).fit(x, y), x)
    assert_array_equal(evaluate(model, x), want)


def test_a_changed_degree_is_seen_before_storing_as_after():
    x, y = data()
    model = KernelRegression(bandwidth=0.3).fit(x, y).set_params(degree=0)
    want = KernelRegression(bandwidth=0.3, degree=0).fit(x, y).predict(x)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x), want)
    assert_array_equal(model.predict(x), want)


@both
def test_a_pickle_has_only_data_and_parameters(estimator):
    x, y = data(20_000)
    model = estimator(bandwidth=0.1).fit(x, y)
    want, stored = evaluate(model, x[:3]), pickle.dumps(model)
    assert len(stored) < x.nbytes + y.nbytes + 2000
    assert stored.count(b"sfda_numba") == 1
    assert b"sfda_numba.sklearn." not in stored
    assert_array_equal(evaluate(pickle.loads(stored), x[:3]), want)


def test_stored_estimators_open():
    x, models = pickle.loads(STORED.read_bytes())
    assert len(models) == 5
    for model, want in models:
        assert_allclose(evaluate(model, x), want, rtol=0, atol=1e-7)
