"""The ensemble of He et al. (2024): stacked models of observed and imputed phenotypes."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from traitcast.arrays import Floats, Mask
from traitcast.data.family import TraitType
from traitcast.data.fit_summary import FitSummary
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import LDReference
from traitcast.data.splits import ResamplingScheme
from traitcast.data.sumstats import SummaryStats
from traitcast.data.sumstats_alignment import align_with_sumstats
from traitcast.data.training_data import TrainingData
from traitcast.errors import InputError, check_choice
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.linalg.least_squares import fit_least_squares
from traitcast.metrics.accuracy import regress_out_covariates
from traitcast.models.auto import Auto
from traitcast.models.base import Method
from traitcast.models.cross_validation import cross_validate
from traitcast.models.fitted_model import FittedModel
from traitcast.models.imputation import Imputer, check_imputer_settings, impute_trait
from traitcast.models.nonlinear_method import ADDITIVE_SWEEP_COUNT
from traitcast.models.preprocessing import preprocess_records
from traitcast.models.registry import make_method
from traitcast.models.weighted_sum import compute_weighted_sum

LEARNERS = ("xgboost", "gln", "prs-cs")
DEFAULT_P_VALUE = 0.01
N_FOLDS = 3  # sufficient to fit two stacking weights


@dataclass(kw_only=True, eq=False)
class Ensemble(Method):
    """One learner fitted to observed and to imputed phenotypes, stacked by least squares.

    This is the method of He et al. (2024); `Auto` is more accurate. The trait is treated as
    quantitative.

    Also accepts the parameters of `Method`.

    Parameters
    ----------
    learner : {"xgboost", "gln", "prs-cs"}
        XGBoost has the settings of He et al., and the others their defaults.
    imputer : {"ls", "prs-cs", "dpr"}
        The imputation method, with its published preset.
    p_value : float
        The learner uses the variants whose GWAS p-value is at or below this threshold.

    Attributes
    ----------
    members_ : dict
        The weights of the ``observed`` and the ``imputed`` model.
    """

    name = "ensemble"

    learner: str = "xgboost"
    imputer: Imputer = "ls"
    p_value: float = DEFAULT_P_VALUE
    trait_type: TraitType = field(default="quantitative", init=False)
    prevalence: float | None = field(default=None, init=False)
    n_draws: int = field(default=0, init=False)

    def fit_stacked_model(
        self,
        data: TrainingData,
        sumstats: SummaryStats,
        unlabeled: Genotypes,
        ld: LDReference | None,
        for_blending: ArrayLike | None,
    ) -> FittedModel:
        check_imputer_settings(self.imputer, "published", self.p_value)
        name = check_learner(self.learner)
        rng = np.random.default_rng(self.random_state)
        record_count = len(data)
        data, restore_covariates = preprocess_records(data)
        if for_blending is not None:
            for_blending = _validate_stacking_mask(for_blending, record_count)[data.genotype_rows]
        trait = data.response
        design = data.covariates
        adjusted_trait = regress_out_covariates(trait, design)
        seed = int(rng.integers(2**31))
        learner = make_learner(name, seed)
        with self.use_resources(data.context) as context:
            data = data.with_context(context)
            unlabeled, shared_stats, _ = align_with_sumstats(unlabeled, sumstats, 1)
            imputed_trait = impute_trait(
                unlabeled,
                shared_stats,
                method=self.imputer,
                preset="published",
                ld=ld,
                random_state=seed,
            ).values
            additive_model = None
            if name != "prs-cs":  # a stack of prs-cs models is already additive
                auto = Auto(
                    linear=True, n_iterations=ADDITIVE_SWEEP_COUNT, n_draws=0, random_state=seed
                )
                with context.enter_scope("additive") as additive_context:
                    additive_model = auto.fit_stacked_model(
                        data.with_context(additive_context),
                        sumstats=shared_stats,
                        ld=ld,
                        unlabeled=unlabeled,
                        by_structure=False,
                    ).model
            genotypes, selected_stats, _ = align_with_sumstats(
                data.genotypes, shared_stats, self.p_value
            )
            genotypes = genotypes.load()
            with context.enter_scope("imputed") as imputed_context:
                imputed_model = fit_learner(
                    learner,
                    align_with_sumstats(unlabeled, selected_stats, 1)[0].with_context(
                        imputed_context
                    ),
                    imputed_trait,
                )
            if for_blending is None:
                is_stacking_sample = np.ones(len(trait), bool)
                observed_model = fit_learner(learner, genotypes, adjusted_trait)
                held_out_predictions = predict_out_of_fold(learner, genotypes, adjusted_trait, rng)
            else:
                is_stacking_sample = _validate_stacking_mask(for_blending, len(trait))
                observed_model = fit_learner(
                    learner, genotypes[~is_stacking_sample], adjusted_trait[~is_stacking_sample]
                )
                held_out_predictions = observed_model.compute_genetic_values(
                    genotypes[is_stacking_sample]
                )
            imputed_model_predictions = imputed_model.compute_genetic_values(
                *imputed_model.match_genotypes(genotypes[is_stacking_sample])
            )
        intercept, slopes = fit_least_squares(
            np.column_stack(
                [held_out_predictions, imputed_model_predictions, design[is_stacking_sample]]
            ),
            trait[is_stacking_sample],
        )
        base_models = [
            replace(base_model, intercept=0.0) for base_model in (observed_model, imputed_model)
        ]
        stacked = compute_weighted_sum(base_models, slopes[:2].tolist())
        means = design.mean(axis=0)
        additive_weights = None
        if additive_model is not None:  # which also has the variants above ``p_value``
            additive_weights = compute_weighted_sum([stacked, additive_model], [0, 1]).weights
            stacked = compute_weighted_sum([stacked, additive_model], [1, 0])
        model = self._attach_settings(
            FittedModel(
                self.name,
                stacked.variants,
                stacked.weights,
                stacked.means,
                intercept=float(intercept + stacked.intercept + means @ slopes[2:]),
                n_samples=len(trait),
                covariate_effects=slopes[2:],
                covariate_means=means,
                terms=stacked.terms,
                additive_weights=additive_weights,
                summary=FitSummary(
                    stacking_weights={"observed": float(slopes[0]), "imputed": float(slopes[1])},
                    n_imputed_samples=len(unlabeled),
                ),
            )
        )
        return restore_covariates(model)

    def _estimate_effects(self, data: IndividualLevelLikelihood, rng: Generator) -> NoReturn:
        self._raise_missing_sources()

    def _raise_missing_sources(self) -> NoReturn:
        raise InputError(
            "The ensemble needs named genotypes, a GWAS and unphenotyped samples. In Python, call "
            "Ensemble().fit(genotypes, y, sumstats=..., unlabeled=...); or use auto."
        )


def check_learner(name: str) -> str:
    check_choice("learner", name, LEARNERS, ignore_case=True)
    return name.lower()


def make_learner(name: str, seed: int, **overrides: object) -> Method:
    """Create a learner; XGBoost gets the settings of He et al.

    GLN keeps its default preset, because their network is slow and barely trains.
    """
    defaults = {"preset": "published" if name == "xgboost" else None, "n_draws": 0}
    return make_method(name, random_state=seed, **defaults | overrides)


def fit_learner(learner: Method, genotypes: Genotypes, trait: Floats) -> FittedModel:
    data = TrainingData.from_arrays(genotypes, trait)
    return data.context.load_or_compute(
        "learner", lambda context: learner.fit_predictor(data.with_context(context))
    )


def predict_out_of_fold(
    learner: Method, genotypes: Genotypes, trait: Floats, rng: Generator
) -> Floats:
    """Return each sample's genetic value from a model trained on the other folds."""
    validation = cross_validate(
        TrainingData.from_arrays(genotypes, trait),
        ResamplingScheme(N_FOLDS, as_folds=True).split_samples(np.zeros(len(trait), int), rng),
        partial(learner.fit_models, checkpoint_name="fold"),
        lambda model, test: model.compute_genetic_values(test.genotypes),
    )
    return validation.pool_predictions(len(trait))


def _validate_stacking_mask(for_blending: ArrayLike, n_samples: int) -> Mask:
    mask = np.asarray(for_blending)
    if mask.dtype != bool or mask.shape != (n_samples,) or not 10 <= mask.sum() <= n_samples - 10:
        raise InputError(
            f"`for_blending` must be {n_samples:,} booleans, with at least 10 True and 10 False."
        )
    return mask
