"""The table of text genotype formats, each of which is recognised by its signature."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.genotypes import blupf90, consumer_raw_data, dart, illumina, ped
from traitcast.io.genotypes.bimbam import is_bimbam_row, read_bimbam
from traitcast.io.genotypes.file_head import FileHead
from traitcast.io.genotypes.marker_table import read_marker_table
from traitcast.io.genotypes.parsed_genotypes import ParsedGenotypes
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.table_layout import detect_marker_table_layout
from traitcast.io.tables.layout_detection import detect_table_layout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TextFormat:
    name: str
    has_signature: Callable[[FileHead], bool]
    read: Callable[[FileHead, ReadOptions], ParsedGenotypes]


_NAMED_FORMATS = (  # the first that matches is used
    _TextFormat("a PLINK .ped", ped.is_ped, ped.read_ped),
    _TextFormat(
        "a report with a row for each call", illumina.is_long_report, illumina.read_long_report
    ),
    _TextFormat("an Illumina matrix", illumina.is_matrix_report, illumina.read_matrix_report),
    _TextFormat(
        "one person's raw data",
        consumer_raw_data.is_consumer_raw_data,
        consumer_raw_data.read_consumer_raw_data,
    ),
    _TextFormat("a table of DArT markers", dart.is_dart_report, dart.read_dart_report),
    _TextFormat("BLUPF90 genotypes", blupf90.is_blupf90, blupf90.read_blupf90),
)


def read_text_genotypes(path: Path, options: ReadOptions) -> Genotypes:
    """Read a named format or, failing every signature, BIMBAM or a marker table."""
    try:
        head = FileHead.from_path(path)
        for text_format in _NAMED_FORMATS:
            if text_format.has_signature(head):
                logger.info(f"Reading {path} as {text_format.name}.")
                return text_format.read(head, options).to_genotypes(path)
        table = detect_table_layout(path)
        if is_bimbam_row(table.first_row):
            return read_bimbam(table, options.known_ploidy)
        layout = detect_marker_table_layout(table, options)
        return read_marker_table(layout, options).to_genotypes(path)
    except MemoryError as error:  # an address-space limit, which no budget shows
        raise InputError(
            f"The genotypes of {path} do not fit in memory. Raise the job's memory limit, or "
            "convert the file to a PLINK set, which is read from disk."
        ) from error
