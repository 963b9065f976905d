"""Pedigree files: an individual and its two parents on each row."""

import re
from pathlib import Path

import polars as pl

from traitcast.data.id_spelling import unify_letter_case
from traitcast.data.value_parsing import is_missing_token
from traitcast.errors import InputError, format_examples
from traitcast.io.tables.id_columns import INDIVIDUAL_HEADINGS, find_column_by_heading
from traitcast.io.tables.layout_detection import detect_table_layout
from traitcast.io.tables.sample_table import MAX_TABLE_CELLS

_PARENT_HEADING = re.compile(
    r"(sire|dam|father|mother|(fe)?male|pat(ernal)?|mat(ernal)?|pid|mid|seed|pollen"
    r"|(first|second)?parent[12ab]?|p(ar)?[12])(parent)?(id|name)?"
)
_UNKNOWN_PARENT_PATTERN = r"^(?i)(0+|-9|-+|unknown|unk)$"


def read_pedigree(path: str | Path, genotyped_ids: pl.Series | None = None) -> pl.DataFrame:
    """Return distinct rows of individual, first parent and second parent; null is unknown.

    These are the first three columns, unless two headings name parents, or the file is a .fam.
    An ID takes the letter case that it has in ``genotyped_ids``, or else in its own row.
    """
    path = Path(path)
    table = detect_table_layout(path, lambda row: len(find_parent_columns(row)) == 2)
    if len(table.first_row) < 3:
        raise InputError(
            f"The pedigree {path} needs three columns (individual, first parent, second parent), "
            f"but its first row reads {format_examples(table.first_row)}."
        )
    rows = table.read_rows(has_header=False, max_cells=MAX_TABLE_CELLS)
    indices = [1, 2, 3] if path.suffix.lower() == ".fam" else [0, 1, 2]
    parent_indices = find_parent_columns(table.first_row)
    # An individual may be called P1, but then the name recurs below.
    if len(parent_indices) == 2 and not any(
        table.first_row[index] in rows["0"][1:] for index in parent_indices
    ):
        id_column = find_column_by_heading(table.first_row, ("iid", *INDIVIDUAL_HEADINGS))
        indices = [int(id_column or 0), *parent_indices]
        rows = rows[1:]
    columns = (rows[str(index)].str.normalize("NFC") for index in indices)
    pedigree = pl.DataFrame(
        [
            column.set(
                is_missing_token(column) | column.str.contains(_UNKNOWN_PARENT_PATTERN), None
            )
            for column in columns
        ]
    )
    pedigree.columns = ["IID", "first_parent", "second_parent"]
    pedigree = _unify_ids(pedigree.drop_nulls("IID"), genotyped_ids, str(path))
    pedigree = pedigree.unique(maintain_order=True)
    if len(conflicts := pedigree["IID"].filter(pedigree["IID"].is_duplicated())):
        raise InputError(
            f"The pedigree {path} gives {format_examples(conflicts.unique(maintain_order=True))} "
            "several rows with different parents. Keep one row for each individual."
        )
    return pedigree


def _unify_ids(
    pedigree: pl.DataFrame, genotyped_ids: pl.Series | None, source: str
) -> pl.DataFrame:
    distinct_ids = pedigree["IID"]
    if genotyped_ids is not None:
        # A row is a genotyped sample's, unless another row differs from it only in letter case.
        keys = distinct_ids.unique(maintain_order=True).str.to_lowercase()
        matched = keys.filter(
            keys.is_unique() & keys.is_in(genotyped_ids.str.to_lowercase().implode())
        )
        is_matched = distinct_ids.str.to_lowercase().is_in(matched.implode())
        distinct_ids = pl.concat([genotyped_ids, distinct_ids.filter(~is_matched)])
    ids = unify_letter_case(pl.concat(pedigree.get_columns()), distinct_ids, source)
    count = len(pedigree)
    return pl.DataFrame(
        {name: ids.slice(index * count, count) for index, name in enumerate(pedigree.columns)}
    )


def find_parent_columns(row: list[str]) -> list[int]:
    headings = (re.sub(r"[\W_]", "", heading.casefold()) for heading in row)
    return [index for index, name in enumerate(headings) if _PARENT_HEADING.fullmatch(name)]
