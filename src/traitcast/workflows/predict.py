"""Score samples with fitted models and published scores."""

import logging
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.atomic_write import stage_command_output
from traitcast.io.genotypes.haploid_calls import read_haploid_mask
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.tables.id_lists import read_sample_mask, read_variant_mask
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.io.tables.table_output import write_table
from traitcast.metrics.accuracy import check_prevalence
from traitcast.models.fitted_model import MIN_OVERLAP
from traitcast.workflows.conditional_prediction import (
    add_joint_scorers,
    condition_predictions,
    read_trait_table,
)
from traitcast.workflows.crosses import check_cross_options, predict_crosses
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_memory,
)
from traitcast.workflows.options import MissingOption, OrientationOption, PloidyOption
from traitcast.workflows.path_lists import PathList
from traitcast.workflows.score_calibration import ScoreCalibration
from traitcast.workflows.score_columns import build_prediction_columns, build_score_columns
from traitcast.workflows.score_computation import (
    compute_scores,
    log_haploid_coding,
    score_reference,
)
from traitcast.workflows.score_matching import (
    GenotypeInput,
    VariantFilter,
    match_scorers,
)
from traitcast.workflows.score_transfer import ScoreTransfer, transfer_absent_weights
from traitcast.workflows.scored_genotypes import open_scored_genotypes
from traitcast.workflows.scorers import Scorer, read_scorers
from traitcast.workflows.selection_index import INDEX_COLUMN, parse_index_weights

logger = logging.getLogger(__name__)


@define_job
def predict(
    job: Job,
    /,
    *,
    model: PathList,
    genotypes: str | Path,
    out: str | Path,
    covariates: str | Path | None = None,
    phenotypes: str | Path | None = None,
    index: str | None = None,
    crosses: str | Path | None = None,
    morgans: float = 1.0,
    missing: MissingOption = None,
    keep: str | Path | None = None,
    extract: str | Path | None = None,
    ld: str | Path | None = None,
    reference: str | Path | None = None,
    adjust_ancestry: bool = True,
    prevalence: float | None = None,
    uncertainty: bool = False,
    min_overlap: float = MIN_OVERLAP,
    haploid_copies: int = 2,
    chain: str | Path | None = None,
    ploidy: PloidyOption = None,
    orientation: OrientationOption = None,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
) -> pl.DataFrame:
    """Predict the trait of each sample in a genotype file.

    Parameters
    ----------
    model
        The directory that fit wrote, a model file, or a scoring file from the PGS Catalog,
        PRS-CS or PLINK. Several, comma-separated, are applied in one pass.
    genotypes
        A PLINK prefix or a genotype file.
    out
        The table to write, with a row for each sample.
    covariates
        A table of the model's covariates. Without it, they are taken to be average.
    phenotypes
        For a joint model, a table of the traits. Each prediction is then conditional on the
        sample's other traits: it predicts a record, and is not a breeding value.
    index
        Add a selection index, the sum of breeding values with weights such as yield=1,height=-0.5.
    crosses
        A table of two columns, the IDs of genotyped parents, or of one to cross all pairs. The
        output has a row for each cross: its hybrid, and its progeny's mean, SD and coancestry.
    morgans
        For --crosses, the genetic length of the average chromosome.
    keep
        A file of the sample IDs to score.
    extract
        A file of the variant IDs to use, as the genotypes name them.
    ld
        An LD reference of the samples' ancestry, in any form that fit takes. The weights of
        variants that the genotypes lack are transferred to the variants in LD with them.
    reference
        Genotypes of a reference population. Adds each score's z and percentile there. Only
        variants that both sets of genotypes have are used.
    adjust_ancestry
        Compare each sample with reference samples of its own ancestry, not with all of them.
    prevalence
        The proportion of cases in the population. Turns the prediction of a scoring file, or of a
        model of a GWAS, into absolute risk.
    uncertainty
        Add each breeding value's standard deviation and reliability, which allow for absent
        variants and missing calls.
    min_overlap
        The minimum fraction of the model's variants that must match the genotypes.
    haploid_copies
        How many copies a haploid call, such as a male's X, counts as: 2, or 1 for a scoring file
        whose weights were estimated with haploid calls coded 0 or 1.
    chain
        A UCSC chain file that lifts the scores' positions to the genome build of the genotypes.

    Returns
    -------
    DataFrame
        FID, IID and ``prediction`` or, for several scores, a column under the name of each.

    Raises
    ------
    InputError
        If a score matches too few variants, after the other scores have been written.
    """
    if not 0 <= min_overlap <= 1:
        raise InputError(f"--min-overlap is a fraction from 0 to 1, not {min_overlap}.")
    check_prevalence(prevalence)
    scorers = read_scorers(model, chain)
    has_several_scores = sum(len(scorer.names) for scorer in scorers) > 1
    _check_haploid_copies(haploid_copies, scorers)
    index_weights = parse_index_weights(index, scorers)
    reported_names = [name for scorer in scorers for name in scorer.names]
    if crosses:
        sample_options = {
            "phenotypes": phenotypes,
            "covariates": covariates,
            "keep": keep,
            "ld": ld,
            "reference": reference,
        }
        check_cross_options(
            morgans, sample_options | {"prevalence": prevalence, "uncertainty": uncertainty}
        )
    if phenotypes:
        scorers = add_joint_scorers(scorers, chain)
    with (
        open_job_context(job, out),
        stage_command_output(out) as staged_path,
    ):
        read_options = ReadOptions(ploidy, orientation)
        target = open_scored_genotypes(genotypes, scorers, read_options)
        _check_options(scorers, uncertainty, covariates, None if keep or crosses else genotypes)
        haploid_mask = read_haploid_mask(genotypes) if haploid_copies == 1 else None
        if keep:
            kept_rows = read_sample_mask(keep, target.samples)
            target = target[kept_rows]
            haploid_mask = None if haploid_mask is None else haploid_mask[kept_rows]
        _reserve_scoring_memory(target, scorers, uncertainty, has_covariates=bool(covariates))
        covariate_table = None
        if covariates:
            covariate_table = read_sample_table(covariates, missing=missing).align(target.samples)
        variant_filter = panel = None
        if extract:
            variant_filter = VariantFilter(extract, read_variant_mask(extract, target.variants))
        if reference:
            panel = GenotypeInput(
                reference, open_scored_genotypes(reference, scorers, read_options)
            )
        matched = match_scorers(
            scorers, GenotypeInput(genotypes, target), min_overlap, variant_filter, panel
        )
        matched.require_scores(index_weights)
        if crosses or phenotypes:
            matched.require_scores(matched.failures)
        if crosses:
            table = predict_crosses(crosses, target, matched, index_weights, morgans)
            write_table(table, staged_path)
            logger.info(f"Predicted {len(table):,} crosses, for {out}.")
            return table
        scorers = matched.scorers
        matchings = matched.matchings
        log_haploid_coding(target, matchings, haploid_copies)
        transfers: list[ScoreTransfer | None] = [None] * len(scorers)
        if ld:
            transfers = transfer_absent_weights(
                ld, matched, target, variant_filter, panel, read_options, haploid_copies
            )
        reference_scores: list[Floats | None] = [None] * len(scorers)
        if panel:
            scorers, reference_scores[:] = score_reference(
                panel, matched, transfers, haploid_copies
            )
        calibration = ScoreCalibration.from_samples(
            target, panel, matched, prevalence, adjust_ancestry=adjust_ancestry
        )

        results = {}
        proxy_scores = [transfer.target if transfer else None for transfer in transfers]
        for scorer, matching, transfer, (sums, call_rates), reference_score in zip(
            scorers,
            matchings,
            transfers,
            compute_scores(target, scorers, matchings, proxy_scores, haploid_mask),
            reference_scores,
            strict=True,
        ):
            scored_indices = matching.query_indices
            if transfer:
                scored_indices = np.append(scored_indices, transfer.variants.indices)
            for row, name in enumerate(scorer.names):
                columns = {"prediction": sums[row]}
                if fitted_model := scorer.model:
                    assigned_samples = fitted_model.assign_families(
                        target[:, matching.target_indices], matching.query_indices, matching.swapped
                    )
                    family_effects = fitted_model.look_up_family_effects(assigned_samples)
                    columns = build_prediction_columns(
                        fitted_model,
                        sums[row] + family_effects,
                        assigned_samples,
                        target,
                        matching,
                        covariate_table,
                        uncertainty,
                        transfer.variants if transfer else None,
                    )
                reference_sums = None if reference_score is None else reference_score[row]
                columns = calibration.add_columns(
                    columns, scorer, scored_indices, row, sums[row], reference_sums
                )
                if fitted_model:
                    mean_sum = (
                        scorer.weights[-1, matching.query_indices]
                        @ fitted_model.means[matching.query_indices]
                    )
                    breeding_values = sums[-1] - mean_sum + family_effects
                    columns |= {"breeding_value": breeding_values, "call_rate": call_rates}
                results[name] = columns
        if phenotypes:
            trait_table = read_trait_table(phenotypes, scorers, missing).align(target.samples)
            condition_predictions(results, scorers, trait_table, has_covariates=bool(covariates))
            results = {name: results[name] for name in reported_names}
        output_columns = build_score_columns(results, has_several_scores)
        if index_weights:
            values = [results[name]["breeding_value"] for name in index_weights]
            output_columns.append(
                pl.Series(INDEX_COLUMN, np.dot([*index_weights.values()], values))
            )
        scores = target.samples.hstack(output_columns)
        if (coordinates := calibration.coordinates) and coordinates.is_outside.any():
            scores = scores.with_columns(outside_reference=coordinates.is_outside.astype(int))
        write_table(scores, staged_path)
    logger.info(f"Wrote the predictions of {len(scores):,} samples to {out}.")
    matched.raise_failures(out)
    return scores


def _check_options(
    scorers: list[Scorer],
    uncertainty: bool,
    covariates: str | Path | None,
    unfiltered_genotypes_path: str | Path | None,
) -> None:
    for scorer in scorers:
        fitted_model = scorer.model
        path = scorer.path
        if uncertainty and (fitted_model is None or fitted_model.draws is None):
            raise InputError(f"{path} has no posterior draws, so leave out --uncertainty.")
        has_covariates = bool(fitted_model and fitted_model.covariate_coding)
        if covariates and not has_covariates:
            logger.warning(f"{path} has no named covariates, so {covariates} does not affect it.")
        elif has_covariates and not covariates:
            logger.info(f"Without --covariates, those of {path} are taken to be average.")
        if fitted_model is None:
            logger.info(f"The scores of {path} are sums on the scale of its weights.")
        elif unfiltered_genotypes_path and (fitted_model.summary.provenance or {}).get(
            "genotypes"
        ) == str(unfiltered_genotypes_path):
            logger.warning(
                f"{path} was fitted to {fitted_model.n_samples:,} samples of "
                f"{unfiltered_genotypes_path}. Their predictions will look more accurate than "
                "those of new samples."
            )


def _check_haploid_copies(haploid_copies: int, scorers: list[Scorer]) -> None:
    if haploid_copies not in (1, 2):
        raise InputError(f"--haploid-copies must be 1 or 2, not {haploid_copies}.")
    if haploid_copies == 1 and (paths := [scorer.path for scorer in scorers if scorer.model]):
        raise InputError(
            f"{paths[0]} was fitted with haploid calls counted twice. --haploid-copies 1 applies "
            "only to scoring files."
        )


def _reserve_scoring_memory(
    target: Genotypes, scorers: list[Scorer], uncertainty: bool, *, has_covariates: bool
) -> None:
    """Reserve a few floats per weight and score, and per draw if ``uncertainty``."""
    n_weights = sum(scorer.weights.size for scorer in scorers)
    n_sums = sum(len(scorer.names) for scorer in scorers) + 32 * uncertainty
    models = [scorer.model for scorer in scorers if scorer.model and has_covariates]
    column_count = max((len(model.covariate_effects) for model in models), default=0)
    reserve_memory(
        target.shape,
        per_variant=32 * n_weights / target.n_variants,
        per_sample=32 * (n_sums + column_count),
    )
