"""Conversion of the GT and dosage fields of one VCF or BCF site to dosages.

A reader fills three per-sample arrays, which `combine_fields` merges: ``counts`` of the
allele in GT, NaN if any allele is missing; ``ploidies``, 2 if GT does not determine it;
and ``dosages`` from DS, HDS or GP, NaN where missing and empty if the site has none.
"""

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.kernels.compiler import kernel

ByteOffset = np.uint64  # unsigned, so Numba omits the negative-index check

MIN_CONTRADICTIONS = 5  # of GT by a dosage; fewer may be genotyping errors
UNREAD, GT_ONLY, GT_AND_DS = range(3)  # the status of a site in a batch

_DOSAGE_TOLERANCE = 0.01  # allowed overshoot from rounding in the file
_BCF_END_OF_VECTOR = (
    -(2**31) + 1
)  # BCF's filler after the last allele of a sample with lower ploidy
_TAB, _PLUS, _COMMA, _MINUS, _DOT, _SLASH, _ZERO, _NINE, _COLON, _BAR, _E, _N = b"\t+,-./09:|en"
_NEWLINE = ord("\n")
_GT, _DS, _HDS, _GP = (int.from_bytes(key) for key in (b"GT", b"DS", b"HDS", b"GP"))
_ALT_COLUMN, _FORMAT_COLUMN = 4, 8
_LOWER_CASE_BIT = 32
_MAX_PARSED_INTEGER = 10**9  # saturates digit parsing, to prevent overflow
_ONE = ByteOffset(1)


@kernel
def parse_fields(
    text: Integers,
    gt_index: int,
    values_index: int,
    allele: int,
    n_alts: int,
    counts: Floats,
    ploidies: Floats,
    values: Floats,
) -> tuple[int, int]:
    """Parse a line's sample columns: GT, and one list of numbers into the rows of ``values``.

    ``text`` is bytes, with a tab after each column. ``gt_index`` and ``values_index`` index
    FORMAT, or are -1. Return the number of valid leading samples, or ``len(counts) + 1`` if there
    are extra columns, and the length of the longest list. Numbers beyond a row are not stored.
    """

    # The parsers are closures because passing ``text`` incurs reference counting, which costs more
    # than the parsing. Each returns its end offset.
    def parse_digits(offset: ByteOffset, number: int) -> tuple[ByteOffset, int]:
        while _ZERO <= text[offset] <= _NINE:
            number = min(10 * number + (text[offset] - _ZERO), _MAX_PARSED_INTEGER)
            offset += _ONE
        return offset, number

    def parse_genotype(offset: ByteOffset) -> tuple[ByteOffset, float, int]:
        """Return the end offset, allele count and ploidy (0 for an invalid GT)."""
        if _ZERO <= text[offset] <= _ZERO + 1 and text[offset + _ONE] in (_SLASH, _BAR):
            second = offset + _ONE + _ONE  # nearly every call is 0/0, 0/1 or 1/1
            if _ZERO <= text[second] <= _ZERO + 1 and text[second + _ONE] in (_TAB, _COLON):
                return (
                    second + _ONE,
                    float(text[offset] + text[second] - 2 * _ZERO) * (allele == 1),
                    2,
                )
        copies = n_alleles = n_missing = 0
        is_valid = True
        offset += ByteOffset(
            text[offset] == _SLASH or text[offset] == _BAR
        )  # the first phase, since VCF 4.4
        while True:
            stop, called_allele = parse_digits(offset, 0)
            if stop == offset:
                is_valid &= text[offset] == _DOT
                stop = offset + ByteOffset(is_valid)
                n_missing = n_missing + 1
            is_valid &= called_allele <= n_alts
            copies = copies + (called_allele == allele)
            n_alleles = n_alleles + 1
            if text[stop] != _SLASH and text[stop] != _BAR:
                break
            offset = stop + _ONE
        return stop, np.nan if n_missing else float(copies), n_alleles * is_valid

    def parse_decimal(start: ByteOffset) -> tuple[ByteOffset, float]:
        """Return the end offset and value. A dot, ``nan`` or an empty field is NaN."""
        first = start + ByteOffset(text[start] == _MINUS)
        offset, integer_part = parse_digits(first, 0)
        value = float(integer_part)
        n_digits = offset - first
        if text[offset] == _DOT:
            offset = offset + _ONE
            digit_weight = 0.1
            while _ZERO <= text[offset] <= _NINE:
                value = value + digit_weight * (text[offset] - _ZERO)
                digit_weight = 0.1 * digit_weight
                offset = offset + _ONE
                n_digits = n_digits + _ONE
        if text[offset] | _LOWER_CASE_BIT == _E:
            sign = text[offset + _ONE]
            offset, exponent = parse_digits(
                offset + _ONE + ByteOffset((sign == _PLUS) | (sign == _MINUS)), 0
            )
            value *= 10.0 ** float(-exponent if sign == _MINUS else exponent)
        if offset == first and text[offset] | _LOWER_CASE_BIT == _N:
            while text[offset] > _COLON:
                offset += _ONE
        return offset, np.nan if not n_digits else -value if first > start else value

    offset = ByteOffset(0)
    end = ByteOffset(len(text))
    max_length = 0
    for i in range(len(counts)):
        if offset == end or text[offset] == _TAB:
            return i, max_length
        count = np.nan
        ploidy = 2
        field = 0
        while True:
            if field == gt_index:
                offset, count, ploidy = parse_genotype(offset)
            elif field == values_index:
                length = 0
                while True:
                    offset, value = parse_decimal(offset)
                    if length < values.shape[1]:
                        values[i, length] = value
                    length = length + 1
                    if text[offset] != _COMMA:
                        break
                    offset = offset + _ONE
                max_length = max(max_length, length)
            else:
                while text[offset] != _TAB and text[offset] != _COLON:
                    offset += _ONE
            if text[offset] != _COLON:
                break
            offset = offset + _ONE
            field = field + 1
        if text[offset] != _TAB or not ploidy:
            return i, max_length
        offset = offset + _ONE
        counts[i] = count
        ploidies[i] = ploidy
    return len(counts) + 1 if offset < end else len(counts), max_length


@kernel
def parse_biallelic_lines(
    text: Integers,
    line_ends: Integers,
    counts: Floats,
    ploidies: Floats,
    dosages: Floats,
    statuses: Integers,
) -> None:
    """Apply `parse_fields` to each biallelic line whose calls are in GT, or in GT and DS.

    Any other line, or an invalid one, gets the status UNREAD. Line feeds are overwritten.
    """
    n_samples = counts.shape[1]
    one = int(np.int64(1))  # a literal would compile `parse_fields` again
    values = np.empty((n_samples, 1), np.float32)
    for j in range(len(line_ends)):
        statuses[j] = UNREAD
        offset = line_ends[j - 1] if j else ByteOffset(0)
        end = line_ends[j]
        if text[end - _ONE] != _NEWLINE:
            continue
        text[end - _ONE] = _TAB
        column = key = n_keys = 0
        gt_index = ds_index = -1
        is_multiallelic = has_other_dosages = False
        while column <= _FORMAT_COLUMN and offset < end:
            character = text[offset]
            offset += _ONE
            is_multiallelic |= (column == _ALT_COLUMN) & (character == _COMMA)
            if column == _FORMAT_COLUMN and character in (_COLON, _TAB):
                gt_index = n_keys if key == _GT and gt_index < 0 else gt_index
                ds_index = n_keys if key == _DS and ds_index < 0 else ds_index
                has_other_dosages |= (key == _HDS) | (key == _GP)
                n_keys = n_keys + 1
                key = 0
            elif column == _FORMAT_COLUMN:
                key = (256 * key + character) & 0xFFFFFFFF
            column = column + (character == _TAB)
        if is_multiallelic or gt_index < 0 or (has_other_dosages and ds_index < 0):
            continue
        for i in range(n_samples if ds_index >= 0 else 0):
            values[i, 0] = np.nan
        n_parsed, max_length = parse_fields(
            text[offset:end], gt_index, ds_index, one, one, counts[j], ploidies[j], values
        )
        if n_parsed == n_samples and max_length <= 1:
            statuses[j] = GT_AND_DS if ds_index >= 0 else GT_ONLY
            for i in range(n_samples if ds_index >= 0 else 0):
                dosages[j, i] = values[i, 0]


@kernel
def count_allele(calls: Integers, allele: int, counts: Floats, ploidies: Floats) -> None:
    """Fill ``counts`` and ``ploidies`` from BCF's GT: 2 * (allele + 1) + phase, or 0."""
    for i in range(len(calls)):
        copies = ploidy = n_missing = 0
        for k in range(calls.shape[1]):
            copies += calls[i, k] >> 1 == allele + 1
            ploidy += calls[i, k] != _BCF_END_OF_VECTOR
            n_missing += (calls[i, k] < 2) & (calls[i, k] != _BCF_END_OF_VECTOR)
        counts[i] = np.nan if n_missing or not ploidy else copies
        ploidies[i] = ploidy if ploidy else 2


@kernel
def resolve_missing_ploidies(
    counts: Floats, ploidies: Floats, dosages: Floats, is_sex_linked: bool
) -> None:
    """Set the ploidy of each GT that is a lone dot to 2 where the site shows it is not haploid.

    Some programs write every missing call that way. The evidence is a dosage above 1 beside such a
    dot, or a site that is not sex-linked and has diploid calls but no haploid call.
    """
    has_haploid_call = has_diploid_call = exceeds_one = False
    for i in range(len(counts)):
        has_haploid_call |= (ploidies[i] == 1) & (counts[i] >= 0)
        has_diploid_call |= (ploidies[i] == 2) & (counts[i] >= 0)
    for i in range(len(dosages)):
        exceeds_one |= (
            (ploidies[i] == 1) & np.isnan(counts[i]) & (dosages[i] > 1 + _DOSAGE_TOLERANCE)
        )
    if not has_haploid_call and (exceeds_one or (has_diploid_call and not is_sex_linked)):
        for i in range(len(counts)):
            if ploidies[i] == 1:
                ploidies[i] = 2


@kernel
def count_contradictions(counts: Floats, ploidies: Floats, dosages: Floats) -> tuple[int, int]:
    """Count the homozygous calls with a dosage, and those whose dosage is the other homozygote."""
    n_compared = n_contradicted = 0
    for i in range(len(dosages)):
        is_compared = ((counts[i] == 0) | (counts[i] == ploidies[i])) & (dosages[i] >= 0)
        is_far = abs(min(dosages[i], ploidies[i]) - counts[i]) > 0.75 * ploidies[i]
        n_compared += is_compared
        n_contradicted += is_compared & is_far
    return n_compared, n_contradicted


@kernel
def combine_fields(counts: Floats, ploidies: Floats, dosages: Floats) -> int:
    """Rescale ``counts`` to the range 0 to 2, using the dosage where it is present.

    Return the index of the first sample whose dosage is out of range, or -1.
    """
    are_doubled = False  # some programs double haploids themselves
    for i in range(len(dosages)):
        are_doubled |= (ploidies[i] == 1) & (dosages[i] > 1 + _DOSAGE_TOLERANCE)
    for i in range(len(dosages)):
        if not np.isnan(dosages[i]):
            dosage = dosages[i]
            if are_doubled and ploidies[i] == 1:
                dosage = dosage * np.float32(0.5)
            if not -_DOSAGE_TOLERANCE <= dosage <= ploidies[i] + _DOSAGE_TOLERANCE:
                return i
            counts[i] = min(max(dosage, np.float32(0)), ploidies[i])
    for i in range(len(counts)):
        counts[i] = (counts[i] + counts[i]) / ploidies[i]
    return -1


@kernel
def combine_sites(
    counts: Floats, ploidies: Floats, dosages: Floats, are_sex_linked: Mask, statuses: Integers
) -> tuple[int, int]:
    """Apply the three kernels above to each row that was read; sum `count_contradictions`.

    A site that may need a message becomes UNREAD, and is left out of the sums.
    """
    total_compared = total_contradicted = 0
    for j in range(len(counts)):
        if statuses[j] == UNREAD:
            continue
        site_dosages = dosages[j][: dosages.shape[1] if statuses[j] == GT_AND_DS else 0]
        resolve_missing_ploidies(counts[j], ploidies[j], site_dosages, are_sex_linked[j])
        n_compared, n_contradicted = count_contradictions(counts[j], ploidies[j], site_dosages)
        is_contradicted = n_contradicted >= MIN_CONTRADICTIONS and 2 * n_contradicted > n_compared
        if is_contradicted or combine_fields(counts[j], ploidies[j], site_dosages) >= 0:
            statuses[j] = UNREAD
        else:
            total_compared += n_compared
            total_contradicted += n_contradicted
    return total_compared, total_contradicted
