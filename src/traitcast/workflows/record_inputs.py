"""Load a table of records, joined by ID to any genotypes, pedigree and covariates."""

import logging
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Integers
from traitcast.data.genotypes import Genotypes
from traitcast.data.id_spelling import unify_letter_case
from traitcast.data.model_terms import (
    ID_COLUMN,
    ModelTerm,
    is_same_partition,
    read_factors,
    read_fixed_terms,
)
from traitcast.data.pedigree import Pedigree
from traitcast.data.sample_table import SampleTable, match_samples
from traitcast.data.structure import detect_structure
from traitcast.errors import InputError, format_examples
from traitcast.io.genotypes.reader import open_genotypes
from traitcast.io.tables.id_lists import read_sample_mask, read_variant_mask
from traitcast.io.tables.pedigree_file import read_pedigree
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.io.tables.variant_annotations import read_annotations
from traitcast.quality_control.filters import Filters, run_quality_control
from traitcast.workflows.inputs import resolve_trait_names
from traitcast.workflows.job_context import reserve_memory
from traitcast.workflows.options import InputOptions, get_read_options
from traitcast.workflows.record_options import RecordOptions
from traitcast.workflows.sample_selection import (
    Names,
    SampleFilter,
    split_names,
)

logger = logging.getLogger(__name__)

_MIN_RELATED_FRACTION = 0.5  # for a family effect
_BYTES_PER_EFFECT = 2000
_FAMILY_HEADING = re.compile(r"(family|fam|cross)[\W_]?(id|name)?", re.IGNORECASE)


class RecordInputs:
    """What all traits share. Individuals are indexed as in ``pedigree``, the genotyped first.

    Attributes
    ----------
    genotypes
        Those that pass QC, loaded. A sample that fails is treated as ungenotyped.
    samples
        FID and IID of the genotyped individuals, and then of the others in ``table``.
    individuals
        The individual of each row of ``table``.
    family_term
        The random term that names the families. It is not among ``random_terms``.
    """

    def __init__(
        self,
        genotypes: str | Path | None,
        table: SampleTable,
        record_options: RecordOptions,
        options: InputOptions,
        filters: Filters,
        annotations: str | Path | None,
    ) -> None:
        self.options = options
        self.dropped_samples: dict[str, int] = {}
        self.dropped_variants: dict[str, int] = {}
        self.genotypes = (
            self._load_genotypes(genotypes, table, filters, annotations) if genotypes else None
        )
        path = record_options["pedigree"]
        pedigree_table = None
        if path:
            table, pedigree_table = _unify_ids(table, self.genotypes, path)
        else:
            table = _unify_record_ids(table, _list_genotyped_ids(self.genotypes))
        self.table = table
        self.samples, self.individuals = _index_individuals(table, self.genotypes, bool(path))
        self.pedigree = (
            _join_pedigree(pedigree_table, str(path), self.samples)
            if pedigree_table is not None
            else Pedigree(self.samples["IID"])
        )
        categorical = split_names(options.get("categorical"), table.columns)
        fixed, random = (
            split_names(names, table.columns)
            for names in (record_options["fixed"], record_options["random"])
        )
        fixed_names = {name.casefold() for name in fixed}
        self.categorical = [name for name in categorical if name.casefold() not in fixed_names]
        categorical = [
            table.resolve_column_name(n) for n in categorical if n not in self.categorical
        ]
        self.fixed_terms = read_fixed_terms(table, fixed, self.individuals, categorical)
        self.random_terms = [
            term for term in read_factors(table, random, self.individuals) if term.name != ID_COLUMN
        ]
        self.family_term = next(filter(self._is_family_term, self.random_terms), None)
        if self.family_term:
            self.random_terms.remove(self.family_term)
        self.covariates = None
        if covariates := options.get("covariates"):
            covariate_table = read_sample_table(covariates, missing=options.get("missing"))
            self.covariates = covariate_table.align(self.samples)
        elif self.categorical:
            raise InputError("`categorical` names covariates or terms of `fixed`, and has neither.")

    def list_traits(self, trait: Names | None, not_traits: list[str]) -> list[str]:
        terms = filter(None, [*self.fixed_terms, *self.random_terms, self.family_term])
        columns = [column for term in terms for column in term.columns]
        reserved = [*not_traits, *columns, self.options.get("weights") or ""]
        names, is_all_columns = resolve_trait_names(self.table, trait, reserved)
        if is_all_columns and (labels := [n for n in names if not self.table.is_numeric(n)]):
            logger.warning(f"Columns {format_examples(labels, 12)} hold labels, and are left out.")
            names = [name for name in names if name not in labels] or names
        if repeated := set(names) & set(columns):
            raise InputError(
                f"The trait {format_examples(repeated)} is also in `fixed` or `random`, so it "
                "would predict itself. Remove it there."
            )
        return names

    def count_dropped_samples(self, used_count: int) -> dict[str, int]:
        """Count by reason the genotyped samples that a trait with ``used_count`` leaves out."""
        assert self.genotypes is not None
        count = len(self.genotypes) - used_count
        return self.dropped_samples | ({"no value for the trait": count} if count else {})

    def check_constant_within_individuals(self, name: str) -> None:
        """Raise InputError if ``name`` is a column that cannot assign individuals to splits."""
        if name.casefold() not in map(str.casefold, self.table.columns):
            return
        (term,) = read_factors(self.table, [self.table.resolve_column_name(name)], self.individuals)
        levels = term.encode_levels(np.ones(len(self.table), bool))
        if not is_same_partition(self.individuals * len(levels) + levels, self.individuals):
            raise InputError(
                f"Splits keep an individual's records together, but its {name!r} varies. Use a "
                "column with one value for each individual, such as its family or its first year."
            )

    @cached_property
    def family_levels(self) -> Integers | None:
        """Every individual's family, from ``family_term`` or else from the genotypes.

        One that has no label joins its labelled siblings. A check variety is a family of its own.
        """
        count = len(self.pedigree)
        detected = pl.Series(self._detect_families(), dtype=pl.Int64)
        if not self.family_term and detected.is_empty():
            return None
        levels = detected.extend_constant(None, count - len(detected))
        if self.family_term:
            is_labeled = ~np.isnan(self.family_term.values)
            labels = np.full(count, np.nan)
            labels[self.individuals[is_labeled]] = self.family_term.values[is_labeled]
            fids = self.samples["FID"].replace("0", None)
            parents = np.sort(self.pedigree.parents, axis=1)
            sibships = pl.Series(parents @ [count, 1]).set(pl.Series(parents[:, 0] < 0), None)
            groupings = fids.extend_constant(None, count - len(fids)), sibships, levels
            levels = pl.Series(labels, nan_to_null=True).cast(pl.Int64)
            for groups in groupings:
                levels = _fill_within_groups(levels, groups)
        own_levels = -1 - np.arange(count)
        levels = levels.zip_with(levels.is_not_null(), pl.Series(own_levels))
        return np.unique(levels.to_numpy(), return_inverse=True)[1]

    @cached_property
    def record_filter(self) -> SampleFilter:
        """The records that every trait can use."""
        record_filter = SampleFilter(np.ones(len(self.table), bool))
        if keep := self.options.get("keep"):
            is_listed = read_sample_mask(keep, self.samples)[self.individuals]
            record_filter = record_filter.apply_mask(is_listed, "not listed in --keep")
        return record_filter

    def _is_family_term(self, term: ModelTerm) -> bool:
        if not _FAMILY_HEADING.fullmatch(term.name):
            return False
        labels = pl.DataFrame({"individual": self.individuals, "level": term.values})
        individuals = labels.drop_nans().unique(maintain_order=True)["individual"]
        if len(repeated := individuals.filter(individuals.is_duplicated()).unique().sort()):
            raise InputError(
                f"{len(repeated):,} individuals ({format_examples(self.samples['IID'][repeated])}) "
                f"have several values of {term.name!r} in {self.table.source}. Give each one "
                "family or, if the column is not genetic, another heading."
            )
        return True

    def _detect_families(self) -> Integers:
        """Return the genotyped individuals' families; empty with a pedigree or few relatives."""
        if self.genotypes is not None and not self.pedigree.has_links:
            structure = detect_structure(self.genotypes)
            if structure.has_relative.mean() >= _MIN_RELATED_FRACTION:
                return structure.family_labels
        return np.zeros(0, np.int64)

    def _load_genotypes(
        self, path: str | Path, table: SampleTable, filters: Filters, annotations: str | Path | None
    ) -> Genotypes:
        sample_ids = table.ids["IID"].unique(maintain_order=True)
        genotypes = open_genotypes(
            path, replace(get_read_options(self.options), sample_ids=sample_ids)
        )
        if annotations:
            genotypes = genotypes.annotate(read_annotations(annotations, genotypes.variants))
        if extract := self.options.get("extract"):
            is_listed = read_variant_mask(extract, genotypes.variants)
            genotypes = genotypes[:, is_listed]
            if not is_listed.all():
                self.dropped_variants["not listed in --extract"] = int(np.sum(~is_listed))
        reserve_memory(genotypes.shape, per_variant=_BYTES_PER_EFFECT, per_sample=_BYTES_PER_EFFECT)
        if not filters.is_disabled:
            result = run_quality_control(genotypes, filters)
            genotypes = genotypes[result.kept_samples, result.kept_variants]
            self.dropped_samples |= result.dropped_samples
            self.dropped_variants |= result.dropped_variants
        return genotypes.load()


def _fill_within_groups(levels: pl.Series, groups: pl.Series) -> pl.Series:
    """Replace each null in ``levels`` by the level of its group, if that has exactly one."""
    level = pl.col("level")
    has_one_level = (level.min() == level.max()).over("group") & pl.col("group").is_not_null()
    frame = pl.DataFrame({"level": levels, "group": groups})
    return frame.select(
        level.fill_null(pl.when(has_one_level).then(level.max().over("group")))
    ).to_series()


def _list_genotyped_ids(genotypes: Genotypes | None) -> pl.Series:
    ids = pl.Series([], dtype=pl.String) if genotypes is None else genotypes.samples["IID"]
    return ids.str.normalize("NFC")


def _unify_record_ids(table: SampleTable, distinct_ids: pl.Series) -> SampleTable:
    ids = unify_letter_case(table.ids["IID"].str.normalize("NFC"), distinct_ids, table.source)
    return replace(table, ids=table.ids.with_columns(IID=ids))


def _unify_ids(
    table: SampleTable, genotypes: Genotypes | None, pedigree_path: str | Path
) -> tuple[SampleTable, pl.DataFrame]:
    """Read the pedigree, and give it and ``table`` one spelling of each ID."""
    genotyped_ids = _list_genotyped_ids(genotypes)
    pedigree = read_pedigree(pedigree_path, genotyped_ids)
    known_ids = pl.concat([genotyped_ids, *pedigree.get_columns()]).drop_nulls()
    table = _unify_record_ids(table, known_ids)
    if not table.ids["IID"].is_in(known_ids.implode()).any():
        raise InputError(
            f"No individual of {table.source} is genotyped or in the pedigree {pedigree_path}. Its "
            f"IDs look like {format_examples(table.ids['IID'].unique(maintain_order=True))} and "
            f"the genotyped and pedigree IDs like {format_examples(known_ids)}. Head the column of "
            "those IDs IID."
        )
    return table, pedigree


def _index_individuals(
    table: SampleTable, genotypes: Genotypes | None, has_pedigree: bool
) -> tuple[pl.DataFrame, Integers]:
    """Return the FID and IID of the genotyped and then the others, and each row's individual."""
    ids = table.ids.select(pl.all().str.normalize("NFC"))
    distinct = ids.unique(maintain_order=True)
    rows = ids.join(
        distinct.with_row_index(), on=ids.columns, maintain_order="left", nulls_equal=True
    )["index"].to_numpy()
    indices = np.full(len(distinct), -1)
    samples = pl.DataFrame(schema={"FID": pl.String, "IID": pl.String})
    if genotypes is not None:
        samples = genotypes.samples.select(pl.col("FID", "IID").str.normalize("NFC"))
        # With a pedigree, the genotyped may be only the relatives of those recorded.
        if not has_pedigree or distinct["IID"].is_in(samples["IID"].implode()).any():
            matches = match_samples(samples, distinct, table.source)
            indices[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
    is_ungenotyped = indices < 0
    indices[is_ungenotyped] = len(samples) + np.arange(is_ungenotyped.sum())
    others = distinct.filter(is_ungenotyped).select(FID="FID" if "FID" in ids else "IID", IID="IID")
    return pl.concat([samples, others]), indices[rows]


def _join_pedigree(table: pl.DataFrame, path: str, samples: pl.DataFrame) -> Pedigree:
    ids = samples["IID"]
    if len(repeated := ids.filter(ids.is_duplicated()).unique(maintain_order=True)):
        raise InputError(
            f"Several individuals are called {format_examples(repeated)}, so the pedigree {path} "
            "cannot say which it means. Give each its own IID."
        )
    listed = pl.concat(table.get_columns()).drop_nulls()
    unlisted = ids.filter(~ids.is_in(listed.implode()))
    if len(unlisted) == len(ids):
        raise InputError(
            f"No individual with a record or a genotype is in the pedigree {path}. Its IDs look "
            f"like {format_examples(listed)} and the individuals' IDs like {format_examples(ids)}."
        )
    pedigree = Pedigree.from_table(ids, table)
    logger.info(
        f"The pedigree has {len(pedigree):,} individuals in {len(pedigree.generations)} "
        f"generations, with mean inbreeding {pedigree.inbreeding.mean():.3f}."
    )
    if len(unlisted):
        logger.warning(
            f"{len(unlisted):,} individuals ({format_examples(unlisted)}) are not in {path}, and "
            "are treated as founders."
        )
    return pedigree
