"""Options that name several files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

PathList = str | Path | Sequence[str | Path]


def split_paths(paths: PathList) -> list[Path]:
    """Split comma-separated ``paths``, except those that exist as written."""
    path_list = [paths] if isinstance(paths, str | Path) else paths
    return [Path(name) for path in path_list for name in _split_list(str(path)) if name]


def _split_list(text: str) -> Iterator[str]:
    """At each position, take the longest run of comma-separated parts that names a file."""
    parts = text.split(",")
    while parts:
        for count in range(len(parts), 0, -1):
            if _names_file(Path(name := ",".join(parts[:count]))):
                break
        else:
            name = name.strip()
        yield name
        del parts[:count]


def _names_file(path: Path) -> bool:
    """Return whether ``path`` is a file, a directory or the prefix of a PLINK file set."""
    with suppress(OSError):  # a long list exceeds the limit on a file name
        return any(Path(f"{path}{suffix}").exists() for suffix in ("", ".bed", ".pgen"))
    return False
