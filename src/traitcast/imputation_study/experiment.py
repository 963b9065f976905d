"""Fit every arm of the experiment of He et al. (2024), without the test phenotypes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from time import perf_counter
from typing import Any

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.data.sumstats_alignment import align_with_sumstats
from traitcast.data.training_data import TrainingData
from traitcast.imputation_study.arms import IMPUTER_LABELS, PUBLISHED_IMPUTERS, Arm
from traitcast.imputation_study.sample_groups import StudyGroupSizes
from traitcast.ld_statistics.in_sample_ld import compute_in_sample_ld
from traitcast.linalg.least_squares import fit_least_squares
from traitcast.models.auto import Auto
from traitcast.models.dpr import DPR
from traitcast.models.ensemble import fit_learner, make_learner, predict_out_of_fold
from traitcast.models.external_models import ExternalModels, fit_external_models
from traitcast.models.imputation import PUBLISHED_P_VALUE, impute_trait
from traitcast.runtime.context import ExecutionContext

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExperimentConfig:
    """Experiment settings. Field names are keys of summary.json.

    ``points`` are the imputed sample sizes of the learning curve. ``fair`` are the numbers
    of observed phenotypes at which all arms are compared.
    """

    learners: Sequence[str]
    points: Sequence[int]
    fair: Sequence[int]
    p_value: float
    tree_variants: int | None
    gln_preset: str
    n_chains: int
    n_iterations: int | None
    seed: int


class Experiment:
    """The data and fitted arms of one experiment.

    ``cohort`` is ordered by ``groups``, and ``phenotypes`` cover the first two groups.
    """

    def __init__(
        self,
        cohort: Genotypes,
        phenotypes: Floats,
        groups: StudyGroupSizes,
        stats: SummaryStats,
        ld: LDReference | None,
        config: ExperimentConfig,
    ) -> None:
        self.cohort = cohort
        self.phenotypes = phenotypes
        self.groups = groups
        self.config = config
        self._provided_ld = ld
        self.stats = align_with_sumstats(cohort, stats, 1)[1]
        self.learner_genotypes = align_with_sumstats(cohort, self.stats, config.p_value)[0].load()
        self._sampler_settings: dict[str, Any] = {
            "n_chains": config.n_chains,
            "n_iterations": config.n_iterations,
            "n_draws": 0,
            "random_state": config.seed,
        }

    @cached_property
    def imputed_traits(self) -> dict[str, Floats]:
        """The imputed trait of the whole cohort, for each key of `IMPUTER_LABELS`."""
        p_value = max(PUBLISHED_P_VALUE, self.config.p_value)
        genotypes, stats, _ = align_with_sumstats(self.cohort, self.stats, p_value)
        genotypes = genotypes.load()

        def impute(name: str, context: ExecutionContext) -> Floats:
            options: dict[str, Any] = {"preset": "published"} if name == "ls" else {}
            if name == "prs-cs":
                options = {"method": name, "ld": self._ld}
            cohort = genotypes.with_context(context)
            return impute_trait(
                cohort, stats, p_value=1, random_state=self.config.seed, **options
            ).values

        imputed_traits = {
            name: _run_checkpointed(
                self.cohort.context, f"imputation by {IMPUTER_LABELS[name]}", partial(impute, name)
            )
            for name in ("ls", "prs-cs", "ls-ridge")
        }
        gwas_model = self._external_models.gwas_model
        values = self.cohort.context.load_or_compute(
            "DPR score",
            lambda _: gwas_model.compute_genetic_values(*gwas_model.match_genotypes(self.cohort)),
        )
        return imputed_traits | {"dpr": values}

    def predict_arms(self) -> dict[Arm, Floats]:
        """Return each arm's predictions for the test samples, on the trait's scale."""
        groups = self.groups
        config = self.config
        raw_predictions = {
            Arm("score", imputer=name): entry for name, entry in self.imputed_traits.items()
        }
        training_sizes = sorted({groups.observed, *config.fair})
        arms = [
            Arm("observed", name, n_labels=n)
            for name, n in product(config.learners, training_sizes)
        ]
        arms += [
            Arm("imputed", *entry)
            for entry in product(config.learners, PUBLISHED_IMPUTERS, config.points)
        ]
        arm_predictions = self.cohort.context.map_distributed(
            partial(self._run_arm, self._fit_learner_arm), arms, "arm"
        )
        raw_predictions |= zip(arms, arm_predictions, strict=True)

        test_predictions = {}
        # Arms trained without observed phenotypes use them only for linear calibration.
        for arm, entry in raw_predictions.items():
            test_predictions[arm] = (
                entry[groups.test_rows]
                if arm.n_labels
                else self._stack_predictions([entry], training_sizes[0])
            )
        for arm, n_labels in product(arms, sorted({*config.fair, groups.n_phenotyped})):
            if arm.kind == "imputed":
                observed = Arm("observed", arm.learner, n_labels=groups.observed)
                base_predictions = [raw_predictions[observed], raw_predictions[arm]]
                stacked_arm = replace(arm, kind="blend", n_labels=n_labels)
                test_predictions[stacked_arm] = self._stack_predictions(base_predictions, n_labels)
                base_predictions.append(self.imputed_traits["dpr"])
                test_predictions[replace(stacked_arm, kind="blend+score")] = (
                    self._stack_predictions(base_predictions, n_labels)
                )
        # Sequential, because each fit loads all variants and is multithreaded.
        for n_labels in config.fair:
            for arm in Arm("observed", "dpr"), Arm("auto", n_imputed=config.points[-1]):
                arm = replace(arm, n_labels=n_labels)
                test_predictions[arm] = self._run_arm(
                    self._fit_genome_wide_arm, arm, self.cohort.context
                )
        return test_predictions

    @cached_property
    def _ld(self) -> LDReference:
        return (
            self._provided_ld or compute_in_sample_ld(self.cohort[self.groups.n_scored :])
        ).load()

    @cached_property
    def _external_models(self) -> ExternalModels:
        def fit_models(context: ExecutionContext) -> ExternalModels:
            cohort = self.cohort.with_context(context)
            dpr = DPR(**self._sampler_settings)
            unphenotyped = cohort[self.groups.get_imputed_rows(self.config.points[-1])]
            return fit_external_models(
                cohort,
                self.stats,
                self._ld,
                unphenotyped,
                dpr,
                linear=False,
                n_phenotypes=self.groups.observed,
            )

        return _run_checkpointed(
            self.cohort.context, "DPR on the GWAS, and auto's model of imputed labels", fit_models
        )

    def _run_arm(
        self,
        fit_arm: Callable[[Arm, ExecutionContext], Floats],
        arm: Arm,
        context: ExecutionContext,
    ) -> Floats:
        name = f"{arm.name}, {arm.n_labels or arm.n_imputed:,} samples"
        return _run_checkpointed(context, name, partial(fit_arm, arm))

    def _fit_learner_arm(self, arm: Arm, context: ExecutionContext) -> Floats:
        """Predict the scored samples, out of fold for any that fit stacking weights."""
        groups = self.groups
        config = self.config
        assert arm.learner is not None
        overrides: dict[str, dict[str, object]] = {
            "xgboost": {"max_variants": config.tree_variants},
            "gln": {"preset": config.gln_preset},
        }
        learner = make_learner(arm.learner, config.seed, **overrides.get(arm.learner, {}))
        if arm.imputer:
            rows = groups.get_imputed_rows(arm.n_imputed)
            phenotypes = self.imputed_traits[arm.imputer][rows]
        else:
            rows = slice(arm.n_labels)
            phenotypes = self.phenotypes[rows]
        genotypes = self.learner_genotypes.with_context(context)
        predictions = fit_learner(learner, genotypes[rows], phenotypes).predict(
            genotypes[: groups.n_scored]
        )
        if arm.n_labels == groups.observed and arm.n_labels in config.fair:
            rng = np.random.default_rng(config.seed)
            with context.enter_scope("folds") as folds_context:
                predictions[rows] = phenotypes.mean() + predict_out_of_fold(
                    learner, genotypes[rows].with_context(folds_context), phenotypes, rng
                )
        return predictions

    def _fit_genome_wide_arm(self, arm: Arm, context: ExecutionContext) -> Floats:
        data = TrainingData.from_arrays(
            self.cohort[: arm.n_labels].with_context(context), self.phenotypes[: arm.n_labels]
        )
        if arm.kind == "auto":
            auto = Auto(**self._sampler_settings)
            model = auto.fit_stacked_model(
                data, external_models=self._external_models, by_structure=False
            ).model
        else:
            model = DPR(**self._sampler_settings).fit_model(data)
        return model.predict(self.cohort[self.groups.test_rows])

    def _stack_predictions(self, base_predictions: list[Floats], n_labels: int) -> Floats:
        """Stack ``base_predictions`` by least squares, and predict the test samples.

        Weights are fitted in the observed group if ``n_labels`` is its size, and otherwise in
        the ensemble group.
        """
        start = 0 if n_labels == self.groups.observed else self.groups.observed
        design = np.column_stack([member[: self.groups.n_scored] for member in base_predictions])
        intercept, slopes = fit_least_squares(
            design[start:n_labels], self.phenotypes[start:n_labels]
        )
        return intercept + design[self.groups.test_rows] @ slopes


def _run_checkpointed[Result](
    context: ExecutionContext, name: str, compute: Callable[[ExecutionContext], Result]
) -> Result:
    def compute_and_log_time(scoped_context: ExecutionContext) -> Result:
        start = perf_counter()
        result = compute(scoped_context)
        logger.info(f"Finished {name}, in {perf_counter() - start:,.0f} s.")
        return result

    return context.load_or_compute(name, compute_and_log_time)
