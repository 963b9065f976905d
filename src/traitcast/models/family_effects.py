"""The random effects of tested families, which a model keeps by FID and adds in prediction."""

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.fit_summary import FamilyEffects
from traitcast.data.genotypes import Genotypes
from traitcast.models.family_profiles import HAS_NO_FAMILY_ID, build_family_profiles

MIN_FAMILY_SIZE = 5  # recorded members; the effect of a smaller family would disclose records


def summarize_family_effects(
    genotypes: Genotypes,
    is_in_model: Mask,
    variance: float,
    levels: Integers,
    effects: Floats,
    error_offsets: Floats,
) -> FamilyEffects:
    """Collect the recorded samples' values by FID, where an FID lies within one family.

    Samples with no FID are collected under a generated name, which only a profile can assign.
    """
    samples = genotypes.samples.with_columns(level=levels, effect=effects, offset=error_offsets)
    has_fid = ~(pl.col("FID").is_in(samples["IID"].implode()) | HAS_NO_FAMILY_ID)
    generated_name = pl.format("unnamed family {}", pl.col("level"))
    samples = samples.with_columns(
        FID=pl.when(has_fid).then("FID").otherwise(generated_name), has_fid=has_fid
    )
    families = (
        samples.group_by("FID", "has_fid", maintain_order=True)
        .agg(pl.col("effect", "offset").mean(), pl.col("level").n_unique(), pl.len())
        .filter(pl.col("len") >= MIN_FAMILY_SIZE, pl.col("level") == 1)
    )
    panel_ids, profiles = build_family_profiles(
        genotypes, is_in_model, samples["FID"], families["FID"].to_list()
    )
    families = families.filter(pl.col("has_fid") | pl.col("FID").is_in(list(profiles)))
    return FamilyEffects(
        variance,
        dict(families.select("FID", "effect").iter_rows()),
        dict(families.select("FID", "offset").iter_rows()),
        panel_ids,
        profiles,
    )


def look_up_families(values: dict[str, float], samples: pl.DataFrame, default: float) -> Floats:
    """Return the value of each sample's FID. An FID that repeats the IID names no family."""
    pairs = samples.select("FID", "IID").iter_rows()
    return np.array([default if fid == iid else values.get(fid, default) for fid, iid in pairs])
