"""Base models of `Auto` that need no phenotypes: a polygenic score and imputed-trait trees."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.data.sumstats_alignment import align_with_sumstats
from traitcast.data.variants import VARIANT_SCHEMA
from traitcast.ld_statistics.in_sample_ld import compute_in_sample_ld
from traitcast.models import gwas_diagnostics
from traitcast.models.base import Seed, warn_unless_converged
from traitcast.models.base_models import SubstituteBaseModel
from traitcast.models.dpr import DPR
from traitcast.models.fitted_model import FittedModel
from traitcast.models.gwas_scores import GWASScores, ScoreAligner, get_gwas_summary
from traitcast.models.imputation import impute_trait
from traitcast.nonlinear.boosting_config import IMPUTED_TRAIT_BOOSTING_CONFIG
from traitcast.runtime.context import ExecutionContext

logger = logging.getLogger(__name__)

MIN_UNPHENOTYPED_SAMPLES = 1000
MAX_UNPHENOTYPED_SAMPLES = 30_000
_TREE_P_VALUE = 0.01
_MAX_TREE_VARIANTS = 1000
# In benchmarks/imputed_phenotypes.py, an imputed trait can add accuracy only if one locus
# dominates the score, and the phenotypes are too few to fit its nonlinear effects.
_MAX_PHENOTYPES_TO_IMPUTE = 999
_MIN_MAJOR_LOCUS_FRACTION = 0.5
_IMPUTED_WEIGHT_FRACTION = 0.2
_LOCUS_HALF_WIDTH = 500_000  # base pairs


@dataclass(frozen=True, eq=False)
class ExternalModels:
    """A polygenic score, the QC table of its GWAS, and a model of the imputed trait."""

    gwas_model: FittedModel
    gwas_checks: pl.DataFrame | None = None
    imputed_trait_model: FittedModel | None = None

    def build_scores(self, aligner: ScoreAligner) -> GWASScores:
        """Return the polygenic score, then any model of the imputed trait at the same scale."""
        gwas_model = self.gwas_model
        score = aligner.build_base_model("gwas", gwas_model, 1.0)
        data = aligner.get_adjusted_data()
        has_overlap = self.gwas_checks is not None and gwas_diagnostics.detect_sample_overlap(
            data, self.gwas_checks, score.genetic_values, aligner.dpr
        )
        if has_overlap and not aligner.can_replace_phenotypes(gwas_model):
            logger.warning(warning := gwas_diagnostics.GWAS_EXCLUDED_WARNING)
            return GWASScores([], aligner.dpr.summary, {}).add_warnings([warning])
        base_models = [score]
        if imputed_model := None if has_overlap else self.imputed_trait_model:
            trees = aligner.build_base_model(
                "imputed", replace(imputed_model, summary=gwas_model.summary), 0.0
            )
            base_models.append(
                SubstituteBaseModel(
                    **vars(replace(trees, source="unlabelled", is_linear=False)),
                    replaced_name=score.name,
                    fraction=_IMPUTED_WEIGHT_FRACTION,
                )
            )
        warnings = []
        if gwas_diagnostics.detect_sign_reversal(data, score.genetic_values):
            warnings.append(gwas_diagnostics.SIGN_REVERSAL_WARNING)
        if has_overlap:
            warnings.append(gwas_diagnostics.PHENOTYPES_EXCLUDED_WARNING)
        for warning in warnings:
            logger.warning(warning)
        summary = replace(
            aligner.dpr.summary,
            gwas=get_gwas_summary(gwas_model),
            n_imputed_samples=imputed_model.n_samples if imputed_model else 0,
            warnings=[*(gwas_model.summary.warnings or ()), *warnings],
        )
        return GWASScores(base_models, summary, {}, has_overlap)


def fit_external_models(
    phenotyped: Genotypes,
    stats: SummaryStats,
    ld: LDReference | None,
    unphenotyped: Genotypes | None,
    dpr: DPR,
    *,
    linear: bool,
    n_phenotypes: int | None = None,
) -> ExternalModels:
    """Fit the polygenic score and, if they can add accuracy, trees to the imputed trait.

    Only the variants of ``phenotyped`` are used, because stacking weights are fitted there.
    ``n_phenotypes`` is by default its sample count.
    """
    phenotyped, stats, _ = align_with_sumstats(phenotyped, stats, 1)

    def fit_score(context: ExecutionContext) -> tuple[FittedModel, pl.DataFrame]:
        panel = phenotyped
        if ld is None and unphenotyped is not None and len(unphenotyped) > len(phenotyped):
            panel = align_with_sumstats(unphenotyped, stats, 1)[0]
        logger.info("Fitting DPR to the GWAS.")
        reference = ld or compute_in_sample_ld(panel.with_context(context))
        model, checks = dpr.fit_gwas_model(stats, reference.with_context(context))
        warn_unless_converged(model, "The GWAS")
        return model, checks

    gwas_model, checks = phenotyped.context.load_or_compute("gwas", fit_score)
    if unphenotyped is None or linear:
        return ExternalModels(gwas_model, checks)
    n_phenotypes = len(phenotyped) if n_phenotypes is None else n_phenotypes
    if reason := _find_reason_not_to_impute(
        gwas_model, phenotyped, n_phenotypes, len(unphenotyped)
    ):
        logger.info(f"The trait of the unphenotyped samples is not imputed: {reason}.")
        return ExternalModels(gwas_model, checks)
    cohort = unphenotyped[:: -(-len(unphenotyped) // MAX_UNPHENOTYPED_SAMPLES)]
    logger.info(f"Imputing the trait of {len(cohort):,} unphenotyped samples.")
    imputed_trait_model = phenotyped.context.load_or_compute(
        "imputed",
        lambda context: _fit_trees_to_imputed_trait(
            cohort.with_context(context), stats, dpr.random_state
        ),
    )
    return ExternalModels(gwas_model, checks, imputed_trait_model)


def compute_major_locus_fraction(model: FittedModel, genotypes: Genotypes) -> float:
    """Return the fraction of the score's variance from the megabase around its largest effect."""
    genotypes, indices, swapped = model.match_genotypes(genotypes)
    weights = model.weights[indices] * np.where(swapped, -1, 1)
    lead = genotypes.variants.row(
        int(np.argmax(weights**2 * genotypes.moments.variance)), named=True
    )
    is_near = (pl.col("chromosome") == pl.lit(lead["chromosome"], pl.String)) & (
        (pl.col("position") - pl.lit(lead["position"], pl.Int64)).abs() <= _LOCUS_HALF_WIDTH
    )
    is_lead = pl.col("variant_id") == pl.lit(lead["variant_id"], pl.String)
    in_locus = genotypes.variants.select((is_near | is_lead).fill_null(False)).to_series()
    scores = genotypes.centred() @ np.column_stack([weights * in_locus.to_numpy(), weights])
    locus_variance, total_variance = scores.var(axis=0)
    return float(locus_variance / (total_variance or np.inf))


def _find_reason_not_to_impute(
    gwas_model: FittedModel, genotypes: Genotypes, n_phenotypes: int, n_unphenotyped: int
) -> str | None:
    if n_unphenotyped < MIN_UNPHENOTYPED_SAMPLES:
        return f"{n_unphenotyped:,} are too few to train on (minimum {MIN_UNPHENOTYPED_SAMPLES:,})"
    if n_phenotypes > _MAX_PHENOTYPES_TO_IMPUTE:
        return f"that adds nothing to {_MAX_PHENOTYPES_TO_IMPUTE + 1:,} or more phenotypes"
    fraction = compute_major_locus_fraction(gwas_model, genotypes)
    if fraction < _MIN_MAJOR_LOCUS_FRACTION:
        return (
            f"that adds nothing unless one locus has {_MIN_MAJOR_LOCUS_FRACTION:.0%} of the "
            f"score's variance, and the leading one has {fraction:.0%}"
        )
    return None


def _fit_trees_to_imputed_trait(
    cohort: Genotypes, stats: SummaryStats, seed: Seed
) -> FittedModel | None:
    """Fit the best pipeline of He et al.: boosted trees on an LS-imputed trait."""
    from traitcast.nonlinear.boosting import fit_boosted_trees

    top_p_value = stats.table["p_value"].sort().head(_MAX_TREE_VARIANTS)[-1]
    cohort, stats, _ = align_with_sumstats(cohort, stats, 1)
    is_selected = stats.table["p_value"].to_numpy() <= min(top_p_value, _TREE_P_VALUE)
    if not is_selected.any():
        return None
    imputed_trait = impute_trait(cohort, stats, random_state=seed).values
    selected_genotypes = cohort[:, is_selected].load()
    trees = fit_boosted_trees(
        selected_genotypes,
        imputed_trait,
        settings=IMPUTED_TRAIT_BOOSTING_CONFIG,
        rng=np.random.default_rng(seed),
    )
    if trees is None:
        return None
    means = selected_genotypes.moments.mean
    return FittedModel(
        "xgboost",
        selected_genotypes.variants.select(*VARIANT_SCHEMA),
        0 * means,
        means,
        n_samples=len(selected_genotypes),
        terms=(trees,),
    )
