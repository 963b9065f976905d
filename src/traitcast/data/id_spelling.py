"""Join IDs that were typed in different letter case, as in field books and pedigrees."""

import logging

import polars as pl

from traitcast.errors import format_examples

logger = logging.getLogger(__name__)


def unify_letter_case(ids: pl.Series, distinct_ids: pl.Series, source: str) -> pl.Series:
    """Respell ``ids`` as their case-insensitive match in ``distinct_ids``, or as is commonest.

    ``distinct_ids`` are known to be different individuals, so one of those is never respelled, and
    nor is an ID that matches several.
    """
    all_ids = pl.concat([distinct_ids, ids]).drop_nulls()
    if all_ids.str.to_lowercase().equals(all_ids) or all_ids.str.to_uppercase().equals(all_ids):
        return ids
    counts = ids.drop_nulls().to_frame("id").group_by("id", maintain_order=True).len()
    spellings = (
        pl.concat([distinct_ids.to_frame("id"), counts], how="diagonal")
        .unique("id", keep="first", maintain_order=True)
        .with_columns(key=pl.col("id").str.to_lowercase())
        .filter(pl.col("key").is_duplicated())
        .filter(pl.col("len").null_count().over("key") <= 1)  # only distinct IDs have no count
        .sort("len", descending=True, maintain_order=True)
        .with_columns(spelling=pl.col("id").first().over("key"))
        .filter(pl.col("id") != pl.col("spelling"))
    )
    if spellings.is_empty():
        return ids
    pairs = (f"{old} = {new}" for old, new in spellings.select("id", "spelling").iter_rows())
    logger.warning(
        f"{len(spellings):,} IDs of {source} differ from another only in letter case, and are read "
        f"as the same individual ({format_examples(pairs)})."
    )
    return ids.replace(spellings["id"], spellings["spelling"])
