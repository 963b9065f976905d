"""Products with the gene-flow matrix T = (I - P)^-1 of a pedigree, where P is 1/2 for a parent."""

from typing import Self

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels.compiler import kernel


class GeneFlow:
    """``links`` has rows of individual, first parent and second parent, with parents first.

    An unknown parent is -1. Products overwrite ``values``, whose last axis is the individual.
    """

    def __init__(self, links: Integers) -> None:
        self._links = np.ascontiguousarray(links[links[:, 1:].max(axis=1) >= 0], np.int32)

    def select_individuals(self, individuals: Integers) -> Self:
        """Restrict it to the ascending ``individuals``, which include all their ancestors."""
        links = self._links[np.isin(self._links[:, 0], individuals)]
        return type(self)(np.where(links < 0, -1, individuals.searchsorted(links)))

    def propagate_to_descendants(self, values: Floats) -> Floats:
        """Multiply each row of ``values`` by T."""
        _add_parent_means(self._links, values)
        return values

    def propagate_to_ancestors(self, values: Floats) -> Floats:
        """Multiply each row of ``values`` by T'."""
        _add_to_parents(self._links, values)
        return values


@kernel
def _add_parent_means(links: Integers, values: Floats) -> None:
    for row in range(len(values)):
        for index in range(len(links)):
            for side in range(1, 3):
                if links[index, side] >= 0:
                    values[row, links[index, 0]] += values[row, links[index, side]] / 2


@kernel
def _add_to_parents(links: Integers, values: Floats) -> None:
    for row in range(len(values)):
        for index in range(len(links) - 1, -1, -1):
            for side in range(1, 3):
                if links[index, side] >= 0:
                    values[row, links[index, side]] += values[row, links[index, 0]] / 2
