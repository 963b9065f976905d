"""PRS-CS LD panels: a directory with a variant index and one HDF5 file per chromosome.

PRS-CSx keeps one such directory for each population, beside one index for them all.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np
import polars as pl
from scipy.linalg import eigh
from scipy.linalg.lapack import spotrf

from traitcast.arrays import Floats, Mask
from traitcast.data.ld_reference import MAX_BLOCK_SIZE, LDReference, compute_quantization_tolerance
from traitcast.errors import InputError, format_examples
from traitcast.io.genotypes import metadata
from traitcast.io.tables.delimited_text import iter_text_lines

logger = logging.getLogger(__name__)

_HEADER = ["CHR", "SNP", "BP", "A1", "A2", "MAF"]
_COLUMNS = ("chromosome", "variant_id", "position", "effect_allele", "other_allele", "frequency")
_N_SAMPLES_1KG = 500  # not stored; about the size of each 1000 Genomes ancestry
_INDEX_NAMES = ("snpinfo_1kg_hm3", "snpinfo_ukbb_hm3")
_POPULATION_DIRECTORY_PATTERN = re.compile(r"ldblk_(1kg|ukbb)_([a-z]+)", re.IGNORECASE)


def read_prscs_panel(directory: Path, population: str | None = None) -> LDReference:
    """Open a panel, or that of ``population`` in a PRS-CSx directory.

    The chromosomes whose files are absent are left out.
    """
    directory, index_path, population = _locate_panel(directory, population)
    index = _read_index(index_path, population)
    source = index_path.name.split("_")[-2]
    parts = []
    missing_chromosomes = []
    blocks: list[tuple[Path, str, Mask]] = []
    for (chromosome,), part in index.partition_by("chromosome", as_dict=True).items():
        path = directory / f"ldblk_{source}_chr{chromosome}.hdf5"
        if path.is_file():
            blocks += _list_blocks(path, part["variant_id"], index_path)
            parts.append(part)
        else:
            missing_chromosomes.append(chromosome)
    if not parts:
        raise InputError(f"{directory} has no file such as {path.name}. Unpack the whole panel.")
    if missing_chromosomes:
        logger.warning(
            f"{directory} has no LD file for the chromosomes "
            f"{format_examples(missing_chromosomes, 30)}."
        )
    index = pl.concat(parts)
    frequency = index["frequency"].to_numpy()
    signs = index["sign"].to_numpy()
    edges = np.cumsum([0, *(is_indexed.sum() for *_, is_indexed in blocks)])
    return LDReference(
        index.drop("frequency", "sign"),
        2 * frequency,
        np.sqrt(2 * frequency * (1 - frequency)),
        edges,
        lambda block: _read_block(*blocks[block], signs[edges[block] : edges[block + 1]]),
        n_samples=_N_SAMPLES_1KG if source == "1kg" else None,
    )


def write_prscs_panel(ld: LDReference, directory: Path) -> None:
    """Write a panel, with ``1kg`` in the file names as other programs require."""
    variants = ld.variants.with_columns(frequency=ld.means / 2).select(_COLUMNS)
    if any(variants.null_count().row(0)) or not variants["chromosome"].str.contains(r"^\d+$").all():
        raise InputError(
            "A PRS-CS panel needs every variant to have an ID, a position, two alleles and a "
            "chromosome that is a plain number. Leave out the others with `extract`."
        )
    variants.columns = _HEADER
    variants.write_csv(directory / "snpinfo_1kg_hm3", separator="\t", quote_style="never")
    for chromosome, variant_mask in ld.by_chromosome().items():
        part = ld.subset(variant_mask)
        with h5py.File(directory / f"ldblk_1kg_chr{chromosome}.hdf5", "w") as file:
            for block, matrix in part.map_blocks(
                lambda *block_and_matrix: block_and_matrix, "Computing LD"
            ):
                names = part.variants["variant_id"][part.rows(block)].cast(pl.Binary)
                file[f"blk_{block + 1}/ldblk"] = matrix
                file[f"blk_{block + 1}/snplist"] = np.array(names.to_list())


def has_float32_blocks(path: Path) -> bool:
    """Return whether ``path`` stores its matrices as `write_prscs_panel` does."""
    with suppress(InputError), _open_hdf5(path) as file:
        matrix = file["blk_1/ldblk"]
        return matrix.dtype == np.float32 and matrix.compression is None
    return False


def _locate_panel(directory: Path, population: str | None) -> tuple[Path, Path, str | None]:
    """Return the directory of the blocks, their index, and their population in a shared index."""
    indexes = [path for path in directory.glob("snpinfo_*_hm3") if path.name in _INDEX_NAMES]
    if len(indexes) == 1:
        return directory, indexes[0], None
    for candidate in directory.absolute(), directory.resolve():  # it may be a symbolic link
        if match := _POPULATION_DIRECTORY_PATTERN.fullmatch(candidate.name):
            index_path = candidate.parent / f"snpinfo_mult_{match[1].lower()}_hm3"
            if index_path.is_file():
                return directory, index_path, match[2].upper()
    panels = {
        path: (match[1].lower(), match[2].upper())
        for path in sorted(directory.iterdir())
        if path.is_dir() and (match := _POPULATION_DIRECTORY_PATTERN.fullmatch(path.name))
    }
    if not panels:
        raise InputError(
            f"{directory} is not a PRS-CS panel, which holds exactly one of snpinfo_1kg_hm3 and "
            "snpinfo_ukbb_hm3, or a PRS-CSx directory, which holds snpinfo_mult_1kg_hm3 beside "
            "directories such as ldblk_1kg_eur. Give one of those, or a file that traitcast ld "
            "wrote."
        )
    selected = [
        path for path, (_, name) in panels.items() if name == (population or name).strip().upper()
    ]
    if not selected:
        names = ", ".join(sorted({name for _, name in panels.values()}))
        raise InputError(f"{directory} has no LD panel for {population}, only for {names}.")
    if len(selected) > 1:
        raise InputError(
            f"{directory} holds several LD panels ({', '.join(path.name for path in selected)}). "
            f"Give one of them as `ld`, such as {selected[0]}. In fit, `populations` also selects."
        )
    source, population = panels[selected[0]]
    if (index_path := directory / f"snpinfo_mult_{source}_hm3").is_file():
        return selected[0], index_path, population
    if (index_path := selected[0] / f"snpinfo_{source}_hm3").is_file():
        return selected[0], index_path, None
    raise InputError(f"{directory} needs snpinfo_mult_{source}_hm3 beside {selected[0].name}.")


def _read_index(path: Path, population: str | None) -> pl.DataFrame:
    """Return the variants, with the frequency of A1 and the sign that orients the blocks to A1.

    A shared index has FRQ and FLP columns for each population; FRQ is 0 for an absent variant.
    """
    header = next(iter_text_lines(path), "")
    names = header.upper().split()
    value_names = [f"FRQ_{population}", f"FLP_{population}"] if population else _HEADER[5:]
    if (
        names[:5] != _HEADER[:5]
        or not set(value_names) <= set(names)
        or len(set(names)) < len(names)
    ):
        raise InputError(
            f"{path} must start with {' '.join(_HEADER[:5])} and have {' and '.join(value_names)}, "
            f"and not {header[:160]!r}."
        )
    rows = metadata.read_plink_table(
        path, [*_COLUMNS[:5], *names[5:]], n_required=len(names), header_lines=[header]
    )
    frequency = rows[value_names[0]].cast(pl.Float64, strict=False).alias("frequency")
    is_valid = frequency.is_between(0, 1).fill_null(False)
    if len(invalid_values := rows[value_names[0]].filter(~is_valid)):
        raise InputError(
            f"The {value_names[0]} in {path} must be from 0 to 1, unlike "
            f"{format_examples(invalid_values)}."
        )
    sign = pl.ones(len(rows), pl.Float32, eager=True)
    if population:
        rows = rows.filter(frequency > 0)
        frequency = frequency.filter(frequency > 0)
        sign = rows[value_names[1]].cast(pl.Float32, strict=False)
        if len(invalid_values := rows[value_names[1]].filter(sign.abs().ne_missing(1))):
            raise InputError(
                f"The {value_names[1]} in {path} must be 1 or -1, unlike "
                f"{format_examples(invalid_values)}."
            )
    return metadata.validate_variants(rows, path).with_columns(frequency, sign=sign)


@contextmanager
def _open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not a PRS-CS LD file ({error}). Unpack the panel again."
        ) from error


def _list_blocks(
    path: Path, expected_ids: pl.Series, index_path: Path
) -> list[tuple[Path, str, Mask]]:
    """List the blocks that hold ``expected_ids``, each with the mask of those variants."""
    with _open_hdf5(path) as file:
        ids_by_block = {f"blk_{k + 1}": file[f"blk_{k + 1}/snplist"][()] for k in range(len(file))}
        names = [
            name.decode() for ids in ids_by_block.values() for name in map(bytes, ids.tolist())
        ]
    block_ids = pl.Series(names, dtype=pl.String)
    is_indexed = block_ids.is_in(expected_ids.implode())
    if not block_ids.filter(is_indexed).equals(expected_ids):
        raise InputError(
            f"The {len(names):,} variants in the blocks of {path} are not, in order, the "
            f"{len(expected_ids):,} that {index_path.name} lists for its chromosome. The two "
            "files must come from one panel."
        )
    masks = np.split(is_indexed.to_numpy(), np.cumsum([*map(len, ids_by_block.values())])[:-1])
    return [
        (path, group, mask) for group, mask in zip(ids_by_block, masks, strict=True) if mask.any()
    ]


def _read_block(path: Path, group: str, is_indexed: Mask, signs: Floats) -> Floats:
    size = len(is_indexed)
    with _open_hdf5(path) as file:
        dataset = file[f"{group}/ldblk"]
        if dataset.shape != (size, size) or size > MAX_BLOCK_SIZE:
            raise ValueError(f"{group} has {size:,} variants and the shape {dataset.shape}")
        matrix = dataset[()].astype(np.float32)
        if not np.abs(matrix).max() < 1.01:
            raise ValueError(f"{group} holds values that are not correlations")
    if not is_indexed.all():
        matrix = matrix[is_indexed].compress(is_indexed, axis=1)
    if signs.min() < 0:
        matrix *= signs
        matrix *= signs[:, None]
    np.fill_diagonal(matrix, 1 + compute_quantization_tolerance(size) / 4)
    if spotrf(matrix.T, clean=False)[1]:  # indefinite, as with pairwise deletion
        eigenvalues, eigenvectors = eigh(matrix.astype(float), driver="evd")
        eigenvectors *= np.sqrt(eigenvalues.clip(0))
        eigenvectors /= np.linalg.norm(eigenvectors, axis=1, keepdims=True)
        matrix = (eigenvectors @ eigenvectors.T).astype(np.float32)
    np.fill_diagonal(matrix, 1)
    return matrix
