"""Detection of sample and variant ID columns from their headings."""

from collections.abc import Sequence

from traitcast.io.tables.headings import normalize_heading

# Headings, without case or punctuation, best first.
SAMPLE_HEADINGS = (
    *("iid", "id2", "sampleid", "individualid", "id", "eid", "sample", "samplename", "individual"),
    *("subjectid", "participantid", "animalid", "taxa", "gid"),
)
# These may also name a covariate, so a table's first column can take precedence.
INDIVIDUAL_HEADINGS = (
    *("line", "variety", "genotype", "accession", "hybrid", "strain", "animal", "clone"),
    *("cultivar", "germplasmname", "linename", "entryname", "name"),
)
_FAMILY_HEADINGS = ("fid", "id1")
VARIANT_ID_HEADINGS = ("variantid", "snp", "rsid", "id", "snpid", "markername", "marker", "variant")


def has_sample_id_heading(row: list[str]) -> bool:
    return find_column_by_heading(row, SAMPLE_HEADINGS) is not None


def has_variant_id_heading(row: list[str]) -> bool:
    return find_column_by_heading(row, VARIANT_ID_HEADINGS) is not None


def find_id_columns(header: list[str]) -> dict[str, str]:
    columns = {
        "FID": find_column_by_heading(header, _FAMILY_HEADINGS),
        "IID": find_column_by_heading(header, SAMPLE_HEADINGS),
    }
    return {name: column for name, column in columns.items() if column is not None}


def find_column_by_heading(row: list[str], headings: Sequence[str]) -> str | None:
    """Return the column of the first of ``headings`` in ``row``; ID_1 and ID_2 must pair."""
    normalized_row = [normalize_heading(value) for value in row]
    if not {"id1", "id2"} <= set(normalized_row):
        headings = [heading for heading in headings if not heading[-1].isdigit()]
    return next(
        (str(normalized_row.index(heading)) for heading in headings if heading in normalized_row),
        None,
    )
