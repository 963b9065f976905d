"""BLUPF90 genotypes: each line has an ID and, with no separators, a digit for each call."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.errors import InputError
from traitcast.io.genotypes.call_matrix import CallMatrix, check_file_size, compute_rows_per_batch
from traitcast.io.genotypes.call_tokens import UNREADABLE, CallBatch
from traitcast.io.genotypes.file_head import FileHead
from traitcast.io.genotypes.map_file import find_map_file, read_map_file
from traitcast.io.genotypes.numeric_coding import convert_numeric_calls
from traitcast.io.genotypes.parsed_genotypes import ParsedGenotypes, load_or_parse
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.tables.delimited_text import EMPTY_ROW_CHARACTERS, iter_text_lines

logger = logging.getLogger(__name__)

_ID_PATTERN = re.compile(r'\s*"?([^\s,;"]+)[\s,;"]+', re.ASCII)
_CALLS_PATTERN = re.compile(r"[0-59]{5,}|(\d\.\d\d){2,}")
_FRACTION_WIDTH = 4  # imputed dosages are written as 0.501.120.25
_MISSING_CODES = (5, 9)
_MAX_TITLE_LINES = 3


def is_blupf90(head: FileHead) -> bool:
    return _find_first_row(head) is not None


def read_blupf90(head: FileHead, options: ReadOptions) -> ParsedGenotypes:
    """Read the calls, with marker names and positions from NAME.map if it exists."""
    map_path = find_map_file(head.path)
    return load_or_parse(
        head.path,
        lambda: _parse_blupf90(head, map_path, options.known_ploidy),
        (options.ploidy, options.model_ploidy),
        [map_path] if map_path else [],
    )


def _find_first_row(head: FileHead) -> int | None:
    """Return the first line of calls, if most of the lines from there on are such."""
    indices = head.data_indices[: _MAX_TITLE_LINES + 5]
    rows = (_split_row(head.lines[index]) for index in indices)
    is_row = [bool(_CALLS_PATTERN.fullmatch(calls[:1000])) for _, calls in rows]
    first = is_row.index(True) if any(is_row[: _MAX_TITLE_LINES + 1]) else None
    return indices[first] if first is not None and 2 * sum(is_row) > len(is_row) - first else None


def _parse_blupf90(head: FileHead, map_path: Path | None, ploidy: int) -> ParsedGenotypes:
    path = head.path
    first_index = _find_first_row(head) or 0
    if titles := [head.lines[index] for index in head.data_indices if index < first_index]:
        logger.warning(
            f"{len(titles)} lines above the calls of {path} are left out: {titles[0][:40]!r}."
        )
    _, first_calls = next(_iter_rows(path, first_index))
    width = _FRACTION_WIDTH if "." in first_calls else 1
    n_markers = len(first_calls) // width
    variants = _read_variants(path, map_path, n_markers)
    check_file_size(path, filter(None, iter_text_lines(path)), n_markers)
    values = np.arange(1000 if width > 1 else 256, dtype=np.float32) / (100 if width > 1 else 1)
    values[np.isin(values, _MISSING_CODES) & (values > ploidy)] = np.nan
    values[values > ploidy] = UNREADABLE
    calls = CallMatrix(path, n_markers, rows_are_markers=False)
    calls.unreadable_example = (
        "A call is 0, 1 or 2, or 5 if missing. For polyploids, give `ploidy`."
    )
    sample_ids: list[str] = []
    data_rows = _iter_rows(path, first_index)
    while rows := list(islice(data_rows, compute_rows_per_batch(n_markers))):
        sample_ids += [sample_id for sample_id, _ in rows]
        digits = np.frombuffer("".join(text for _, text in rows).encode(), np.uint8) - ord("0")
        if width > 1:
            ones, point, tenths, hundredths = digits.reshape(-1, width).T.astype(np.uint16)
            is_number = (point > 9) & (np.maximum(ones, np.maximum(tenths, hundredths)) <= 9)
            digits = np.where(is_number, 100 * ones + 10 * tenths + hundredths, len(values) - 1)
        batch_values = values[: int(digits.max()) + 1]
        calls.append_batch(
            CallBatch(digits.reshape(len(rows), -1), batch_values, np.empty((0, 2), np.uint32))
        )
    samples = pl.DataFrame({"IID": sample_ids})
    return convert_numeric_calls(calls, samples, variants, ReadOptions(ploidy=ploidy), "0/1/2")


def _iter_rows(path: Path, first_index: int) -> Iterator[tuple[str, str]]:
    """Yield each sample's ID and calls; raise if a line differs in length from the first."""
    length = None
    for line_number, line in islice(enumerate(iter_text_lines(path), 1), first_index, None):
        if not line.lstrip(EMPTY_ROW_CHARACTERS) or line.startswith("#"):
            continue
        sample_id, calls = _split_row(line)
        length = length or len(calls)
        if not calls or len(calls) != length or ("." in calls[:2] and length % _FRACTION_WIDTH):
            raise InputError(
                f"Line {line_number:,} of {path} must be an ID and then as many digits as line "
                f"{first_index + 1} has ({length:,}). A missing call is 5."
            )
        yield sample_id, calls


def _split_row(line: str) -> tuple[str, str]:
    """Return the ID and the calls, which are empty if ``line`` is not a row."""
    match = _ID_PATTERN.match(line)
    calls = line[match.end() :].rstrip(EMPTY_ROW_CHARACTERS) if match else ""
    # This is several times faster than a regular expression.
    has_only_digits = calls.encode().replace(b".", b"").isdigit()
    return (match[1], calls) if match and has_only_digits else ("", "")


def _read_variants(path: Path, map_path: Path | None, n_markers: int) -> pl.DataFrame:
    if map_path is None:
        # The count in each name keeps a model from matching the markers of another panel.
        logger.info(
            f"{path} has no .map file, so its markers are called snp1_of_{n_markers} and so on."
        )
        return pl.select(
            variant_id=pl.format(f"snp{{}}_of_{n_markers}", pl.int_range(1, n_markers + 1))
        )
    variants = read_map_file(map_path)
    if len(variants) != n_markers:
        raise InputError(
            f"{map_path} lists {len(variants):,} markers, but {path} has {n_markers:,}. "
            "They are not from one set."
        )
    return variants
