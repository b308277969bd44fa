"""The softmax gradients in float64, one query at a time. It shares nothing with the library.

Each row is taken about its best key, so that a scale of 1e20 or a fill value costs no accuracy.
"""

import numpy as np


def _row(leads_over, bias, v, g, d_lse):
    """The best key, and for every key: p, log p less its bias, and its score's gradient over p."""
    best, seen = int(bias.argmax()), set()
    while best not in seen:
        seen.add(best)
        leads = leads_over(best) - bias[best]
        scores = np.where(bias > -np.inf, leads_over(best) + (bias - bias[best]), -np.inf)
        best = int(scores.argmax()) if scores.max() > 1e-3 else best
    total = np.exp(scores).sum()
    p, t = np.exp(scores) / total, (v - v[best]) @ g
    return best, p, leads - np.log(total), t - p @ t + d_lse


@np.errstate(all="ignore")
def attention(q, k, v, scale, bias, last_keys, g, d_lse):
    """Query i sees the keys up to ``last_keys[i]``."""
    q, k, v, g = (x.astype(float) for x in (q, k, v, g))
    found = {"q": np.zeros(q.shape), "k": np.zeros(k.shape), "v": np.zeros(v.shape)}
    found["bias"] = np.zeros(len(k))
    for i in np.flatnonzero(g.any(axis=1) | (d_lse != 0)):
        own = np.where(np.arange(len(k)) <= last_keys[i], bias, -np.inf)
        if own.max() == -np.inf:
            continue
        best, p, _, d_probs = _row(
            lambda r, i=i: scale * ((k - k[r]) @ q[i]), own, v, g[i], d_lse[i]
        )
        scores = p * d_probs
        found["q"][i] = scale * (scores @ (k - k[best]) + d_lse[i] * k[best])
        found["k"] += scale * np.outer(scores, q[i])
        found["v"] += np.outer(p, g[i])
        found["bias"] += scores
    return found


@np.errstate(all="ignore")
def gaussian(queries, points, values, covariance, weights, skipped, g, d_log_pdf):
    """Of the regression and the log density at once. Query i leaves out point ``skipped[i]``.

    The gradient of `bandwidth` is for a diagonal covariance, and has an entry for each axis. The
    weights' terms are the sizes of what may cancel in each weight's gradient.
    """
    x, y, v, g = (z.astype(float) for z in (queries, points, values, g))
    precision, (m, d) = np.linalg.inv(covariance), y.shape
    found = {"queries": np.zeros(x.shape), "points": np.zeros(y.shape), "values": np.zeros(v.shape)}
    found |= {"weights": np.zeros(m), "weights' terms": np.zeros(m), "covariance": np.zeros((d, d))}
    for i in np.flatnonzero(g.any(axis=1) | (d_log_pdf != 0)):
        is_seen, d_lse = np.arange(m) != skipped[i], d_log_pdf[i]

        def leads_over(r, i=i):
            gaps = y - y[r]
            return np.einsum("ja,ja->j", gaps @ precision, (x[i] - y[r]) - gaps / 2)

        best, p, logs, d_probs = _row(leads_over, np.log(weights * is_seen), v, g[i], d_lse)
        scores, by_weight = p * d_probs, np.sign(d_probs) * np.exp(logs + np.log(abs(d_probs)))
        size = abs(g[i]).sum() * abs(v).max() + abs(d_lse)
        found["weights' terms"] += np.where(is_seen, np.exp(logs + np.log(size)), 0)
        gaps, offset = (y - y[best]) @ precision, (y[best] - x[i]) @ precision
        pull = scores @ gaps
        found["queries"][i] = pull + d_lse * offset
        found["points"] -= scores[:, None] * ((y - x[i]) @ precision)
        found["values"] += np.outer(p, g[i])
        found["weights"] += np.where(is_seen, by_weight - d_lse / weights[is_seen].sum(), 0)
        squares = (scores * gaps.T) @ gaps + np.outer(pull, offset) + np.outer(offset, pull)
        found["covariance"] += (squares + d_lse * (np.outer(offset, offset) - precision)) / 2
    found["bandwidth"] = 2 * np.sqrt(covariance.diagonal()) * found["covariance"].diagonal()
    return found
