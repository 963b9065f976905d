"""Turn polygenic scores into base models, in the variants and units of the phenotypes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.fit_summary import CrossValidationSummary, FitSummary
from traitcast.data.training_data import TrainingData
from traitcast.errors import InputError
from traitcast.metrics.accuracy import regress_out_covariates
from traitcast.models.base_models import PretrainedBaseModel
from traitcast.models.cohort_ancestry import CohortAncestry
from traitcast.models.fitted_model import FittedModel
from traitcast.models.weighted_sum import compute_weighted_sum

_DEFAULT_VARIANCE_EXPLAINED = 0.1
_MIN_SIZE_RATIO_TO_REPLACE_PHENOTYPES = 2


@dataclass(frozen=True, eq=False)
class GWASScores:
    """The scores as base models, and the summary of the phenotypes' DPR with their GWAS added.

    ``group_populations`` has, for each ancestry group, the GWAS population that it resembles.
    ``has_sample_overlap`` means that the training samples are in a GWAS, so that they can neither
    weight nor validate the scores.
    """

    base_models: list[PretrainedBaseModel]
    summary: FitSummary
    group_populations: dict[int, str]
    has_sample_overlap: bool = False

    def get_prior_weights(self) -> dict[str, float]:
        return {model.name: model.prior_weight for model in self.base_models if model.prior_weight}

    def add_warnings(self, warnings: list[str]) -> Self:
        all_warnings = [*warnings, *(self.summary.warnings or ())]
        return replace(self, summary=replace(self.summary, warnings=all_warnings))

    def name_groups(self, validation: CrossValidationSummary) -> CrossValidationSummary:
        groups = [
            replace(group, population=self.group_populations.get(group.number - 1))
            for group in validation.ancestry_groups or ()
        ]
        return replace(validation, ancestry_groups=groups or None)


@dataclass(frozen=True, eq=False)
class ScoreAligner:
    """The training records, the DPR fit to their phenotypes, and any axes of ancestry."""

    data: TrainingData
    dpr: FittedModel
    ancestry: CohortAncestry | None

    def build_base_model(
        self, name: str, gwas_model: FittedModel, prior_weight: float
    ) -> PretrainedBaseModel:
        """Scale the score, within ancestry, to the trait variance that its GWAS predicts for it."""
        dpr = self.dpr
        zero_model = FittedModel("auto", dpr.variants, np.zeros_like(dpr.weights), dpr.means)
        model = compute_weighted_sum([zero_model, gwas_model], [0, 1])
        if len(model.weights) > len(zero_model.weights):
            raise InputError(
                f"{len(model.weights) - len(zero_model.weights):,} variants of the LD reference "
                "match the GWAS but not the genotypes. Use an `ld` with the genotypes' IDs or "
                "genome build, or add `chain`."
            )
        variance = gwas_model.summary.diagnostics.prediction_variance
        variance_explained = min(_DEFAULT_VARIANCE_EXPLAINED if variance is None else variance, 1)
        trait_variance = (dpr.genetic_variance or 0) + (dpr.residual_variance or 0)
        values = model.compute_genetic_values(self.data.genotypes)
        sd = regress_out_covariates(values, self._get_axes()).std()
        factor = np.sqrt(variance_explained * trait_variance) / (sd or np.inf)
        score = PretrainedBaseModel(
            name, "gwas", prior_weight, is_linear=True, model=model, genetic_values=values
        )
        return scale_score(score, factor)

    def can_replace_phenotypes(self, gwas_model: FittedModel) -> bool:
        """Return whether a GWAS that includes the records is the better of the two sources.

        In a mixed cohort it is not, since its score needs calibration for each ancestry.
        """
        min_size = _MIN_SIZE_RATIO_TO_REPLACE_PHENOTYPES * len(self.data)
        return self.ancestry is None and gwas_model.n_samples > min_size

    def get_adjusted_data(self) -> TrainingData:
        """Return the records with the axes as covariates, so that ancestry confounds no test."""
        return replace(self.data, covariates=np.hstack([self.data.covariates, self._get_axes()]))

    def _get_axes(self) -> Floats:
        return self.ancestry.coordinates if self.ancestry else np.zeros((len(self.data), 0))


def scale_score(score: PretrainedBaseModel, factor: float) -> PretrainedBaseModel:
    model = compute_weighted_sum([score.model], [factor])
    return replace(score, model=model, genetic_values=factor * score.genetic_values)


def get_gwas_summary(gwas_model: FittedModel) -> FitSummary:
    """Return the summary that a stack keeps of a GWAS fit. The stack has the warnings."""
    return replace(gwas_model.summary, warnings=None, n_gwas_samples=gwas_model.n_samples)
