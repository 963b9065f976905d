"""The options that select a mixed model of records. Its modules are imported only if used."""

from pathlib import Path
from typing import TypedDict

import polars as pl

from traitcast.data.sample_table import SampleTable
from traitcast.data.training_data import TrainingData
from traitcast.workflows.sample_selection import Names

# In smaller families a marker that tags one has too few carriers to get a large false effect.
_MIN_LARGE_FAMILY_SIZE = 50
_MIN_LARGE_FAMILY_COUNT = 10
_MIN_FRACTION_IN_LARGE_FAMILIES = 0.5


class RecordOptions(TypedDict):
    fixed: Names | None
    random: Names | None
    pedigree: str | Path | None


def needs_mixed_model(table: SampleTable, options: RecordOptions) -> bool:
    return any(options.values()) or bool(table.ids.is_duplicated().any())


def needs_family_effect(traits: list[TrainingData]) -> bool:
    """Return whether all ``traits`` are quantitative, and mostly of large families by FID."""
    return all(
        not data.trait.family.has_latent_trait and _has_large_families(data) for data in traits
    )


def _has_large_families(data: TrainingData) -> bool:
    sizes = data.genotypes.samples.filter(pl.col("FID") != "0").group_by("FID").len()["len"]
    sizes = sizes.filter(sizes >= _MIN_LARGE_FAMILY_SIZE)
    fraction = int(sizes.sum()) / len(data)
    return len(sizes) >= _MIN_LARGE_FAMILY_COUNT and fraction >= _MIN_FRACTION_IN_LARGE_FAMILIES
