"""Turn a table with a row for each individual and environment into one trait for each level."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from traitcast.data.sample_table import SampleTable
from traitcast.errors import InputError, format_examples

MAX_ENVIRONMENTS = 500


def split_by_environment(
    table: SampleTable, column: str, traits: Sequence[str], min_level_count: int = 2
) -> tuple[SampleTable, list[str]]:
    """Replace ``traits`` by a column for each level, which is null in the other levels' rows.

    Return the table and the new names: the level for one trait, and otherwise TRAIT_LEVEL.
    Levels ignore letter case.
    """
    label = pl.col("label")
    commonest_spelling = label.mode().min().over(label.str.to_lowercase())
    labels = table.text(column).to_frame("label").select(commonest_spelling).to_series()
    levels = labels.drop_nulls().unique(maintain_order=True)
    if not min_level_count <= len(levels) <= MAX_ENVIRONMENTS:
        raise InputError(
            f"`environment` needs {min_level_count} to {MAX_ENVIRONMENTS} levels, but column "
            f"{column!r} of {table.source} has {len(levels):,}."
        )
    columns = []
    for trait in traits:
        values = table.text(trait)
        if len(unlabeled := table.ids["IID"].filter(labels.is_null() & values.is_not_null())):
            raise InputError(
                f"{len(unlabeled):,} records of {trait!r} ({format_examples(unlabeled)}) have no "
                f"{column!r} in {table.source}. Fill it in, or remove them."
            )
        for level in levels:
            level_values = values.set(labels.ne_missing(level), None)
            if level_values.count():
                columns.append(level_values.alias(f"{trait}_" * (len(traits) > 1) + level))
    source_names = [table.resolve_column_name(trait) for trait in traits]
    kept = [each for each in table.values if each.name not in source_names]
    all_names = pl.Series([*table.ids.columns, *(each.name for each in kept + columns)])
    if len(repeated := all_names.filter(all_names.is_duplicated()).unique()):
        raise InputError(
            f"A level of {column!r} has the name of a column of {table.source}: "
            f"{format_examples(repeated)}. Rename one of them."
        )
    split_table = replace(table, values=pl.DataFrame(kept + columns), _parsed_columns={})
    return split_table, [each.name for each in columns]


def merge_rows_by_id(table: SampleTable, names: Sequence[str]) -> SampleTable:
    """Return one row for each ID, unless an ID has several values in a column of ``names``.

    Any other column takes the value of the ID's first row that has one.
    """
    positional_names = [str(index) for index in range(table.values.width)]
    frame = pl.DataFrame(dict(zip(positional_names, table.values, strict=True))).hstack(table.ids)
    groups = frame.group_by(table.ids.columns, maintain_order=True)
    counts = groups.agg(pl.col(str(table.columns.index(name))).count() for name in names)
    if counts.drop(table.ids.columns).to_numpy().max(initial=0) > 1:
        return table
    merged = groups.agg(pl.col(positional_names).drop_nulls().first())
    values = pl.DataFrame(dict(zip(table.columns, merged.select(positional_names), strict=True)))
    return replace(table, ids=merged.select(table.ids.columns), values=values, _parsed_columns={})
