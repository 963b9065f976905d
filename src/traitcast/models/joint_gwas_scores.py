"""The base models that `Auto` gets from several GWAS: each one's own score and its joint score."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.gwas_study import GWASStudy, label_correlations
from traitcast.data.sumstats_alignment import align_with_sumstats
from traitcast.data.training_data import TrainingData
from traitcast.errors import InputError
from traitcast.models import gwas_diagnostics
from traitcast.models.base import warn_unless_converged
from traitcast.models.cohort_ancestry import compute_group_fst
from traitcast.models.dpr import DPR
from traitcast.models.fitted_model import FittedModel
from traitcast.models.gwas_method import JointGWASFit
from traitcast.models.gwas_scores import GWASScores, ScoreAligner, get_gwas_summary, scale_score
from traitcast.runtime.context import ExecutionContext

logger = logging.getLogger(__name__)

_FST_TOLERANCE = 0.002  # above the sampling error of a reference of a few hundred samples
_MAX_SAME_POPULATION_FST = 0.01
_SIGN_REVERSAL_WARNING = (
    "Its score predicts the opposite of the trait, so its sign is reversed. Unless it is of a "
    "negatively correlated trait, check its effect allele."
)


@dataclass(frozen=True, eq=False)
class JointGWASModels:
    """The joint fit of several GWAS, and a separate fit of each.

    A joint score draws on every GWAS, so only the separate ones show what each GWAS adds.
    """

    studies: Sequence[GWASStudy]
    dpr: DPR
    joint_fit: JointGWASFit

    @property
    def names(self) -> list[str]:
        return [study.name for study in self.studies]

    @property
    def gwas_checks(self) -> pl.DataFrame:
        return pl.concat(
            checks.select(pl.lit(name).alias("gwas"), pl.all())
            for name, checks in zip(self.names, self.joint_fit.checks, strict=True)
        )

    def build_scores(self, aligner: ScoreAligner) -> GWASScores:
        """Each joint score's prior weight is the fraction of samples nearest to its population."""
        separate_models = self.joint_fit.separate_models
        fst = compute_group_fst(aligner.data, separate_models)
        is_nearest = fst <= fst.min(axis=1, keepdims=True) + _FST_TOLERANCE
        group_fractions = np.bincount(aligner.data.structure.ancestry_labels) / len(aligner.data)
        prior_weights = group_fractions @ (is_nearest / is_nearest.sum(axis=1, keepdims=True))
        data = aligner.get_adjusted_data()
        separate_scores = [
            replace(aligner.build_base_model(f"gwas_{name}", model, 0.0), gwas_name=name)
            for name, model in zip(self.names, separate_models, strict=True)
        ]
        has_overlap = np.array(
            [
                _detect_overlap_with_either_sign(data, checks, score.genetic_values, aligner.dpr)
                for checks, score in zip(self.joint_fit.checks, separate_scores, strict=True)
            ]
        )
        is_sufficient = np.isclose(prior_weights, 1) & np.array(
            list(map(aligner.can_replace_phenotypes, separate_models))
        )
        if has_overlap.any() and not (has_overlap & is_sufficient).any():
            return self._build_scores_without(has_overlap, aligner)
        joint_scores = []
        warnings = []
        for index, name in enumerate(self.names):
            joint_model = self.joint_fit.models[index]
            joint = aligner.build_base_model(
                f"joint_{name}", joint_model, float(prior_weights[index])
            )
            warnings += [f"GWAS {name}: {text}" for text in joint_model.summary.warnings or ()]
            if has_overlap[index] and is_sufficient[index]:
                warnings.append(_log_warning(name, gwas_diagnostics.PHENOTYPES_EXCLUDED_WARNING))
            if gwas_diagnostics.detect_sign_reversal(data, joint.genetic_values):
                warnings.append(_log_warning(name, _SIGN_REVERSAL_WARNING))
                separate_scores[index] = scale_score(separate_scores[index], -1)
                joint = scale_score(joint, -1)
            joint_scores.append(joint)
        summaries = map(get_gwas_summary, self.joint_fit.models)
        summary = replace(
            aligner.dpr.summary,
            gwas_by_name=dict(zip(self.names, summaries, strict=True)),
            gwas_correlations=label_correlations(self.names, self.joint_fit.genetic_correlations),
            warnings=warnings,
        )
        group_populations = self._name_groups(is_nearest & (fst < _MAX_SAME_POPULATION_FST))
        return GWASScores(
            [*joint_scores, *separate_scores], summary, group_populations, bool(has_overlap.any())
        )

    def _build_scores_without(self, is_excluded: Mask, aligner: ScoreAligner) -> GWASScores:
        """Refit the other GWAS, because every joint score draws on the excluded ones."""
        warnings = [
            _log_warning(name, gwas_diagnostics.GWAS_EXCLUDED_WARNING)
            for name in compress(self.names, is_excluded)
        ]
        studies = list(compress(self.studies, ~is_excluded))
        if not studies:
            return GWASScores([], aligner.dpr.summary, {}).add_warnings(warnings)
        models = _fit_studies(aligner.data.context, studies, self.dpr, f"{len(studies)} gwas")
        return models.build_scores(aligner).add_warnings(warnings)

    def _name_groups(self, is_similar: Mask) -> dict[int, str]:
        """Name each group that resembles exactly one population."""
        group_populations = {}
        for group, row in enumerate(is_similar):
            populations = {study.population for study in compress(self.studies, row)}
            if len(populations) == 1 and (population := populations.pop()):
                group_populations[group] = population
        return group_populations


def fit_joint_gwas_models(
    phenotyped: Genotypes, studies: Sequence[GWASStudy], dpr: DPR
) -> JointGWASModels:
    """Fit to the variants of ``phenotyped`` only, because stacking weights are fitted there."""
    are_studies = all(isinstance(study, GWASStudy) for study in studies)
    if not are_studies or len({study.name for study in studies}) < max(len(studies), 2):
        raise InputError("A list in `sumstats` must have two or more GWASStudy of distinct names.")
    studies = [
        replace(study, stats=align_with_sumstats(phenotyped, study.stats, 1)[1])
        for study in studies
    ]
    return _fit_studies(phenotyped.context, studies, dpr, "gwas")


def _fit_studies(
    context: ExecutionContext, studies: Sequence[GWASStudy], dpr: DPR, checkpoint_name: str
) -> JointGWASModels:
    def fit_in_scope(scope: ExecutionContext) -> JointGWASFit:
        logger.info(f"Fitting DPR to {len(studies)} GWAS, together and separately.")
        scoped_studies = [replace(study, ld=study.ld.with_context(scope)) for study in studies]
        return dpr.fit_gwas_models(scoped_studies, also_separately=True)

    joint_fit = context.load_or_compute(checkpoint_name, fit_in_scope)
    warn_unless_converged(joint_fit.models[0], "The GWAS")
    return JointGWASModels(studies, dpr, joint_fit)


def _detect_overlap_with_either_sign(
    data: TrainingData, checks: pl.DataFrame, score: Floats, dpr: FittedModel
) -> bool:
    """A score that predicts the opposite of the trait is reversed, and its sampling error too."""
    if gwas_diagnostics.detect_sign_reversal(data, score):
        checks = checks.with_columns(-pl.col("z", "expected_z"))
    return gwas_diagnostics.detect_sample_overlap(data, checks, score, dpr)


def _log_warning(gwas_name: str, text: str) -> str:
    warning = f"GWAS {gwas_name}: {text}"
    logger.warning(warning)
    return warning
