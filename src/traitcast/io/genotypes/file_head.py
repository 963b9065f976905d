"""The leading lines of a text file, by which its genotype format is recognised."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from traitcast.io.genotypes import metadata
from traitcast.io.genotypes.call_matrix import MAX_COLUMNS
from traitcast.io.tables.delimited_text import (
    EMPTY_ROW_CHARACTERS,
    TextTable,
    iter_text_lines,
    split_line,
    strip_trailing_empty,
)
from traitcast.io.tables.layout_detection import SEPARATORS

_MAX_LINES = 200
_MAX_CHARACTERS = 2**23
_MIN_LINES = 12  # a DArT report's header is about its seventh line
_SIGNATURE_CHARACTERS = 2000


@dataclass(frozen=True)
class FileHead:
    path: Path
    lines: list[str]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        lines: list[str] = []
        length = 0
        for line in islice(iter_text_lines(path), _MAX_LINES):
            n_separators = max(map(line.count, SEPARATORS)) if len(line) > MAX_COLUMNS else 0
            metadata.check_count_limit(n_separators, MAX_COLUMNS, "columns", path)
            lines.append(line)
            length += len(line)
            if length > _MAX_CHARACTERS * (1 if len(lines) >= _MIN_LINES else 16):
                break
        return cls(path, lines)

    @property
    def data_indices(self) -> list[int]:
        """The indices of the lines that are neither empty nor comments."""
        return [
            index
            for index, line in enumerate(self.lines)
            if line.lstrip(EMPTY_ROW_CHARACTERS) and not line.startswith("#")
        ]

    def find_line(self, pattern: re.Pattern[str]) -> int | None:
        """Return the index of the first line whose leading characters contain ``pattern``."""
        matches = (pattern.search(line, 0, _SIGNATURE_CHARACTERS) for line in self.lines)
        return next((index for index, match in enumerate(matches) if match), None)

    def build_table(self, index: int) -> TextTable:
        """Return the table whose first row is line ``index``."""
        line = self.lines[index]
        separator = max("\t;,", key=line.count)
        separator = separator if separator in line else " "
        first_row = strip_trailing_empty(split_line(line, separator))
        return TextTable(self.path, separator, self.lines[:index], first_row)
