"""Dictionary encoding of integer keys, such as fixed-width fields or the hashes of longer ones."""

import re
from collections.abc import Sequence

import numpy as np

from traitcast.arrays import Integers
from traitcast.kernels.text_calls import MAX_DISTINCT_FIELDS, factorize_keys

_INITIAL_SLOT_COUNT = 2**12


class KeyFactorizer:
    """Numbers distinct keys in order of first appearance, over any number of arrays."""

    n_distinct: int
    _slot_keys: Integers
    _slot_indices: Integers

    def __init__(self) -> None:
        self._allocate_slots(_INITIAL_SLOT_COUNT)

    def factorize_keys(self, keys: Integers) -> Integers:
        indices = np.empty(len(keys), np.uint32)
        start = 0
        while True:
            n_processed, self.n_distinct = factorize_keys(
                keys[start:], self._slot_keys, self._slot_indices, self.n_distinct, indices[start:]
            )
            start += n_processed
            if start == len(keys):
                return indices
            distinct_keys = self.list_distinct_keys()
            self._allocate_slots(2 * len(self._slot_keys))
            self.factorize_keys(distinct_keys)

    def list_distinct_keys(self) -> Integers:
        is_used = self._slot_indices >= 0
        return self._slot_keys[is_used][np.argsort(self._slot_indices[is_used])]

    def _allocate_slots(self, n_slots: int) -> None:
        self.n_distinct = 0
        self._slot_keys = np.zeros(n_slots, np.uint64)
        self._slot_indices = np.full(n_slots, -1, np.int32)


def factorize_fixed_width(
    rows: Sequence[str], separator: str, n_fields: int, pattern: re.Pattern[bytes], width: int
) -> tuple[list[str], Integers] | None:
    """Return the distinct fields of ``rows``, and a matrix of indices into them.

    Return None unless every field, with its separator, has ``width`` (2 or 4) bytes that match
    ``pattern``. This is several times faster than searching for separators.
    """
    if any(len(row) + 1 != n_fields * width for row in rows):
        return None
    text = separator.join([*rows, ""]).encode("ascii", "replace")
    dtype = np.dtype(f"u{width}")
    factorizer = KeyFactorizer()
    indices = factorizer.factorize_keys(np.frombuffer(text, dtype))
    fields = [key.tobytes() for key in factorizer.list_distinct_keys().astype(dtype)]
    if not 0 < len(fields) <= MAX_DISTINCT_FIELDS or not all(map(pattern.fullmatch, fields)):
        return None
    return [field[:-1].decode() for field in fields], indices.astype(np.uint8).reshape(-1, n_fields)
