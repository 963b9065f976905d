"""Pairs of close relatives, found with a bounded number of comparisons for each sample.

Each sample is sketched by signed sums of standardised variants, with ancestry projected
out. The signs of the sketch (SimHash) select candidates, and its cosine estimates their
relationship.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from traitcast.arrays import Floats, Integers
from traitcast.data.variant_panel import StandardizedPanel
from traitcast.kernels.nearest_neighbors import (
    SIGNATURE_WORDS,
    compute_cosine_similarities,
    update_nearest_neighbors,
)

MAX_EXHAUSTIVE_SAMPLES = 2**15
_WINDOW_SIZE = 128
_ROUND_COUNT = MAX_EXHAUSTIVE_SAMPLES // (2 * _WINDOW_SIZE)
_FEATURE_COUNT = 64 * SIGNATURE_WORDS
_VARIANTS_PER_FEATURE = 4
_FEATURE_BATCH_SIZE = 32
_STEPS_PER_SD = 24
_NEIGHBOR_COUNT = 16
_MAX_CANDIDATE_DISTANCE = int(0.47 * _FEATURE_COUNT)  # a cosine of 0.09
_THRESHOLD_RANGE = 0.177, 0.4  # from the lower bound of second degree to below first degree
_FALSE_LINK_RATE = 0.01  # for each sample
_RANDOM_PAIR_COUNT = 4000
_MIN_LINKS_PER_MEMBER = 0.2  # of the smaller of two clusters that merge
_LINKAGE_PAIR_COUNT = 8
_MIN_MEAN_FRACTION = 0.8  # of the threshold for a pair, in the mean over two clusters


@dataclass(frozen=True, eq=False)
class RelativePairs:
    """Each sample's closest relatives. A relationship is about 0.5 for full siblings."""

    first: Integers
    second: Integers
    relationships: Floats


def find_families(
    panel: StandardizedPanel,
    ancestry_basis: Floats,
    ancestry_labels: Integers,
    initial_labels: Integers,
    max_size: int,
    rng: Generator,
) -> tuple[Integers, RelativePairs]:
    """Return ``initial_labels`` merged along the pairs of close relatives, and those pairs."""
    features = _sketch_samples(panel, ancestry_basis, rng)
    first, second = _find_candidates(np.packbits(features > 0, axis=1).view(np.uint64), rng)
    relationships = _compute_relationships(features, first, second)
    thresholds = _compute_thresholds(features, ancestry_labels, rng)
    is_close = relationships > np.maximum(thresholds[first], thresholds[second])
    pairs = RelativePairs(first[is_close], second[is_close], relationships[is_close])
    min_mean = _MIN_MEAN_FRACTION * float(np.median(thresholds))
    return _cluster_relatives(features, pairs, initial_labels, min_mean, max_size, rng), pairs


def _compute_thresholds(features: Integers, ancestry_labels: Integers, rng: Generator) -> Floats:
    """Return each sample's least relationship that is close and exceeds those of random pairs."""
    # Random pairs vary more within a less diverse group, so each has its own threshold.
    thresholds = np.empty(len(features))
    for label in np.unique(ancestry_labels):
        members = np.flatnonzero(ancestry_labels == label)
        random_pairs = rng.choice(members, size=(2, _RANDOM_PAIR_COUNT))
        # The lower half of the distribution is free of relatives.
        lower, median = np.quantile(_compute_relationships(features, *random_pairs), [0.159, 0.5])
        thresholds[members] = median - ndtri(_FALSE_LINK_RATE / len(features)) * (median - lower)
    return thresholds.clip(*_THRESHOLD_RANGE)


def _cluster_relatives(
    features: Integers,
    pairs: RelativePairs,
    labels: Integers,
    min_mean: float,
    max_size: int,
    rng: Generator,
) -> Integers:
    """Merge the clusters in ``labels`` by average linkage, in Boruvka rounds.

    Two clusters merge if they have enough links, a mean relationship above ``min_mean``, and
    at most ``max_size`` samples. So a connected pedigree is cut at its weakest links.
    """
    while True:
        labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)[1:]
        ends = np.sort([labels[pairs.first], labels[pairs.second]], axis=0)
        keys, edge_indices, link_counts = np.unique(
            ends[0] * len(sizes) + ends[1], return_inverse=True, return_counts=True
        )
        edges = np.column_stack(np.divmod(keys, len(sizes)))
        edge_sizes = sizes[edges]
        linkages = np.bincount(edge_indices, pairs.relationships) / edge_sizes.prod(axis=1)
        can_merge = (edges[:, 0] != edges[:, 1]) & (edge_sizes.sum(axis=1) <= max_size)
        can_merge &= link_counts >= _MIN_LINKS_PER_MEMBER * edge_sizes.min(axis=1)
        # Two single samples are linked only if they are close.
        is_checked = can_merge & (edge_sizes.max(axis=1) > 1)
        relationships = _estimate_mean_relationships(features, labels, edges[is_checked], rng)
        can_merge[is_checked] = relationships > min_mean
        if not can_merge.any():
            return labels
        edges = edges[can_merge][np.argsort(-linkages[can_merge], kind="stable")]
        strongest = np.unique(np.unique(edges, return_index=True)[1] // 2)
        labels = _merge_edges(edges[strongest], sizes, max_size)[labels]


def _estimate_mean_relationships(
    features: Integers, labels: Integers, edges: Integers, rng: Generator
) -> Floats:
    """Average over random pairs of samples from the two clusters of each edge."""
    sizes = np.bincount(labels)
    clusters = edges.T.repeat(_LINKAGE_PAIR_COUNT, axis=1)
    indices = (sizes.cumsum() - sizes)[clusters] + rng.integers(sizes[clusters])
    first, second = np.argsort(labels, kind="stable")[indices]
    relationships = _compute_relationships(features, first, second)
    return relationships.reshape(-1, _LINKAGE_PAIR_COUNT).mean(axis=1)


def _merge_edges(edges: Integers, sizes: Integers, max_size: int) -> Integers:
    """Return each cluster's root after a size-limited union of ``edges``, in their order."""
    parents = list(range(len(sizes)))
    root_sizes = sizes.tolist()

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for edge in edges.tolist():
        left, right = map(find_root, edge)
        if left != right and root_sizes[left] + root_sizes[right] <= max_size:
            parents[right] = left
            root_sizes[left] += root_sizes[right]
    return np.array([find_root(node) for node in range(len(sizes))])


def _sketch_samples(panel: StandardizedPanel, ancestry_basis: Floats, rng: Generator) -> Integers:
    """Return int8 (samples, features)."""
    draw_count = _FEATURE_COUNT * _VARIANTS_PER_FEATURE
    permutations = [
        rng.permutation(panel.n_variants) for _ in range(0, draw_count, panel.n_variants)
    ]
    batches = np.concatenate(permutations)[:draw_count].reshape(
        -1, _FEATURE_BATCH_SIZE * _VARIANTS_PER_FEATURE
    )
    basis = ancestry_basis.astype(np.float32)
    step = np.float32(_STEPS_PER_SD / np.sqrt(_VARIANTS_PER_FEATURE))
    features = np.empty((panel.n_samples, len(batches), _FEATURE_BATCH_SIZE), np.int8)
    for index, variants in enumerate(batches):
        rows = panel.decode_rows(variants).reshape(_FEATURE_BATCH_SIZE, _VARIANTS_PER_FEATURE, -1)
        signs = rng.choice(np.array([-step, step]), (_FEATURE_BATCH_SIZE, 1, _VARIANTS_PER_FEATURE))
        sums = (signs @ rows)[:, 0]
        if len(basis):
            sums -= np.dot(sums @ basis.T, basis)
        features[:, index] = np.rint(sums.clip(-127, 127)).astype(np.int8).T
    return features.reshape(panel.n_samples, -1)


def _find_candidates(signatures: Integers, rng: Generator) -> tuple[Integers, Integers]:
    """Compare all pairs, or if too many, samples that are adjacent when sorted by random bits."""
    sample_count = len(signatures)
    neighbors = np.full((sample_count, _NEIGHBOR_COUNT), -1, np.int32)
    distances = np.full(neighbors.shape, _MAX_CANDIDATE_DISTANCE, np.int32)
    if sample_count <= MAX_EXHAUSTIVE_SAMPLES:
        order = np.arange(sample_count)
        update_nearest_neighbors(signatures, order, sample_count, neighbors, distances)
    else:
        for _ in range(_ROUND_COUNT):
            key_bytes = rng.choice(8 * SIGNATURE_WORDS, 2, replace=False)
            order = np.lexsort(signatures.view(np.uint8)[:, key_bytes].T)
            update_nearest_neighbors(signatures, order, _WINDOW_SIZE, neighbors, distances)
    ends = np.sort([np.nonzero(neighbors >= 0)[0], neighbors[neighbors >= 0]], axis=0)
    keys = np.sort(ends[0] * sample_count + ends[1])  # np.unique's hash table is slower
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], sample_count)


def _compute_relationships(features: Integers, first: Integers, second: Integers) -> Floats:
    relationships = np.empty(len(first))
    compute_cosine_similarities(features, first, second, relationships)
    return relationships
