"""`GWASStudy`: one of several GWAS that are fitted together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from traitcast.arrays import Floats
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats


@dataclass(frozen=True, eq=False)
class GWASStudy:
    """A GWAS and the LD of its population.

    Attributes
    ----------
    name : str
        Unique among the studies of a fit, and the directory of this one's model.
    population : str or None
        None if the user named no populations.
    """

    name: str
    population: str | None
    stats: SummaryStats
    ld: LDReference


def label_correlations(
    names: Sequence[str], matrix: Floats | None
) -> dict[str, dict[str, float | None]] | None:
    """Return the correlations of the studies ``names`` for JSON, with None for NaN."""
    if matrix is None:
        return None
    rows = ([None if math.isnan(value) else value for value in row] for row in matrix.tolist())
    return {name: dict(zip(names, row, strict=True)) for name, row in zip(names, rows, strict=True)}
