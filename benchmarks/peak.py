"""Prints the most FLOP/s that NumPy or TensorFlow reaches on large matrix products."""

import argparse
import functools
import timeit

import numpy as np

from pegasus.backend import tf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    dtype, rates = parser.parse_args().dtype, []
    for size in (1024, 2048):
        array = np.random.default_rng(0).standard_normal((size, size), np.float32)
        tensor = tf.cast(array, dtype)
        for product in (
            functools.partial(tf.matmul, tensor, tensor),
            functools.partial(tf.einsum, "ij,jk->ik", tensor, tensor),
            *[functools.partial(np.matmul, array, array)] * (dtype == "float32"),
        ):
            rates.append(2 * size**3 / min(timeit.repeat(product, number=1, repeat=8)))
    print(max(rates))


if __name__ == "__main__":
    main()
