"""`predict` columns that are relative to a population: z, percentile and absolute risk."""

import logging
from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Array, Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError, format_examples
from traitcast.models.absolute_risk import compute_absolute_risk
from traitcast.models.ancestry_adjustment import (
    AncestryCoordinates,
    compute_ancestry_coordinates,
    standardize_scores,
)
from traitcast.workflows.score_matching import GenotypeInput, MatchedScores
from traitcast.workflows.scorers import Scorer

logger = logging.getLogger(__name__)

_MIN_POPULATION_SIZE = 50
_MAX_MEAN_SHIFT = 1.5  # in SDs; a sample of cases alone is shifted by less


@dataclass(frozen=True, eq=False)
class ScoreCalibration:
    """``coordinates`` are those in a reference.

    Without one, ``cohort_coordinates`` are set if risks are needed for several ancestries.
    """

    coordinates: AncestryCoordinates | None
    cohort_coordinates: AncestryCoordinates | None
    prevalence: float | None

    @classmethod
    def from_samples(
        cls,
        target: Genotypes,
        reference: GenotypeInput | None,
        matched: MatchedScores,
        prevalence: float | None,
        *,
        adjust_ancestry: bool,
    ) -> "ScoreCalibration":
        if reference:
            coordinates = _locate_in_reference(
                reference, target, matched, adjust_ancestry=adjust_ancestry
            )
            return cls(coordinates, None, prevalence)
        if prevalence is not None and adjust_ancestry and len(target) >= _MIN_POPULATION_SIZE:
            coordinates = compute_ancestry_coordinates(target, target[:1])
            if coordinates.reference.shape[1]:
                logger.warning(
                    "The samples have several ancestries, and each is taken to represent a "
                    "population with this --prevalence. If they have more cases, add --reference."
                )
                return cls(None, coordinates, prevalence)
        return cls(None, None, prevalence)

    def add_columns(
        self,
        columns: dict[str, Array],
        scorer: Scorer,
        variant_indices: Integers,
        row: int,
        scores: Floats,
        reference_scores: Floats | None,
    ) -> dict[str, Array]:
        """Return the ``columns`` of score number ``row`` of ``scorer``, with those added.

        ``variant_indices`` are the scorer's variants that contribute to ``scores``.
        """
        columns = dict(columns)
        if self.prevalence is not None:
            columns.setdefault("genetic_value", scores)
        if self.coordinates is not None and reference_scores is not None:
            standardized = standardize_scores(scores, reference_scores, self.coordinates)
            columns |= {"z": standardized.z, "percentile": standardized.compute_percentiles()}
            z = standardized.z
            sd = standardized.sd
        elif self.cohort_coordinates is not None and np.ptp(scores):
            standardized = standardize_scores(scores[:1], scores, self.cohort_coordinates)
            z = standardized.reference_z
            sd = standardized.sd
        elif self.prevalence is not None:
            mean, sd = _estimate_population_moments(scorer, variant_indices, row, scores)
            z = (scores - mean) / sd
        if self.prevalence is not None:
            columns["prediction"] = compute_absolute_risk(
                z, sd, self.prevalence, scorer.model, str(scorer.path)
            )
        return columns


def _locate_in_reference(
    reference: GenotypeInput, target: Genotypes, matched: MatchedScores, *, adjust_ancestry: bool
) -> AncestryCoordinates:
    """Return the samples' ancestry coordinates in ``reference``, and log them."""
    source, panel = reference
    if not adjust_ancestry:
        return AncestryCoordinates.without_axes(len(panel), len(target))
    coordinates = compute_ancestry_coordinates(
        panel, target, matched.match_reference(panel, target)
    )
    if axis_count := coordinates.reference.shape[1]:
        logger.info(
            f"z and percentile are adjusted in mean and variance for {axis_count} axes of ancestry "
            f"in {source}."
        )
    else:
        logger.info(f"{source} shows no axis of ancestry, so z is against all of its samples.")
    if len(outside_ids := target.samples["IID"].filter(coordinates.is_outside)):
        logger.warning(
            f"{len(outside_ids):,} of {len(target):,} samples ({format_examples(outside_ids)}) are "
            f"outside the ancestries of {source}, so their z and percentile do not compare them "
            "with their own population. The column outside_reference marks them. Use a "
            "--reference that includes their ancestry."
        )
    return coordinates


def _estimate_population_moments(
    scorer: Scorer, variant_indices: Integers, row: int, scores: Floats
) -> tuple[float, float]:
    """Return a score's mean and SD, from the allele frequencies or else from the samples."""
    weights = scorer.weights[row, variant_indices]
    frequencies = scorer.frequencies[variant_indices][weights != 0]
    weights = weights[weights != 0]
    mean = np.nan if scorer.nonadditive else float(2 * weights @ frequencies)
    if len(scores) < _MIN_POPULATION_SIZE or not np.ptp(scores):
        if np.isnan(mean):
            raise InputError(
                f"--prevalence needs the mean score of the population, but {scorer.path} does not "
                f"determine it, and {len(scores):,} samples cannot give it. Add --reference."
            )
        return mean, float(np.sqrt(2 * weights**2 @ (frequencies * (1 - frequencies))))
    sd = float(scores.std(ddof=1))
    if np.isnan(mean):
        logger.warning(
            f"{scorer.path} does not determine its mean score, so the samples are taken to "
            "represent the population. If they have more cases than it, add --reference."
        )
        return float(scores.mean()), sd
    if (shift := abs(scores.mean() - mean) / sd) > _MAX_MEAN_SHIFT:
        raise InputError(
            f"The samples' mean score is {shift:.1f} SDs from that of the population of "
            f"{scorer.path}, as with another ancestry. --prevalence then needs a --reference."
        )
    return mean, sd
