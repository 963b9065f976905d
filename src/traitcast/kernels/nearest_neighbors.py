"""Nearest-neighbour search on binary signatures, and exact similarities of the candidates."""

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels.compiler import internal_kernel, kernel
from traitcast.kernels.hard_calls import popcount

SIGNATURE_WORDS = 16  # a constant, so that the distance is unrolled
_BATCH_SIZE = 128


@kernel
def update_nearest_neighbors(
    signatures: Integers, order: Integers, window: int, neighbors: Integers, distances: Integers
) -> None:
    """Compare each sample with the next ``window`` samples of ``order``, by Hamming distance.

    Each row of ``neighbors`` and ``distances`` is sorted by distance, and keeps the nearest.
    """
    n_samples = len(order)
    # Transposed, so that the distances to consecutive samples vectorise. An odd number of cache
    # lines in a row keeps the rows in different cache sets.
    words = np.empty((SIGNATURE_WORDS, 8 * (n_samples // 8 + 1 | 1)), np.uint64)
    limits = np.empty(n_samples, np.int64)
    for i in range(n_samples):
        limits[i] = distances[order[i], -1]
        for word in range(SIGNATURE_WORDS):
            words[word, i] = signatures[order[i], word]
    counts = np.empty(_BATCH_SIZE, np.int64)
    for i in range(n_samples):
        stop = min(i + 1 + window, n_samples)
        for start in range(i + 1, stop, _BATCH_SIZE):
            size = min(_BATCH_SIZE, stop - start)
            limit = limits[i]
            n_near = 0
            for k in range(size):
                index = np.uint64(start + k)
                distance = np.uint64(0)
                for word in range(SIGNATURE_WORDS):
                    distance += popcount(words[word, np.uint64(i)] ^ words[word, index])
                counts[k] = distance
                n_near += np.int64(distance) < max(limit, limits[index])
            k = 0
            while n_near and k < size:
                j = start + k
                count = counts[k]
                k += 1
                if count < max(limit, limits[j]):
                    n_near -= 1
                    for sample, neighbor in ((i, j), (j, i)):
                        if count < limits[sample]:
                            limits[sample] = _insert_neighbor(
                                neighbors, distances, order[sample], order[neighbor], count
                            )


@kernel
def compute_cosine_similarities(
    features: Integers, first: Integers, second: Integers, out: Floats
) -> None:
    """Compute the cosine of each pair of int8 rows of ``features``."""
    for pair in range(len(out)):
        left = features[first[pair]]
        right = features[second[pair]]
        product = left_square = right_square = np.int32(0)
        for k in range(len(left)):
            product = np.int32(product + left[k] * right[k])
            left_square = np.int32(left_square + left[k] * left[k])
            right_square = np.int32(right_square + right[k] * right[k])
        out[pair] = product / max(np.sqrt(float(left_square) * right_square), 1.0)


@internal_kernel
def _insert_neighbor(
    neighbors: Integers, distances: Integers, sample: int, neighbor: int, distance: int
) -> int:
    """Insert ``neighbor`` unless it is listed, and return the largest distance in the row."""
    index = neighbors.shape[1] - 1
    for k in range(index + 1):
        if neighbors[sample, k] == neighbor:
            return distances[sample, -1]
    while index and distances[sample, index - 1] > distance:
        neighbors[sample, index] = neighbors[sample, index - 1]
        distances[sample, index] = distances[sample, index - 1]
        index -= 1
    neighbors[sample, index] = neighbor
    distances[sample, index] = distance
    return distances[sample, -1]
