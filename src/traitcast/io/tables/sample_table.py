"""Phenotype and covariate tables."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from traitcast.data import value_parsing
from traitcast.data.sample_table import SampleTable, check_unique_sample_ids
from traitcast.errors import InputError, format_examples
from traitcast.io.tables.delimited_text import TextTable
from traitcast.io.tables.headings import normalize_heading
from traitcast.io.tables.id_columns import (
    INDIVIDUAL_HEADINGS,
    find_column_by_heading,
    find_id_columns,
    has_sample_id_heading,
)
from traitcast.io.tables.layout_detection import detect_table_layout

logger = logging.getLogger(__name__)

MAX_TABLE_CELLS = 200_000_000

_PLOT_HEADING = re.compile(r"(plot|record)(id|no|number)?")


def read_sample_table(
    path: str | Path, *, missing: str | Sequence[str] | None = None, allow_repeats: bool = False
) -> SampleTable:
    """Read phenotypes or covariates.

    Parameters
    ----------
    path
        A table with an ``IID`` column (or with the IDs first), a PLINK file of FID, IID and
        values without a header, or a ``.fam``. Unnamed columns become PHENO1, PHENO2, ...
    missing
        Codes for a missing value besides the usual words, as a list or separated by commas.
        Listing NA makes -9 a real value, unless it is listed too.
    allow_repeats
        Whether an ID may have several rows. Such a table cannot be aligned to samples.
    """
    path = Path(path)
    if isinstance(missing, str):
        missing = [code.strip() for code in missing.split(",")]
    table = detect_table_layout(path, has_sample_id_heading)
    rows, names = _read_rows_and_names(table)
    id_names = [name for name in ("FID", "IID") if name in names]
    _check_has_sample_ids(table, rows, names)
    values = rows.select(**{name: column for name, column in names.items() if name not in id_names})
    if not values.width:
        raise InputError(
            f"{path} has IDs but no values: its first row reads "
            f"{format_examples(table.first_row)}. Separate the columns by tabs, commas, "
            "semicolons or spaces."
        )
    ids = rows.select(**{name: names[name] for name in id_names})
    if ids["IID"].has_nulls():
        # A row without an ID is ignored if it has no values, and an error otherwise.
        rows_without_id = rows.filter(
            ids["IID"].is_null() & values.select(_has_any_value()).to_series()
        )
        if len(rows_without_id):
            raise InputError(
                f"Line {rows_without_id['line'][0]} of {path} has values but no sample ID."
            )
        ids, values = (frame.filter(ids["IID"].is_not_null()) for frame in (ids, values))
    if not allow_repeats:
        check_unique_sample_ids(ids, str(path))
    if path.suffix.lower() == ".fam" and missing is None:
        values = _replace_fam_missing_codes(values, path)
    return SampleTable(
        ids,
        values,
        source=str(path),
        missing=None if missing is None else tuple(missing),
        default_decimal_mark=infer_decimal_mark(table),
        id_heading=table.first_row[int(names["IID"])] or "IID",
    )


def infer_decimal_mark(table: TextTable) -> str | None:
    """Return the decimal mark implied by the table's separator, or None."""
    return {";": ",", ",": "."}.get(table.separator)


def _read_rows_and_names(table: TextTable) -> tuple[pl.DataFrame, dict[str, str]]:
    """Return the rows and a map from column name to column, with IID and perhaps FID."""
    header = table.first_row
    if has_sample_id_heading(header):
        rows = table.read_rows(max_cells=MAX_TABLE_CELLS)
        names = find_id_columns(header)
    elif not header[0]:  # row names, from R or pandas
        rows = table.read_rows(max_cells=MAX_TABLE_CELLS)
        names = {"IID": "0"}
    else:
        rows = table.read_rows(has_header=False, max_cells=MAX_TABLE_CELLS)
        if table.path.suffix.lower() == ".fam" or not _starts_with_header(rows):
            return rows, _assign_plink_names(rows, table.path)
        rows = rows[1:]
        is_first_column_id = not (
            rows["0"].drop_nulls().is_duplicated().any()
            or _PLOT_HEADING.fullmatch(normalize_heading(header[0]))
        )
        id_column = find_column_by_heading(header, INDIVIDUAL_HEADINGS)
        names = {"IID": "0" if is_first_column_id or id_column is None else id_column}
        id_heading = header[int(names["IID"])]
        logger.info(
            f"{table.path} has no IID column, so {id_heading!r} is taken as the sample IDs."
        )
    named_columns = [(name, str(index)) for index, name in enumerate(header) if name]
    named_columns = [
        (name, column) for name, column in named_columns if column not in names.values()
    ]
    counts = Counter([name for name, _ in named_columns] + list(names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{table.path} has several columns called {format_examples(repeated)}.")
    return rows, names | dict(named_columns)


def _check_has_sample_ids(table: TextTable, rows: pl.DataFrame, names: dict[str, str]) -> None:
    """Raise InputError for an all-numeric table without IDs, such as GEMMA's."""
    first_row = pl.Series(table.first_row)
    if (_parse_numeric_column(first_row).is_not_null() | (first_row == "NA")).all():
        ids = rows.select(names[name] for name in ("FID", "IID") if name in names)
        if len(first_row) == 1 or ids.n_unique() < 0.9 * len(ids):
            raise InputError(
                f"{table.path} has no header, and seems to have no sample IDs: it starts with "
                f"{format_examples(first_row)}. Rows are joined by ID and never by order, so give "
                "each row its ID in a first column, and each sample one row."
            )


def _starts_with_header(rows: pl.DataFrame) -> bool:
    """Return whether the first row has text above numbers, or only non-recurring text."""
    ids, *columns = rows.drop("line").get_columns()[:20]
    if any(
        normalize_heading(values[0] or "") in INDIVIDUAL_HEADINGS and values[0] not in values[1:]
        for values in (ids, *columns)
    ):
        return True
    first_values = pl.Series([column[0] for column in columns], dtype=pl.String)
    if len(rows) == 1 or (_parse_numeric_column(first_values) % 1 > 0).any():
        return False
    text_masks = [
        _parse_numeric_column(values).is_null()
        & ~value_parsing.is_missing_token(values, numeric_column=True)
        for values in columns
    ]
    if any(is_text[0] and is_text.sum() == 1 for is_text in text_masks):
        return True
    return all(
        is_text[0] and column[0] not in column[1:]
        for column, is_text in zip(columns, text_masks, strict=True)
    )


def _assign_plink_names(rows: pl.DataFrame, path: Path) -> dict[str, str]:
    width = rows.width - 1
    if path.suffix.lower() == ".fam":
        names = ["FID", "IID", "PAT", "MAT", "SEX"]
    elif width < 3 or (_parse_numeric_column(rows["1"]) % 1 > 0).sum() > len(rows) / 2:
        names = ["IID"]
    else:
        names = ["FID", "IID"]
    names += [f"PHENO{number + 1}" for number in range(width - len(names))]
    logger.info(f"{path} has no header, so its columns are called {format_examples(names, 7)}.")
    return {name: str(index) for index, name in enumerate(names[:width])}


def _replace_fam_missing_codes(values: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Set the zeros that .fam defines as unknown to null; -9 is inferred as usual."""
    zero_coded_columns = [name for name in ("PAT", "MAT", "SEX") if name in values]
    for column in values.drop(zero_coded_columns):
        distinct_values = set(column.unique())
        if {"0", "1", "2"} <= distinct_values <= {"0", "1", "2", "-9", "NA"}:
            logger.info(f"{column.name} of {path} is 1 for controls, 2 for cases and 0 if missing.")
            zero_coded_columns.append(column.name)
    return values.with_columns(pl.col(zero_coded_columns).replace("0", None))


def _has_any_value() -> pl.Expr:
    return pl.any_horizontal(pl.all().is_not_null())


def _parse_numeric_column(column: pl.Series) -> pl.Series:
    return value_parsing.parse_numbers(column, value_parsing.detect_decimal_mark(column) or ".")
