"""Standardize scores against reference samples of the same ancestry.

A score's mean and log variance are linear in the reference's axes of ancestry (Khera et al. 2019;
Khan et al. 2022). That is continuous, so it also holds for admixed samples, once the variance is
scaled by the expected heterozygosity, which admixture raises above that of its sources.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from traitcast.arrays import Floats, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.data.structure import detect_structure
from traitcast.data.variant_keys import find_sex_linked_variants
from traitcast.data.variant_matching import VariantMatching, match_variants
from traitcast.linalg.projection import compute_whitened_axes
from traitcast.metrics.ranks import count_below

logger = logging.getLogger(__name__)

_MAX_PANEL_VARIANTS = 20_000
_MAX_DISTANCE_VARIANTS = 5000
_MIN_PANEL_VARIANTS = 100
_MIN_REFERENCE_SAMPLES = 20
_MIN_MAF = 0.05
_MIN_CALL_RATE = 0.9
_MIN_HETEROZYGOSITY = 0.1
_BATCH_ELEMENTS = 2**21
_LOG_VARIANCE_PRIOR_SD = 0.25  # of its slope on an axis of variance 1
_VARIANCE_ITERATIONS = 25
_OUTLIER_Z = 4.0
_OUTLIER_Z_WITH_GROUP = 2.5
_MIN_OUTLIER_EXCESS = 0.03  # of the squared distance, which corresponds to an Fst of about 0.015
_MIN_OUTLIER_GROUP_FRACTION = 0.1
_MAX_JARQUE_BERA = 20.0


@dataclass(frozen=True, eq=False)
class AncestryCoordinates:
    """Positions on the reference's axes, as (n_samples, n_axes). One population has no axes.

    ``is_outside`` marks the target samples whose ancestry the reference does not have.
    """

    reference: Floats
    target: Floats
    is_outside: Mask
    reference_heterozygosity: Floats | float = 1.0
    target_heterozygosity: Floats | float = 1.0

    @classmethod
    def without_axes(cls, reference_count: int, target_count: int) -> "AncestryCoordinates":
        return cls(
            np.zeros((reference_count, 0)),
            np.zeros((target_count, 0)),
            np.zeros(target_count, bool),
        )


@dataclass(frozen=True, eq=False)
class StandardizedScores:
    """The z scores of the target and the reference, and the score's SD within ancestry."""

    z: Floats
    reference_z: Floats
    sd: float

    def compute_percentiles(self) -> Floats:
        """Return percentiles from 0 to 100: normal ones, unless the reference refutes that."""
        z = self.reference_z / self.reference_z.std()
        jarque_bera = len(z) / 6 * (np.mean(z**3) ** 2 + (np.mean(z**4) - 3) ** 2 / 4)
        if jarque_bera < _MAX_JARQUE_BERA:
            return 100 * ndtr(self.z)
        # Rounded, so that equal scores tie.
        ranks = count_below(self.z.round(6), self.reference_z.round(6))
        return 100 * (ranks + 0.5) / (len(z) + 1)


@dataclass(frozen=True, eq=False)
class _IndividualFrequencies:
    """A sample's expected allele counts are ``means + slopes @ axes``."""

    means: Floats
    slopes: Floats

    @property
    def weights(self) -> Floats:
        return 2 / (self.means * (2 - self.means))

    def compute_heterozygosity(self, axes: Floats) -> Floats:
        """Return each sample's expected heterozygosity, relative to that at the origin."""
        weighted_slopes = self.slopes.T * self.weights / len(self.means)
        quadratic = np.vecdot(axes @ (weighted_slopes @ self.slopes), axes) / 2
        linear = axes @ (weighted_slopes @ (1 - self.means))
        return (1 + linear - quadratic).clip(_MIN_HETEROZYGOSITY)

    def compute_distances(self, genotypes: Genotypes, swapped: Mask, axes: Floats) -> Floats:
        """Return each sample's mean squared residual over its calls, relative to that expected."""
        signs, means = orient_to_effect_allele(self.means, swapped)
        slopes = signs[:, None] * self.slopes
        weights = self.weights.astype(np.float32)
        batch_size = max(_BATCH_ELEMENTS // len(genotypes), 1)
        sums = np.zeros(len(genotypes))
        call_counts = np.zeros(len(genotypes))
        for start in range(0, len(means), batch_size):
            batch = slice(start, start + batch_size)
            residuals = genotypes[:, batch].store().decode_rows()
            residuals -= means[batch, None] + slopes[batch] @ axes.T
            is_missing = np.isnan(residuals)
            residuals[is_missing] = 0
            call_counts += len(residuals) - is_missing.sum(axis=0)
            sums += weights[batch] @ residuals**2
        return sums / call_counts.clip(1) / self.compute_heterozygosity(axes)


def compute_ancestry_coordinates(
    reference: Genotypes, target: Genotypes, matching: VariantMatching | None = None
) -> AncestryCoordinates:
    """Find the reference's axes of ancestry, and project ``target`` on shared common variants.

    ``matching`` pairs the variants of ``reference`` with those of ``target``, if already known.
    """
    no_axes = AncestryCoordinates.without_axes(len(reference), len(target))
    if len(reference) < _MIN_REFERENCE_SAMPLES:
        return no_axes
    if matching is None:
        matching = match_variants(reference.variants, target.variants)
    panel, target_panel, swapped = _select_shared_panel(reference, target, matching)
    if panel.n_variants < _MIN_PANEL_VARIANTS:
        logger.warning(
            f"Only {panel.n_variants:,} common autosomal variants are available to compare "
            f"ancestries (at least {_MIN_PANEL_VARIANTS} needed), so scores are not adjusted for "
            "ancestry."
        )
        return no_axes
    axes = detect_structure(reference).ancestry_scores
    reference_axes = no_axes.reference
    target_axes = no_axes.target
    if axes.shape[1]:
        loadings, reference_axes = compute_whitened_axes(panel, axes)
        signs, means = orient_to_effect_allele(panel.moments.mean, swapped)
        target_axes = target_panel.centred(means) @ (signs[:, None] * loadings)
    columns = slice(None, None, -(-panel.n_variants // _MAX_DISTANCE_VARIANTS))
    panel = panel[:, columns]
    slopes = (panel.centred().T @ reference_axes) / len(panel)
    frequencies = _IndividualFrequencies(panel.moments.mean, slopes)
    # A position beyond the range of the reference adds to the distance.
    bounded_axes = target_axes.clip(reference_axes.min(axis=0), reference_axes.max(axis=0))
    is_outside = _find_outside_samples(
        frequencies.compute_distances(panel, np.zeros(panel.n_variants, bool), reference_axes),
        frequencies.compute_distances(target_panel[:, columns], swapped[columns], bounded_axes),
        AncestryCoordinates(reference_axes, bounded_axes, no_axes.is_outside),
    )
    return AncestryCoordinates(
        reference_axes,
        target_axes,
        is_outside,
        frequencies.compute_heterozygosity(reference_axes),
        frequencies.compute_heterozygosity(bounded_axes),
    )


def standardize_scores(
    scores: Floats, reference_scores: Floats, coordinates: AncestryCoordinates
) -> StandardizedScores:
    """Return each score's deviation from the mean of its ancestry, in that ancestry's SDs."""
    design = np.column_stack([np.ones(len(reference_scores)), coordinates.reference])
    target_design = np.column_stack([np.ones(len(scores)), coordinates.target])
    mean_slopes = np.linalg.lstsq(design, reference_scores)[0]
    residuals = reference_scores - design @ mean_slopes
    sd = float(np.sqrt(residuals @ residuals / (len(design) - design.shape[1])))
    residuals /= sd * np.sqrt(coordinates.reference_heterozygosity)
    target_residuals = (scores - target_design @ mean_slopes) / sd
    target_residuals /= np.sqrt(coordinates.target_heterozygosity)
    variance_slopes = np.zeros(design.shape[1])
    if design.shape[1] > 1:
        variance_slopes = _fit_log_variance(design, residuals**2)
    log_variances = design @ variance_slopes
    # The variance is not extrapolated beyond the reference.
    target_log_variances = np.clip(
        target_design @ variance_slopes, log_variances.min(), log_variances.max()
    )
    return StandardizedScores(
        target_residuals * np.exp(-target_log_variances / 2),
        residuals * np.exp(-log_variances / 2),
        sd,
    )


def _fit_log_variance(design: Floats, squared_residuals: Floats) -> Floats:
    """Fit a gamma regression with a log link by Fisher scoring, with a normal prior on slopes."""
    penalty = np.full(design.shape[1], 2 / _LOG_VARIANCE_PRIOR_SD**2)
    penalty[0] = 0
    inverse_information = np.linalg.inv(design.T @ design + np.diag(penalty))
    slopes = np.zeros(design.shape[1])
    for _ in range(_VARIANCE_ITERATIONS):
        gradient = design.T @ (squared_residuals * np.exp(-design @ slopes) - 1) - penalty * slopes
        step = inverse_information @ gradient
        slopes += step / max(np.abs(design @ step).max(), 1)
    return slopes


def _select_shared_panel(
    reference: Genotypes, target: Genotypes, matching: VariantMatching
) -> tuple[Genotypes, Genotypes, Mask]:
    """Return both at common autosomal variants, and where ``target`` counts the other allele."""
    chromosomes = reference.variants["chromosome"].gather(matching.query_indices)
    pairs = np.flatnonzero(~find_sex_linked_variants(chromosomes))
    if not len(pairs):
        return reference[:, :0], target[:, :0], np.zeros(0, bool)
    pairs = pairs[:: -(-len(pairs) // _MAX_PANEL_VARIANTS)]
    moments = reference[:, matching.query_indices[pairs]].moments
    pairs = pairs[
        moments.find_common_variants(_MIN_MAF)
        & (moments.n_called >= _MIN_CALL_RATE * np.median(moments.n_called))
    ]
    return (
        reference[:, matching.query_indices[pairs]],
        target[:, matching.target_indices[pairs]],
        matching.swapped[pairs],
    )


def _find_outside_samples(
    distances: Floats, target_distances: Floats, coordinates: AncestryCoordinates
) -> Mask:
    """Mark the target samples whose distances exceed those of the reference samples."""
    # The frequencies were fitted to the reference, so its residuals are smaller.
    leverages = (1 + np.sum(coordinates.reference**2, axis=1)) / len(distances)
    target_leverages = (1 + np.sum(coordinates.target**2, axis=1)) / len(distances)
    is_called = distances > 0
    standardized = standardize_scores(
        np.log(target_distances.clip(1e-6) / (1 + target_leverages)),
        np.log((distances / (1 - leverages))[is_called]),
        replace(coordinates, reference=coordinates.reference[is_called]),
    )
    z = np.where(standardized.z * standardized.sd > _MIN_OUTLIER_EXCESS, standardized.z, 0)
    # Where many samples are moderately far, few of them are so by chance.
    is_far = z > _OUTLIER_Z_WITH_GROUP
    has_group = is_far.sum() >= max(_MIN_OUTLIER_GROUP_FRACTION * len(z), 5)
    return is_far if has_group else z > _OUTLIER_Z
