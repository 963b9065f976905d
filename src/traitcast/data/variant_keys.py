"""Integer keys for variant IDs and loci, and a sort-merge join on them."""

import re
from functools import lru_cache

import numpy as np
import polars as pl

from traitcast.arrays import Integers, Mask

MISSING_KEY = 0
_POSITION_BITS = 40
_MAX_KEY_MULTIPLICITY = 32  # keys with more target matches are ignored
_CHROMOSOME_SYNONYMS = {"M": "MT", "PAR1": "XY", "PAR2": "XY"}
_HUMAN_CHROMOSOME_NUMBERS = {"X": "23", "Y": "24", "XY": "25", "MT": "26"}
_SEX_LINKED = {"X", "Y", "Z", "W", "MT", "23", "24", "26"}
BETWEEN_PARS = (2_781_480, 154_584_237)  # on the human X, in builds 36 to 38
_CHROMOSOMES_AFTER_X = ("Y", "XY", "PAR1", "PAR2", "Z", "W", "M", "MT")
LOCUS_ID_PATTERN = r"^(?i:chr)?(\d{1,2}|X|Y|XY|MT?)[:_](\d+)(?:[:_]|$)"


def hash_variant_ids(table: pl.DataFrame) -> Integers:
    """Return a case-insensitive 64-bit hash of each ID, or MISSING_KEY if it is absent."""
    name = pl.col("variant_id").str.to_lowercase()
    key = pl.when(~name.is_in(["", ".", "na"])).then(name.hash()).otherwise(MISSING_KEY)
    return table.lazy().select(key).collect().to_series().to_numpy()


def join_keys(query_keys: Integers, target_keys: Integers) -> tuple[Integers, Integers]:
    """Return query and target indices of equal non-missing keys, in target order.

    This is a sort-merge join. Each row index is packed into the low bits of its hashed key,
    since a plain sort is several times faster than an argsort or a hash table of this size.
    """
    row_bits = max(len(query_keys), len(target_keys)).bit_length()
    row_mask = np.uint64(2**row_bits - 1)

    def sort_tagged_keys(keys: Integers) -> Integers:
        tags = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        tags &= ~row_mask
        tags |= np.arange(len(keys), dtype=np.uint32)
        tags = tags if keys.all() else tags[keys != MISSING_KEY]
        tags.sort()
        return tags

    query_tags = sort_tagged_keys(query_keys)
    target_tags = sort_tagged_keys(target_keys) if len(query_tags) else query_tags
    pairs = [np.empty(0, np.uint64)]
    for chunk in np.array_split(query_tags, len(query_tags) // 2**18 + 1):  # cache-sized chunks
        starts = np.searchsorted(target_tags, chunk & ~row_mask)
        counts = np.searchsorted(target_tags, chunk | row_mask, side="right") - starts
        counts[counts > _MAX_KEY_MULTIPLICITY] = 0
        match_indices = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(
            counts.sum()
        )
        pairs.append(
            (target_tags[match_indices] & row_mask) << 32 | np.repeat(chunk & row_mask, counts)
        )
    del query_tags, target_tags
    packed_pairs = np.concatenate(pairs)
    del pairs
    packed_pairs.sort()
    query_indices = packed_pairs.astype(np.uint32)
    target_indices = (packed_pairs >> 32).astype(np.uint32)
    del packed_pairs
    are_equal = query_keys[query_indices] == target_keys[target_indices]
    return query_indices[are_equal], target_indices[are_equal]


def normalize_chromosome(name: str) -> str:
    """Normalise a chromosome name: ``chr1``, ``Chr01`` and ``1`` all give ``1``."""
    name = re.sub(r"^(CHROMOSOME|CHROM|CHR)?[_ ]?0*(?=.)", "", name.upper().removesuffix(".0"))
    return _CHROMOSOME_SYNONYMS.get(name, name)


def normalize_chromosomes(chromosomes: pl.Series) -> pl.Series:
    """Apply `normalize_chromosome` to a column, once for each distinct name. Nulls stay null."""
    names = chromosomes.unique().drop_nulls()
    return chromosomes.replace(names, pl.Series(map(normalize_chromosome, names), dtype=pl.String))


def argsort_by_locus(variants: pl.DataFrame) -> Integers:
    """Return the order by chromosome (as first listed) and position, unknown positions last."""
    first_index = pl.col("index").min().over("chromosome")
    table = variants.select("chromosome", "position").with_row_index()
    return table.sort(first_index, "position", nulls_last=True, maintain_order=True)[
        "index"
    ].to_numpy()


@lru_cache(maxsize=1024)
def is_sex_linked(chromosome: str) -> bool:
    """Whether a diploid organism can have haploid calls on it, as on X, Y and MT."""
    return normalize_chromosome(chromosome) in _SEX_LINKED


def find_sex_linked_variants(chromosomes: pl.Series) -> Mask:
    """Apply `is_sex_linked` to each of ``chromosomes``. A null is not sex-linked."""
    names = list(filter(is_sex_linked, chromosomes.drop_nulls().unique()))
    return chromosomes.is_in(names).fill_null(False).to_numpy()


def get_chromosome_sort_key(name: str) -> tuple[int, list[str | int]]:
    """Return a sort key: 2 before 10, V before IX, then X, Y and MT, then scaffolds."""
    if re.fullmatch("[IVX]+", name):  # X is then either ten or the first after the numbers
        digits = [{"I": 1, "V": 5, "X": 10}[letter] for letter in name]
        signed = (
            -d if d < next_digit else d
            for d, next_digit in zip(digits, [*digits[1:], 0], strict=True)
        )
        return 1, [sum(signed)]
    if name in _CHROMOSOMES_AFTER_X:
        return 2, [_CHROMOSOMES_AFTER_X.index(name)]
    parts = [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
    return 0 if re.fullmatch(r"[A-Z]?\d+.?", name) else 3, parts


def encode_loci(*tables: pl.DataFrame) -> list[Integers]:
    """Encode each table's chromosome and position as one integer, or MISSING_KEY."""
    coordinate_tables = [extract_coordinates(table) for table in tables]
    name_maps = [
        {
            name: normalize_chromosome(name)
            for name in coordinates["chromosome"].unique().drop_nulls()
        }
        for coordinates in coordinate_tables
    ]
    # X is 23 only in humans. Skip the alias if a table has both names, as for cattle.
    aliases = {
        name: number
        for name, number in _HUMAN_CHROMOSOME_NUMBERS.items()
        if not any({name, number} <= set(name_map.values()) for name_map in name_maps)
    }
    # The pseudoautosomal regions have the coordinates of X, whichever name they are listed under.
    aliases["XY"] = aliases.get("X", "X")
    if _is_25_pseudoautosomal(coordinate_tables, name_maps):
        aliases["25"] = aliases["XY"]
    codes = {"0": 0, ".": 0, "NA": 0, "-9": 0}
    loci = []
    for coordinates, name_map in zip(coordinate_tables, name_maps, strict=True):
        chromosome_codes = [
            codes.setdefault(aliases.get(x, x), len(codes)) for x in name_map.values()
        ]
        chromosome = pl.col("chromosome").replace_strict(
            list(name_map), chromosome_codes, default=0, return_dtype=pl.Int64
        )
        position = pl.col("position")
        is_known = (chromosome > 0) & position.is_between(1, 2**_POSITION_BITS - 1)
        locus = (
            pl.when(is_known).then(chromosome * 2**_POSITION_BITS + position).otherwise(MISSING_KEY)
        )
        loci.append(coordinates.lazy().select(locus).collect().to_series().to_numpy())
    return loci


def _is_25_pseudoautosomal(loci: list[pl.DataFrame], spellings: list[dict[str, str]]) -> bool:
    """Whether chromosome 25 is PLINK's code for the human XY and needs merging with X."""
    name_sets = [set(spelling.values()) for spelling in spellings]
    all_names = set().union(*name_sets)
    if any(name.isdecimal() and int(name) > 26 for name in all_names) or any(
        names >= {"X", "23"} or names >= {"XY", "25"} for names in name_sets
    ):
        return False
    if "XY" in all_names:
        return True
    if not any("25" not in names and names & {"X", "23"} for names in name_sets):
        return False
    for table, spelling in zip(loci, spellings, strict=True):
        labels = [label for label, name in spelling.items() if name == "25"]
        positions = table.filter(pl.col("chromosome").is_in(labels))["position"]
        if positions.is_between(*BETWEEN_PARS).sum() > len(positions) / 2:
            return False
    return True


def is_placeholder_map(loci: Integers) -> bool:
    """Return whether positions are marker ordinals (1, 2, 3), not map coordinates."""
    leading_loci = loci[:100_000]
    known_loci = leading_loci[leading_loci != MISSING_KEY]
    if len(known_loci) < 2:
        return False
    return bool(np.mean(np.diff(np.sort(known_loci)) == 1) > 0.5)


def extract_coordinates(table: pl.DataFrame) -> pl.DataFrame:
    """Return chromosome and position, from IDs like ``chr1:12345:A:G`` if all are null."""
    if table["position"].null_count() < len(table):
        return table.select("chromosome", "position")
    parts = pl.col("variant_id").str.extract_groups(LOCUS_ID_PATTERN).struct
    return table.select(chromosome=parts[0], position=parts[1].cast(pl.Int64, strict=False))
