"""Line-based parsing of genotype tables that are too wide for a data frame."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.errors import InputError
from traitcast.io.genotypes.call_tokens import CallBatch, decode_numbers
from traitcast.io.genotypes.key_factorizer import factorize_fixed_width
from traitcast.io.tables.delimited_text import (
    EMPTY_ROW_CHARACTERS,
    TextTable,
    iter_text_lines,
    split_line,
)
from traitcast.kernels.text_calls import MAX_DISTINCT_FIELDS, factorize_fields

NumberedLine = tuple[int, str]

_ONE_CHARACTER_PATTERN = re.compile(rb"[-.\w]\t")


@dataclass(frozen=True)
class SplitRow:
    """A row's label fields, and its other fields joined by tabs."""

    line_number: int
    labels: list[str]
    value_text: str


@dataclass(frozen=True)
class WideTableReader:
    """A reader of rows with text in columns ``label_indices`` and ``n_values`` genotypes.

    A genotype ends at ``terminator``, as Illumina's ``AB|0.87`` does at its bar.
    """

    table: TextTable
    label_indices: Sequence[int]
    n_values: int
    terminator: str = "\t"

    def iter_lines(self, *, has_header: bool) -> Iterator[NumberedLine]:
        """Yield (line number, line), skipping empty rows and comments."""
        for line_number, line in enumerate(iter_text_lines(self.table.path), 1):
            is_data = line.lstrip(EMPTY_ROW_CHARACTERS) and not line.startswith(("# ", "##"))
            if is_data and line_number > len(self.table.preamble) + has_header:
                yield line_number, line

    def split_row(self, line_number: int, line: str) -> SplitRow:
        separator = self.table.separator
        if '"' in line:
            line = "\t".join(split_line(line, separator))
            separator = "\t"
        elif separator == " ":
            line = line.strip().replace("\t", " ")
            line = " ".join(line.split()) if "  " in line else line
        fields = line.split(separator, self.label_indices[-1] + 1)
        labels = [fields[index].strip() for index in self.label_indices if index < len(fields)]
        values = [fields[index] for index in self._leading_value_indices if index < len(fields)]
        return SplitRow(line_number, labels, "\t".join(values).replace(separator, "\t"))

    def tokenize_rows(self, rows: list[SplitRow]) -> tuple[pl.Series, Integers]:
        """Return tokens, which may repeat, and each genotype's index into them."""
        texts = [row.value_text for row in rows]
        if fixed := factorize_fixed_width(texts, "\t", self.n_values, _ONE_CHARACTER_PATTERN, 2):
            return pl.Series(fixed[0]), fixed[1]
        value_texts = [self._check_field_count(row) for row in rows]
        text = "\t".join([*value_texts, ""]).encode()
        indices = np.empty((len(rows), self.n_values), np.uint8)
        bounds = np.empty((MAX_DISTINCT_FIELDS, 2), np.int64)
        n_distinct = factorize_fields(
            np.frombuffer(text, np.uint8), ord(self.terminator), indices.reshape(-1), bounds
        )
        if n_distinct >= 0:
            return pl.Series([text[a:b].decode() for a, b in bounds[:n_distinct].tolist()]), indices
        tokens = pl.Series(value_texts).str.split("\t").explode(empty_as_null=False)
        return tokens, np.arange(len(tokens), dtype=np.uint32).reshape(indices.shape)

    def parse_numbers(self, lines: list[NumberedLine]) -> Floats:
        """Return the values of ``lines``, with NaN for missing; raise on any other text."""
        rows = [self.split_row(*line) for line in lines]
        batch = decode_numbers(*self.tokenize_rows(rows))
        if description := self.describe_unreadable_cell(batch, rows):
            raise InputError(description)
        return batch.values.take(batch.indices)

    def describe_unreadable_cell(self, batch: CallBatch, rows: list[SplitRow]) -> str:
        """Describe the first cell of ``batch`` that is not a call; return "" if none."""
        if not (is_unreadable := np.isinf(batch.values)).any():
            return ""
        for row_index, column in np.argwhere(is_unreadable.take(batch.indices))[:1].tolist():
            token = rows[row_index].value_text.split("\t")[column].strip()
            for index in self.label_indices:
                column += index <= column
            return (
                f"Line {rows[row_index].line_number:,} of {self.table.path} has {token!r} in "
                f"column {column + 1:,}, where a genotype should be. Genotypes are all counts of "
                "one allele, such as 0, 1 and 2, or all letters, such as AG or AB. NA is missing."
            )
        return ""

    @cached_property
    def _leading_value_indices(self) -> list[int]:
        """The values among the labels, and the unsplit remainder of the row."""
        return sorted(set(range(self.label_indices[-1] + 2)) - set(self.label_indices))

    def _check_field_count(self, row: SplitRow) -> str:
        n_extra_fields = row.value_text.count("\t") + 1 - self.n_values
        value_text = row.value_text
        if n_extra_fields > 0 and not "".join(value_text.rsplit("\t", n_extra_fields)[1:]).strip():
            return value_text.rsplit("\t", n_extra_fields)[0]
        if n_extra_fields or len(row.labels) < len(self.label_indices):
            raise InputError(
                f"Line {row.line_number:,} of {self.table.path} has "
                f"{len(row.labels) + self.n_values + n_extra_fields:,} cells, but line "
                f"{len(self.table.preamble) + 1} has {len(self.label_indices) + self.n_values:,}. "
                "Write NA for a missing genotype."
            )
        return value_text
