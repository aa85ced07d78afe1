"""The random numbers that docs/models.md specifies, in numpy."""

import numpy as np


def words(seed, count, stream=0, step=0):
    """Philox 4x32-10."""
    x = np.zeros((4, -(-count // 4)), np.uint64)
    x[0], x[1], x[2] = np.arange(x.shape[1]), stream, step
    keys, low = np.array([seed % 2**32, seed % 2**64 >> 32], np.uint64), np.uint64(2**32 - 1)
    for _ in range(10):
        a, b = x[0] * np.uint64(0xD2511F53), x[2] * np.uint64(0xCD9E8D57)
        x = np.stack([b >> 32 ^ x[1] ^ keys[0], b & low, a >> 32 ^ x[3] ^ keys[1], a & low])
        keys = keys + np.array([0x9E3779B9, 0xBB67AE85], np.uint64) & low
    return x.T.ravel()


def uniform(seed, count, **counter):
    return np.float32((words(seed, count, **counter) >> 8) / 2**24)[:count]


def normal(seed, count, **counter):
    u, v = np.float64(uniform(seed, count + 3, **counter)[: count + count % 2]).reshape(-1, 2).T
    waves = np.sqrt(-2 * np.log(1 - u)) * np.exp(2j * np.pi * v)
    return np.float32(waves.view(np.float64)[:count])
