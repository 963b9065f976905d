"""`VariantUnion`: one index for the variants of several tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.variant_matching import match_variants
from traitcast.data.variants import VARIANT_SCHEMA


@dataclass(frozen=True, eq=False)
class VariantUnion:
    """Each variant of any table once, with the effect allele of the first table that has it.

    Attributes
    ----------
    indices : list of ndarray
        For each table, the index in the union of each row.
    signs : list of ndarray
        For each table, the factor, 1 or -1, that converts an effect to the union's effect allele.
    """

    indices: list[Integers]
    signs: list[Floats]
    n_variants: int

    @classmethod
    def from_tables(cls, tables: Sequence[pl.DataFrame]) -> "VariantUnion":
        union, *others = (table.select(VARIANT_SCHEMA.names()) for table in tables)
        indices: list[Integers] = [np.arange(len(union))]
        signs = [np.ones(len(union))]
        for table in others:
            matching = match_variants(table, union)
            is_new = np.ones(len(table), bool)
            is_new[matching.query_indices] = False
            indices.append(len(union) - 1 + is_new.cumsum())
            indices[-1][matching.query_indices] = matching.target_indices
            signs.append(np.ones(len(table)))
            signs[-1][matching.query_indices] = matching.signs
            union = pl.concat([union, table.filter(is_new)])
        return cls(indices, signs, len(union))

    def convert_values(self, values: Floats, source: int, target: int) -> Floats:
        """Map effects or z scores, on the last axis, between two tables. Absent ones are 0."""
        in_union = np.zeros((*values.shape[:-1], self.n_variants), values.dtype)
        in_union[..., self.indices[source]] = values * self.signs[source]
        return in_union[..., self.indices[target]] * self.signs[target]

    def find_common_rows(self, table: int, others: Iterable[int]) -> Mask:
        """Return the mask of the rows of ``table`` whose variants are in all of ``others``."""
        is_common = np.ones(len(self.indices[table]), bool)
        for other in others:
            is_common &= np.isin(self.indices[table], self.indices[other], kind="table")
        return is_common
