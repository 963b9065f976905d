"""Recognise the members of tested families from their genotypes, where no FID names a family.

A nearest-centroid classifier with a rejection threshold. Its features are the dosage and the
missingness of each variant, since a family's monomorphic markers are often left uncalled.
"""

from collections.abc import Collection

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.fit_summary import FamilyProfile
from traitcast.data.genotypes import Genotypes
from traitcast.data.splits import select_evenly_spaced

HAS_NO_FAMILY_ID = pl.col("FID").fill_null("").is_in(["", "0"]) | (pl.col("FID") == pl.col("IID"))

_PANEL_SIZE = 400
_MIN_PANEL_FRACTION = 0.9  # the thresholds do not apply to a much smaller panel
_MIN_MEMBER_COUNT = 20  # the centroid of fewer is imprecise, and close to their genotypes
_MAX_STANDARDIZED_DISTANCE = 3.5
_LEVELS_PER_UNIT = 4  # a feature from 0 to 2 is stored as one digit
_SAMPLES_PER_BATCH = 8192


def build_family_profiles(
    genotypes: Genotypes, candidates: Mask, labels: pl.Series, families: Collection[str]
) -> tuple[list[str], dict[str, FamilyProfile]]:
    """Return the IDs of a panel of the ``candidates`` variants, and the large families' profiles.

    ``labels`` has each sample's family.
    """
    ids = genotypes.variants["variant_id"]
    usable = np.flatnonzero(candidates & (ids.is_unique() & ids.is_not_null()).to_numpy())
    panel = usable[:: max(len(usable) // _PANEL_SIZE, 1)][:_PANEL_SIZE]
    if len(panel) < _PANEL_SIZE // 4:
        return [], {}
    panel_genotypes = genotypes[:, panel].load()
    profiles = {}
    for family in families:
        rows = (labels == family).arg_true().to_numpy().astype(np.int64)
        if len(rows) >= _MIN_MEMBER_COUNT:
            rows = rows[select_evenly_spaced(len(rows), _SAMPLES_PER_BATCH)]
            members = _compute_features(np.asarray(panel_genotypes[rows], np.float32))
            digits = np.rint(members.mean(axis=0) * _LEVELS_PER_UNIT).clip(0, 9).astype(int)
            distances = np.square(members - digits / _LEVELS_PER_UNIT).mean(axis=1)
            quartiles = np.quantile(distances, [0.25, 0.5, 0.75])
            robust_sd = (quartiles[2] - quartiles[0]) / 1.349
            max_distance = float(quartiles[1] + _MAX_STANDARDIZED_DISTANCE * robust_sd)
            profiles[family] = FamilyProfile("".join(map(str, digits)), max_distance)
    return ids.gather(panel).to_list(), profiles


def infer_family_ids(
    genotypes: Genotypes,
    variant_ids: pl.Series,
    swapped: Mask,
    panel_ids: list[str],
    profiles: dict[str, FamilyProfile],
) -> pl.DataFrame:
    """Return ``genotypes.samples``, with each uninformative FID replaced by a matching family's.

    ``variant_ids`` are the model's IDs of the columns, which count the other allele where
    ``swapped``.
    """
    samples = genotypes.samples
    rows = np.flatnonzero(samples.select(HAS_NO_FAMILY_ID).to_series().to_numpy())
    columns: Integers = np.flatnonzero(variant_ids.is_in(panel_ids).fill_null(False).to_numpy())
    if not (len(rows) and profiles) or len(columns) < _MIN_PANEL_FRACTION * len(panel_ids):
        return samples
    index_by_id = {variant_id: index for index, variant_id in enumerate(panel_ids)}
    panel_indices = np.array([index_by_id[name] for name in variant_ids.gather(columns)])
    digits = np.array([list(profile.centroid) for profile in profiles.values()], np.float32)
    centroids = digits[:, np.append(panel_indices, panel_indices + len(panel_ids))]
    centroids /= _LEVELS_PER_UNIT
    max_distances = np.array([profile.max_distance for profile in profiles.values()])
    names = np.array(list(profiles), object)
    fids = samples["FID"].to_numpy().copy()
    panel = genotypes[:, columns].load()
    for batch in np.split(rows, range(_SAMPLES_PER_BATCH, len(rows), _SAMPLES_PER_BATCH)):
        dosages = np.asarray(panel[batch], np.float32)
        features = _compute_features(np.where(swapped[columns], 2 - dosages, dosages))
        distances = np.square(centroids).sum(axis=1) - 2 * features @ centroids.T
        distances += np.square(features).sum(axis=1, keepdims=True)
        nearest = distances.argmin(axis=1)
        is_member = distances.min(axis=1) / features.shape[1] <= max_distances[nearest]
        fids[batch[is_member]] = names[nearest[is_member]]
    return samples.with_columns(FID=pl.Series(fids.tolist(), dtype=pl.String))


def _compute_features(dosages: Floats) -> Floats:
    """Return the dosages with missing calls as 1, then 2 for each missing call and 0 otherwise."""
    is_missing = np.isnan(dosages)
    return np.hstack([np.where(is_missing, 1, dosages), 2 * is_missing], dtype=np.float32)
