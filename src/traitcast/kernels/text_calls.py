"""Dictionary encoding of genotype calls in text, and their conversion to packed calls."""

import numpy as np

from traitcast.arrays import Integers
from traitcast.kernels.compiler import kernel

MAX_DISTINCT_FIELDS = 256
MAX_MASK_TOKENS = 32  # a bit for each fits in uint32, and a 2-bit call for each in uint64
_HASH_BITS = 12
_TAB, _NEWLINE, _HASH_SIGN, _QUOTE = b'\t\n#"'
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)


@kernel
def factorize_fields(text: Integers, terminator: int, indices: Integers, bounds: Integers) -> int:
    """Number the distinct fields of ``text``, each of which ends in a tab.

    ``indices`` receives each field's number, and ``bounds`` the start and end of each distinct
    field. Bytes from ``terminator`` to the end of a field are ignored. Return the number of
    distinct fields, or -1 if it exceeds MAX_DISTINCT_FIELDS.
    """
    slot_keys = np.zeros(1 << _HASH_BITS, np.uint64)
    slot_indices = np.full(1 << _HASH_BITS, -1, np.int16)
    n_distinct = 0
    offset = 0
    for field in range(len(indices)):
        start = offset
        key = np.uint64(0)
        while text[offset] != _TAB and text[offset] != terminator:
            key = (key + np.uint64(text[offset] + 1)) * _HASH_MULTIPLIER
            key ^= key >> np.uint64(32)
            offset += 1
        end = offset
        while text[offset] != _TAB:
            offset += 1
        offset += 1
        slot = np.int64(key >> np.uint64(64 - _HASH_BITS))
        while slot_indices[slot] >= 0 and slot_keys[slot] != key:
            slot = (slot + 1) & ((1 << _HASH_BITS) - 1)
        if slot_indices[slot] < 0:
            if n_distinct == MAX_DISTINCT_FIELDS:
                return -1
            slot_keys[slot] = key
            slot_indices[slot] = n_distinct
            bounds[n_distinct, 0] = start
            bounds[n_distinct, 1] = end
            n_distinct += 1
        indices[field] = slot_indices[slot]
    return n_distinct


@kernel
def factorize_keys(
    keys: Integers, slot_keys: Integers, slot_indices: Integers, n_distinct: int, indices: Integers
) -> tuple[int, int]:
    """Number ``keys`` through an open-addressing table, until that is a quarter full.

    The table's size is a power of two, and an empty slot has the index -1. Return the number of
    keys processed, and the new ``n_distinct``.
    """
    slot_mask = np.uint64(len(slot_keys) - 1)
    for i in range(len(keys)):
        key = np.uint64(keys[i])
        slot = key * _HASH_MULTIPLIER >> np.uint64(36) & slot_mask
        while slot_keys[slot] != key and slot_indices[slot] >= 0:
            slot = slot + _ONE & slot_mask
        if slot_indices[slot] < 0:
            if 4 * n_distinct >= len(slot_keys):
                return i, n_distinct
            slot_keys[slot] = key
            slot_indices[slot] = n_distinct
            n_distinct += 1
        indices[i] = slot_indices[slot]
    return len(keys), n_distinct


@kernel
def hash_line_fields(
    text: Integers, separator: int, groups: Integers, hashes: Integers, line_ends: Integers
) -> bool:
    """Hash field i of each line into row ``groups[i]`` of ``hashes``, which starts as zeros.

    Every line of ``text`` ends in a line feed. Return False at a comment, a quote, or a line that
    does not have a field for each of ``groups``.
    """
    offset = np.uint64(0)
    for line in range(len(line_ends)):
        if text[offset] == _HASH_SIGN:
            return False
        for field in range(len(groups)):
            key = hashes[groups[field], line]
            while True:
                character = text[offset]
                offset += _ONE
                key = (key + np.uint64(character + 1)) * _HASH_MULTIPLIER
                key ^= key >> np.uint64(32)
                if (character == separator) | (character == _NEWLINE) | (character == _QUOTE):
                    break
            if character != (_NEWLINE if field == len(groups) - 1 else separator):
                return False
            hashes[groups[field], line] = key
        line_ends[line] = offset
    return True


@kernel
def fill_cells(
    rows: Integers, columns: Integers, values: Integers, empty_value: int, cells: Integers
) -> int:
    """Set ``cells[rows, columns]``. Return the first index whose cell was already set, or -1."""
    for i in range(len(values)):
        if cells[rows[i], columns[i]] != empty_value:
            return i
        cells[rows[i], columns[i]] = values[i]
    return -1


@kernel
def collect_token_masks(indices: Integers, rows_are_markers: bool, masks: Integers) -> None:
    """Set bit i of each marker's uint32 in ``masks`` if it has the token i."""
    for row in range(len(indices)):
        cells = indices[row]
        if rows_are_markers:
            mask = np.uint32(0)
            for i in range(len(cells)):
                mask = np.uint32(mask | 1 << (cells[i] & 31))
            masks[row] |= mask
        else:
            for i in range(len(cells)):
                masks[i] |= np.uint32(1 << (cells[i] & 31))


@kernel
def pack_token_calls(
    indices: Integers, rows_are_markers: bool, code_tables: Integers, out: Integers
) -> None:
    """Pack calls into the zeroed ``out``, which is ``indices`` with four samples to a byte.

    Bits 2i and 2i + 1 of a marker's uint64 in ``code_tables`` are the code of token i.
    """
    three = np.uint64(3)
    codes = np.zeros(indices.shape[1] + 3, np.uint8)
    for row in range(len(indices)):
        cells = indices[row]
        if rows_are_markers:
            table = code_tables[row]
            for i in range(len(cells)):
                codes[i] = table >> np.uint64(2 * cells[i] & 63) & three
            target = out[row]
            for i in range(len(target)):
                low = codes[4 * i] | codes[4 * i + 1] << 2
                target[i] = low | codes[4 * i + 2] << 4 | codes[4 * i + 3] << 6
        else:
            target = out[row >> 2]
            shift = np.uint64(2 * (row & 3))
            for i in range(len(cells)):
                code = code_tables[i] >> np.uint64(2 * cells[i] & 63) & three
                target[i] |= np.uint8(code << shift)


@kernel
def collect_alleles(indices: Integers, token_alleles: Integers, marker_alleles: Integers) -> None:
    """Record up to three distinct alleles of each marker in ``marker_alleles``; 0 is none.

    ``token_alleles[indices[marker, column]]`` holds the two allele codes of a call.
    """
    for marker in range(indices.shape[0]):
        for column in range(indices.shape[1]):
            for copy in range(2):
                allele = token_alleles[indices[marker, column], copy]
                first = marker_alleles[marker, 0]
                second = marker_alleles[marker, 1]
                if min(allele, allele ^ first, allele ^ second) != 0:  # one predictable branch
                    marker_alleles[marker, (first != 0) + (second != 0)] = allele
