"""Detection of whether the rows of a marker table are samples or markers."""

import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path

import polars as pl

from traitcast.errors import InputError, format_examples
from traitcast.io.genotypes.read_options import Orientation, ReadOptions

_MARKER_NAME_PATTERN = re.compile(
    r"(rs|ss|mrk|loc)[-_.]?\d.*|.*(snp|marker|locus|variant|dart|bovinehd|hapmap).*"
    r"|(ax|affx|btb|[wtr]pt)[-_.].+|ars[-_.][a-z].+|s\d+[a-d]?_\d{3,}"
    r"|(chr|scaffold|contig|gm)_?\d+[a-d]?[-_:.]\d{3,}.*"
    r"|(chr)?(\d\d?[a-d]?|x|y|mt):\d{3,}.*|x?\d+[|.]f[|.]0.*",
    re.IGNORECASE,
)
_NUMBERED_MARKER_PATTERN = re.compile(r"(m|mk|v|var)[-_.]?\d+", re.IGNORECASE)
_SAMPLE_NAME_PATTERN = re.compile(
    r"(l|line|ril|dh|sample|ind|indiv|individual|id|animal|clone|acc|plant|g|gid)[-_. ]?\d+",
    re.IGNORECASE,
)
_MAX_NAMES = 1000


class _NameKind(IntEnum):
    SAMPLE = -1
    UNKNOWN = 0
    NUMBERED_MARKER = 1  # M001 could be a mouse
    MARKER = 2


def detect_orientation(
    path: Path,
    row_names: Sequence[str],
    column_names: Sequence[str],
    by_headings: Orientation | None,
    options: ReadOptions,
    infer_from_calls: Callable[[], Orientation | None],
) -> Orientation:
    """Weigh known IDs, then the headings, the form of the names and the calls; raise if unclear.

    ``row_names`` may be only the leading ones.
    """
    if options.orientation:
        return options.orientation
    variant_ids = None if options.variants is None else options.variants["variant_id"]
    n_for_sample_rows = _count_known(row_names, options.sample_ids)
    n_for_sample_rows += _count_known(column_names, variant_ids)
    n_for_marker_rows = _count_known(column_names, options.sample_ids)
    n_for_marker_rows += _count_known(row_names, variant_ids)
    # Both counts are positive if both axes are numbered 1, 2, 3.
    if bool(n_for_sample_rows) != bool(n_for_marker_rows):
        return "sample-rows" if n_for_sample_rows else "marker-rows"
    row_kind = _classify_names(row_names)
    column_kind = _classify_names(column_names)
    by_names: Orientation | None = None
    if column_kind > row_kind:
        by_names = "sample-rows"
    elif row_kind - column_kind >= 2:
        by_names = "marker-rows"
    # Samples may be named like markers (M001, RS12), so only a name like L001 settles it.
    if by_names and by_names == by_headings and _NameKind.SAMPLE in (row_kind, column_kind):
        return by_names
    if by_names and _NameKind.MARKER not in (row_kind, column_kind) and by_headings:
        by_names = None  # names such as M001 do not outweigh a heading
    by_calls = infer_from_calls()
    # A transposed table keeps its first heading, so the names and calls together outweigh that.
    if by_names and by_names == by_calls:
        return by_names
    if not (by_headings or by_names or n_for_marker_rows) and options.sample_ids is not None:
        return "sample-rows"  # the complete header has no known sample
    evidence = {reading for reading in (by_headings, by_names, by_calls) if reading}
    # A heading alone cannot show which of two axes of marker names holds the samples.
    are_names_ambiguous = min(row_kind, column_kind) >= _NameKind.NUMBERED_MARKER
    if len(evidence) == 1 and (by_names or by_calls or not are_names_ambiguous):
        return evidence.pop()
    raise InputError(
        f"The orientation of {path} is ambiguous. If its rows ({format_examples(row_names)}) are "
        f"samples and its columns ({format_examples(column_names)}) markers, set `orientation` to "
        "sample-rows. If its rows are markers and its columns samples, set it to marker-rows."
    )


def _count_known(names: Sequence[str], known_ids: pl.Series | None) -> int:
    if known_ids is None:
        return 0
    return int(pl.Series(names, dtype=pl.String).is_in(known_ids.implode()).sum())


def _classify_names(names: Sequence[str]) -> _NameKind:
    names = names[:_MAX_NAMES]
    patterns = {
        _NameKind.MARKER: _MARKER_NAME_PATTERN,
        _NameKind.NUMBERED_MARKER: _NUMBERED_MARKER_PATTERN,
        _NameKind.SAMPLE: _SAMPLE_NAME_PATTERN,
    }
    for kind, pattern in patterns.items():
        if 2 * sum(bool(pattern.fullmatch(name)) for name in names) > len(names):
            return kind
    return _NameKind.UNKNOWN
