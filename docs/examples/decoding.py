"""Read three texts in one call, then recite them a character at a time from the states alone."""

import numpy as np

from sfda_numba import sfda

TEXTS = [
    b"The ferry leaves at seven, calls at both islands, and is home before the tide turns.",
    b"Knead the dough for ten minutes, let it rise overnight, then bake in a very hot oven.",
    b"A heron stood in the shallows all morning and caught nothing.",
]
CONTEXT, HEADS, WIDTH, ALPHABET = 6, 4, 256, 128
CODES = np.random.default_rng(0).choice(np.float32([-1, 1]), (CONTEXT, ALPHABET, HEADS, WIDTH))


def project(windows):
    """q, k and v for windows of CONTEXT + 1 characters, where a model would have learned maps.

    The newest character is stored under the context before it, and the context that it ends is
    the query. Different contexts have nearly orthogonal codes.
    """
    q, k = (CODES[range(CONTEXT), x].prod(axis=-3) for x in (windows[..., 1:], windows[..., :-1]))
    one_hot = np.eye(ALPHABET, dtype=np.float32)[windows[..., -1:]]
    return q, k, one_hot.repeat(HEADS, axis=-2)


def windows_of(prompt):
    return np.lib.stride_tricks.sliding_window_view(np.frombuffer(prompt, np.uint8), CONTEXT + 1)


def main(texts=TEXTS):
    # Prefill: prompts of different lengths, end to end. Each closes with its text's opening.
    prompts = [windows_of(text + text[:CONTEXT]) for text in texts]
    bounds, packed = np.cumsum([0, *map(len, prompts)]), np.concatenate(prompts)
    output, state = sfda(*project(packed[None]), None, 1, normalize=True, cu_seqlens=bounds)
    output, windows = output[0, bounds[1:] - 1, None], packed[bounds[1:] - 1]

    # Decode: one token for each sequence in a call, with the states updated where they lie.
    carried = {"initial_state": state, "overwrite_state": True}
    recited = windows[:, 1:]
    while recited.shape[1] < max(map(len, texts)):
        recited = np.c_[recited, output.sum(axis=2).argmax(axis=2).astype(np.uint8)]
        newest = recited[:, None, -CONTEXT - 1 :]
        output, _ = sfda(*project(newest), None, 1, normalize=True, **carried)

    for row, text in zip(recited, texts, strict=True):
        print(row[: len(text)].tobytes().decode())
    return recited, state


if __name__ == "__main__":
    main()
