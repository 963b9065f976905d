"""Read and preprocess each gene's expression and cis variants."""

import logging
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data.carriers import RARE_VARIANT_REASON, find_rare_variants
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError, check_option_names, format_examples
from traitcast.io.genotypes.reader import open_genotypes
from traitcast.quality_control.filters import Filters
from traitcast.twas import expression_preprocessing as steps
from traitcast.twas.expression_file import read_expression
from traitcast.twas.genes import MAX_POSITION, ExpressionMatrix, find_cis_variants
from traitcast.twas.gtf import read_gtf
from traitcast.twas.predictdb import add_predictdb_ids
from traitcast.workflows.job_context import reserve_memory
from traitcast.workflows.options import get_read_options
from traitcast.workflows.sample_selection import Names, format_reason_counts, split_names
from traitcast.workflows.twas_cohort import ExpressionCohort, select_expression_cohort
from traitcast.workflows.twas_options import ExpressionOptions

logger = logging.getLogger(__name__)

DEFAULT_CIS_WINDOW = 100_000
# Ten copies of the expression, three of its smaller Gram matrix, and the database's keys.
_BYTES_PER_EXPRESSION_VALUE = 80
_BYTES_PER_GRAM_ELEMENT = 24
_BYTES_PER_VARIANT_KEY = 100
_DEFAULT_GENE_TYPES = ("protein_coding", "lincRNA", "lncRNA")  # GENCODE 31 renamed the second
_SCALE_DESCRIPTIONS = {
    "counts": "counts, so they are scaled to each sample's depth and logged",
    "linear": "abundances such as TPM, so they are logged",
    "log": "logs or already normalised, so they are used as they are",
}


@dataclass(frozen=True, eq=False)
class PreprocessedExpression:
    """Every gene of the file, with a ``status`` that is null unless it is excluded.

    ``values`` has shape (n_genes, n_samples), and ``windows`` has each trainable gene's
    column indices in ``genotypes``. ``variants`` includes the PredictDB keys.
    """

    genes: pl.DataFrame
    values: Floats
    genotypes: Genotypes
    variants: pl.DataFrame
    windows: list[Integers]
    summary: dict[str, Any]


def preprocess_expression(
    genotypes: str | Path,
    expression: str | Path,
    filters: Filters,
    seed: int,
    **options: Unpack[ExpressionOptions],
) -> PreprocessedExpression:
    """Join the files by sample, filter genes and variants, and regress out confounders."""
    check_option_names(options, ExpressionOptions)
    window_size = (
        DEFAULT_CIS_WINDOW if (window_size := options.get("window")) is None else window_size
    )
    if not 0 <= window_size <= MAX_POSITION:
        raise InputError(
            f"--window must be from 0 to {MAX_POSITION:,} base pairs, not {window_size:,}."
        )
    data = open_genotypes(genotypes, get_read_options(options))
    missing = split_names(options.get("missing")) or None
    raw_expression = _add_gene_coordinates(
        read_expression(expression, data.samples, missing=missing), expression, options
    )
    n_genes, n_measured = raw_expression.values.shape
    per_sample = _BYTES_PER_EXPRESSION_VALUE * n_genes + _BYTES_PER_GRAM_ELEMENT * min(
        n_genes, n_measured
    )
    reserve_memory(
        (n_measured, data.n_variants), per_variant=_BYTES_PER_VARIANT_KEY, per_sample=per_sample
    )
    cohort = select_expression_cohort(data, raw_expression, expression, filters, options)

    data = cohort.genotypes
    values = cohort.expression
    genes = _filter_genes(raw_expression.genes, values, options.get("gene_types"))
    passes = genes["status"].is_null().to_numpy()
    values[passes], normalization_summary = _normalize_expression(
        values[passes], cohort, seed, options
    )

    windows = find_cis_variants(genes, data.variants, window_size)
    is_cis, is_rare = np.zeros((2, data.n_variants), bool)
    is_cis[np.concatenate([*compress(windows, passes)])] = True
    cis_genotypes = data[:, is_cis].load()
    is_rare[is_cis] = find_rare_variants(cis_genotypes)
    dropped = cohort.dropped_variants | {"in no gene's window": int(np.sum(~is_cis))}
    if n_rare := int(is_rare.sum()):
        logger.info(f"{n_rare:,} variants have under five carriers, and are left out.")
        dropped[RARE_VARIANT_REASON] = n_rare
    genes = _add_window_status(
        genes, [window[~is_rare[window]] for window in windows], data.variants
    )

    is_used = is_cis & ~is_rare
    column_indices = np.cumsum(is_used) - 1
    keyed_variants = add_predictdb_ids(
        data.variants.filter(~is_rare), cohort.variant_ids.filter(~is_rare)
    )
    summary = normalization_summary | {
        "n_samples": len(data),
        "n_variants": int(is_used.sum()),
        "window": window_size,
        "covariates": cohort.covariate_names,
        "dropped_samples": cohort.dropped_samples,
        "dropped_variants": dropped,
    }
    return PreprocessedExpression(
        genes,
        values,
        cis_genotypes[:, is_used[is_cis]],
        keyed_variants.filter(is_used[~is_rare]),
        [column_indices[window[is_used[window]]] for window in windows],
        summary,
    )


def _add_gene_coordinates(
    raw_expression: ExpressionMatrix, path: str | Path, options: ExpressionOptions
) -> ExpressionMatrix:
    if not (gtf := options.get("gtf")):
        if not raw_expression.genes["start"].count():
            raise InputError(
                f"{path} has no gene coordinates. Give --gtf, or a BED file whose columns "
                "are the chromosome, start, end, gene and samples."
            )
        return raw_expression
    annotation = read_gtf(gtf)
    raw_expression = raw_expression.with_annotation(annotation)
    if not raw_expression.genes["start"].count():
        raise InputError(
            f"No gene of {path} ({format_examples(raw_expression.genes['gene'])}) is in {gtf}, by "
            f"ID ({format_examples(annotation['gene'])}) or by name."
        )
    return raw_expression


def _filter_genes(genes: pl.DataFrame, values: Floats, types: Names | None) -> pl.DataFrame:
    gene_types = [name.lower() for name in split_names(types or _DEFAULT_GENE_TYPES)]
    is_excluded_type = ~pl.col("gene_type").str.to_lowercase().is_in(gene_types) & (
        "all" not in gene_types
    )
    half_sample_count = values.shape[1] / 2
    is_missing = np.isnan(values)
    lowest = np.fmin.reduce(values, axis=1)
    highest = np.fmax.reduce(values, axis=1)
    exclusion_rules: dict[str, Any] = {
        "its ID is repeated": pl.col("gene").is_duplicated(),
        "not of --gene-types": is_excluded_type,
        "missing in half of the samples or more": pl.Series(
            is_missing.sum(axis=1) >= half_sample_count
        ),
        "zero in half of the samples or more": pl.Series(
            ((values == 0) | is_missing).sum(axis=1) >= half_sample_count
        ),
        "constant expression": pl.Series(lowest == highest),
    }
    status = pl.coalesce(
        pl.when(is_excluded).then(pl.lit(reason)) for reason, is_excluded in exclusion_rules.items()
    )
    genes = genes.with_columns(status=status, n_samples=pl.Series((~is_missing).sum(axis=1)))
    if not genes["status"].has_nulls():
        raise InputError(f"No gene passes the filter ({format_reason_counts(genes['status'])}).")
    return genes


def _normalize_expression(
    values: Floats, cohort: ExpressionCohort, seed: int, options: ExpressionOptions
) -> tuple[Floats, dict[str, Any]]:
    scale = options.get("scale") or steps.infer_expression_scale(values)
    method = options.get("factor_method") or "pca"
    if scale not in _SCALE_DESCRIPTIONS or method not in ("pca", "peer"):
        raise InputError(
            f"--scale is one of {format_examples(_SCALE_DESCRIPTIONS)}, and --factor-method pca "
            "or peer."
        )
    logger.info(f"The values are taken as {_SCALE_DESCRIPTIONS[scale]}. Override with --scale.")
    values, n_factors = steps.remove_confounders(
        steps.log_transform_expression(values, scale),
        cohort.covariates,
        options.get("factors"),
        method,
        np.random.default_rng(seed),
    )
    logger.info(
        f"Removed {n_factors} hidden factors of {len(values):,} genes, by {method.upper()}."
    )
    normalization_summary = {"scale": scale, "n_factors": n_factors, "factor_method": method}
    return steps.normalize_expression(values, cohort.populations), normalization_summary


def _add_window_status(
    genes: pl.DataFrame, windows: list[Integers], variants: pl.DataFrame
) -> pl.DataFrame:
    has_coordinates = pl.all_horizontal(pl.col("chromosome", "start", "end").is_not_null())
    genes = genes.with_columns(n_variants=pl.Series(map(len, windows))).with_columns(
        status=pl.coalesce(
            "status",
            pl.when(~has_coordinates).then(pl.lit("its position is unknown")),
            pl.when(pl.col("n_variants") == 0).then(pl.lit("no variant in the window")),
        )
    )
    if not genes["status"].has_nulls():
        gene_positions, variant_positions = (
            format_examples(
                table.select(pl.format("{}:{}", "chromosome", name)).to_series().drop_nulls()
            )
            for table, name in ((genes, "start"), (variants, "position"))
        )
        raise InputError(
            f"No gene has a variant in its window. The genes are at {gene_positions} and the "
            f"variants at {variant_positions or 'unknown positions'}. Check that they share "
            "chromosomes and a genome build."
        )
    return genes
