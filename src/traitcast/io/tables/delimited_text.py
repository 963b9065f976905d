"""Splitting of delimited text files into fields.

Fields stay strings, since only the caller knows that ``007`` is an ID and ``1,5`` a
number.
"""

import csv
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import numpy as np
import polars as pl
from isal import igzip, igzip_lib

from traitcast.errors import InputError, format_examples
from traitcast.io.sheet_paths import is_workbook
from traitcast.io.tables.formula_escaping import unescape_formula, unescape_formulas
from traitcast.io.tables.size_limits import TextSize, check_memory_available, measure_text
from traitcast.io.tables.workbook import read_workbook_text

logger = logging.getLogger(__name__)

MAX_LINE_LENGTH = 2**26
EMPTY_ROW_CHARACTERS = ' \t;,"'  # all that an empty row may hold

_BLOCK_LENGTH = 2**23
_BYTES_PER_CELL = 20  # a Polars string view, to which a long cell adds its text
_END_OF_ROW_SENTINEL = (
    "\x01"  # appended to each line as a cell, so that a short row differs from empty cells
)


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".bgz")


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open UTF-8 text with any line ending, through gzip if it is named ``.gz`` or ``.bgz``.

    An Excel workbook opens as the tab-separated text of its table.
    """
    try:
        with TextIOWrapper(_open_binary(path), "utf-8-sig", errors) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or tab-separated UTF-8; "
            "if it is compressed, use gzip and a name that ends in .gz."
        ) from error
    except (EOFError, igzip_lib.IsalError, igzip.BadGzipFile) as error:  # type: ignore[misc]
        raise InputError(
            f"{path} is cut short or is not gzip ({error}). Copy it again or, if it has been "
            f"unpacked, take {path.suffix} off its name."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _open_binary(path: Path) -> BinaryIO:
    if is_workbook(path):
        return BytesIO(read_workbook_text(path))
    return cast(BinaryIO, igzip.open(path, "rb")) if is_gzip(path) else path.open("rb")


def iter_text_lines(path: Path, errors: str = "strict") -> Iterator[str]:
    """Yield the lines of a text file lazily, without line endings."""
    with open_text(path, errors) as stream:
        while line := _read_line(stream, path):
            yield line.removesuffix("\n")


def split_line(line: str, separator: str) -> list[str]:
    """Split ``line`` into fields, removing quotes, padding and formula escapes."""
    if '"' not in line:
        fields = line.split() if separator == " " else line.split(separator)
    else:
        line = " ".join(line.split()) if separator == " " else line
        try:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            fields = [line]
    fields = [field.strip() for field in fields]
    return list(map(unescape_formula, fields)) if "'" in line else fields


@dataclass(frozen=True)
class TextTable:
    """The layout of a delimited file, found by `detect_table_layout`.

    Attributes
    ----------
    separator
        A space means any run of blanks.
    preamble
        The lines above the table: titles, comments and metadata.
    first_row
        The cells of the header or, if the file has none, of the first row of data.
    """

    path: Path
    separator: str
    preamble: list[str]
    first_row: list[str]

    def iter_blocks(self, *, has_header: bool = True) -> Iterator[pl.DataFrame]:
        """Yield the rows, some megabytes at a time, leaving out empty rows and comments.

        Columns "0", "1", ... hold the stripped cells, null where empty. ``line`` is the line
        number, and ``ragged`` marks rows with more or fewer cells than `first_row`.
        """
        for block, first_line in self.iter_raw_blocks(has_header=has_header):
            yield self.parse_block(block, first_line, has_header=has_header)

    def iter_raw_blocks(self, *, has_header: bool = True) -> Iterator[tuple[bytes, int]]:
        """Yield whole lines, each ending in a line feed, with the number of the first."""
        self._log_skipped_lines()
        n_lines_read = len(self.preamble) + has_header
        with open_text(self.path) as stream:
            for _ in range(n_lines_read):
                stream.readline()
            # Each column of each block has a fixed cost, so a wide table takes larger blocks.
            block_length = _BLOCK_LENGTH * min(1 + len(self.first_row) // 2000, 8)
            while text := stream.read(block_length):
                block = (text + _read_line(stream, self.path)).encode()
                yield block if block.endswith(b"\n") else block + b"\n", n_lines_read + 1
                n_lines_read += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))

    def parse_block(
        self, block: bytes, first_line: int, *, has_header: bool = True
    ) -> pl.DataFrame:
        """Return the rows of a block from `iter_raw_blocks`, as `iter_blocks` does."""
        rows = self._split_block(block, first_line)
        return rows.filter(~self._is_repeated_header()) if has_header else rows

    def read_rows(self, *, has_header: bool = True, max_cells: int) -> pl.DataFrame:
        """Read all blocks into one frame; raise on ragged rows or over ``max_cells`` values."""
        max_rows = max_cells // len(self.first_row)
        size = self.measure_rows(has_header=has_header, max_rows=max_rows)
        if size.n_lines > max_rows:
            raise InputError(
                f"{self.path} has more than {max_cells:,} cells, which is the limit. "
                "Keep only the columns that you need."
            )
        check_memory_available(
            self.path,
            size.n_lines * (len(self.first_row) + 1) * _BYTES_PER_CELL + size.n_bytes,
            "Keep only the rows and columns that you need",
        )
        blocks = []
        value_columns = pl.exclude("line", "ragged")
        for block in self.iter_blocks(has_header=has_header):
            # A row with one value, such as a footnote, cannot be misaligned.
            ragged = block.filter("ragged").filter(
                pl.sum_horizontal(value_columns.is_not_null()) > 1
            )
            if len(ragged):
                raise InputError(
                    f"Line {ragged['line'][0]} of {self.path} does not have the "
                    f"{len(self.first_row)} cells of line {len(self.preamble) + 1}. Write NA for "
                    "a missing value, and put quotes around a value that holds the separator."
                )
            blocks.append(block.drop("ragged"))
        if not any(map(len, blocks)):
            raise InputError(f"{self.path} has a header but no rows.")
        return pl.concat(blocks)

    def measure_rows(self, *, has_header: bool = True, max_rows: int) -> TextSize:
        """Count the lines below the header without parsing them, up to just over ``max_rows``."""
        n_leading_lines = len(self.preamble) + has_header
        with open_text(self.path) as stream:
            size = measure_text(
                stream.buffer, max_lines=max_rows + n_leading_lines, max_bytes=math.inf
            )
        return TextSize(size.n_lines - n_leading_lines, size.n_bytes)

    def _is_repeated_header(self) -> pl.Expr:
        """Match header rows repeated in the data, as in concatenated per-chromosome files."""
        headings = [(str(index), name) for index, name in enumerate(self.first_row) if name]
        return pl.all_horizontal(pl.col(index).eq_missing(name) for index, name in headings[:3])

    def _log_skipped_lines(self) -> None:
        """Log the lines above the table that are neither empty nor comments."""
        skipped = [
            line for line in self.preamble if line.strip(EMPTY_ROW_CHARACTERS) and line[0] != "#"
        ]
        if skipped:
            titles = format_examples(line.rstrip(EMPTY_ROW_CHARACTERS)[:60] for line in skipped)
            logger.info(f"Skipped {len(skipped)} lines above the table in {self.path}: {titles}.")

    def _split_block(self, block: bytes, first_line: int) -> pl.DataFrame:
        if self.separator == " ":
            block = _collapse_whitespace(block)
        names = [str(index) for index in range(len(self.first_row))]
        # A quote inside a field, as in a VCF allele, is text unless some field starts with one.
        has_quoted_fields = b'"' in block and any(
            f'{prefix}"'.encode() in b"\n" + block for prefix in ("\n", " ", self.separator)
        )
        try:
            rows = pl.read_csv(
                block.replace(b"\n", f"{self.separator}{_END_OF_ROW_SENTINEL}\n".encode()),
                has_header=False,
                separator=self.separator,
                quote_char='"' if has_quoted_fields else None,
                schema=dict.fromkeys([*names, "beyond"], pl.String),
                truncate_ragged_lines=True,
                extra_columns="ignore",
                missing_columns="insert",
                row_index_name="line",
                row_index_offset=first_line,
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(
                f"{self.path} cannot be split into cells from line {first_line} on. Look for a "
                'quotation mark (") that is never closed.'
            ) from error
        value_columns = pl.exclude("line", "ragged")
        if has_quoted_fields:  # a line break between quotes is part of a cell
            rows = rows.with_columns(
                value_columns.str.replace_all(f"{self.separator}{_END_OF_ROW_SENTINEL}\n", "\n")
            )
        if self.separator != " " and (b" " in block or b"\xa0" in block):
            rows = rows.with_columns(value_columns.str.strip_chars(' \xa0"'))
        if b"'" in block:
            rows = rows.with_columns(unescape_formulas(value_columns))
        is_ragged = pl.lit(False)
        if rows["beyond"].ne_missing(_END_OF_ROW_SENTINEL).any():
            is_long = pl.col("beyond").is_not_null() & ~pl.col("beyond").is_in(
                ["", _END_OF_ROW_SENTINEL]
            )
            is_ragged = is_long | pl.any_horizontal(
                value_columns.exclude("beyond") == _END_OF_ROW_SENTINEL
            )
        rows = rows.with_columns(ragged=is_ragged.fill_null(False)).drop("beyond")
        if b'"' in block or b" " in block or rows["ragged"].any():
            rows = rows.with_columns(
                pl.when(~value_columns.is_in(["", _END_OF_ROW_SENTINEL])).then(value_columns)
            )
        first_field = pl.col("0").fill_null("")
        is_comment = first_field.str.starts_with("# ") | (first_field == "#")
        is_comment |= first_field.str.starts_with("#") & pl.col("ragged")
        return rows.filter(pl.any_horizontal(value_columns.is_not_null()) & ~is_comment)


def strip_trailing_empty(fields: list[str]) -> list[str]:
    """Remove the trailing empty fields that spreadsheets write."""
    width = len(fields)
    while width and not fields[width - 1]:
        width -= 1
    return fields[:width]


def _read_line(stream: TextIO, path: Path) -> str:
    line = stream.readline(MAX_LINE_LENGTH + 1)
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters, the limit.")
    return line


def _collapse_whitespace(block: bytes) -> bytes:
    """Collapse whitespace to one space between fields, and strip each line."""
    block = block.replace(b"\t", b" ")
    characters = np.frombuffer(block, np.uint8)
    padding = (characters[:-1] == ord(" ")) & (characters[1:] <= ord(" "))
    if padding.any():
        block = characters[:-1][~padding].tobytes() + b"\n"
    return block.replace(b"\n ", b"\n").removeprefix(b" ")
