"""Lists of crosses: two parents' sample IDs on each row, or one, to cross all parents."""

import logging
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Integers
from traitcast.data.id_spelling import unify_letter_case
from traitcast.errors import InputError, format_examples
from traitcast.io.tables.layout_detection import detect_table_layout
from traitcast.io.tables.pedigree_file import find_parent_columns
from traitcast.io.tables.sample_table import MAX_TABLE_CELLS

logger = logging.getLogger(__name__)

_MAX_DIALLEL_PARENTS = 1000


def read_crosses(path: str | Path, samples: pl.DataFrame) -> Integers:
    """Return each cross's two indices in ``samples``. A first row of no known ID is a header."""
    sample_ids = samples["IID"].str.normalize("NFC")
    table = detect_table_layout(path, lambda row: len(find_parent_columns(row)) == 2)
    columns = list(range(len(table.first_row)))
    if len(columns) > 2 and len(columns := find_parent_columns(table.first_row)) != 2:
        raise InputError(
            f"{path} must have one column of parents' IDs, two, or headings such as Female and "
            f"Male, but its first row reads {format_examples(table.first_row)}."
        )
    rows = table.read_rows(has_header=False, max_cells=MAX_TABLE_CELLS)
    cells = pl.concat(rows[str(column)] for column in columns).str.normalize("NFC").fill_null("")
    cells = unify_letter_case(cells, sample_ids, str(path))
    parent_ids = [cells.slice(start, len(rows)) for start in range(0, len(cells), len(rows))]
    if len(rows) > 1 and not any(ids[0] in sample_ids for ids in parent_ids):
        logger.info(f"The first row of {path}, {format_examples(table.first_row)}, is its header.")
        parent_ids = [ids[1:] for ids in parent_ids]
    listed_ids = pl.concat(parent_ids)
    distinct_ids = listed_ids.unique(maintain_order=True)
    if len(unknown := distinct_ids.filter(~distinct_ids.is_in(sample_ids.implode()))):
        raise InputError(
            f"{len(unknown):,} parents in {path} are not among the genotyped samples: "
            f"{format_examples(unknown)}. Correct or remove their crosses."
        )
    repeated_ids = sample_ids.filter(sample_ids.is_duplicated())
    if len(ambiguous := distinct_ids.filter(distinct_ids.is_in(repeated_ids.implode()))):
        raise InputError(
            f"Several genotyped samples are called {format_examples(ambiguous)}. Give each parent "
            f"in {path} an IID of its own."
        )
    indices = {sample_id: index for index, sample_id in enumerate(sample_ids)}
    if len(columns) == 2:
        return np.array([indices[parent_id] for parent_id in listed_ids]).reshape(2, -1).T
    if not 2 <= len(distinct_ids) <= _MAX_DIALLEL_PARENTS:
        raise InputError(
            f"{path} has one column, so all pairs of its parents are crossed. That needs 2 to "
            f"{_MAX_DIALLEL_PARENTS:,} parents, not {len(distinct_ids):,}."
        )
    return np.array(list(combinations(map(indices.get, distinct_ids), 2)))
