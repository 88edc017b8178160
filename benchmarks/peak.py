"""Prints the most FLOP/s that NumPy or TensorFlow reaches on large float32 matrix products."""

import functools
import timeit

import numpy as np

from pegasus.backend import tf


def main() -> None:
    rates = []
    for size in (1024, 2048):
        array = np.random.default_rng(0).standard_normal((size, size), np.float32)
        tensor = tf.constant(array)
        for product in (
            functools.partial(tf.matmul, tensor, tensor),
            functools.partial(tf.einsum, "ij,jk->ik", tensor, tensor),
            functools.partial(np.matmul, array, array),
        ):
            rates.append(2 * size**3 / min(timeit.repeat(product, number=1, repeat=8)))
    print(max(rates))


if __name__ == "__main__":
    main()
