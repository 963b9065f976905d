"""A pedigree, and the factors of its relationship matrix.

That matrix is A = T D T', where T = (I - P)^-1 is the gene flow, P holds 1/2 for each parent, and
D holds the Mendelian sampling variances.
"""

import numpy as np
import polars as pl
from scipy import sparse

from traitcast.arrays import Integers
from traitcast.data.gene_flow import GeneFlow
from traitcast.data.inbreeding import compute_inbreeding
from traitcast.errors import InputError, format_examples

_MIN_MENDELIAN_VARIANCE = 1e-8  # repeated selfing takes it to 0, and A to singularity


class Pedigree:
    """Individuals in any order. ``parents`` has two indices for each, with -1 for unknown."""

    def __init__(self, ids: pl.Series, parents: Integers | None = None) -> None:
        self.ids = ids
        self.parents = np.full((len(ids), 2), -1) if parents is None else parents
        self.generations = self._sort_topologically()
        children, columns = np.nonzero(self.parents >= 0)
        self.has_links = bool(len(children))
        self.parent_matrix = sparse.csr_array(
            (np.full(len(children), 0.5), (children, self.parents[children, columns])),
            shape=(len(ids), len(ids)),
        )
        order = np.concatenate(self.generations)
        self.gene_flow = GeneFlow(np.column_stack([order, self.parents[order]]))
        self.inbreeding = np.zeros(len(ids))
        variances = np.ones(len(ids))
        if self.has_links:
            by_sire = [each[np.argsort(self.parents[each, 0])] for each in self.generations]
            self.inbreeding, variances = compute_inbreeding(self.parents, np.concatenate(by_sire))
        self.mendelian_sds = np.sqrt(variances.clip(_MIN_MENDELIAN_VARIANCE))

    @classmethod
    def from_table(cls, leading_ids: pl.Series, table: pl.DataFrame) -> "Pedigree":
        """Index the distinct ``leading_ids`` first, and then the other IDs of ``table``.

        Its columns are the individual and its parents. Anyone without a row is a founder.
        """
        columns = table.get_columns()
        ids = pl.concat([leading_ids, *columns]).drop_nulls().unique(maintain_order=True)
        children, *parent_columns = (
            column.replace_strict(ids, np.arange(len(ids)), default=-1).to_numpy()
            for column in columns
        )
        parents = np.full((len(ids), 2), -1)
        parents[children] = np.column_stack(parent_columns)
        return cls(ids, parents)

    def __len__(self) -> int:
        return len(self.ids)

    def find_ancestors(self, individuals: Integers) -> Integers:
        """Return ``individuals`` and all their ancestors, in ascending order."""
        is_ancestor = np.zeros(len(self) + 1, bool)
        is_ancestor[individuals] = True
        for generation in self.generations[::-1]:
            is_ancestor[self.parents[generation[is_ancestor[generation]]]] = True
        return np.flatnonzero(is_ancestor[:-1])

    def _sort_topologically(self) -> list[Integers]:
        """Group individuals into generations whose parents are all in earlier ones."""
        is_sorted = np.append(np.zeros(len(self), bool), True)
        remaining = np.arange(len(self))
        generations: list[Integers] = []
        while len(remaining):
            is_ready = is_sorted[self.parents[remaining]].all(axis=1)
            if not is_ready.any():
                raise self._make_loop_error(remaining)
            generations.append(remaining[is_ready])
            is_sorted[generations[-1]] = True
            remaining = remaining[~is_ready]
        return generations

    def _make_loop_error(self, unsorted: Integers) -> InputError:
        candidates = set(unsorted.tolist())
        path: dict[int, int] = {}
        individual = int(unsorted[0])
        while individual not in path:
            path[individual] = len(path)
            individual = next(p for p in self.parents[individual].tolist() if p in candidates)
        name, *others = self.ids.gather(list(path)[path[individual] :])
        if not others:
            return InputError(f"In the pedigree, {name!r} is its own parent. Correct its row.")
        return InputError(
            f"The pedigree has a loop: {name!r} is its own ancestor, through "
            f"{format_examples(others, 20)}. Correct one of their rows."
        )
