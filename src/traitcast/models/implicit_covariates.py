"""Covariates that the data require although the user did not specify them.

They are sex, if a sex chromosome is in use, and level indicators for an integer covariate whose
effect is not linear.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.carriers import MIN_CARRIER_COUNT
from traitcast.data.covariates import find_independent_columns
from traitcast.data.fit_summary import CovariateLevels, FitSummary, SexCovariate
from traitcast.data.genotypes import Genotypes
from traitcast.data.sex import determine_sex
from traitcast.metrics.accuracy import regress_out_covariates

logger = logging.getLogger(__name__)

MAX_LEVEL_COUNT = 50
_MIN_SAMPLES_PER_LEVEL = 5  # on average
LACK_OF_FIT_ALPHA = 0.01
_MIN_UNEXPLAINED_SEX_VARIANCE = 0.02  # as a fraction; with less, a covariate already encodes sex


@dataclass(frozen=True, eq=False)
class ExpandedDesign:
    """The specified covariates, followed by sex and then by level indicators.

    Attributes
    ----------
    sex_chromosome
        The chromosome from which the sex of new samples can be inferred.
    indicators
        The covariate's column index and the level, for each indicator column.
    """

    matrix: Floats
    specified_count: int
    has_sex: bool
    sex_chromosome: str | None
    indicators: list[tuple[int, float]]

    def split_effects(
        self, effects: Floats, summary: FitSummary
    ) -> tuple[Floats, float, FitSummary]:
        """Return the specified slopes, the intercept's change, and ``summary`` with other effects.

        A level's effect is its deviation from the slope, so an unseen level gets the slope alone.
        So does a rare level, whose effect would disclose its samples' trait.
        """
        intercept_change = 0.0
        slopes = effects[: self.specified_count].copy()
        sex_covariate = None
        if self.has_sex:
            sex_covariate = SexCovariate(
                male_effect=float(effects[self.specified_count]),
                male_fraction=float(self.matrix[:, self.specified_count].mean()),
                chromosome=self.sex_chromosome,
            )
        factors = []
        indicator_effects = effects[self.specified_count + self.has_sex :]
        effect_by_level = dict(zip(self.indicators, indicator_effects, strict=True))
        for column in sorted({column for column, _ in self.indicators}):
            levels, counts = np.unique_counts(self.matrix[:, column])
            totals = np.array(
                [effect_by_level.get((column, level), 0) for level in levels.tolist()]
            )
            is_common = counts >= MIN_CARRIER_COUNT
            line = np.polyfit(levels, totals, 1, w=np.sqrt(counts * is_common))
            slopes[column] += line[0]
            deviations = totals - np.polyval(line, levels)
            intercept_change -= float(np.average(deviations, weights=counts))
            factors.append(
                CovariateLevels(column, levels[is_common].tolist(), deviations[is_common].tolist())
            )
        summary = replace(summary, sex_covariate=sex_covariate, covariate_levels=factors or None)
        return slopes, intercept_change, summary


def expand_design(
    genotypes: Genotypes, trait: Floats | None, covariates: Floats | None
) -> ExpandedDesign:
    """Append sex and, unless ``trait`` is None, the level indicators that it requires."""
    matrix = np.zeros((len(genotypes), 0)) if covariates is None else covariates
    specified_count = matrix.shape[1]
    sex = determine_sex(genotypes)
    if sex is not None:
        is_male = np.nan_to_num(sex.is_male, nan=float(np.nanmean(sex.is_male)))
        if (
            regress_out_covariates(is_male, matrix).var()
            > _MIN_UNEXPLAINED_SEX_VARIANCE * is_male.var()
        ):
            matrix = np.column_stack([matrix, is_male])
            logger.info(
                f"Sex is a covariate, because a sex chromosome is in use: {np.sum(is_male == 1):,} "
                f"males, {np.sum(is_male == 0):,} females, {np.isnan(sex.is_male).sum():,} unknown."
            )
    has_sex = matrix.shape[1] > specified_count
    indicators: list[tuple[int, float]] = []
    if trait is not None:
        matrix, indicators = add_level_indicators(matrix, specified_count, trait)
    chromosome = sex.chromosome if sex else None
    return ExpandedDesign(matrix, specified_count, has_sex, chromosome, indicators)


def add_level_indicators(
    matrix: Floats, column_count: int, trait: Floats
) -> tuple[Floats, list[tuple[int, float]]]:
    """Apply the lack-of-fit F test to each integer covariate, by forward selection."""
    max_level_count = min(MAX_LEVEL_COUNT, len(trait) // _MIN_SAMPLES_PER_LEVEL)
    candidates = {}
    for column, values in enumerate(matrix.T[:column_count]):
        if (values % 1).any():
            continue
        levels, counts = np.unique_counts(values)
        if 2 < len(levels) <= max_level_count and np.sum(counts >= MIN_CARRIER_COUNT) >= 2:
            candidates[column] = levels
    indicators: list[tuple[int, float]] = []
    while candidates:
        tests = {
            column: _test_lack_of_fit(matrix, column, levels, trait)
            for column, levels in candidates.items()
        }
        column = min(tests, key=lambda candidate: tests[candidate][0])
        p_value, levels = tests[column]
        if p_value >= LACK_OF_FIT_ALPHA:
            break
        level_count = len(candidates.pop(column))
        logger.info(
            f"Covariate column {column + 1} gets an effect for each of its "
            f"{level_count} integer levels: a slope does not fit (p = {p_value:.1g})."
        )
        matrix = np.hstack([matrix, matrix[:, [column]] == levels])
        indicators += [(column, level) for level in levels.tolist()]
    return matrix, indicators


def _test_lack_of_fit(
    matrix: Floats, column: int, levels: Floats, trait: Floats
) -> tuple[float, Floats]:
    """Return the p-value, and the levels whose indicators are independent of ``matrix``."""
    from scipy.special import fdtrc

    extended = np.hstack([matrix, matrix[:, [column]] == levels])
    independent = np.array(find_independent_columns(extended))
    added = independent[independent >= matrix.shape[1]] - matrix.shape[1]
    degrees_of_freedom = len(trait) - 1 - len(independent)
    if not len(added) or degrees_of_freedom < len(trait) / 2:
        return 1.0, levels[:0]
    reduced_variance = regress_out_covariates(trait, matrix).var()
    full_variance = regress_out_covariates(trait, extended[:, independent]).var()
    if not 0 < full_variance < reduced_variance:
        return 1.0, levels[:0]
    statistic = (reduced_variance / full_variance - 1) * degrees_of_freedom / len(added)
    return float(fdtrc(len(added), degrees_of_freedom, statistic)), levels[added]
