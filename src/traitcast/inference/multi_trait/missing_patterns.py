"""Solve by the block of a covariance matrix that belongs to each sample's observed traits."""

import numpy as np

from traitcast.arrays import Floats, Mask

_CHUNK_ELEMENTS = 2**18


class ObservedPrecisions:
    """The inverse of each distinct observed block of ``covariance``, padded with zeros."""

    def __init__(self, covariance: Floats, is_observed: Mask) -> None:
        """``is_observed`` is (n_traits, n_samples)."""
        patterns, self._pattern_indices = np.unique(is_observed.T, axis=0, return_inverse=True)
        self._chunk_size = max(_CHUNK_ELEMENTS // covariance.size, 1)
        self._precisions = np.empty((len(patterns), *covariance.shape), np.float32)
        for start in range(0, len(patterns), self._chunk_size):
            chunk = slice(start, start + self._chunk_size)
            is_used = patterns[chunk, :, None] & patterns[chunk, None]
            padded = np.where(is_used, covariance, np.eye(len(covariance)))
            self._precisions[chunk] = np.linalg.inv(padded) * is_used

    def multiply_cells(self, cells: Floats) -> Floats:
        """Multiply each sample's column of ``cells``, (n_vectors, n_traits, n_samples)."""
        by_sample = np.array(cells.T, np.float32, order="C")
        for start in range(0, len(by_sample), self._chunk_size):
            chunk = slice(start, start + self._chunk_size)
            by_sample[chunk] = self._precisions[self._pattern_indices[chunk]] @ by_sample[chunk]
        return by_sample.T
