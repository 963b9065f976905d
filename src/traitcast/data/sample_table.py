"""Tables with one row for each sample, and how they are joined to genotypes by ID."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data import value_parsing
from traitcast.data.column_names import escape_selector_name
from traitcast.errors import InputError, format_examples

logger = logging.getLogger(__name__)

# Largest magnitude first, since an outlier distorts the test of the other codes.
CANDIDATE_MISSING_CODES = (-9999, 9999, -999, 999, -99, 99, -9)


@dataclass(frozen=True, eq=False)
class SampleTable:
    """Phenotypes or covariates, stored as text and parsed by column on demand.

    Attributes
    ----------
    ids
        ``IID``, and ``FID`` if the source has it.
    values
        The other columns, as strings, null where empty.
    source
        The table's name in messages.
    missing
        Additional missing-value codes. Unless NA is listed, the meaning of an unlisted -9
        is inferred from each column's values.
    default_decimal_mark
        The decimal mark to assume when the values are ambiguous.
    row_indices
        After `align`, the row of each sample, or -1 if the table lacks the sample.
    id_heading
        The source's heading of the column that became ``IID``.
    """

    ids: pl.DataFrame
    values: pl.DataFrame
    source: str = "the table"
    missing: tuple[str, ...] | None = None
    default_decimal_mark: str | None = None
    row_indices: Integers | None = None
    id_heading: str = "IID"
    _parsed_columns: dict[str, tuple[pl.Series, pl.Series]] = field(
        default_factory=dict, repr=False
    )

    def __len__(self) -> int:
        return len(self.ids if self.row_indices is None else self.row_indices)

    @property
    def columns(self) -> list[str]:
        """The names of the columns other than the IDs."""
        return self.values.columns

    def align(self, samples: pl.DataFrame) -> Self:
        """Return the table in the order of ``samples`` (FID, IID); absent ones are missing."""
        return replace(self, row_indices=match_samples(samples, self.ids, self.source))

    def resolve_column_name(self, name: str) -> str:
        """Return the column that matches ``name``, exactly or else case-insensitively."""
        if name in self.values:
            return name
        case_insensitive_matches = [
            column for column in self.columns if column.casefold() == name.casefold()
        ]
        if len(case_insensitive_matches) == 1:
            return case_insensitive_matches[0]
        choices = dict.fromkeys(
            case_insensitive_matches + get_close_matches(name, self.columns) + self.columns
        )
        raise InputError(
            f"{self.source} has no column {name!r}. Choose from {format_examples(choices, 12)}."
        )

    def numeric(self, name: str) -> Floats:
        """Return column ``name`` as float64, with NaN for missing values."""
        name = self.resolve_column_name(name)
        text, numbers = self._parse_column(name)
        is_invalid = text.is_not_null() & ~numbers.is_finite().fill_null(False)
        if is_invalid.any():
            row = int(is_invalid.arg_true()[0])
            raise InputError(
                f"Column {name!r} of {self.source} must hold finite numbers, but sample "
                f"{self.ids['IID'][row]!r} has {text[row]!r} ({is_invalid.sum():,} such cells). "
                f"Correct it or, if it marks a missing value, pass `missing`={text[row]!r}."
            )
        return self._reorder_rows(numbers).to_numpy(writable=True)

    def text(self, name: str) -> pl.Series:
        """Return column ``name`` as strings, with null for missing values."""
        return self._reorder_rows(self._parse_column(self.resolve_column_name(name))[0])

    def is_numeric(self, name: str) -> bool:
        """Return whether column ``name`` is numeric rather than categorical.

        A few non-numeric values do not make it categorical: `numeric` reports them.
        """
        text, numbers = self._parse_column(self.resolve_column_name(name))
        non_numeric = text.filter(numbers.is_null()).drop_nulls()
        distinct = numbers.drop_nulls().unique()
        if non_numeric.is_empty():
            return True
        is_continuous = len(distinct) > 10 or (distinct != distinct.round()).any()
        return is_continuous and len(distinct) > non_numeric.n_unique()

    def _reorder_rows(self, column: pl.Series) -> pl.Series:
        if self.row_indices is None:
            return column
        return column.extend_constant(None, 1).gather(self.row_indices)  # -1 takes the added null

    def _parse_column(self, name: str) -> tuple[pl.Series, pl.Series]:
        """Return a column as text and as numbers, null where missing. Cached, so logs once."""
        if name not in self._parsed_columns:
            text = escape_selector_name(self.values[name])
            numbers = value_parsing.parse_numbers(text, self._resolve_decimal_mark(name))
            is_missing = value_parsing.is_missing_token(text, numeric_column=True)
            if (numbers.is_null() & ~is_missing).sum() > numbers.count():
                is_missing = value_parsing.is_missing_token(text)
            if self.missing:
                missing_codes = pl.Series(self.missing, dtype=pl.String)
                is_code = numbers.is_in(
                    value_parsing.parse_numbers(missing_codes).drop_nulls().to_list()
                )
                is_missing |= (text.is_in(self.missing) | is_code).fill_null(False)
            if "NA" not in map(str.upper, self.missing or ()):
                values = numbers.filter(~is_missing).to_numpy()
                for code in filter(values.__contains__, CANDIDATE_MISSING_CODES):
                    if self._classify_missing_code(
                        name, numbers.filter(~is_missing).to_numpy(), code
                    ):
                        is_missing |= numbers.eq_missing(code)
            self._parsed_columns[name] = text.set(is_missing, None), numbers.set(is_missing, None)
        return self._parsed_columns[name]

    def _resolve_decimal_mark(self, name: str) -> str:
        text = escape_selector_name(self.values[name])
        has_commas = text.str.contains(",", literal=True).any()
        if not has_commas and (
            not text.str.contains(".", literal=True).any()
            or value_parsing.detect_decimal_mark(text[:100]) == "."
        ):
            return "."
        mark = value_parsing.detect_decimal_mark(text) or self._detected_decimal_mark
        if not mark and len(
            ambiguous := value_parsing.find_ambiguous_numbers(text, self.default_decimal_mark)
        ):
            raise InputError(
                f"In column {name!r} of {self.source}, the separator in {ambiguous[0]!r} could "
                "mark decimals or thousands. Save the table with tabs, decimal points and no "
                "grouping."
            )
        return mark or (self.default_decimal_mark if has_commas else None) or "."

    @cached_property
    def _detected_decimal_mark(self) -> str | None:
        """The decimal mark of the unambiguous columns, or None unless they agree."""
        marks = {
            value_parsing.detect_decimal_mark(escape_selector_name(column[:10_000]))
            for column in self.values[:, :200]
        } - {None}
        return marks.pop() if len(marks) == 1 else None

    def _classify_missing_code(self, name: str, values: Floats, code: int) -> bool:
        is_missing = value_parsing.is_missing_code(values, code)
        message_prefix = (
            f"Column {name!r} of {self.source} has {code} for {np.sum(values == code):,} samples"
        )
        missing_advice = f"`missing`={code} if it marks a missing value"
        real_value_advice = "`missing`=NA if it is a real value"
        if is_missing is None:
            raise InputError(
                f"{message_prefix}, and it is ambiguous whether that is a missing code. "
                f"Pass {missing_advice}, or {real_value_advice}."
            )
        if is_missing:
            logger.warning(
                f"{message_prefix}, unlike its other values: read as missing. Pass "
                f"{real_value_advice}."
            )
        elif code < 0:
            logger.warning(
                f"{message_prefix}, in line with its other values: kept. Pass {missing_advice}."
            )
        return is_missing


def match_samples(samples: pl.DataFrame, table_ids: pl.DataFrame, source: str) -> Integers:
    """Return each sample's row in ``table_ids``, or -1, and log the unmatched counts.

    The join key is IID, or (FID, IID) if either table repeats an IID and both have FID.
    """
    if table_ids.is_empty():
        raise InputError(f"{source} lists no samples.")
    normalized_ids = pl.col("^[FI]ID$").str.normalize("NFC")  # macOS may decompose accents
    samples, table_ids = _harmonize_id_format(
        samples.select(normalized_ids), table_ids.select(normalized_ids), source
    )
    keys = ["IID"]
    if "FID" in table_ids and any(ids["IID"].is_duplicated().any() for ids in (samples, table_ids)):
        keys = ["FID", "IID"]
    check_unique_sample_ids(table_ids.select(keys), source)
    joined = samples.select(keys).join(
        table_ids.select(keys).with_row_index("row"), on=keys, how="left", maintain_order="left"
    )
    matched = joined.drop_nulls("row")
    if matched.is_empty():
        raise InputError(
            f"No sample of {source} is among the {len(samples):,} genotyped samples. Its IDs look "
            f"like {format_examples(_format_sample_ids(table_ids.select(keys)))} and the "
            f"genotyped IDs like {format_examples(_format_sample_ids(samples.select(keys)))}. Give "
            "it an IID column with those IDs."
        )
    if (repeated := matched.filter(pl.col("row").is_duplicated())).height:
        names = _format_sample_ids(repeated.select(keys)).unique(maintain_order=True)
        raise InputError(
            f"Several genotyped samples are called {format_examples(names)}, so {source} cannot "
            "say which it means. Give both an FID column that tells them apart."
        )
    absent = joined.filter(pl.col("row").is_null())["IID"]
    unused = table_ids.join(matched, on=keys, how="anti", maintain_order="left")["IID"]
    message = f"{len(matched):,} of {len(samples):,} genotyped samples are in {source}"
    if len(unused):
        message += f"; {len(unused):,} of its rows have no genotypes ({format_examples(unused)})"
    logger.info(f"{message}.")
    if len(
        near_matches := unused.filter(
            _normalize_sample_ids(unused).is_in(_normalize_sample_ids(absent).implode())
        )
    ):
        logger.warning(
            f"{len(near_matches):,} IDs of {source} ({format_examples(near_matches)}) were not "
            "joined, but differ from a genotyped sample's only in case, punctuation or leading "
            "zeros."
        )
    return joined["row"].cast(pl.Int64).fill_null(-1).to_numpy()


def _harmonize_id_format(
    samples: pl.DataFrame, table_ids: pl.DataFrame, source: str
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Convert one table's IDs to PLINK's FID_IID form if that matches more samples."""

    def concatenate_ids(ids: pl.DataFrame) -> pl.DataFrame:
        name = pl.concat_str("FID" if "FID" in ids else "IID", "IID", separator="_")
        return ids.select(FID=name, IID=name)

    def count_shared_ids(id_tables: tuple[pl.DataFrame, pl.DataFrame]) -> int:
        return int(id_tables[0]["IID"].is_in(id_tables[1]["IID"].implode()).sum())

    original_ids = samples, table_ids
    best = max(
        original_ids,
        (samples, concatenate_ids(table_ids)),
        (concatenate_ids(samples), table_ids),
        key=count_shared_ids,
    )
    if best is not original_ids:
        logger.info(f"{source} is joined to the genotypes by names of the form FID_IID.")
    return best


def check_unique_sample_ids(ids: pl.DataFrame, source: str) -> None:
    """Raise InputError naming the samples that occur more than once in ``ids``."""
    repeated = Counter(_format_sample_ids(ids.filter(ids.is_duplicated())))
    if repeated:
        raise InputError(
            f"{source} repeats {len(repeated):,} sample IDs: {format_examples(repeated, 10)}. "
            "Give each sample one row. Only the phenotypes of fit and compare may repeat an ID."
        )


def _format_sample_ids(ids: pl.DataFrame) -> pl.Series:
    return ids.select(pl.concat_str(pl.all(), separator=" ", ignore_nulls=True)).to_series()


def _normalize_sample_ids(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.replace_all(r"^0+|\.0$|[\W_]", "")
