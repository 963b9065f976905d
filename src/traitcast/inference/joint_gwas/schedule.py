"""The order in which a joint sweep visits the variants of several LD references."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.variant_union import VariantUnion

_STEPS_PER_PARTITION = 2000


@dataclass(frozen=True, eq=False)
class SweepSchedule:
    """Steps that each update one variant, and visit each block of each reference in row order.

    Attributes
    ----------
    rows : ndarray of shape (n_steps, n_references)
        The variant's index in the concatenation of the references, or -1 where it is absent.
    signs : ndarray
        For each such index, the factor that converts its effect to the step's effect allele.
    partitions : list of slice
        Ranges of steps that share no block, so that threads may sweep them at once.
    n_unpaired : int
        The matched rows that get steps of their own, since the references order them differently.
    """

    rows: Integers
    signs: Floats
    partitions: list[slice]
    n_unpaired: int

    @classmethod
    def from_union(
        cls, union: VariantUnion, all_edges: Sequence[Integers], all_positions: Sequence[Integers]
    ) -> "SweepSchedule":
        """Merge references, given their variants' ``union``, block edges and positions."""
        union_steps = np.full(union.n_variants, -1)
        rows = np.empty((0, len(all_edges)), np.int32)
        step_positions = np.empty(0, np.int64)
        offset = n_unpaired = 0
        for column, (indices, edges) in enumerate(zip(union.indices, all_edges, strict=True)):
            matched_steps = union_steps[indices]
            order, blocks = _order_rows(matched_steps, edges)
            steps = matched_steps[order]
            is_paired = _find_increasing_subsequence(steps)
            n_unpaired += int(np.sum((steps >= 0) & ~is_paired))
            positions = all_positions[column][order]
            insertions = _find_insertions(steps, is_paired, blocks, positions, step_positions)
            step_positions = np.insert(step_positions, insertions, positions[~is_paired])
            moved_steps = np.arange(len(rows))
            moved_steps += insertions.searchsorted(moved_steps, side="right")
            steps[is_paired] = moved_steps[steps[is_paired]]
            steps[~is_paired] = insertions + np.arange(len(insertions))
            rows = np.insert(rows, insertions, -1, axis=0)
            rows[steps, column] = offset + order
            is_known = union_steps >= 0
            union_steps[is_known] = moved_steps[union_steps[is_known]]
            is_new = matched_steps[order] < 0
            union_steps[indices[order[is_new]]] = steps[is_new]
            offset += len(indices)
        signs = np.concatenate(union.signs, dtype=np.float32)
        return cls(rows, signs, _find_partitions(rows, all_edges), n_unpaired)


def _order_rows(steps: Integers, edges: Integers) -> tuple[Integers, Integers]:
    """Sort the blocks by their median matched step. Return the rows, and the block of each."""
    keys = [0.0]
    for start, stop in pairwise(edges.tolist()):
        matched = steps[start:stop][steps[start:stop] >= 0]
        keys.append(float(np.median(matched)) if len(matched) else keys[-1])
    blocks = np.arange(len(edges) - 1).repeat(np.diff(edges))
    order = np.argsort(np.array(keys[1:])[blocks], kind="stable")
    return order, blocks[order]


def _find_increasing_subsequence(steps: Integers) -> Mask:
    """Return the mask of a longest increasing subsequence of the non-negative ``steps``."""
    indices = np.flatnonzero(steps >= 0)
    if (np.diff(steps[indices]) > 0).all():
        return steps >= 0
    smallest_ends: list[int] = []
    lengths = []
    for step in steps[indices].tolist():
        length = bisect_left(smallest_ends, step)
        smallest_ends[length : length + 1] = [step]
        lengths.append(length)
    is_selected = np.zeros(len(steps), bool)
    next_length = len(smallest_ends) - 1
    for index, length in zip(indices[::-1].tolist(), lengths[::-1], strict=True):
        if length == next_length:
            is_selected[index] = True
            next_length -= 1
    return is_selected


def _find_insertions(
    steps: Integers,
    is_paired: Mask,
    blocks: Integers,
    positions: Integers,
    step_positions: Integers,
) -> Integers:
    """Return the step before which each unpaired row goes.

    It lies between the row's paired neighbours. Positions decide where, so that a later reference
    finds the steps in its own order.
    """
    n_preceding = is_paired.cumsum()[~is_paired]
    bounds = np.concatenate([[-1], steps[is_paired], [len(step_positions)]])
    previous_steps = bounds[n_preceding]
    next_steps = bounds[n_preceding + 1]
    # Steps are sorted by position within a run, which is usually a chromosome.
    runs = (np.diff(step_positions, prepend=0, append=-1) < 0).cumsum() << 40
    follows_pair = np.append(-1, blocks[is_paired])[n_preceding] == blocks[~is_paired]
    keys = runs[np.where(follows_pair, previous_steps, next_steps)] + positions[~is_paired]
    insertions = (runs[:-1] + step_positions).searchsorted(keys)
    return np.maximum.accumulate(insertions.clip(previous_steps + 1, next_steps))


def _find_partitions(rows: Integers, all_edges: Sequence[Integers]) -> list[slice]:
    open_block_changes = np.zeros(len(rows), np.int64)
    offset = 0
    for column, edges in zip(rows.T, all_edges, strict=True):
        open_block_changes += np.isin(column, offset + edges[:-1], kind="table")
        open_block_changes -= np.isin(column, offset + edges[1:] - 1, kind="table")
        offset += int(edges[-1])
    stops = 1 + np.flatnonzero(open_block_changes.cumsum() == 0)
    is_kept = np.diff(stops // _STEPS_PER_PARTITION, prepend=0) > 0
    is_kept[-1] = True
    return [slice(*bounds) for bounds in pairwise([0, *stops[is_kept].tolist()])]
