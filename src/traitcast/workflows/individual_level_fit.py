"""The part of `fit` that uses individual-level phenotypes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from traitcast.arrays import Mask
from traitcast.data.carriers import RARE_VARIANT_REASON, find_rare_variants
from traitcast.data.genotypes import Genotypes
from traitcast.data.structure import detect_structure
from traitcast.data.training_data import TrainingData
from traitcast.io.output_protection import check_outputs
from traitcast.linalg.pca import compute_principal_components
from traitcast.models.auto import Auto
from traitcast.models.base import Method
from traitcast.models.component_covariates import add_component_covariates
from traitcast.models.confounding import add_structure_summary
from traitcast.models.fit_batches import plan_batches
from traitcast.models.fitted_model import FittedModel
from traitcast.models.joint.methods import JOINT_METHOD_CLASSES, JointMethod, JointTraitFit
from traitcast.models.rare_levels import remove_rare_level_effects
from traitcast.models.registry import METHOD_LABELS, make_method
from traitcast.models.samplers import fit_batch, get_requirements, should_run_sequentially
from traitcast.quality_control.filters import Filters
from traitcast.runtime.context import ExecutionContext
from traitcast.workflows.fit_memory import reserve_fit_memory
from traitcast.workflows.fixed_effects import append_principal_components
from traitcast.workflows.inputs import WorkflowInputs
from traitcast.workflows.joint_fit import (
    fit_jointly,
    select_joint_traits,
    write_joint_outputs,
)
from traitcast.workflows.outputs import (
    REPORT_FILENAME,
    SUMMARY_FILENAME,
    FitResult,
    write_fit_outputs,
)
from traitcast.workflows.qc_filters import filter_phenotyped_samples

logger = logging.getLogger(__name__)

# One trait's extra chains are cheap, because they share the decoding. Many traits share it anyway.
_MANY_TRAITS = 4
_MANY_TRAITS_CHAINS = 2


class _PreparedTrait(NamedTuple):
    method: Method
    data: TrainingData
    training: TrainingData  # with any principal components among the covariates
    is_rare: Mask
    varies: Mask
    n_missing: int


@dataclass(frozen=True)
class IndividualLevelFitJob:
    """The settings with which every trait is fitted.

    ``external_sources`` are the ``sumstats``, ``ld`` and ``unlabeled`` arguments of `Auto`.
    ``finalize`` modifies each model while it still has every variant of its genotypes.
    """

    method: str
    settings: dict[str, Any]
    prevalence: float | None
    filters: Filters
    pcs: int
    report: bool
    provenance_record: dict[str, str]
    external_sources: dict[str, Any] = field(default_factory=dict)
    joint: bool | None = None
    joint_fits: dict[str, JointTraitFit] = field(default_factory=dict)
    finalize: Callable[[FittedModel], FittedModel] | None = None
    has_family_folds: bool = True

    def fit_traits(
        self, inputs: WorkflowInputs, out: Path, output_directory: Path, directories: dict[str, str]
    ) -> dict[str, FitResult]:
        """Fit each trait, and write its directory in ``output_directory``, which stages ``out``."""
        inputs.check_prevalence_applies(self.prevalence)
        traits = inputs.traits
        joint_names = select_joint_traits(traits, self.joint, self.method)
        n_concurrent_fits = min(len(traits), traits[0].context.n_threads)
        reserve_fit_memory(
            inputs, n_concurrent_fits, [self.method], self.settings, len(traits), len(joint_names)
        )
        traits = inputs.load_trait_genotypes() if len(traits) > 1 else traits
        if not joint_names:
            return self._fit_each_trait(traits, output_directory, directories)
        genotypes = traits[0].genotypes.union_samples([data.genotypes for data in traits])
        traits = [
            filter_phenotyped_samples(data, self.filters).merge_duplicates() for data in traits
        ]
        joint_traits = [data for data in traits if data.trait.name in joint_names]
        job = replace(self, filters=Filters()).fit_joint_model(
            genotypes, joint_traits, out, output_directory
        )
        return job._fit_each_trait(traits, output_directory, directories)

    def fit_joint_model(
        self, genotypes: Genotypes, traits: list[TrainingData], out: Path, output_directory: Path
    ) -> Self:
        """Write the summary of `fit_jointly`, and return a job whose models include its effects."""
        check_outputs(out, [SUMMARY_FILENAME] + [REPORT_FILENAME] * self.report)
        logger.info(f"Estimating the covariances of {len(traits):,} traits.")
        joint_fit = fit_jointly(genotypes, traits, self.method, self.settings, self.pcs)
        write_joint_outputs(joint_fit, self.provenance_record, out, output_directory, self.report)
        return replace(self, joint_fits=joint_fit.traits)

    def _fit_each_trait(
        self, traits: list[TrainingData], output_directory: Path, directories: dict[str, str]
    ) -> dict[str, FitResult]:
        context = traits[0].context
        fits = {}
        requirements = [get_requirements(self._make_method(data), data) for data in traits]
        if not self.filters.is_disabled:  # each trait may keep different variants
            requirements = [replace(each, n_lanes=0) for each in requirements]
        job = self
        has_many_traits = sum(each.n_lanes > 0 for each in requirements) >= _MANY_TRAITS
        if has_many_traits and self.settings.get("n_chains") is None:
            job = replace(self, settings=self.settings | {"n_chains": _MANY_TRAITS_CHAINS})
            requirements = [replace(each, n_lanes=_MANY_TRAITS_CHAINS) for each in requirements]
        batches = plan_batches(requirements)
        batch_results = context.map_distributed(
            job.fit_batch,
            [[traits[index] for index in batch] for batch in batches],
            "trait",
            use_all_threads=should_run_sequentially(batches, context),
        )
        with context.track_progress("Fitting", len(traits)) as advance:
            for data, fit in zip(traits, chain.from_iterable(batch_results), strict=True):
                write_fit_outputs(output_directory / directories[data.trait.name], fit, self.report)
                fits[data.trait.name] = fit
                advance(1)
        return fits

    def fit_batch(self, traits: list[TrainingData], context: ExecutionContext) -> list[FitResult]:
        """Fit traits that share passes, and so keep no copies of their genotypes meanwhile."""
        traits = [data.with_context(context) for data in traits]
        if len(traits) == 1:
            traits = [filter_phenotyped_samples(traits[0].load(), self.filters).prepare()]
        prepared = [self._prepare_trait(data.merge_duplicates()) for data in traits]
        first = prepared[0]
        if isinstance(first.method, Auto):
            result = first.method.fit_stacked_model(
                first.training, has_family_folds=self.has_family_folds, **self.external_sources
            )
            return [self._finish_trait(first, result.model, result.gwas_checks)]
        models = (
            fit_batch([(trait.method, trait.training) for trait in prepared], context)
            if len(traits) > 1
            else [first.method.fit_model(first.training)]
        )
        return list(map(self._finish_trait, prepared, models))

    def _make_method(self, data: TrainingData) -> Method:
        if self.method.lower() in JOINT_METHOD_CLASSES and data.trait.name in self.joint_fits:
            return self.joint_fits[data.trait.name].make_method(self.method.lower(), self.settings)
        return make_method(
            self.method,
            trait_type=data.trait.family.trait_type,
            prevalence=self.prevalence if data.trait.family.is_binary else None,
            **self.settings,
        )

    def _prepare_trait(self, data: TrainingData) -> _PreparedTrait:
        method = self._make_method(data)
        genotypes = data.genotypes.load()
        design = data.covariates
        is_rare = find_rare_variants(genotypes)
        varies = genotypes.moments.is_polymorphic
        n_called = genotypes.moments.n_called
        if n_missing := int((len(genotypes) - n_called[varies]).sum()):
            missing_rate = n_missing / (len(genotypes) * varies.sum())
            logger.info(f"{n_missing:,} missing calls ({missing_rate:.2%}) are mean-imputed.")
        if self.pcs:
            design = append_principal_components(
                data, compute_principal_components(genotypes, self.pcs)
            )
            logger.warning(
                "Predictions will leave out the differences along the components, which can cost "
                "much accuracy. Use --pcs only if the environment causes those differences."
            )
        logger.info(
            f"Fitting {METHOD_LABELS[method.name]} to {len(genotypes):,} samples and "
            f"{np.sum(varies & ~is_rare):,} variants."
        )
        pc_columns = list(range(data.covariates.shape[1], design.shape[1]))
        training = replace(data, covariates=design, training_only_columns=pc_columns)
        return _PreparedTrait(method, data, training, is_rare, varies, n_missing)

    def _finish_trait(
        self, trait: _PreparedTrait, model: FittedModel, checks: pl.DataFrame | None = None
    ) -> FitResult:
        method, data, _, is_rare, varies, n_missing = trait
        data = data.load()
        genotypes = data.genotypes
        if not isinstance(method, JointMethod) and (
            joint_fit := self.joint_fits.get(data.trait.name)
        ):
            model = joint_fit.update_model(model, replace(trait.training, genotypes=genotypes))
        model = self.finalize(model) if self.finalize else model
        if not isinstance(method, Auto):
            structure = detect_structure(genotypes, screen_only=True)  # it only decides a warning
            model = replace(model, summary=add_structure_summary(model.summary, structure))
        # New samples get average PCs.
        user_covariates = slice(len(model.covariate_effects) - self.pcs)
        model = replace(
            model,
            covariate_effects=model.covariate_effects[user_covariates],
            covariate_means=model.covariate_means[user_covariates],
            covariate_coding=data.coding.to_dict() if data.coding else None,
        )
        fitted_values = model.predict(genotypes, data.covariates) if self.report else None

        dropped_variants = dict(data.dropped_variants)
        # A GWAS of other samples may have given a rare variant a weight, and then it is retained.
        rare_count = genotypes.n_variants - len(model.drop_unused_variants(is_rare).weights)
        if rare_count:
            logger.info(f"{rare_count:,} variants have under five carriers, and are left out.")
            dropped_variants[RARE_VARIANT_REASON] = rare_count
        model = model.drop_unused_variants(~varies | is_rare)
        model = remove_rare_level_effects(model, data.covariates)
        model = add_component_covariates(model, genotypes, data.covariates)
        if n_monomorphic := genotypes.n_variants - len(model.weights) - rare_count:
            logger.info(
                f"{n_monomorphic:,} variants do not vary in these samples, and are left out."
            )
            dropped_variants["no variation in the training samples"] = n_monomorphic
        summary = replace(
            model.summary,
            trait_name=data.trait.name,
            phenotypes=data.get_summary().phenotypes,
            dropped_variants=dropped_variants,
            n_missing_calls=n_missing,
            provenance=self.provenance_record,
        )
        model = replace(model, summary=summary).record_ploidy(genotypes)
        return FitResult(model, data.response, fitted_values, checks)
