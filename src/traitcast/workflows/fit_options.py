"""Validation of option combinations for `fit`."""

from pathlib import Path
from typing import Any, cast

from traitcast.errors import InputError, check_option_names, format_cli_flag
from traitcast.io.sumstats.sumstats_file import SumstatsOptions
from traitcast.models.registry import make_method
from traitcast.workflows.options import InputOptions, UnweightedOptions, merge_option_docstrings

_GWAS_OPTIONS = SumstatsOptions.__annotations__.keys()


class FitOptions(InputOptions, SumstatsOptions, total=False):
    pass


class UnweightedFitOptions(UnweightedOptions, SumstatsOptions, total=False):
    pass


FitOptions.__doc__ = merge_option_docstrings(InputOptions, SumstatsOptions)
UnweightedFitOptions.__doc__ = merge_option_docstrings(UnweightedOptions, SumstatsOptions)


def split_options(
    options: UnweightedFitOptions, options_type: type
) -> tuple[InputOptions, SumstatsOptions]:
    """Split ``options`` into those for phenotyped samples and those for a GWAS."""
    check_option_names(options, options_type)
    input_options = {name: value for name, value in options.items() if name not in _GWAS_OPTIONS}
    sumstats_options = {name: options.get(name) for name in _GWAS_OPTIONS}
    return cast(InputOptions, input_options), cast(SumstatsOptions, sumstats_options)


def check_method_settings(
    method: str, settings: dict[str, Any], annotations: str | Path | None
) -> None:
    supported = make_method(method).get_settings()
    for name in ("preset", "n_components", "phi", "p_value", "linear", "grid"):
        if settings[name] is not None and name not in supported:
            raise InputError(
                f"The method {method} has no {format_cli_flag(name.removeprefix('n_'))}."
            )
    if annotations and ("enrichment" not in supported or settings["preset"] == "published"):
        raise InputError("Only auto and dpr, with the default prior, use --annotations.")


def check_input_combination(provided: set[str], method: str) -> None:
    """Raise InputError unless ``provided`` specifies phenotyped samples, a GWAS or both."""
    record_options = sorted(provided & {"fixed", "random", "pedigree", "breeding_values"})
    if record_options and "sumstats" in provided:
        raise InputError(f"{format_cli_flag(record_options[0])} cannot be combined with a GWAS.")
    if "sumstats" not in provided:
        if unexpected := sorted(provided & {"ld", "populations", "unlabeled", *_GWAS_OPTIONS}):
            raise InputError(
                f"{format_cli_flag(unexpected[0])} goes with a GWAS. Give one with --sumstats."
            )
        if "phenotypes" not in provided or not ("genotypes" in provided or record_options):
            raise InputError("Give --genotypes and --phenotypes, or --sumstats and --ld.")
    elif "phenotypes" in provided:
        if "genotypes" not in provided:
            raise InputError("--phenotypes needs the --genotypes of its samples.")
        if method.lower() != "auto":
            raise InputError(
                f"The method {method} is fitted to phenotypes or to a GWAS. To use both, "
                "leave out --method."
            )
    elif "unlabeled" in provided:
        raise InputError(
            "--unlabeled requires phenotypes, to which the stacking weights are fitted. "
            "Add --phenotypes, or give the unphenotyped samples as --ld."
        )
    elif not provided & {"ld", "genotypes"}:
        raise InputError(
            "A GWAS needs --ld: a file that traitcast ld wrote, the directory of a "
            "PRS-CS panel, or genotypes of the GWAS's population."
        )
    elif unexpected := sorted(
        provided
        & {"filters", *InputOptions.__annotations__} - {"keep", "extract", "ploidy", "orientation"}
    ):
        name = (
            "A filter such as --maf"
            if unexpected[0] == "filters"
            else format_cli_flag(unexpected[0])
        )
        raise InputError(f"{name} is for phenotyped samples. With --sumstats, leave it out.")
