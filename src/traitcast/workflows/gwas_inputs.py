"""Parse and load the GWAS of `fit`, each with its LD reference and population."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import polars as pl

from traitcast.data.gwas_study import GWASStudy
from traitcast.errors import InputError
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.sumstats.sumstats_file import SumstatsOptions
from traitcast.workflows.path_lists import PathList, split_paths
from traitcast.workflows.sample_selection import Names, split_labels
from traitcast.workflows.sumstats_fit import load_sumstats_and_ld

_SAMPLE_SIZE_OPTIONS = "n_gwas", "n_cases", "n_controls"


@dataclass(frozen=True)
class GWASSource:
    """The files and options of one `GWASStudy`."""

    name: str
    population: str | None
    trait: str | None
    sumstats: Path
    ld: Path | None
    options: SumstatsOptions


def parse_gwas_sources(
    sumstats: PathList,
    ld: PathList | None,
    populations: Names | None,
    options: SumstatsOptions,
    trait: Names | None = None,
) -> list[GWASSource]:
    """Pair each GWAS with its LD reference, population and trait. One of these serves all."""
    paths = split_paths(sumstats)
    count = len(paths)
    if not count:
        raise InputError("`sumstats` names no file.")
    if len({path.resolve() for path in paths}) < count:
        raise InputError("`sumstats` names a file twice, which would count its samples twice.")
    ld_paths = _broadcast_values(split_paths(ld or []), count, "ld")
    population_names = _broadcast_values(split_labels(populations), count, "populations")
    trait_labels = split_labels(trait)
    if count == 1 and trait_labels:
        trait_labels = [", ".join(trait_labels)]
    trait_names = _broadcast_values(trait_labels, count, "trait")
    labels = [
        population or (len(trait_labels) > 1 and trait_name) or path.name.partition(".")[0]
        for population, trait_name, path in zip(population_names, trait_names, paths, strict=True)
    ]
    names = _make_unique_names(labels)
    all_options = _split_sample_sizes(options, count) if count > 1 else [options]
    return list(map(GWASSource, names, population_names, trait_names, paths, ld_paths, all_options))


def load_gwas_studies(
    sources: Sequence[GWASSource],
    *,
    read_options: ReadOptions,
    target: str | Path | None = None,
    cohort_variants: pl.DataFrame | None = None,
    keep: str | Path | None = None,
    extract: str | Path | None = None,
    annotations: str | Path | None = None,
    pcs: int = 0,
) -> list[GWASStudy]:
    """Apply `load_sumstats_and_ld` to each of ``sources``, all of which must have ``ld``."""
    studies = []
    for source in sources:
        assert source.ld is not None
        stats, reference = load_sumstats_and_ld(
            source.sumstats,
            source.ld,
            source.options,
            read_options=read_options,
            population=source.population,
            target=target,
            cohort_variants=cohort_variants,
            keep=keep,
            extract=extract,
            annotations=annotations,
            pcs=pcs,
        )
        studies.append(GWASStudy(source.name, source.population, stats, reference))
    return studies


def _split_sample_sizes(options: SumstatsOptions, count: int) -> list[SumstatsOptions]:
    """Return each GWAS's options. One size never serves all, since it would rarely be right."""
    all_options = [dict(options) for _ in range(count)]
    for name in _SAMPLE_SIZE_OPTIONS:
        if (value := options.get(name)) is None:
            continue
        sizes = list(value) if isinstance(value, list | tuple) else split_labels(str(value))
        if len(sizes) != count:
            raise InputError(
                f"`{name}` needs {count} comma-separated values, one for each GWAS, and has "
                f"{len(sizes)}. "
                "NA keeps the size in a file."
            )
        for each, size in zip(all_options, sizes, strict=True):
            each[name] = None if str(size).upper() == "NA" else size
    return cast(list[SumstatsOptions], all_options)


def _broadcast_values[Value](values: list[Value], count: int, parameter: str) -> list[Value | None]:
    if len(values) not in (0, 1, count):
        raise InputError(
            f"`{parameter}` has {len(values)} values for the {count} GWAS of `sumstats`. Give one "
            "for each GWAS, or one for all."
        )
    return [*values] * (count // len(values)) if values else [None] * count


def _make_unique_names(labels: Sequence[str]) -> list[str]:
    """Return valid directory names. Repeats, in any case, get the suffixes _2, _3 and so on."""
    counts: Counter[str] = Counter()
    names = []
    for label in labels:
        name = stem = re.sub(r"[^\w-]", "_", label)[:100] or "gwas"
        while counts[name.casefold()]:
            counts[stem.casefold()] += 1
            name = f"{stem}_{counts[stem.casefold()]}"
        counts[name.casefold()] += 1
        names.append(name)
    return names
