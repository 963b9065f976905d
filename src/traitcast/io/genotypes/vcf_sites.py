"""Shared VCF and BCF logic: multiallelic sites, and their GT and dosage fields."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.data.variant_keys import is_sex_linked
from traitcast.data.variants import VARIANT_SCHEMA
from traitcast.errors import InputError
from traitcast.io.genotypes import metadata
from traitcast.io.genotypes.genotype_cache import get_cache_directory, load_or_compute_cached
from traitcast.io.genotypes.streaming import CachedStreamSource
from traitcast.io.genotypes.vcf_dosages import CALL_KEYS, convert_to_dosages, select_dosage_key
from traitcast.kernels.vcf import (
    MIN_CONTRADICTIONS,
    UNREAD,
    combine_fields,
    combine_sites,
    count_contradictions,
    resolve_missing_ploidies,
)

logger = logging.getLogger(__name__)

# The empty block with which bgzip ends a file. Bytes 12 to 15 mark every block as bgzip's.
_BGZF_EOF_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")

# More invalid records than both limits indicate a fault of the whole file.
_MAX_INVALID_COUNT = 3
_MAX_INVALID_FRACTION = 0.01
# ``effect_allele`` is the whole ALT column.
_SITE_SCHEMA = pl.Schema({**VARIANT_SCHEMA, "format": pl.String()})
_CALL_KEY_PATTERN = f"(^|:)({'|'.join(sorted(CALL_KEYS))})(:|$)"

SiteRow = tuple[str | None, str, int, str, str, str]


class InvalidRecordError(Exception):
    """One record's calls cannot be read. The message continues "The record at ..."."""


class VcfSite(NamedTuple):
    """One record. ``alts`` is ["."] without an ALT, and ``raw_samples`` is undecoded."""

    chromosome: str
    position: int
    alts: list[str]
    format_keys: list[str]
    raw_samples: Any


@dataclass(frozen=True)
class VcfSiteStream[Record](ABC):
    """A `RecordStream` in which each ALT allele of a site is a variant, and its effect allele.

    With ``as_haploid_mask`` it decodes to 1 where a call is haploid, and 0 elsewhere.
    ``default_ploidy`` applies to records that have only DS, which does not show a ploidy.
    ``variant_counts`` has each record's number of variants, which is 0 if it has no calls.
    """

    path: Path
    n_samples: int
    as_haploid_mask: bool = False
    default_ploidy: int = 2
    variant_counts: Integers = field(default_factory=lambda: np.empty(0, np.uint32))
    _counts_by_status: Counter[str] = field(default_factory=Counter, compare=False)

    @cached_property
    def n_variants(self) -> int:
        return int(self.variant_counts.sum())

    @abstractmethod
    def iter_site_rows(self) -> Iterator[SiteRow]:
        """Validate each record, and yield its ID, CHROM, POS, ALT, REF and FORMAT."""

    @abstractmethod
    def iter_raw_records(self) -> Iterator[Record]:
        """Yield the records of `iter_site_rows`, unparsed."""

    @abstractmethod
    def parse_site(self, record: Record) -> VcfSite: ...

    @abstractmethod
    def read_biallelic_sites(
        self, records: Sequence[Record], counts: Floats, ploidies: Floats, dosages: Floats
    ) -> tuple[Integers, list[str]]:
        """Fill a row of each array for the valid biallelic records with GT, or GT and DS.

        Return each record's status, as in `combine_sites`, and its chromosome.
        """

    @abstractmethod
    def read_fields(
        self, site: VcfSite, allele: int, key: str | None, counts: Floats, ploidies: Floats
    ) -> Floats:
        """Fill ``counts`` and ``ploidies`` from GT, and return the field ``key``.

        The result has a row for each sample, padded with NaN.
        """

    def iter_records(self) -> Iterator[tuple[Record, int]]:
        return (
            (record, allele)
            for count, record in zip(
                self.variant_counts.data, self.iter_raw_records(), strict=False
            )
            for allele in range(1, count + 1)
        )

    def decode_records(self, records: list[tuple[Record, int]]) -> Floats:
        """Decode the common kinds of record in one batch, and the others one at a time."""
        shape = len(records), self.n_samples
        out, ploidies, dosages = (np.empty(shape, np.float32) for _ in range(3))
        self._counts_by_status["decoded"] += len(records)
        statuses, chromosomes = self.read_biallelic_sites(
            [record for record, _ in records], out, ploidies, dosages
        )
        are_sex_linked = np.fromiter(map(is_sex_linked, chromosomes), bool, len(records))
        total_compared, total_contradicted = combine_sites(
            out, ploidies, dosages, are_sex_linked, statuses
        )
        for index in np.flatnonzero(statuses == UNREAD).tolist():
            record, allele = records[index]
            site = self.parse_site(record)
            try:
                n_compared, n_contradicted = self._decode_record(
                    site, allele, out[index], ploidies[index]
                )
            except InvalidRecordError as error:
                self._count_invalid_record(site, error)
                out[index] = ploidies[index] = np.nan
                continue
            total_compared += n_compared
            total_contradicted += n_contradicted
        # With few samples, only several sites together are evidence.
        if total_contradicted >= MIN_CONTRADICTIONS:
            self._check_agreement(
                total_compared, total_contradicted, self.parse_site(records[0][0])
            )
        return (ploidies == 1).astype(np.float32) if self.as_haploid_mask else out

    def _decode_record(
        self, site: VcfSite, allele: int, row: Floats, ploidies: Floats
    ) -> tuple[int, int]:
        """Fill ``row`` and ``ploidies``, and return the result of `count_contradictions`."""
        dosages = self._read_dosages(site, allele, row, ploidies)
        resolve_missing_ploidies(row, ploidies, dosages, is_sex_linked(site.chromosome))
        n_compared, n_contradicted = count_contradictions(row, ploidies, dosages)
        if n_contradicted >= MIN_CONTRADICTIONS:
            self._check_agreement(n_compared, n_contradicted, site)
        if (invalid_index := combine_fields(row, ploidies, dosages)) >= 0:
            raise InvalidRecordError(
                f"has the dosage {dosages[invalid_index]:g}, which is not between 0 and the "
                "sample's ploidy (without GT, `ploidy`). A missing dosage is written as a dot."
            )
        return n_compared, n_contradicted

    def _read_dosages(self, site: VcfSite, allele: int, counts: Floats, ploidies: Floats) -> Floats:
        """Fill ``counts`` and ``ploidies``; return dosages, empty if the site has only GT."""
        n_alts = len(site.alts)
        has_genotypes = "GT" in site.format_keys
        key = select_dosage_key(site.format_keys, n_alts)
        try:
            values = self.read_fields(site, allele, key, counts, ploidies)
        except InvalidRecordError:
            if key != "GP" or not has_genotypes:  # some programs use the name GP for other data
                raise
            key = None
            self.read_fields(site, allele, key, counts, ploidies)
        if key is None:
            return np.empty(0, np.float32)
        if key == "DS" and not has_genotypes:
            ploidies[:] = self.default_ploidy
        if key == "DS" and values.shape[1] > n_alts and not np.isnan(values[:, n_alts:]).all():
            raise InvalidRecordError(
                f"has more DS values than its {n_alts} ALT alleles. If a spreadsheet wrote "
                "decimal commas, use the original file."
            )
        dosages = convert_to_dosages(key, values, allele, n_alts, has_genotypes, counts, ploidies)
        if key == "DS" and n_alts > 1 and (np.isnan(dosages) & ~np.isnan(values[:, 0])).any():
            self._log_counted(
                "incomplete",
                f"{self.format_location(site)} lacks a DS for each of its {n_alts} ALT alleles, so "
                f"{'GT is used' if has_genotypes else 'those calls are missing'}.",
            )
        return np.ascontiguousarray(dosages)

    def _count_invalid_record(self, site: VcfSite, error: InvalidRecordError) -> None:
        """Log the record, or raise InputError if invalid records are too frequent to skip."""
        message = f"{self.format_location(site)} {error}"
        n_invalid = self._counts_by_status["invalid"] + 1
        limit = max(_MAX_INVALID_COUNT, _MAX_INVALID_FRACTION * self._counts_by_status["decoded"])
        if n_invalid > limit or 2 * n_invalid >= self.n_variants:
            raise InputError(f"{message} Invalid variants so far: {n_invalid:,}.") from None
        self._log_counted("invalid", f"{message} All its calls are read as missing.")

    def _log_counted(self, reason: str, message: str) -> None:
        """Count a variant under ``reason``; log the first few, and then each power of two."""
        self._counts_by_status[reason] += 1
        count = self._counts_by_status[reason]
        if count <= _MAX_INVALID_COUNT or count.bit_count() == 1:
            logger.warning(f"{message} Such variants so far: {count:,}.")

    def _check_agreement(self, n_compared: int, n_contradicted: int, site: VcfSite) -> None:
        if 2 * n_contradicted > n_compared:
            key = select_dosage_key(site.format_keys, len(site.alts)) or "DS"
            raise InputError(
                f"{key} contradicts GT in {self.path}: from {site.chromosome}:{site.position}, "
                f"{n_contradicted:,} of {n_compared:,} homozygous calls have the dosage of the "
                f"opposite homozygote. {key} must count ALT, and here it appears to count REF. "
                f"Remove the wrong field: bcftools annotate -x FORMAT/{key}."
            )

    def read_variants(self) -> tuple[pl.DataFrame, dict[str, int], Integers]:
        """Return the variants, the number of records left out by reason, and `variant_counts`."""
        sites = metadata.collect_variant_rows(self.iter_site_rows(), _SITE_SCHEMA, self.path)
        has_calls = sites["format"].str.contains(_CALL_KEY_PATTERN)
        variant_counts = (
            sites["effect_allele"].str.count_matches(",", literal=True) + 1
        ) * has_calls
        table = sites.filter(has_calls)
        if (variant_counts > 1).any():
            table = table.with_columns(pl.col("effect_allele").str.split(","))
            table = table.explode("effect_allele", empty_as_null=False)
        if n_skipped := int((~has_calls).sum()):
            message = f"{n_skipped:,} records of {self.path} have no GT, DS, HDS or GP field"
            if table.is_empty():
                raise InputError(f"All {message}. Call genotypes first, as with bcftools call.")
            logger.warning(f"{message}, and are left out.")
        dropped_counts = {"no GT or dosage field": n_skipped} if n_skipped else {}
        variants = metadata.validate_variants(table, self.path)
        return variants, dropped_counts, np.array(variant_counts, np.uint32)

    def format_location(self, site: VcfSite) -> str:
        return f"The record at {site.chromosome}:{site.position} of {self.path}"


def open_site_stream(
    stream_class: type[VcfSiteStream[Any]],
    path: Path,
    sample_ids: list[str],
    as_haploid_mask: bool = False,
    ploidy: int = 2,
) -> Genotypes:
    """Open ``path`` with ``stream_class``, listing its variants in one pass."""
    samples = metadata.validate_samples(pl.DataFrame({"IID": sample_ids}), path)
    _check_bgzf_eof(path)
    stream = stream_class(path, len(samples), as_haploid_mask, ploidy)
    cache_directory = get_cache_directory(path)
    variants, dropped_counts, variant_counts = load_or_compute_cached(
        cache_directory, stream.read_variants
    )
    stream = replace(stream, variant_counts=variant_counts)
    row_cache_directory = None if as_haploid_mask or ploidy != 2 else cache_directory
    source = CachedStreamSource(stream, len(variants), len(samples), row_cache_directory)
    return Genotypes(source, samples, variants, ploidy=ploidy, dropped_variants=dropped_counts)


def _check_bgzf_eof(path: Path) -> None:
    """Raise InputError if a BGZF file lacks its EOF block; gzip cannot detect that."""
    with path.open("rb") as file:
        is_bgzip = file.read(16)[12:] == _BGZF_EOF_BLOCK[12:16]
        file.seek(max(path.stat().st_size - len(_BGZF_EOF_BLOCK), 0))
        if is_bgzip and file.read()[12:] != _BGZF_EOF_BLOCK[12:]:
            raise InputError(f"{path} is cut short: it lacks bgzip's last block. Copy it again.")
