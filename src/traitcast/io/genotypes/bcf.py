"""BCF files with GT, DS, HDS or GP fields, through htslib."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from cyvcf2 import VCF

from traitcast.arrays import Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.genotypes.vcf_dosages import select_dosage_key
from traitcast.io.genotypes.vcf_sites import (
    InvalidRecordError,
    SiteRow,
    VcfSite,
    VcfSiteStream,
    open_site_stream,
)
from traitcast.kernels.vcf import GT_AND_DS, GT_ONLY, UNREAD, count_allele


class _BcfStream(VcfSiteStream[Any]):
    def iter_site_rows(self) -> Iterator[SiteRow]:
        with self._open_records() as records:
            for record in records:
                if record.end <= record.start:  # accessing REF would crash the process
                    raise ValueError("The record has no alleles.")
                alts = ",".join(record.ALT) or "."
                yield record.ID, record.CHROM, record.POS, alts, record.REF, ":".join(record.FORMAT)

    def iter_raw_records(self) -> Iterator[Any]:
        with self._open_records() as records:
            yield from records

    @contextmanager
    def _open_records(self) -> Iterator[Any]:
        with closing(_open_bcf(self.path)) as file:
            try:
                yield file
            except Exception as error:  # cyvcf2 raises nothing more specific
                raise InputError(f"{self.path} is cut short or damaged. Copy it again.") from error

    def parse_site(self, record: Any) -> VcfSite:
        return VcfSite(record.CHROM, record.POS, record.ALT or ["."], record.FORMAT, record)

    def read_biallelic_sites(
        self, records: Sequence[Any], counts: Floats, ploidies: Floats, dosages: Floats
    ) -> tuple[Integers, list[str]]:
        statuses = bytearray([UNREAD]) * len(records)
        for index, record in enumerate(records):
            status = _classify_format(tuple(record.FORMAT)) if len(record.ALT) == 1 else UNREAD
            if status == GT_AND_DS:
                values = record.format("DS")
                if values.dtype != np.float32 or values.shape[1] != 1:
                    continue
                dosages[index] = values[:, 0]
            if status != UNREAD:
                count_allele(record.format("GT", int), 1, counts[index], ploidies[index])
            statuses[index] = status
        return np.frombuffer(statuses, np.uint8), [record.CHROM for record in records]

    def read_fields(
        self, site: VcfSite, allele: int, key: str | None, counts: Floats, ploidies: Floats
    ) -> Floats:
        if "GT" in site.format_keys:
            count_allele(site.raw_samples.format("GT", int), allele, counts, ploidies)
        else:
            counts[:] = np.nan
            ploidies[:] = 2
        if key is None:
            return np.empty((self.n_samples, 0), np.float32)
        values = site.raw_samples.format(key)
        if values.dtype.kind == "i":  # the two lowest integers are BCF's missing and padding codes
            return np.where(values > np.iinfo(np.int32).min + 1, values, np.nan).astype(np.float32)
        if values.dtype.kind != "f":
            raise InvalidRecordError(f"needs {key} declared in a ##FORMAT line, with Type=Float.")
        return np.array(values)  # a copy, since htslib owns the buffer


def read_bcf(path: Path, as_haploid_mask: bool = False, ploidy: int = 2) -> Genotypes:
    """Open a BCF. Each ALT allele of a site is a variant, and its effect allele."""
    with closing(_open_bcf(path)) as file:
        return open_site_stream(_BcfStream, path, file.samples, as_haploid_mask, ploidy)


@lru_cache(maxsize=256)
def _classify_format(format_keys: tuple[str, ...]) -> int:
    status = {None: GT_ONLY, "DS": GT_AND_DS}.get(select_dosage_key([*format_keys], 1), UNREAD)
    return status if "GT" in format_keys else UNREAD


def _open_bcf(path: Path) -> Any:
    try:
        return VCF(str(path.absolute()))  # an absolute path is never taken for a URL
    except Exception as error:
        raise InputError(f"{path} does not start with a valid BCF header.") from error
