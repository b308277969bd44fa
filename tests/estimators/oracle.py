"""The estimates by their definitions, over every pair and in extended precision."""

import itertools

import numpy as np


def log_density(x, points, covariance, weights=None, scales=1.0):
    (m, d), covariance = points.shape, np.atleast_2d(covariance)
    weights = np.ones(m) if weights is None else weights
    gaps = np.longdouble(x)[:, None] - points
    squares = ((gaps @ np.linalg.inv(covariance)) * gaps).sum(axis=2) / scales**2
    scores = np.log(weights / weights.sum() / scales**d) - squares / 2
    top = scores.max(axis=1)
    total = top + np.log(np.exp(scores - top[:, None]).sum(axis=1))
    return (total - np.linalg.slogdet(2 * np.pi * covariance)[1] / 2).astype(float)


def images(x, bounds, periods, count=6):
    """Each way to reflect and shift all the rows."""
    axes, shifts = [], np.arange(-count, count + 1)
    for column, (low, high), period in zip(x.T, bounds, periods, strict=True):
        if period:
            axes.append([column + k * period for k in shifts])
        elif None in (low, high):
            axes.append([column] + [2 * end - column for end in (low, high) if end is not None])
        else:
            sides = column, 2 * low - column
            axes.append([side + 2 * k * (high - low) for side in sides for k in shifts])
    return [np.transpose(columns) for columns in itertools.product(*axes)]


def local_linear(x, points, y, widths, weights=1.0):
    """By an orthogonal factorisation about each query, so that no moment is formed."""
    fitted = []
    for query in x:
        gaps = (points - query) / widths
        scores = np.log(weights) - (gaps**2).sum(axis=1) / 2
        roots = np.exp((scores - scores.max()) / 2)
        design = np.c_[np.ones(len(points)), gaps] * roots[:, None]
        fitted.append(np.linalg.lstsq(design, (y.T * roots).T, rcond=0)[0][0])
    return np.array(fitted)


def least_variance(x, points, widths):
    """Of the weighted points about each query, in squared bandwidths."""
    least = []
    for query in x:
        gaps = (points - query) / widths
        squares = (gaps**2).sum(axis=1)
        matrix = np.cov(gaps.T, aweights=np.exp((squares.min() - squares) / 2), ddof=0)
        least.append(np.linalg.eigvalsh(np.atleast_2d(matrix))[0])
    return np.array(least)
