"""Typed results of a fit, with their keys in ``summary.json`` and in a model file.

A key never changes once released. To add a result, add a field with a key and a default of None,
so that earlier files still load. `json_fields` describes the annotations.
"""

from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class SolverDiagnostics:
    """What an inference method reports about its run. Each sets only its own fields."""

    n_chains: Annotated[int | None, "n_chains"] = None
    n_iterations: Annotated[int | None, "n_iterations"] = None
    # As a fraction of the predictions' variance.
    monte_carlo_error: Annotated[float | None, "sampling_error_of_predictions"] = None
    heritability_r_hat: Annotated[float | None, "heritability_r_hat"] = None
    heritability_ess: Annotated[float | None, "heritability_effective_draws"] = None
    elbo: Annotated[float | None, "elbo"] = None
    enrichment_slopes: Annotated[dict[str, float] | None, "enrichment"] = None
    n_components: Annotated[int | None, "n_components"] = None
    prediction_variance: Annotated[float | None, "variance_of_predictions"] = None
    phi_by_chromosome: Annotated[dict[str, float] | None, "phi"] = None
    regions: Annotated[list[dict[str, Any]] | None, "regions"] = None
    penalty: Annotated[float | None, "penalty"] = None
    n_selected: Annotated[int | None, "n_selected"] = None
    n_clumps: Annotated[int | None, "n_clumps"] = None
    validation_r2: Annotated[float | None, "held_out_r2"] = None
    n_validation_samples: Annotated[int | None, "n_held_out"] = None
    n_trees: Annotated[int | None, "n_trees"] = None
    boosting_settings: Annotated[dict[str, float] | None, "boosting"] = None
    n_networks: Annotated[int | None, "n_networks"] = None


@dataclass(frozen=True)
class HarmonizationSummary:
    """How a GWAS agrees with its LD reference. ``matching`` is `VariantMatching.to_dict`."""

    matching: Annotated[dict[str, Any], "matching"]
    n_ld_samples: Annotated[int | None, "n_ld_samples"]
    ld_mismatch: Annotated[float, "ld_mismatch"]
    ld_inflation: Annotated[float, "ld_inflation"]
    implied_trait_sd: Annotated[float | None, "implied_trait_sd"]


@dataclass(frozen=True)
class Accuracy:
    r2: Annotated[float, "r2"]
    auc: Annotated[float | None, "auc"] = None


@dataclass(frozen=True)
class GeneticAccuracy:
    """The squared partial correlation of genetic values with the trait, given the covariates.

    It is measured in all samples, in those with no close relative in training, and within the
    groups that ``group_kind`` names: "families", "ancestry groups" or both.
    """

    partial_r2: Annotated[float, "partial_r2"]
    partial_r2_interval: Annotated[tuple[float, float], "partial_r2_interval"]
    unrelated_r2: Annotated[float | None, "unrelated_r2"]
    unrelated_r2_interval: Annotated[tuple[float, float] | None, "unrelated_r2_interval"]
    within_group_r2: Annotated[float | None, "within_group_r2"]
    within_group_r2_interval: Annotated[tuple[float, float] | None, "within_group_r2_interval"]
    group_kind: Annotated[str | None, "groups"]

    @property
    def has_genetic_signal(self) -> bool:
        """Whether any accuracy is significant, other than only between groups."""
        intervals = self.partial_r2_interval, self.within_group_r2_interval
        return (
            any(interval and interval[0] for interval in intervals)
            and not self.is_only_between_groups
        )

    @property
    def is_only_between_groups(self) -> bool:
        """Whether the accuracy within groups is not significant, and significantly lower."""
        if not self.within_group_r2_interval or not self.partial_r2_interval[0]:
            return False
        low, high = self.within_group_r2_interval
        return not low and high < self.partial_r2 and not self._predicts_new_families

    @property
    def _predicts_new_families(self) -> bool:
        """With ancestry groups too, new families could be predicted by their ancestry alone."""
        interval = self.unrelated_r2_interval
        return self.group_kind == "families" and bool(interval and interval[0])


@dataclass(frozen=True)
class GWASGains:
    """Gains in the linear stack's R2, given the covariates and ancestry.

    ``by_gwas`` is what each GWAS adds to the phenotypes and the other GWAS, all fitted separately.
    ``joint`` is what their joint fit adds to that.
    """

    by_gwas: Annotated[dict[str, float], "by_gwas"]
    joint: Annotated[float, "joint"]


@dataclass(frozen=True)
class AncestryGroupSummary:
    """Out-of-fold accuracy and calibration in one ancestry group, numbered from 1 by size.

    ``population`` is that of the LD reference whose allele frequencies the group has. If the
    stacking weights vary with ancestry, ``stacking_weights`` are those at the group's ``centroid``.
    """

    number: Annotated[int, "group"]
    n_samples: Annotated[int, "n_samples"]
    partial_r2: Annotated[float, "partial_r2"]
    partial_r2_interval: Annotated[tuple[float, float], "partial_r2_interval"]
    observed_mean: Annotated[float, "observed_mean"]
    predicted_mean: Annotated[float, "predicted_mean"]
    calibration_slope: Annotated[float | None, "calibration_slope"]
    calibration_slope_interval: Annotated[tuple[float, float] | None, "calibration_slope_interval"]
    population: Annotated[str | None, "population"] = None
    auc: Annotated[float | None, "auc"] = None
    gwas_gains: Annotated[GWASGains | None, "gwas_gains"] = None
    stacking_weights: Annotated[dict[str, float] | None, "members"] = None
    centroid: Annotated[list[float] | None, "centroid"] = None

    @property
    def label(self) -> str:
        return f"{self.number} (like {self.population})" if self.population else str(self.number)


@dataclass(frozen=True)
class CrossValidationSummary:
    """Out-of-fold accuracy of a stack, of the stack after each source, and of each base model."""

    accuracy: Accuracy
    r2_interval: Annotated[tuple[float, float], "r2_interval"]
    n_samples: Annotated[int, "n_samples"]
    n_folds: Annotated[int, "n_folds"]
    by_source: Annotated[dict[str, Accuracy], "sources"]
    by_base_model: Annotated[dict[str, Accuracy], "candidates"]
    genetic: GeneticAccuracy | None = None
    # Of the stack's linear members, if it also has nonlinear ones.
    linear_genetic: Annotated[GeneticAccuracy | None, "linear"] = None
    ancestry_groups: Annotated[list[AncestryGroupSummary] | None, "ancestry_groups"] = None
    gwas_gains: Annotated[GWASGains | None, "gwas_gains"] = None


@dataclass(frozen=True)
class SexCovariate:
    """The implicit sex covariate. The sex of new samples can be inferred from ``chromosome``."""

    male_effect: Annotated[float, "male_effect"]
    male_fraction: Annotated[float, "male_fraction"]
    chromosome: Annotated[str | None, "chromosome"]


@dataclass(frozen=True)
class CovariateLevels:
    """The deviation of each level of an integer covariate from that covariate's slope."""

    column: Annotated[int, "column"]
    levels: Annotated[list[float], "levels"]
    deviations: Annotated[list[float], "deviations"]


@dataclass(frozen=True)
class PhenotypeSummary:
    """How the trait and the covariates were read, and the samples dropped, by reason."""

    trait_type: Annotated[str, "trait_type"]
    case: Annotated[str | None, "case"]
    covariate_names: Annotated[list[str], "covariates"]
    dropped_samples: Annotated[dict[str, int], "dropped_samples"]


@dataclass(frozen=True)
class MixedModelSummary:
    """The variance of each term of a mixed model of records, and the records dropped, by reason."""

    variance_components: Annotated[dict[str, float], "variance_components"]
    standard_errors: Annotated[dict[str, float], "variance_component_standard_errors"]
    converged: Annotated[bool, "variance_components_converged"]
    n_records: Annotated[int, "n_records"]
    n_individuals: Annotated[int, "n_individuals"]
    dropped_records: Annotated[dict[str, int], "dropped_records"]


@dataclass(frozen=True)
class FamilyProfile:
    """A family's mean features, one digit each, and the largest distance of a member from them."""

    centroid: Annotated[str, "centroid"]
    max_distance: Annotated[float, "max_distance"]


@dataclass(frozen=True)
class FamilyEffects:
    """The random effects of tested families by FID, which predictions include.

    ``error_offsets`` is what a family adds to the error variance of its members' marker scores.
    An untested family adds ``variance``.
    """

    variance: Annotated[float, "variance"]
    effects: Annotated[dict[str, float], "effects"]
    error_offsets: Annotated[dict[str, float], "error_offsets"]
    panel_ids: Annotated[list[str], "panel_ids"]
    profiles: Annotated[dict[str, FamilyProfile], "profiles"]


@dataclass(frozen=True)
class JointSummary:
    """A trait's covariances with each trait of a joint fit, and the stack of its joint models."""

    genetic_covariances: Annotated[dict[str, float], "genetic_covariances"]
    residual_covariances: Annotated[dict[str, float], "residual_covariances"]
    stacking_weights: Annotated[dict[str, float] | None, "members"] = None
    # Out of fold, of the linear models, given the covariates.
    single_trait_r2: Annotated[float | None, "single_trait_r2"] = None
    stacked_r2: Annotated[float | None, "stacked_r2"] = None


@dataclass(frozen=True)
class FitSummary:
    """Results and input accounting of a fit. A field that does not apply is None."""

    diagnostics: SolverDiagnostics = SolverDiagnostics()
    warnings: Annotated[list[str] | None, "warnings"] = None
    # Of a fit to a GWAS. A stack has the summary of its own such fit in `gwas`.
    harmonization: HarmonizationSummary | None = None
    weight_units: Annotated[str | None, "weight_units"] = None
    heritability_scale: Annotated[str | None, "heritability_scale"] = None
    n_gwas_samples: Annotated[int | None, "n_samples"] = None
    # Of a stack.
    gwas: Annotated["FitSummary | None", "gwas"] = None
    gwas_by_name: Annotated["dict[str, FitSummary] | None", "gwas_by_name"] = None
    gwas_correlations: Annotated[dict[str, dict[str, float | None]] | None, "gwas_correlations"] = (
        None
    )
    n_imputed_samples: Annotated[int | None, "n_imputed_samples"] = None
    cross_validation: Annotated[CrossValidationSummary | None, "cross_validation"] = None
    stacking_weights: Annotated[dict[str, float] | None, "members"] = None
    # Of a fit to phenotypes: the variance of its additive values in the training samples, and a
    # clause on their families and ancestry groups.
    fitted_variance: Annotated[float | None, "variance_of_fitted_values"] = None
    sample_structure: Annotated[str | None, "sample_structure"] = None
    # Effects of implicit covariates, which predictions include.
    sex_covariate: Annotated[SexCovariate | None, "sex_covariate"] = None
    covariate_levels: Annotated[list[CovariateLevels] | None, "covariate_levels"] = None
    # Of a fit to records.
    mixed_model: MixedModelSummary | None = None
    family_effects: Annotated[FamilyEffects | None, "family_effects"] = None
    joint: Annotated[JointSummary | None, "joint"] = None
    # Inputs.
    trait_name: Annotated[str | None, "trait"] = None
    phenotypes: PhenotypeSummary | None = None
    dropped_variants: Annotated[dict[str, int] | None, "dropped_variants"] = None
    ploidy: Annotated[int | None, "ploidy"] = None  # of the dosages as written, if above 2
    n_missing_calls: Annotated[int | None, "n_missing_calls"] = None
    provenance: Annotated[dict[str, str] | None, "provenance"] = None

    @property
    def covariate_names(self) -> list[str]:
        return self.phenotypes.covariate_names if self.phenotypes else []
