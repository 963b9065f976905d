"""A persistent cache of genotypes decoded from large text files."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path

import traitcast
from traitcast.errors import InputError
from traitcast.io.atomic_write import CACHE_SUFFIX, stage_output_file
from traitcast.io.fingerprints import compute_fingerprint, list_fingerprinted_paths
from traitcast.io.sheet_paths import get_sheet_name
from traitcast.runtime.serialization import deserialize_value, serialize_to_buffers

logger = logging.getLogger(__name__)


CACHE_ENVIRONMENT_VARIABLE = "TRAITCAST_CACHE"
MIN_CACHED_FILE_BYTES = 2**24
DECODER_VERSION = 5  # increment when a reader decodes the same file to different values


def get_cache_directory(source: Path) -> Path | None:
    """Return an owner-only cache directory keyed by ``source``'s fingerprint, or None."""
    setting = os.environ.get(CACHE_ENVIRONMENT_VARIABLE, "")
    is_disabled = setting.lower() in ("off", "0", "no", "false")
    if is_disabled or get_sheet_name(source) or source.stat().st_size < MIN_CACHED_FILE_BYTES:
        return None
    cache_root = source.with_name(source.name + CACHE_SUFFIX)
    if setting:  # same-named files in different directories need separate caches
        configured_directory = Path(setting).expanduser()
        if not configured_directory.is_dir():
            raise InputError(
                f"{CACHE_ENVIRONMENT_VARIABLE} must be a directory that exists, or off, not "
                f"{setting!r}."
            )
        cache_root = (
            configured_directory
            / f"{source.name}.{compute_fingerprint(source.resolve(), [])}{CACHE_SUFFIX}"
        )
    directory = cache_root / str(
        compute_fingerprint((traitcast.__version__, DECODER_VERSION), [source])
    )
    try:
        cache_root.mkdir(0o700, exist_ok=True)
        if hasattr(os, "geteuid") and cache_root.lstat().st_uid != os.geteuid():
            raise PermissionError(0, "it is another user's")
        cache_root.chmod(0o700)
        for stale_directory in set(list_fingerprinted_paths(cache_root)) - {directory}:
            shutil.rmtree(stale_directory, ignore_errors=True)
        directory.mkdir(0o700, exist_ok=True)
    except OSError as error:
        log_cache_unavailable(cache_root, error)
        return None
    logger.info(
        f"Genotypes decoded from {source} are cached in {cache_root}. The cache may be deleted, "
        f"and {CACHE_ENVIRONMENT_VARIABLE}=off disables it."
    )
    return directory


def log_cache_unavailable(directory: Path, error: Exception) -> None:
    reason = getattr(error, "strerror", None) or "it is damaged"
    logger.info(
        f"Decoded genotypes cannot be cached in {directory} ({reason}). To enable caching, "
        f"set {CACHE_ENVIRONMENT_VARIABLE} to a writable directory."
    )


def load_or_compute_cached[Result](directory: Path | None, compute: Callable[[], Result]) -> Result:
    """Return the cached result and replay its log messages, or cache ``compute()``."""
    if directory is None:
        return compute()
    path = directory / "opened"
    io_logger = logging.getLogger("traitcast.io")
    with suppress(OSError, ValueError, MemoryError):  # loading copies the result
        result, messages = deserialize_value(path.read_bytes())
        for level, message in messages:
            io_logger.log(level, "%s", message)
        return result
    io_logger.addHandler(log_buffer := BufferingHandler(10**6))
    try:
        result = compute()
    finally:
        io_logger.removeHandler(log_buffer)
    messages = [(record.levelno, record.getMessage()) for record in log_buffer.buffer]
    with (
        suppress(OSError, InputError),
        stage_output_file(path) as staging_path,
        staging_path.open("wb") as file,
    ):
        file.writelines(serialize_to_buffers((result, messages)))
    return result
