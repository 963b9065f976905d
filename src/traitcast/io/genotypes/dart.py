"""Diversity Arrays (DArT) reports: SNPs in one row or two, and SilicoDArT presence and absence."""

import logging
import re
from itertools import islice

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.genotype_stores import PackedCallStore, build_store
from traitcast.errors import InputError
from traitcast.io.genotypes.bimbam import is_bimbam_row
from traitcast.io.genotypes.call_matrix import compute_rows_per_batch
from traitcast.io.genotypes.call_tokens import decode_numbers
from traitcast.io.genotypes.dart_coding import is_recoded
from traitcast.io.genotypes.file_head import FileHead
from traitcast.io.genotypes.marker_table import read_marker_table, read_table_calls
from traitcast.io.genotypes.numeric_coding import parse_declared_coding
from traitcast.io.genotypes.parsed_genotypes import MarkerFilter, ParsedGenotypes, load_or_parse
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.table_layout import (
    TableLayout,
    build_table_layout,
    detect_marker_table_layout,
)
from traitcast.io.tables.delimited_text import TextTable, split_line
from traitcast.io.tables.headings import assign_column_roles, normalize_heading
from traitcast.io.tables.layout_detection import detect_table_layout

logger = logging.getLogger(__name__)

# CloneID alone is no signature, since it also heads the samples of clonal crops.
_HEADER_PATTERN = re.compile(
    r"\b(Allele[ _.]?(ID|Sequence)|TrimmedSequence|OneRatio|FreqHets\b|RepAvg\b|Qpmr\b)"
    r"|\bCloneID\b.*\bReproducibility\b",
    re.IGNORECASE,
)
# R turns 100|F|0 into X100.F.0 in a heading.
_ALLELE_ID_PATTERN = re.compile(r"\d\|[FR]\|\d|\d{3}[._]F[._]0\b", re.IGNORECASE)
_CLONE_TABLE_PATTERN = re.compile(r'"?CloneID\b.*\n"?\d{6,}\b', re.IGNORECASE)
_METADATA_PATTERN = re.compile(
    r"alleleid|cloneid|marker(name|id)|.*sequence(ref|snp|alt)?|(chrom|chr|aln|strand).*|snp"
    r"|snpposition|callrate|oneratio.*|freq(hom.+|hets)|(avg)?pic(ref|snp)?|.*(avgcount|readdepth).*"
    r"|repavg|reproducibility|qpmr|clusteridx|clustertempindex|rdepth"
)
_KEY_HEADINGS = {
    "variant_id": "alleleid markername markerid cloneid marker",
    "snp": "snp",
    "heterozygosity": "freqhets",
    "chromosome": "chrom(?!pos).* chr",
    "position": "chrompossnp.* chrompos.* position pos",
}
_MAX_METADATA_COLUMNS = 80
_DOSAGE_BY_ONE_ROW_CODE = {0: 0, 1: 2, 2: 1}
_CODES = (*_DOSAGE_BY_ONE_ROW_CODE, 9, -9)  # the last two are missing
_MAX_DOSAGE = 8  # above this, the values are read counts


def is_dart_report(head: FileHead) -> bool:
    """Return whether ``head`` declares DArT's coding, or has its headings or its marker IDs."""
    if parse_declared_coding([line for line in head.lines if line.startswith("#")]) == "dart":
        return True
    has_dart_names = (
        _find_header_line(head) is not None
        or head.find_line(_ALLELE_ID_PATTERN) is not None
        or _CLONE_TABLE_PATTERN.match("\n".join(head.lines[k][:40] for k in head.data_indices[:2]))
        is not None
    )
    first_rows = (head.build_table(index).first_row for index in head.data_indices[:1])
    return has_dart_names and not any(row[0] != "*" and is_bimbam_row(row) for row in first_rows)


def read_dart_report(head: FileHead, options: ReadOptions) -> ParsedGenotypes:
    """Read a report, or a table cut from one. One in letters or dosages is a marker table."""
    header_index = _find_header_line(head)
    if header_index is None:
        layout = detect_marker_table_layout(detect_table_layout(head.path), options)
    else:
        layout = _build_report_layout(head.build_table(header_index))
    declared_coding = parse_declared_coding(layout.reader.table.preamble)
    if layout.is_letter_coded or declared_coding not in (None, "dart") or _has_dosages(layout):
        return read_marker_table(layout, options)
    return load_or_parse(
        head.path,
        lambda: _parse_report(layout, options),
        ("dart", layout.rows_are_markers, options.ploidy, options.model_ploidy),
    )


def _find_header_line(head: FileHead) -> int | None:
    """Return the line of DArT's headings, which is not a title or a transposed table's header."""
    data_indices = head.data_indices
    for position, index in enumerate(data_indices):
        leading = head.lines[index][:2000]
        if _HEADER_PATTERN.search(leading) and not _ALLELE_ID_PATTERN.search(leading):
            n_fields, *following = (
                len(head.build_table(k).first_row) for k in data_indices[position : position + 4]
            )
            if n_fields + 1 >= max(following, default=0):
                return index
    return None


def _build_report_layout(table: TextTable) -> TableLayout:
    """The metadata columns are those under ``*`` or, failing that, those with known headings."""
    leading = table.first_row[:_MAX_METADATA_COLUMNS]
    starred_indices = [
        index
        for line in table.preamble
        if line.lstrip('"').startswith("*")
        for index, cell in enumerate(split_line(line, table.separator)[: len(leading)])
        if cell == "*"
    ]
    known_indices = [
        index
        for index, name in enumerate(leading)
        if _METADATA_PATTERN.fullmatch(normalize_heading(name))
    ]
    metadata_columns = range(max(starred_indices) + 1) if starred_indices else known_indices
    roles = assign_column_roles(leading[: max(metadata_columns, default=0) + 1], _KEY_HEADINGS)
    key_columns = {"variant_id": 0} | {role: indices[0] for role, indices in roles.items()}
    return build_table_layout(table, key_columns, metadata_columns)


def _has_dosages(layout: TableLayout) -> bool:
    """Return whether most leading rows have values other than DArT's codes."""
    reader = layout.reader
    rows = [reader.split_row(*line) for line in islice(reader.iter_lines(has_header=True), 8)]
    if not (rows := [row for row in rows if row.value_text.strip()]):
        return False
    batch = decode_numbers(*reader.tokenize_rows(rows))
    values = np.nan_to_num(batch.values, posinf=0).take(batch.indices)
    if 2 * ((values > _MAX_DOSAGE) & (values != 9)).any(axis=1).sum() > len(rows):
        raise InputError(
            f"{reader.table.path} has values up to {values.max():g}, so it holds read counts and "
            "not genotypes. Use the SNP or SilicoDArT report of the same order."
        )
    return bool(2 * (~np.isin(values, _CODES)).any(axis=1).sum() > len(rows))


def _parse_report(layout: TableLayout, options: ReadOptions) -> ParsedGenotypes:
    calls, samples, variants = read_table_calls(layout)
    path = calls.path
    marker_filter = MarkerFilter(variants["variant_id"], path)
    marker_filter.drop_markers(
        calls.find_markers_with(lambda values: ~np.isin(values, _CODES) & ~np.isnan(values)),
        "a call that is not 0, 1, 2 or -",
        calls.unreadable_example,
    )
    variants = _parse_variants(variants)
    is_two_row = not calls.find_markers_with(lambda values: values == 2).any() and (
        4 * variants["is_reference"].sum() > len(variants)
    )
    variants = variants.filter(marker_filter.is_retained)
    store = PackedCallStore(
        calls.pack_rows(_decode_one_row, marker_filter.is_retained), len(samples)
    )
    if is_two_row:
        logger.info(f"{path} has two rows for each DArT marker: one for each allele's presence.")
        row_filter = MarkerFilter(variants["variant_id"], path)
        store, variants = _merge_allele_rows(store, variants, row_filter)
        marker_filter.dropped_counts |= row_filter.dropped_counts
    elif (counts := store.count_genotypes())[:, 1].any():
        is_declared = parse_declared_coding(layout.reader.table.preamble) is not None
        if not is_declared and is_recoded(counts, _parse_heterozygosity(variants), path):
            logger.warning(
                f"{path} has DArT's markers, but its genotype frequencies show that 1 is the "
                "heterozygote, so it is read as 0/1/2. The line '# coding: 0/1/2' or "
                "'# coding: DArT' above the header sets the coding."
            )
            return read_marker_table(layout, options)
        logger.info(
            f"{path} is in DArT's one-row coding: 0 and 1 are homozygotes, 2 a heterozygote."
        )
    else:
        logger.info(f"{path} has only the DArT calls 0 and 1, which are read as the homozygotes.")
    return ParsedGenotypes(
        store.rows, samples, variants, dropped_variants=marker_filter.dropped_counts
    )


def _parse_heterozygosity(variants: pl.DataFrame) -> Floats | None:
    if "heterozygosity" not in variants:
        return None
    text = variants["heterozygosity"].str.replace(",", ".", literal=True)
    return text.cast(pl.Float64, strict=False).to_numpy()


def _decode_one_row(codes: Floats) -> Floats:
    dosages = np.full(len(codes), np.nan, np.float32)
    for code, dosage in _DOSAGE_BY_ONE_ROW_CODE.items():
        dosages[codes == code] = dosage
    return dosages


def _parse_variants(variants: pl.DataFrame) -> pl.DataFrame:
    """Add the alleles, and the ``locus`` and ``is_reference`` that pair a two-row report's rows.

    An ID is like ``100|F|0-12:A>G-12:A>G``, and its reference row's like ``100|F|0--12:A>G``.
    """
    name = pl.col("variant_id").str.to_uppercase()
    snp = pl.col("snp").str.to_uppercase() if "snp" in variants else pl.lit("")
    change = pl.coalesce(text.str.extract(r"(\d+:[ACGT]>[ACGT])$") for text in (name, snp))
    has_empty_snp = (snp == "") & (snp != "").any()
    lacks_change = change.is_null() & change.is_not_null().any()
    is_first_of_two = (pl.len().over(name) == 2) & name.is_first_distinct()
    is_marked = name.str.contains(r"\|\d+--") | has_empty_snp | lacks_change
    variants = variants.with_columns(
        effect_allele=change.str.slice(-1),
        other_allele=change.str.slice(-3, 1),
        is_reference=pl.when(is_marked.any()).then(is_marked).otherwise(is_first_of_two),
        locus=name.str.replace(r"(\|[FR]\|\d+).*", "$1"),
        change=change,
    )
    if not variants["change"].has_nulls():
        variants = variants.with_columns(locus=pl.col("locus") + pl.col("change"))
    if "chromosome" in variants:  # a FASTA header, such as "5 dna:chromosome"
        variants = variants.with_columns(pl.col("chromosome").str.extract(r"^(\S+)"))
    return variants


def _merge_allele_rows(
    presence: PackedCallStore, variants: pl.DataFrame, row_filter: MarkerFilter
) -> tuple[PackedCallStore, pl.DataFrame]:
    """Combine each reference row with its SNP row. With neither allele, a call is missing."""
    keys = ["locus", "occurrence"]
    variants = variants.with_row_index().with_columns(
        occurrence=pl.int_range(pl.len()).over("locus", "is_reference")
    )
    reference_rows = variants.filter("is_reference").select(*keys, reference_index="index")
    pairs = variants.filter(~pl.col("is_reference")).join(
        reference_rows, keys, maintain_order="left"
    )
    is_paired = np.zeros(len(variants), bool)
    is_paired[pl.concat([pairs["index"], pairs["reference_index"]])] = True
    row_filter.drop_markers(
        ~is_paired, "a row for only one allele", "A two-row report needs both rows of a marker."
    )
    merged = PackedCallStore.allocate_zeros(len(pairs), presence.n_samples)
    batch_size = compute_rows_per_batch(presence.n_samples)
    for start in range(0, len(pairs), batch_size):
        snp, reference = (
            presence.read_subset(pairs[name].slice(start, batch_size).to_numpy()).decode_rows()
            for name in ("index", "reference_index")
        )
        with np.errstate(invalid="ignore"):
            dosages = 2 * snp / (snp + reference)
        merged.rows[start : start + batch_size] = build_store(dosages, round_dosages=True).rows
    return merged, pairs
