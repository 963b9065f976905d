"""LD reference construction, with block breakpoints that minimise the LD lost."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotype_stores import GenotypeStore
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import MAX_BLOCK_SIZE, LDReference, batch_short_ranges
from traitcast.data.splits import select_evenly_spaced
from traitcast.data.variant_keys import argsort_by_locus, normalize_chromosome
from traitcast.errors import InputError

BLOCK_SIZE = 3000

# Pairs up to _MAX_LAG variants apart count towards a breakpoint's cost.
_MAX_LAG = 384
_TILE_SIZE = 128
_BREAKPOINT_SAMPLE_COUNT = 1000
_SAMPLE_BATCH_SIZE = 4096
_CANDIDATE_SPACING = 16
# Size penalty in r2 per matrix entry: halving a block of 1,000 may lose a total r2 of 10.
_PENALTY_PER_ENTRY = 2e-5


def measure_ld(
    genotypes: Genotypes,
    *,
    covariates: Floats | None = None,
    boundaries: Mapping[str, Integers] | None = None,
    max_block: int = BLOCK_SIZE,
    among: Mask | None = None,
) -> LDReference:
    """Compute the LD reference of the polymorphic variants, mean-imputing missing calls.

    Parameters
    ----------
    covariates : ndarray of shape (n_samples, n_covariates)
        To take out of the genotypes first, such as the principal components that a GWAS used.
    boundaries
        For each chromosome by its plain name, the positions at which blocks start. Other
        chromosomes, and blocks of more than ``max_block`` variants, are cut by their LD.
    among : ndarray of shape (n_variants,)
        Which variants to use; all by default.
    """
    if not 2 <= max_block <= MAX_BLOCK_SIZE:
        raise InputError(f"`max_block` must be from 2 to {MAX_BLOCK_SIZE:,}, not {max_block:,}.")
    columns = select_reference_variants(genotypes)
    moments = genotypes.moments
    if among is not None:
        columns = columns[among[columns]]
    if not len(columns):
        raise InputError(f"No variant varies among the {len(genotypes):,} samples, so none has LD.")
    means = moments.mean[columns]
    variants = genotypes.variants[columns]
    panel = _AdjustedPanel(genotypes, columns, means, covariates)
    subsample_indices = select_evenly_spaced(len(genotypes), _BREAKPOINT_SAMPLE_COUNT)
    subsample_panel = _AdjustedPanel(
        genotypes[subsample_indices],
        columns,
        means,
        None if covariates is None else covariates[subsample_indices],
    )

    segments = _split_into_segments(variants, boundaries or {})
    segment_edges = np.array([0, *(stop for _, stop, _ in segments)])

    def split_batch(batch: range) -> tuple[Integers, float, float]:
        batch_panel = subsample_panel.preload_batch(segment_edges, batch)
        results = [_split_segment(batch_panel, segments[index], max_block) for index in batch]
        ends, lost_r2_values, total_r2_values = zip(*results, strict=True)
        return np.concatenate(ends), sum(lost_r2_values), sum(total_r2_values)

    edges = [0]
    lost_r2 = 0.0
    total_r2 = 0.0
    with genotypes.context.track_progress("Finding LD blocks", len(columns)) as advance:
        for ends, batch_lost_r2, batch_total_r2 in genotypes.context.map_distributed(
            lambda batch, _: split_batch(batch), batch_short_ranges(segment_edges), "cuts"
        ):
            advance(ends[-1] - edges[-1])
            edges.extend(ends)
            lost_r2 += batch_lost_r2
            total_r2 += batch_total_r2
    return LDReference(
        variants,
        means,
        np.sqrt(moments.variance[columns]),
        np.array(edges),
        _BlockReader(panel, np.array(edges)),
        n_samples=len(genotypes),
        details={"ld_lost_at_cuts": float(min(lost_r2 / (total_r2 + len(columns)), 1))},
    )


def select_reference_variants(genotypes: Genotypes) -> Integers:
    """Return polymorphic variants' indices, by chromosome (in file order) and position."""
    columns = np.flatnonzero(genotypes.moments.is_polymorphic)
    return columns[argsort_by_locus(genotypes.variants[columns])]


class _AdjustedPanel:
    """Genotypes as centred float32 rows, with the covariates projected out."""

    def __init__(
        self, genotypes: Genotypes, columns: Integers, means: Floats, covariates: Floats | None
    ) -> None:
        self.genotypes = genotypes
        self.columns = columns
        self.means = means
        fixed = [np.ones(len(genotypes)), *([] if covariates is None else [covariates])]
        self.basis = np.linalg.qr(np.column_stack(fixed))[0].astype(np.float32)
        self._preloaded: tuple[int, GenotypeStore] | None = None

    def preload_batch(self, edges: Integers, batch: range) -> "_AdjustedPanel":
        """Return a panel for the ranges in ``batch``, which are read at once if several."""
        if len(batch) == 1:
            return self
        panel = copy(self)
        start = edges[batch.start]
        panel._preloaded = start, self._read_store(start, edges[batch.stop])
        return panel

    def _read_store(self, start: int, stop: int) -> GenotypeStore:
        if self._preloaded is None:
            return self.genotypes[:, self.columns[start:stop]].store()
        offset, store = self._preloaded
        return type(store)(store.rows[start - offset : stop - offset], store.n_samples)

    def read_standardized(self, start: int, stop: int) -> Floats:
        rows = self._read_store(start, stop).decode_rows(self.means[start:stop])
        squares = np.vecdot(rows, rows)
        rows -= np.dot(rows @ self.basis, self.basis.T)
        rows *= _compute_inverse_norms(np.vecdot(rows, rows), squares)[:, None]
        return rows

    def compute_correlations(self, start: int, stop: int) -> Floats:
        store = self._read_store(start, stop)
        n = len(self.basis)
        matrix = np.zeros((stop - start, stop - start), np.float32)
        loadings = np.zeros((stop - start, self.basis.shape[1]), np.float32)
        for first in range(0, n, _SAMPLE_BATCH_SIZE):
            samples = np.arange(first, min(first + _SAMPLE_BATCH_SIZE, n))
            batch = store if len(samples) == n else store.take_samples(samples)
            rows = batch.decode_rows(self.means[start:stop])
            matrix += rows @ rows.T
            loadings += rows @ self.basis[samples]
        squares = matrix.diagonal().copy()
        if loadings.shape[1] > 1:
            matrix -= loadings @ loadings.T
        factors = _compute_inverse_norms(matrix.diagonal(), squares)
        matrix *= factors[:, None] * factors
        np.fill_diagonal(matrix, 1)
        return matrix


@dataclass(frozen=True)
class _BlockReader:
    """Computes the correlations of the blocks between ``edges`` on demand."""

    panel: _AdjustedPanel
    edges: Integers

    def __call__(self, block: int) -> Floats:
        return self.panel.compute_correlations(*self.edges[block : block + 2])

    def iter_blocks(self, blocks: range) -> Iterator[Floats]:
        """Cut short blocks from one matrix, which costs less than a product for each."""
        edges = self.edges[blocks.start : blocks.stop + 1]
        matrix = self.panel.compute_correlations(edges[0], edges[-1])
        for start, stop in pairwise((edges - edges[0]).tolist()):
            yield np.ascontiguousarray(matrix[start:stop, start:stop])


def _compute_inverse_norms(adjusted_squares: Floats, total_squares: Floats) -> Floats:
    """Return 1 / sqrt(``adjusted_squares``), or 0 for a variant collinear with covariates."""
    return 1 / np.sqrt(np.where(adjusted_squares > 1e-4 * total_squares, adjusted_squares, np.inf))


def _split_into_segments(
    variants: pl.DataFrame, boundaries: Mapping[str, Integers]
) -> list[tuple[int, int, bool]]:
    """Return the (start, stop, is_predefined) variant ranges that no block may cross."""
    segments = []
    start = 0
    for length, name in variants["chromosome"].rle().struct.unnest().iter_rows():
        breakpoints = boundaries.get(normalize_chromosome(name or "")) if boundaries else None
        edges = {0, length}
        if breakpoints is not None:
            positions = variants["position"].slice(start, length).drop_nulls().to_numpy()
            edges |= {*positions.searchsorted(breakpoints).tolist(), len(positions)}
        segments += [
            (start + first, start + last, breakpoints is not None)
            for first, last in pairwise(sorted(edges))
        ]
        start += length
    if boundaries and not any(is_predefined for *_, is_predefined in segments):
        raise InputError("The block boundaries name no chromosome that the genotypes have.")
    return segments


def _split_segment(
    panel: _AdjustedPanel, segment: tuple[int, int, bool], max_block: int
) -> tuple[Integers, float, float]:
    """Return the ends of a segment's blocks, the r2 lost between them, and the total r2."""
    start, stop, is_predefined = segment
    if stop - start <= (max_block if is_predefined else min(_CANDIDATE_SPACING, max_block)):
        return np.array([stop]), 0.0, 0.0
    costs, total_r2 = _compute_breakpoint_costs(panel, start, stop)
    ends = _find_optimal_breakpoints(costs, max_block)
    return start + ends, costs[ends].sum(), total_r2


def _compute_breakpoint_costs(panel: _AdjustedPanel, start: int, stop: int) -> tuple[Floats, float]:
    """Sum r2 over the pairs that each breakpoint would separate, and over all pairs."""
    min_r2 = min(max(0.05, 20 / len(panel.basis)), 0.5)  # smaller r2 is mostly sampling noise
    changes = np.zeros(stop - start + 1)
    total = 0.0
    upper_mask = np.tri(_TILE_SIZE, k=-1, dtype=np.float32).T
    for offset in range(0, stop - start, 16 * _TILE_SIZE):
        rows = panel.read_standardized(
            start + offset, min(start + offset + 16 * _TILE_SIZE + _MAX_LAG, stop)
        )
        for first in range(0, min(len(rows), 16 * _TILE_SIZE), _TILE_SIZE):
            r2 = np.square(
                rows[first : first + _TILE_SIZE] @ rows[first : first + _TILE_SIZE + _MAX_LAG].T
            )
            height, width = r2.shape
            r2 *= r2 > min_r2
            r2[:, :height] *= upper_mask[:height, :height]
            row_sums = r2.sum(axis=1)
            position = offset + first + 1
            changes[position : position + height] += row_sums
            changes[position : position + width] -= r2.sum(axis=0)
            total += row_sums.sum()
    costs = changes.cumsum().clip(0)
    costs[-1] = 0
    return costs, total


def _find_optimal_breakpoints(costs: Floats, max_block: int) -> Integers:
    """Find block ends minimising lost r2 plus a size penalty, by dynamic programming."""
    n = len(costs) - 1
    step = min(_CANDIDATE_SPACING, max_block // 2)
    candidate_windows = np.pad(costs[1:n], (0, -(n - 1) % step), constant_values=np.inf).reshape(
        -1, step
    )
    candidates = np.r_[
        0, 1 + step * np.arange(len(candidate_windows)) + candidate_windows.argmin(axis=1), n
    ]
    min_costs = np.zeros(len(candidates))
    previous = np.zeros(len(candidates), int)
    for k, first in enumerate(candidates.searchsorted(candidates[1:] - max_block), 1):
        totals = (
            min_costs[first:k] + _PENALTY_PER_ENTRY * (candidates[k] - candidates[first:k]) ** 2
        )
        choice = totals.argmin()
        min_costs[k] = totals[choice] + costs[candidates[k]]
        previous[k] = first + choice
    path = [len(candidates) - 1]
    while previous[path[-1]]:
        path.append(previous[path[-1]])
    return candidates[path[::-1]]
