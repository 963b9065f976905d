"""VCF files with GT, DS, HDS or GP fields.

cyvcf2 cannot replace this parser, since it has no wheel for Python 3.15 or Windows. Unlike htslib,
this also parses only GT and one dosage field, and only for the requested variants.
"""

import re
from collections.abc import Iterator, Sequence
from math import comb
from operator import itemgetter
from pathlib import Path

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.genotypes.vcf_sites import (
    InvalidRecordError,
    SiteRow,
    VcfSite,
    VcfSiteStream,
    open_site_stream,
)
from traitcast.io.tables.delimited_text import iter_text_lines, open_text
from traitcast.kernels.vcf import parse_biallelic_lines, parse_fields

# A spreadsheet quotes whole columns. A quote inside an ID or a symbolic ALT is valid.
_FIXED_COLUMNS_PATTERN = re.compile(
    r'([^\t"#][^\t"]*+)\t(-?\d{1,18})\t([^\t"][^\t]*+)\t([^\s"]++)\t([^\s"]\S*+)\t'
    r'[^\t]*+\t[^\t]*+\t[^\t]*+\t([^\s"]++)\t'
)
_ENCODING_ERROR_MODE = "replace"  # descriptions and INFO are not read, and may be in any encoding


class _VcfStream(VcfSiteStream[str]):
    def iter_site_rows(self) -> Iterator[SiteRow]:
        for line_number, line in self._iter_numbered_lines():
            # A second header is refused, since its samples may be in another order.
            if not (fixed_match := _FIXED_COLUMNS_PATTERN.match(line)):
                raise InputError(
                    f"Line {line_number:,} of {self.path} is not a VCF record of nine columns "
                    f"and the samples, with tabs between: {line[:60].strip()!r}. The file is "
                    "cut short, was saved by a spreadsheet, or was joined without bcftools concat."
                )
            chromosome, position, variant_id, ref, alts, format_keys = fixed_match.groups()
            yield variant_id, chromosome, int(position), alts, ref, format_keys

    def iter_raw_records(self) -> Iterator[str]:
        return map(itemgetter(1), self._iter_numbered_lines())

    def _iter_numbered_lines(self) -> Iterator[tuple[int, str]]:
        with open_text(self.path, _ENCODING_ERROR_MODE) as stream:
            lines = enumerate(stream, 1)
            next(line for _, line in lines if line.startswith("#CHROM"))
            for numbered_line in lines:
                if not numbered_line[1].isspace():
                    yield numbered_line

    def parse_site(self, record: str) -> VcfSite:
        if not (fixed_match := _FIXED_COLUMNS_PATTERN.match(record)):
            raise InputError(f"{self.path} changed while it was being read.")
        chromosome, position, _, _, alts, format_keys = fixed_match.groups()
        return VcfSite(
            chromosome, int(position), alts.split(","), format_keys.split(":"), fixed_match
        )

    def read_biallelic_sites(
        self, records: Sequence[str], counts: Floats, ploidies: Floats, dosages: Floats
    ) -> tuple[Integers, list[str]]:
        text = bytearray("".join(records), "ascii", "replace")  # one byte for each character
        line_ends = np.fromiter(map(len, records), np.uint64, len(records)).cumsum()
        statuses = np.empty(len(records), np.uint8)
        parse_biallelic_lines(
            np.frombuffer(text, np.uint8), line_ends, counts, ploidies, dosages, statuses
        )
        return statuses, [line[: line.find("\t")] for line in records]

    def read_fields(
        self, site: VcfSite, allele: int, key: str | None, counts: Floats, ploidies: Floats
    ) -> Floats:
        fixed_match = site.raw_samples  # a re.Match
        text = fixed_match.string[fixed_match.end() :].rstrip() + "\t"
        gt_index = site.format_keys.index("GT") if "GT" in site.format_keys else -1
        values_index = site.format_keys.index(key) if key else -1
        characters = np.frombuffer(bytearray(text, "utf-8"), np.uint8)
        n_alts = len(site.alts)

        def parse_samples(width: int) -> tuple[Floats, int, int]:
            values = np.full((self.n_samples, width), np.nan, np.float32)
            return values, *parse_fields(
                characters, gt_index, values_index, allele, n_alts, counts, ploidies, values
            )

        diploid_width = {None: 0, "DS": n_alts, "HDS": 2, "GP": comb(n_alts + 2, 2)}[key]
        values, n_parsed, max_length = parse_samples(diploid_width)
        if n_parsed == self.n_samples:
            return values if max_length <= diploid_width else parse_samples(max_length)[0]
        columns = text[:-1].split("\t")
        if len(columns) != self.n_samples:
            raise InputError(
                f"{self.format_location(site)} has {len(columns):,} samples, but the header has "
                f"{self.n_samples:,}. The file is cut short or damaged."
            )
        raise InvalidRecordError(
            f"has {columns[n_parsed][:40]!r} for sample {n_parsed + 1:,}. A GT is like 0/1, with "
            f"allele indices up to {n_alts}, and a dosage is a number."
        )


def read_vcf(path: Path, as_haploid_mask: bool = False, ploidy: int = 2) -> Genotypes:
    """Open a VCF. Each ALT allele of a site is a variant, and its effect allele."""
    lines = (
        line
        for line in iter_text_lines(path, _ENCODING_ERROR_MODE)
        if line.strip() and line[:2] != "##"
    )
    header = next(lines, "")
    if not header.startswith("#CHROM\tPOS\t") or "\ufffd" in header:
        raise InputError(
            f"{path} does not start with a VCF header of ## lines and then a tab-separated #CHROM "
            f"line in UTF-8: it has {header[:30]!r}. If it is compressed, end its name in .gz."
        )
    return open_site_stream(
        _VcfStream, path, header.rstrip().split("\t")[9:], as_haploid_mask, ploidy
    )
