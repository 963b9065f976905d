"""The `environment` option of `fit` and `compare`."""

import logging
from collections.abc import Sequence

from traitcast.data.environments import merge_rows_by_id, split_by_environment
from traitcast.data.sample_table import SampleTable
from traitcast.errors import InputError, format_examples
from traitcast.workflows.inputs import resolve_trait_names
from traitcast.workflows.record_options import RecordOptions
from traitcast.workflows.sample_selection import Names, split_names

logger = logging.getLogger(__name__)


def expand_environments(
    table: SampleTable,
    environment: str,
    trait: Names | None,
    record_options: RecordOptions,
    record_columns: Sequence[str | None],
) -> tuple[SampleTable, list[str], list[str]]:
    """Return a table with a trait for each level, those traits' names, and their source columns.

    Rows stay separate if there are terms or ``record_columns``, such as the weights, to read.
    """
    column = table.resolve_column_name(environment)
    terms = split_names(record_options["fixed"], table.columns)
    terms += split_names(record_options["random"], table.columns)
    reserved = [*filter(None, record_columns), *terms]
    reserved += [name for term in terms for name in term.split(":")]
    names, is_all_columns = resolve_trait_names(table, trait, [column, *reserved])
    if column in names:
        raise InputError(f"{column!r} cannot be both a trait and --environment.")
    if is_all_columns and (labels := [name for name in names if not table.is_numeric(name)]):
        logger.warning(f"Columns {format_examples(labels, 12)} hold labels, and are left out.")
        names = [name for name in names if name not in labels] or names
    table, traits = split_by_environment(table, column, names)
    logger.info(f"The levels of {column} give {len(traits):,} traits: {format_examples(traits)}.")
    return table if reserved else merge_rows_by_id(table, traits), traits, names
