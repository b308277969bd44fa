"""Decode Van Eck's sequence with one 2-D attention head, which looks up a token's last use."""

import numpy as np

from sfda_numba import KeyIndex

# Of the keys of one token, each outscores the one before by at least this much.
RECENCY = 32


def main(steps=100_000):
    # For the query (x, 1), the key (2a, −a²) scores x² − (x − a)², so the nearest token wins. At
    # this scale, being nearer outweighs being more recent.
    scale = 2.0 * RECENCY * steps
    index, tokens = KeyIndex(np.zeros((1, 2)), np.zeros((1, 2))), [0, 0]
    for now in range(1, steps - 1):
        token = float(tokens[now])
        q, k, v = np.array([[token, 1], [2 * token, -(token**2)], [token, now]])
        found, then = map(round, index.attention(q, scale=scale).tolist())
        tokens.append(now - then if found == token else 0)
        index.append(k, v, bias=RECENCY * now)
    print(*tokens[:20], "...", *tokens[-5:])
    return tokens


if __name__ == "__main__":
    main()
