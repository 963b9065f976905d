"""The default method: stack all applicable base models on out-of-fold predictions."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator

from traitcast.data.genotypes import Genotypes
from traitcast.data.gwas_study import GWASStudy
from traitcast.data.ld_reference import LDReference
from traitcast.data.splits import Split
from traitcast.data.sumstats import SummaryStats
from traitcast.data.training_data import TrainingData
from traitcast.inference.estimate import EffectEstimate, JointEstimate
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats
from traitcast.models.base import Preset
from traitcast.models.base_models import ANCESTRY_WEIGHTS, BaseModel, PhenotypeBaseModel
from traitcast.models.cohort_ancestry import compute_cohort_ancestry
from traitcast.models.confounding import add_structure_summary
from traitcast.models.corrections import CORRECTIONS
from traitcast.models.dpr import DPR, ComponentCount
from traitcast.models.external_models import ExternalModels, fit_external_models
from traitcast.models.fitted_model import FittedModel
from traitcast.models.gwas_method import GWASMethod
from traitcast.models.gwas_scores import GWASScores, ScoreAligner
from traitcast.models.joint_gwas_scores import JointGWASModels, fit_joint_gwas_models
from traitcast.models.preprocessing import preprocess_records
from traitcast.models.samplers import fit_requests
from traitcast.models.stack_validation import plan_folds, validate_stack
from traitcast.models.stacking import (
    build_stacked_model,
    can_cross_validate,
    fit_stack,
    get_fitted_models,
)
from traitcast.models.stacking_weights import StackingWeights

logger = logging.getLogger(__name__)

# Fold models only determine the stacking weights, so each uses one short chain.
_MAX_FOLD_SWEEPS = 64
_FOLD_DRAWS = 16


@dataclass(frozen=True, eq=False)
class StackingResult:
    """A stacked model, its base models fitted to all samples, and the GWAS QC table."""

    model: FittedModel
    base_models: dict[str, FittedModel]
    gwas_checks: pl.DataFrame | None


@dataclass(kw_only=True, eq=False)
class Auto(GWASMethod):
    """Stacking of DPR, polygenic scores, interactions, trees and an imputed-trait model.

    Five-fold cross-validation gives out-of-fold predictions from every base model, to which
    the stacking weights are fitted. Base models with a nonzero weight are then fitted to
    all training samples.

    Also accepts the parameters of `DPR`.

    Parameters
    ----------
    linear : bool
        Use only linear base models, so that ``coef_`` is the whole model.

    Attributes
    ----------
    members_ : dict
        The stacking weight of each selected base model.
    cross_validation_ : dict or None
        Out-of-fold accuracy of the stack, after adding each data source, and of each base
        model. None if there were too few samples to cross-validate, or they are in the GWAS.
    candidates_ : dict of FittedModel
        The base models that were fitted to all samples. They are not saved with the model.
    """

    name = "auto"

    n_chains: int = DPR.n_chains
    n_iterations: int | None = DPR.n_iterations
    preset: Preset = DPR.preset
    n_components: ComponentCount = DPR.n_components
    enrichment: bool = DPR.enrichment
    linear: bool = False

    def fit_model(self, data: TrainingData) -> FittedModel:
        return self.fit_stacked_model(data).model

    def fit_predictor(self, data: TrainingData) -> FittedModel:
        return self.fit_stacked_model(data, by_structure=False).model

    def fit_stacked_model(
        self,
        data: TrainingData,
        *,
        sumstats: SummaryStats | Sequence[GWASStudy] | None = None,
        ld: LDReference | None = None,
        unlabeled: Genotypes | None = None,
        external_models: ExternalModels | JointGWASModels | None = None,
        by_structure: bool = True,
        has_family_folds: bool = True,
    ) -> StackingResult:
        """Fit and stack the base models of all data sources.

        Several GWAS in ``sumstats`` have their own LD, and need no ``ld`` or ``unlabeled``.
        Pass ``external_models`` instead of ``sumstats``, ``ld`` and ``unlabeled`` to reuse
        models already fitted to those sources. ``by_structure`` also measures accuracy in new
        families and within groups, which changes no prediction. New families need
        ``has_family_folds``.
        """
        seed = int(np.random.default_rng(self.random_state).integers(2**31))
        with self.use_resources(data.context) as context:
            data, restore_covariates = preprocess_records(data.with_context(context).load())
            gwas_dpr = self._make_dpr(random_state=seed, n_draws=0, prevalence=None)
            can_stack = can_cross_validate(data.response)
            if isinstance(sumstats, SummaryStats):
                is_linear = self.linear or not can_stack
                external_models = fit_external_models(
                    data.genotypes, sumstats, ld, unlabeled, gwas_dpr, linear=is_linear
                )
            elif sumstats is not None:
                external_models = fit_joint_gwas_models(data.genotypes, sumstats, gwas_dpr)
            splits, family_splits = (
                plan_folds(data, seed, by_structure=by_structure and has_family_folds)
                if can_stack
                else ([], [])
            )
            dpr = self._fit_dpr(data, [*splits, *family_splits], seed)
            base_models: list[BaseModel] = [dpr, *CORRECTIONS]
            summary = dpr.model.summary
            ancestry = scores = None
            if external_models:
                ancestry = compute_cohort_ancestry(data)
                scores = external_models.build_scores(ScoreAligner(data, dpr.model, ancestry))
                summary = scores.summary
                if scores.base_models:
                    base_models = _order_base_models(dpr, scores, has_ancestry=ancestry is not None)
                else:
                    ancestry = scores = None
            base_models = [model for model in base_models if model.is_linear or not self.linear]
            if splits and not (scores and scores.has_sample_overlap):
                predictions, validation = validate_stack(
                    data,
                    base_models,
                    splits,
                    family_splits,
                    seed,
                    by_structure=by_structure,
                    ancestry=ancestry,
                )
                weights = predictions.fit_stacking_weights()
                validation = scores.name_groups(validation) if scores else validation
                summary = replace(summary, cross_validation=validation)
                model, models = fit_stack(data, predictions, weights, seed)
            else:
                if not splits:
                    label = "the GWAS's score" if scores else "DPR"
                    logger.info(
                        f"Too few phenotypes to fit stacking weights, so only {label} is used."
                    )
                weights = StackingWeights(scores.get_prior_weights() if scores else {"dpr": 1.0})
                models = get_fitted_models(base_models)
                model = build_stacked_model(models, weights)
            if by_structure:
                summary = add_structure_summary(summary, data.structure)
        model = self._attach_settings(
            replace(model, summary=replace(summary, stacking_weights=weights.by_model))
        )
        return StackingResult(
            restore_covariates(model),
            models,
            external_models.gwas_checks if external_models else None,
        )

    def _fit_dpr(self, data: TrainingData, splits: list[Split], seed: int) -> PhenotypeBaseModel:
        """Fit all records and each fold, as lanes of one run where the settings allow."""
        dpr = self._make_dpr(random_state=seed)
        fold_dpr = self._make_dpr(
            random_state=seed,
            n_chains=1,
            n_iterations=min(self.n_iterations or _MAX_FOLD_SWEEPS, _MAX_FOLD_SWEEPS),
            n_draws=_FOLD_DRAWS if self.n_draws and self.family.has_latent_trait else 0,
        )
        folds = [data.select_records(split.train) for split in splits]
        if self.n_components == "adaptive":  # the folds reuse the selected component count
            (model,) = dpr.fit_models([data], "dpr")
            fold_dpr.n_components = model.summary.diagnostics.n_components
            fold_models = list(fold_dpr.fit_models(folds, "dpr fold"))
        else:
            requests = [(dpr, data), *((fold_dpr, fold) for fold in folds)]
            model, *fold_models = fit_requests(requests, "dpr")
        return PhenotypeBaseModel(
            "dpr", "labels", 1.0, is_linear=True, model=model, fold_models=fold_models
        )

    def _estimate_from_sumstats(
        self, sumstats: HarmonizedSumstats, rng: Generator
    ) -> EffectEstimate:
        """With no phenotypes there is nothing to stack, so fit DPR."""
        return self._make_dpr()._estimate_from_sumstats(sumstats, rng)

    def _estimate_jointly(
        self,
        sumstats: Sequence[HarmonizedSumstats],
        populations: Sequence[str | None],
        rng: Generator,
    ) -> JointEstimate:
        return self._make_dpr()._estimate_jointly(sumstats, populations, rng)

    def _make_dpr(self, **overrides: Any) -> DPR:
        settings: dict[str, Any] = self.get_settings() | {"n_threads": None} | overrides
        del settings["linear"]
        return DPR(**settings)


def _order_base_models(
    dpr: PhenotypeBaseModel, scores: GWASScores, *, has_ancestry: bool
) -> list[BaseModel]:
    """Return the base models in the order in which their sources are selected."""
    return [
        dpr,
        *(model for model in scores.base_models if model.is_linear),
        *[ANCESTRY_WEIGHTS] * has_ancestry,
        *CORRECTIONS,
        *(model for model in scores.base_models if not model.is_linear),
    ]
