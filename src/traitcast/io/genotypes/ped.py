"""PLINK's text format: a .ped with a line for each sample, and a .map of its variants."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Integers
from traitcast.errors import InputError
from traitcast.io.genotypes.call_matrix import CallMatrix, check_file_size, compute_rows_per_batch
from traitcast.io.genotypes.call_tokens import ALLELE_CODES, UNREADABLE, CallBatch
from traitcast.io.genotypes.file_head import FileHead
from traitcast.io.genotypes.key_factorizer import factorize_fixed_width
from traitcast.io.genotypes.letter_coding import convert_letter_calls
from traitcast.io.genotypes.map_file import find_map_file, read_map_file
from traitcast.io.genotypes.parsed_genotypes import ParsedGenotypes, load_or_parse
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.wide_table import NumberedLine, WideTableReader
from traitcast.io.tables.delimited_text import TextTable, split_line

_SAMPLE_COLUMNS = ("FID", "IID", "PAT", "MAT", "SEX", "PHENO1")
_MISSING_ALLELES = ("0", "N", ".", "?", "NA", "-9")
_ALLELE_PAIR_PATTERN = re.compile(rb"([-.\w][ \t]){2}")
_MAX_ENUMERATED_TOKENS = 16  # the pairs of as many fit in a byte


def is_ped(head: FileHead) -> bool:
    return has_ped_suffix(head.path)


def has_ped_suffix(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(".ped")


def read_ped(head: FileHead, options: ReadOptions) -> ParsedGenotypes:
    """Read calls written as two fields, ``A G``, or as one, ``AG``."""
    if (map_path := find_map_file(head.path)) is None:
        raise InputError(f"{head.path} needs a .map of the same name; it does not exist.")
    return load_or_parse(head.path, lambda: _parse_ped(head, map_path), None, [map_path])


def read_ped_samples(path: Path) -> pl.DataFrame:
    """Return the first six columns, as in a .fam."""
    n_columns = len(_SAMPLE_COLUMNS)
    reader = WideTableReader(TextTable(path, " ", [], []), range(n_columns), 0)
    rows = [line.split(None, n_columns)[:n_columns] for _, line in _iter_sample_lines(reader)]
    return pl.DataFrame(rows, _SAMPLE_COLUMNS, orient="row")


def _parse_ped(head: FileHead, map_path: Path) -> ParsedGenotypes:
    path = head.path
    variants = read_map_file(map_path)
    if not head.data_indices:
        raise InputError(f"{path} is empty.")
    first_index = head.data_indices[0]
    n_values = len(split_line(head.lines[first_index], " ")) - len(_SAMPLE_COLUMNS)
    if n_values not in (len(variants), 2 * len(variants)):
        raise InputError(
            f"Line {first_index + 1} of {path} has {n_values + len(_SAMPLE_COLUMNS):,} fields. It "
            f"needs 6, and then two alleles for each of the {len(variants):,} variants of "
            f"{map_path}."
        )
    table = TextTable(path, " ", head.lines[:first_index], [])
    reader = WideTableReader(table, range(len(_SAMPLE_COLUMNS)), n_values)
    check_file_size(path, _iter_sample_lines(reader), len(variants))
    calls = CallMatrix(path, len(variants), rows_are_markers=False)
    calls.unreadable_example = "With one field for each variant, a call has two characters."
    allele_codes = ALLELE_CODES | dict.fromkeys(_MISSING_ALLELES, 0)
    sample_ids = []
    lines = _iter_sample_lines(reader)
    while batch_lines := list(islice(lines, compute_rows_per_batch(len(variants)))):
        batch_ids, batch = _decode_lines(reader, batch_lines, len(variants), allele_codes)
        sample_ids += batch_ids
        calls.append_batch(batch)
    names_by_code = {code: name for name, code in allele_codes.items() if code}
    allele_names = [names_by_code.get(code, "") for code in range(len(allele_codes))]
    samples = pl.DataFrame(sample_ids, _SAMPLE_COLUMNS[:2], orient="row")
    return convert_letter_calls(calls, samples, variants, allele_names)


def _decode_lines(
    reader: WideTableReader,
    lines: list[NumberedLine],
    n_variants: int,
    allele_codes: dict[str, int],
) -> tuple[list[list[str]], CallBatch]:
    """Return the FID and IID of each line, and the calls."""
    fields = [line.split(None, len(_SAMPLE_COLUMNS)) for _, line in lines]
    call_texts = [
        "" if '"' in "".join(row[:-1]) else "".join(row[len(_SAMPLE_COLUMNS) :]) for row in fields
    ]
    if reader.n_values > n_variants and (
        fixed := factorize_fixed_width(call_texts, " ", n_variants, _ALLELE_PAIR_PATTERN, 4)
    ):
        calls, indices = fixed
        tokens = pl.Series([call[::2] for call in calls])
        return [row[:2] for row in fields], _decode_compound_calls(tokens, indices, allele_codes)
    rows = [reader.split_row(*line) for line in lines]
    decode = _decode_compound_calls if reader.n_values == n_variants else _decode_allele_pairs
    return [row.labels[:2] for row in rows], decode(*reader.tokenize_rows(rows), allele_codes)


def _iter_sample_lines(reader: WideTableReader) -> Iterator[NumberedLine]:
    return (line for line in reader.iter_lines(has_header=False) if not line[1].startswith("#"))


def _encode_allele(allele: str, allele_codes: dict[str, int]) -> int:
    """Return the code of ``allele``, adding one for a new sequence or label."""
    return allele_codes.setdefault(allele, len(allele_codes))


def _decode_allele_pairs(
    tokens: pl.Series, indices: Integers, allele_codes: dict[str, int]
) -> CallBatch:
    codes = np.array([_encode_allele(token, allele_codes) for token in tokens], np.uint32)
    if len(tokens) <= _MAX_ENUMERATED_TOKENS:
        pair_indices = indices[:, ::2] * np.uint8(len(tokens)) + indices[:, 1::2]
        return _build_batch(pair_indices, codes[np.indices((len(tokens),) * 2).reshape(2, -1).T])
    pairs = codes.take(indices).reshape(-1, 2)
    return _build_batch(np.arange(len(pairs), dtype=np.uint32).reshape(len(indices), -1), pairs)


def _decode_compound_calls(
    tokens: pl.Series, indices: Integers, allele_codes: dict[str, int]
) -> CallBatch:
    pairs = [[_encode_allele(token[end], allele_codes) for end in (0, -1)] for token in tokens]
    batch = _build_batch(indices, np.array(pairs, np.uint32))
    batch.values[(tokens.str.len_chars() != 2) & (tokens != "0")] = UNREADABLE
    return batch


def _build_batch(indices: Integers, pairs: Integers) -> CallBatch:
    """Return the calls ``pairs[indices]``. A call with one missing allele is missing."""
    pairs = np.sort(pairs, axis=1)
    lower, higher = pairs.T
    values = np.where(lower == 0, np.nan, 1 + (lower == higher)).astype(np.float32)
    return CallBatch(indices, values, pairs * (lower > 0)[:, None])
