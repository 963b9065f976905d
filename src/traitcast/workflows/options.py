"""The options for reading phenotyped samples, and seed validation."""

from pathlib import Path
from typing import Annotated, TypedDict

from cyclopts import Parameter

from traitcast.data.family import TraitType
from traitcast.errors import InputError
from traitcast.io.genotypes.read_options import Orientation, ReadOptions
from traitcast.workflows.sample_selection import Names

# The types of the options that several commands have, which carry their help.
FixedOption = Annotated[
    Names | None,
    Parameter(
        help="Columns of the phenotypes with fixed effects, comma-separated. A:B is an interaction."
    ),
]
RandomOption = Annotated[
    Names | None,
    Parameter(help="Columns of the phenotypes with random effects, likewise. IID:A is allowed."),
]
PedigreeOption = Annotated[
    str | Path | None,
    Parameter(
        help="A table of individual, first parent and second parent, so that the records of "
        "ungenotyped relatives count. 0 is an unknown parent."
    ),
]
EnvironmentOption = Annotated[
    str | None,
    Parameter(help="A column of the phenotypes, each level of which is a correlated trait."),
]
AnnotationsOption = Annotated[
    str | Path | None,
    Parameter(
        help="A table of variant_id and numeric or categorical annotations on which DPR lets "
        "effect sizes depend."
    ),
]
IterationsOption = Annotated[
    int | None,
    Parameter(
        help="Sweeps for each chain, burn-in included. By default a fit stops once it has "
        "converged."
    ),
]
ReportOption = Annotated[bool, Parameter(help="Whether to write report.html.")]
KeepOption = Annotated[str | Path | None, Parameter(help="A file of the sample IDs to use.")]
ExtractOption = Annotated[str | Path | None, Parameter(help="A file of the variant IDs to use.")]
MissingOption = Annotated[
    Names | None,
    Parameter(help="Codes for a missing value besides NA and its equivalents, comma-separated."),
]
PloidyOption = Annotated[
    int | None,
    Parameter(help="The highest possible dosage, for a table of numbers that does not show it."),
]
OrientationOption = Annotated[
    Orientation | None,
    Parameter(help="What each row of a marker table is, if its names do not show it."),
]


class GenotypeOptions(TypedDict, total=False):
    ploidy: PloidyOption
    orientation: OrientationOption


def get_read_options(options: GenotypeOptions) -> ReadOptions:
    return ReadOptions(options.get("ploidy"), options.get("orientation"))


def merge_option_docstrings(first: type, second: type) -> str:
    """Merge two TypedDicts' docstrings for --help; a subclass does not inherit them."""
    return f"{first.__doc__}".rstrip() + f"{second.__doc__}".split("-" * 10)[-1]


def check_seed(seed: int) -> int:
    """Return ``seed`` if NumPy and scikit-learn accept it, or raise InputError."""
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed must be a whole number from 0 to {2**32 - 1}, not {seed}.")
    return seed


class UnweightedOptions(GenotypeOptions, total=False):
    """Which samples and variants to use, and how to read their tables.

    Parameters
    ----------
    covariates
        A table with an IID column. Every other column is a covariate: a number, or a label.
    categorical
        Covariates whose numeric values are category codes, such as batch or year,
        comma-separated.
    trait_type
        By default a trait with two values is binary, and any other quantitative.
    case
        The value that marks a case, unless the trait is 0/1, 1/2, control/case or no/yes.
    """

    covariates: str | Path | None
    categorical: Names | None
    keep: KeepOption
    extract: ExtractOption
    missing: MissingOption
    trait_type: TraitType | None
    case: str | None


class _WeightOption(TypedDict, total=False):
    """The record weight option.

    Parameters
    ----------
    weights
        A column of the phenotypes with each record's weight, such as the number of plots in a mean.
    """

    weights: str | None


class InputOptions(UnweightedOptions, _WeightOption, total=False):
    pass


InputOptions.__doc__ = merge_option_docstrings(UnweightedOptions, _WeightOption)
