"""Tables with a row for each call, in any order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Integers
from traitcast.errors import InputError, format_examples
from traitcast.io.genotypes.call_matrix import (
    ArraySpool,
    CallMatrix,
    check_matrix_size,
    compute_rows_per_batch,
)
from traitcast.io.genotypes.call_tokens import CallBatch, decode_letters, decode_numbers
from traitcast.io.genotypes.key_factorizer import KeyFactorizer
from traitcast.io.genotypes.letter_coding import convert_letter_calls
from traitcast.io.genotypes.numeric_coding import convert_numeric_calls, parse_declared_coding
from traitcast.io.genotypes.parsed_genotypes import ParsedGenotypes
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.tables.delimited_text import TextTable
from traitcast.io.tables.variant_columns import parse_positions
from traitcast.kernels.text_calls import fill_cells, hash_line_fields

logger = logging.getLogger(__name__)

_MAX_DISTINCT_CALLS = 255  # with one more code for an absent row, a call takes a byte


class _KeyEncoder:
    """Numbers the distinct values of the first of ``columns``, and keeps each one's first row."""

    def __init__(self, columns: Mapping[str, pl.Expr]) -> None:
        self.n_keys = 0
        self._columns = columns
        self._key = next(iter(columns))
        self._dtype = pl.Categorical(pl.Categories.random())
        self._first_rows: list[pl.DataFrame] = []

    def encode_keys(self, block: pl.DataFrame) -> Integers:
        rows = block.select(**self._columns)
        rows = rows.with_columns(code=rows[self._key].rechunk().cast(self._dtype))
        codes = rows["code"].to_physical()
        # Keeping the categorical column also keeps its numbering alive.
        new_rows = rows.filter(codes >= self.n_keys).unique(
            "code", keep="first", maintain_order=True
        )
        if len(new_rows):
            self._first_rows.append(new_rows)
            self.n_keys += len(new_rows)
        return codes.to_numpy().astype(np.int32)

    def build_table(self) -> tuple[pl.DataFrame, Integers]:
        """Return the first rows in file order, and the index among them of each code."""
        rows = pl.concat(self._first_rows)
        return rows.drop("code"), np.argsort(rows["code"].to_physical().to_numpy())


class _BlockEncoder:
    """Encodes the marker, sample and call of each row of a block of text.

    Most rows repeat keys of earlier rows. They are recognised by the hashes of their fields, so
    only a row with a new key is parsed.
    """

    def __init__(
        self,
        table: TextTable,
        encoders: Sequence[_KeyEncoder],
        key_columns: Sequence[Sequence[int]],
    ) -> None:
        self._table = table
        self._encoders = encoders
        self._id_columns = [str(columns[0]) for columns in key_columns[:2]]
        self._groups = np.full(len(table.first_row), len(encoders))  # the last row is unused
        for group, columns in enumerate(key_columns):
            self._groups[list(columns)] = group
        self._factorizers = [KeyFactorizer() for _ in encoders]
        self._codes_by_index = [np.empty(0, np.int32) for _ in encoders]  # -1 until parsed

    def encode_block(self, block: bytes, first_line: int) -> list[Integers]:
        if (codes := self._encode_by_hashes(block)) is not None:
            return codes
        rows = self._table.parse_block(block, first_line)
        if len(incomplete := self._filter_incomplete(rows)):
            raise InputError(
                f"Line {incomplete['line'][0]:,} of {self._table.path} lacks an ID, or does not "
                f"have the {len(self._groups)} cells of line {len(self._table.preamble) + 1}."
            )
        return [encoder.encode_keys(rows) for encoder in self._encoders]

    def _encode_by_hashes(self, block: bytes) -> list[Integers] | None:
        """Return None if a line is quoted, incomplete or not a row of calls."""
        text = np.frombuffer(block, np.uint8)
        line_offsets = np.zeros(np.count_nonzero(text == ord("\n")) + 1, np.int64)
        hashes = np.zeros((len(self._encoders) + 1, len(line_offsets) - 1), np.uint64)
        separator = ord(self._table.separator)
        if not hash_line_fields(text, separator, self._groups, hashes, line_offsets[1:]):
            return None
        indices = []
        is_new = np.zeros(hashes.shape[1], bool)
        for group, factorizer in enumerate(self._factorizers):
            indices.append(factorizer.factorize_keys(hashes[group]))
            codes = self._codes_by_index[group]
            codes = np.pad(codes, (0, factorizer.n_distinct - len(codes)), constant_values=-1)
            self._codes_by_index[group] = codes
            unknown = np.flatnonzero(codes.take(indices[group]) < 0)
            is_new[unknown[np.unique(indices[group][unknown], return_index=True)[1]]] = True
        if is_new.any():
            rows = self._table.parse_block(text[is_new.repeat(np.diff(line_offsets))].tobytes(), 0)
            if len(rows) < is_new.sum() or len(self._filter_incomplete(rows)):
                return None
            for group, encoder in enumerate(self._encoders):
                self._codes_by_index[group][indices[group][is_new]] = encoder.encode_keys(rows)
        return list(map(np.take, self._codes_by_index, indices))

    def _filter_incomplete(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(pl.col("ragged") | pl.any_horizontal(pl.col(self._id_columns).is_null()))


def parse_long_table(
    table: TextTable,
    marker_columns: Mapping[str, int],
    sample_columns: Mapping[str, int],
    call_columns: Sequence[int],
    options: ReadOptions,
) -> ParsedGenotypes:
    """Read ``table``. The first of ``marker_columns`` and of ``sample_columns`` is the ID."""
    path = table.path
    marker_encoder, sample_encoder = (
        _KeyEncoder({name: pl.col(str(index)) for name, index in columns.items()})
        for columns in (marker_columns, sample_columns)
    )
    call_encoder = _KeyEncoder({"call": join_allele_columns(call_columns)})
    id_columns = [[*columns.values()][:1] for columns in (marker_columns, sample_columns)]
    block_encoder = _BlockEncoder(
        table, (marker_encoder, sample_encoder, call_encoder), (*id_columns, call_columns)
    )
    spool = ArraySpool()
    for block, first_line in table.iter_raw_blocks():
        marker_codes, sample_codes, call_codes = block_encoder.encode_block(block, first_line)
        spool.append_arrays(marker_codes, sample_codes, call_codes.astype(np.uint8))
        check_matrix_size(marker_encoder.n_keys, sample_encoder.n_keys, path)
        if call_encoder.n_keys > _MAX_DISTINCT_CALLS:
            examples = format_examples(call_encoder.build_table()[0]["call"])
            raise InputError(f"{path} has over {_MAX_DISTINCT_CALLS} distinct calls: {examples}.")
    if not marker_encoder.n_keys:
        raise InputError(f"{path} has a header but no rows.")
    variants, marker_indices = marker_encoder.build_table()
    samples, sample_indices = sample_encoder.build_table()
    tokens, token_indices = call_encoder.build_table()

    absent_index = len(tokens)
    indices = np.full((len(variants), len(samples)), absent_index, np.uint8)
    n_absent = indices.size
    for marker_codes, sample_codes, call_codes in spool:
        rows = marker_indices.take(marker_codes)
        columns = sample_indices.take(sample_codes)
        repeated = fill_cells(rows, columns, token_indices.take(call_codes), absent_index, indices)
        if repeated >= 0:
            raise InputError(
                f"{path} has several rows for sample {samples[int(columns[repeated]), 0]!r} at "
                f"{variants[int(rows[repeated]), 0]!r}. Give each sample its own ID, or remove the "
                "copies."
            )
        n_absent -= len(rows)
    if n_absent:
        logger.warning(f"{n_absent:,} calls have no row in {path}, and are read as missing.")
    if "position" in variants:
        variants = variants.with_columns(parse_positions(variants["position"]))
    call_tokens = pl.concat([tokens["call"], pl.Series([""])])
    letters = decode_letters(call_tokens, indices)
    if len(call_columns) > 1 or np.isfinite(letters.values).any():
        return convert_letter_calls(
            build_call_matrix(letters, call_tokens, path), samples, variants
        )
    calls = build_call_matrix(decode_numbers(call_tokens, indices), call_tokens, path)
    coding = parse_declared_coding(table.preamble)
    return convert_numeric_calls(calls, samples, variants, options, coding)


def join_allele_columns(columns: Sequence[int]) -> pl.Expr:
    """Return one column's call, or two columns' alleles joined; ``-`` or null in one is missing."""
    alleles = [pl.col(str(index)) for index in columns]
    is_called = pl.all_horizontal(~allele.is_in(["-", "NA"]) for allele in alleles)
    return pl.when(is_called).then(pl.concat_str(alleles)).otherwise(pl.lit(""))


def build_call_matrix(decoded: CallBatch, tokens: pl.Series, path: Path) -> CallMatrix:
    """Split the decoding of ``tokens``, which has a row for every marker, into batches."""
    n_markers, n_samples = decoded.indices.shape
    calls = CallMatrix(path, n_samples, rows_are_markers=True)
    unreadable_tokens = format_examples(tokens.filter(np.isinf(decoded.values)))
    calls.unreadable_example = f"These are not calls: {unreadable_tokens}."
    batch_size = compute_rows_per_batch(n_samples)
    for start in range(0, n_markers, batch_size):
        calls.append_batch(replace(decoded, indices=decoded.indices[start : start + batch_size]))
    return calls
