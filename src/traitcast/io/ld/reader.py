"""Open an LD reference in any of its forms."""

from pathlib import Path

from traitcast.data.ld_reference import LDReference
from traitcast.errors import InputError
from traitcast.io.ld.reference_file import is_ld_file, read_ld_file
from traitcast.io.optional_libraries import import_format_module


def is_ld_reference(path: Path) -> bool:
    """Return whether ``path`` is a stored LD reference rather than genotypes."""
    return path.is_dir() or is_ld_file(path)


def read_ld(path: str | Path, population: str | None = None) -> LDReference:
    """Open a file that ``traitcast ld`` wrote, or the directory of a PRS-CS or PRS-CSx panel.

    ``population``, in any letter case, selects a panel from a PRS-CSx directory. The other
    forms hold one population, and ignore it.
    """
    path = Path(path)
    if path.is_dir():
        panel = import_format_module("ld.prscs_panel", f"Reading the PRS-CS panel {path}")
        return panel.read_prscs_panel(path, population)
    if not is_ld_file(path):
        raise InputError(
            f"There is no LD reference at {path}. Give a file that traitcast ld wrote, or the "
            "directory of a PRS-CS panel."
        )
    return read_ld_file(path)
