"""The records of one trait, any number for each individual, and their sparse design."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from traitcast.arrays import Floats, Integers


@dataclass(frozen=True, eq=False)
class Records:
    """The first axis of every array is the record.

    Attributes
    ----------
    individuals
        Each record's index in the pedigree.
    fixed_design
        It spans the intercept, and need not have full rank.
    random_levels
        For each random term by name, each record's level.
    """

    response: Floats
    weights: Floats
    individuals: Integers
    fixed_design: sparse.csr_array
    random_levels: dict[str, Integers]

    def __len__(self) -> int:
        return len(self.response)


def build_incidence_matrix(levels: Integers, level_count: int | None = None) -> sparse.csr_array:
    """Return a row for each of ``levels``, with a 1 in that column."""
    shape = len(levels), level_count or int(levels.max()) + 1
    return sparse.csr_array((np.ones(len(levels)), levels, np.arange(len(levels) + 1)), shape)
