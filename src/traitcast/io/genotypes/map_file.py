"""The .map file of a PED or BLUPF90 genotype file."""

from pathlib import Path

import polars as pl

from traitcast.errors import InputError
from traitcast.io.genotypes import metadata
from traitcast.io.genotypes.file_head import FileHead
from traitcast.io.tables.delimited_text import split_line
from traitcast.io.tables.headings import VARIANT_HEADINGS, assign_column_roles

_ROLES = ("variant_id", "chromosome", "position")


def find_map_file(path: Path) -> Path | None:
    """Return NAME.map or NAME.map.gz beside the genotype file NAME.SUFFIX, if it exists."""
    stem = Path(path.name.removesuffix(".gz")).stem
    return next(
        filter(Path.is_file, (path.with_name(stem + end) for end in (".map", ".map.gz"))), None
    )


def read_map_file(path: Path) -> pl.DataFrame:
    """Read PLINK's chromosome, ID, optional cM and position, or columns named by a header."""
    head = FileHead.from_path(path)
    if not head.data_indices:
        raise InputError(f"{path} is empty.")
    header_lines = head.lines[: head.data_indices[0] + 1]
    first_row = split_line(header_lines[-1], " ")
    roles = assign_column_roles(first_row, {role: VARIANT_HEADINGS[role] for role in _ROLES})
    if len(roles) == len(_ROLES):
        role_by_index = {indices[0]: role for role, indices in roles.items()}
        names = [role_by_index.get(index, f"column{index}") for index in range(len(first_row))]
    else:
        header_lines.pop()
        names = ["chromosome", "variant_id", *["cm"] * (len(first_row) > 3), "position"]
    rows = metadata.read_plink_table(path, names, n_required=len(names), header_lines=header_lines)
    return metadata.validate_variants(rows, path).select(_ROLES)
