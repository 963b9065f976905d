"""Validation and normalisation of the sample and variant tables of genotype files."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from traitcast.data.variants import VARIANT_SCHEMA
from traitcast.errors import InputError, format_examples
from traitcast.io.tables.delimited_text import TextTable, iter_text_lines
from traitcast.runtime.context import get_default_context

logger = logging.getLogger(__name__)

MAX_SAMPLES = 10_000_000
MAX_VARIANTS = 200_000_000

_UNKNOWN_TOKENS = {
    "variant_id": ["", ".", "NA"],
    "chromosome": ["", "0", ".", "NA", "-9"],
    "effect_allele": ["0", "."],
    "other_allele": ["0", "."],
}


def validate_samples(samples: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Return unique (FID, IID) rows; FID repeats IID if the format has no families."""
    if samples.is_empty():
        raise InputError(f"{path} has no samples.")
    check_count_limit(len(samples), MAX_SAMPLES, "samples", path)
    samples = samples.select(FID="FID" if "FID" in samples else "IID", IID="IID")
    repeated = samples.filter(samples.is_duplicated())["IID"].unique(maintain_order=True)
    if len(repeated):
        raise InputError(
            f"{path} repeats {len(repeated):,} sample IDs: {format_examples(repeated, 10)}. "
            "Give each sample its own ID, or remove the copies."
        )
    return samples


def validate_variants(variants: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Return VARIANT_SCHEMA columns, with null for absent columns and unknown codes."""
    if variants.is_empty():
        raise InputError(f"{path} has no variants.")
    check_count_limit(len(variants), MAX_VARIANTS, "variants", path)
    variants = variants.with_columns(
        pl.lit(None, dtype).alias(name)
        for name, dtype in VARIANT_SCHEMA.items()
        if name not in variants
    )
    variants = variants.with_columns(pl.col("chromosome").str.strip_suffix(".0"))  # from pandas
    position = _parse_integer_positions(variants["position"], path)
    normalized_columns = [
        pl.when(~pl.col(name).is_in(codes)).then(name).alias(name)
        for name, codes in _UNKNOWN_TOKENS.items()
    ]
    variants = variants.with_columns(
        *normalized_columns, position=pl.when(position > 0).then(position)
    )
    _log_repeated_ids(variants["variant_id"].drop_nulls(), path)
    return variants.select(*VARIANT_SCHEMA).rechunk()


def _log_repeated_ids(ids: pl.Series, path: Path) -> None:
    hashes = ids.hash()
    sorted_hashes = np.sort(hashes.to_numpy())  # several times faster than a hash table of strings
    repeated = np.unique(sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    if len(repeated):
        occurrences = ids.filter(hashes.is_in(pl.Series(repeated).implode()))
        logger.info(
            f"{path} repeats {len(repeated):,} variant IDs, on {len(occurrences):,} variants: "
            f"{format_examples(occurrences.unique(maintain_order=True))}. Each variant is kept."
        )


def check_count_limit(count: int, limit: int, item_name: str, path: Path) -> None:
    if count > limit:
        raise InputError(f"{path} has more than {limit:,} {item_name}, which is the limit.")


def require_companion_file(path: Path, *suffixes: str) -> Path:
    """Return the first existing sibling of ``path`` with one of ``suffixes``, or raise."""
    for companion_path in filter(Path.is_file, map(path.with_suffix, suffixes)):
        return companion_path
    raise InputError(
        f"{path} needs {path.stem}{suffixes[0]} in the same directory; it does not exist."
    )


def collect_variant_rows(
    rows: Iterator[tuple[Any, ...]], schema: pl.Schema, path: Path
) -> pl.DataFrame:
    """Collect ``rows`` into a frame in batches, to bound the number of Python objects."""
    parts = [pl.DataFrame(schema=schema)]
    with get_default_context().track_progress(f"Listing the variants of {path.name}"):
        while part := list(islice(rows, 2**16)):
            parts.append(pl.DataFrame(list(zip(*part, strict=True)), schema, orient="col"))
            check_count_limit(sum(map(len, parts)), MAX_VARIANTS, "variants", path)
    return pl.concat(parts)


def read_plink_table(
    path: Path, names: Sequence[str], *, n_required: int, header_lines: Sequence[str] = ()
) -> pl.DataFrame:
    """Read the first columns of a whitespace-delimited file, after ``header_lines``.

    A fully tab-delimited file is split only at tabs, which preserves spaces in IDs.
    """
    first_line = next(
        (line for line in iter_text_lines(path) if line.strip() and line not in header_lines), ""
    )
    columns = {name: str(index) for index, name in enumerate(names)}
    is_short = pl.any_horizontal(pl.col(names[:n_required]).is_null())
    for separator in ["\t", " "] if first_line.count("\t") >= max(len(names) - 1, 1) else [" "]:
        blocks = TextTable(path, separator, [""] * len(header_lines), list(names)).iter_blocks(
            has_header=False
        )
        parts = [block.select("line", **columns) for block in blocks]
        if not parts:
            raise InputError(f"{path} is empty.")
        rows = pl.concat(parts)
        if (short_rows := rows.filter(is_short)).is_empty():
            return rows.drop("line")
    raise InputError(
        f"Line {short_rows['line'][0]} of {path} has too few columns. "
        f"Each line needs these {n_required}, with tabs or spaces between: "
        f"{' '.join(names[:n_required])}."
    )


def read_oxford_samples(path: Path) -> pl.DataFrame:
    """Read the IDs of a .sample file, whose second line marks ID columns with 0."""
    header = list(islice(iter_text_lines(path), 2))
    if len(header) < 2 or header[1].split()[:1] != ["0"]:
        raise InputError(f"{path} must start with a line of headings and a line of types (0 0 0).")
    names = ["FID", "IID"] if header[0].upper().split()[1:2] in (["ID_2"], ["IID"]) else ["IID"]
    return read_plink_table(path, names, n_required=len(names), header_lines=header)


def _parse_integer_positions(positions: pl.Series, path: Path) -> pl.Series:
    numbers = positions.cast(pl.Int64, strict=False)
    if numbers.null_count() == positions.null_count():
        return numbers
    floats = positions.cast(pl.Float64, strict=False)  # R writes 100000 as 1e+05
    numbers = floats.cast(pl.Int64, strict=False)
    is_invalid = (numbers != floats).fill_null(True) & ~positions.is_in([".", "NA"])
    if is_invalid.any():
        index = int(is_invalid.arg_true()[0])
        raise InputError(
            f"Variant {index + 1:,} of {path} has the position {positions[index]!r}. "
            "A position is a whole number of base pairs, or 0 if it is unknown."
        )
    return numbers
