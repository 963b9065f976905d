"""The options of `twas train` that say how its inputs are read and prepared."""

from pathlib import Path

from traitcast.io.sumstats.sumstats_file import SumstatsOptions
from traitcast.twas.expression_preprocessing import ExpressionScale, FactorCount, FactorMethod
from traitcast.workflows.options import (
    ExtractOption,
    GenotypeOptions,
    KeepOption,
    MissingOption,
    merge_option_docstrings,
)
from traitcast.workflows.sample_selection import Names


class _PreprocessingOptions(GenotypeOptions, total=False):
    """How to prepare the expression, and which samples and variants to use.

    Parameters
    ----------
    gtf
        A GTF or GFF3 file with the genes' coordinates, names and types. Required for a
        matrix.
    covariates
        A table with a row for each sample, or with a column for each as in QTLtools.
    categorical
        Covariates whose numeric values are category codes, such as batch, comma-separated.
    populations
        Normalise within these groups first: a covariate's name, or a file of one column.
    scale
        The scale of the expression values. By default, negative or small values are logs,
        integers are counts, and others are linear, such as TPM.
    factors
        The number of hidden factors to remove, or permutation to estimate it. By default
        15, and fewer for under 150 samples or 300 genes.
    factor_method
        pca by default.
    gene_types
        The GTF's types to keep, comma-separated, or all. By default, protein-coding and
        long non-coding genes.
    window
        Base pairs on each side of a gene in which to take variants; 100,000 by default.
    sumstats
        A GWAS that will be tested. Only its variants are used, under its IDs.
    """

    gtf: str | Path | None
    covariates: str | Path | None
    categorical: Names | None
    populations: str | None
    scale: ExpressionScale | None
    factors: FactorCount
    factor_method: FactorMethod | None
    gene_types: Names | None
    window: int | None
    sumstats: str | Path | None
    keep: KeepOption
    extract: ExtractOption
    missing: MissingOption


class ExpressionOptions(_PreprocessingOptions, SumstatsOptions, total=False):
    pass


ExpressionOptions.__doc__ = merge_option_docstrings(_PreprocessingOptions, SumstatsOptions)
