"""PLINK 2 file sets: .pgen, .pvar and .psam."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pgenlib
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data.genotype_stores import GenotypeStore, PackedCallStore
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.genotypes import metadata
from traitcast.io.genotypes.plink1 import build_fam_table, read_fam, write_plink_table
from traitcast.io.genotypes.streaming import ThreadLocalHandle, compute_batch_size, read_in_batches
from traitcast.io.tables.delimited_text import iter_text_lines
from traitcast.kernels.decoding import pack_bytes

_MISSING_DOSAGE_CODE = -9
_PLOIDY_LINE_PATTERN = re.compile(rb"##ploidy=([1-9]\d?)\b")


class _PgenSource:
    """Variant j is the count of allele ``alleles[j]`` at the file's site ``sites[j]``."""

    def __init__(self, path: Path, n_samples: int, sites: Integers, alleles: Integers) -> None:
        self._path = path
        self._n_samples = n_samples
        self._sites = sites.astype(np.uint32)
        self._alleles = alleles
        offsets = np.cumsum(np.r_[0, np.bincount(sites) + 1], dtype=np.uintp)
        self._reader = ThreadLocalHandle(partial(_open_pgen, path, n_samples, offsets))
        self._reader()  # detect mismatched files on open
        self._has_only_calls = _has_only_hard_calls(path)
        self.bytes_per_variant = -(-n_samples // 4) if self._has_only_calls else 2 * n_samples

    def read_subset(self, variants: Integers, samples: Integers | None) -> GenotypeStore:
        with _translate_pgen_errors(self._path):
            if self._has_only_calls:
                store = self._read_calls(variants)
            else:
                store = read_in_batches(self._read_dosages, variants, self._n_samples)
        return store if samples is None else store.take_samples(samples)

    def _read_calls(self, variants: Integers) -> GenotypeStore:
        store = PackedCallStore.allocate_zeros(len(variants), self._n_samples)
        variants_per_batch = compute_batch_size(self._n_samples)
        counts = np.full(
            (variants_per_batch, 4 * self.bytes_per_variant), 2, np.int8
        )  # 2 packs as zero bits
        for start in range(0, len(variants), variants_per_batch):
            batch = variants[start : start + variants_per_batch]
            self._read_into(self._reader().read_list, batch, counts)
            pack_bytes(counts[: len(batch)].view(np.uint32), store.rows[start:])
        return store

    def _read_dosages(self, variants: Integers) -> Floats:
        dosages = np.empty((len(variants), self._n_samples), np.float32)
        self._read_into(self._reader().read_dosages_list, variants, dosages)
        return dosages

    def _read_into(self, read_list: Any, variants: Integers, out: Any) -> None:
        sites = self._sites[variants]
        alleles = self._alleles[variants]
        read_list(sites, out)
        for row in np.flatnonzero(alleles > 1):
            read_list(sites[row : row + 1], out[row : row + 1], alleles[row])


def read_plink2(pgen: Path) -> Genotypes:
    """Open a file set. Each ALT allele of a site is a variant, and its effect allele."""
    pvar = metadata.require_companion_file(pgen, ".pvar", ".pvar.zst", ".bim")
    samples = metadata.validate_samples(read_psam(pgen), pgen.with_suffix(".psam"))
    variants = read_pvar(pvar)
    source = _PgenSource(
        pgen, len(samples), variants["site"].to_numpy(), variants["allele"].to_numpy()
    )
    variants = metadata.validate_variants(variants, pvar)
    return Genotypes(source, samples, variants, ploidy=_read_ploidy(pvar))


def _read_ploidy(pvar: Path) -> int:
    """Return the ploidy that `write_plink2` recorded on the first line, or else 2."""
    with pvar.open("rb") as file:
        match = _PLOIDY_LINE_PATTERN.match(file.read(16))
    return int(match[1]) if match else 2


def read_psam(pgen: Path) -> pl.DataFrame:
    """Read the .psam columns as text; a file without a header is read as a .fam.

    Samples that share an IID and differ in SID get the IID ``IID_SID``.
    """
    path = metadata.require_companion_file(pgen, ".psam", ".fam")
    header = list(takewhile(lambda line: line.startswith("#"), iter_text_lines(path)))
    names = header[-1].removeprefix("#").split() if header else []
    if "IID" not in names[:2]:
        return read_fam(path)
    names = [name if name not in names[:i] else f"{name} {i}" for i, name in enumerate(names)]
    rows = metadata.read_plink_table(
        path, names, n_required=names.index("IID") + 1, header_lines=header
    )
    if "SID" not in rows:
        return rows
    # SID distinguishes the samples of one individual; 0 is PLINK's code for no SID.
    is_repeated = pl.struct(names[: names.index("IID") + 1]).is_duplicated() & (
        pl.col("SID") != "0"
    )
    return rows.with_columns(
        IID=pl.when(is_repeated).then(pl.format("{}_{}", "IID", "SID")).otherwise("IID")
    )


def read_pvar(path: Path) -> pl.DataFrame:
    """Return one row per ALT allele, with its ``site`` index and ``allele`` number."""
    with _translate_pgen_errors(path):
        pvar = pgenlib.PvarReader(os.fsencode(path))
    metadata.check_count_limit(pvar.get_variant_ct(), metadata.MAX_VARIANTS, "variants", path)
    site_indices = range(pvar.get_variant_ct())
    n_alts = np.fromiter(map(pvar.get_allele_ct, site_indices), np.int64, len(site_indices)) - 1
    sites = np.repeat(np.arange(len(site_indices)), n_alts)
    alleles = np.arange(len(sites)) - (np.cumsum(n_alts) - n_alts)[sites] + 1

    def read_text_column(getter: Any, *arguments: Integers) -> pl.Series:
        values = list(map(getter, *(argument.tolist() for argument in arguments)))
        return pl.Series(values, dtype=pl.Binary).cast(pl.String)

    return pl.DataFrame(
        {
            "variant_id": read_text_column(pvar.get_variant_id, sites),
            "chromosome": read_text_column(pvar.get_variant_chrom, sites),
            "position": list(map(pvar.get_variant_pos, sites.tolist())),
            "effect_allele": read_text_column(pvar.get_allele_code, sites, alleles),
            "other_allele": read_text_column(pvar.get_allele_code, sites, np.zeros_like(sites)),
            "site": sites,
            "allele": alleles,
        }
    )


def write_plink2(
    genotypes: Genotypes, prefix: str | Path, pedigree: pl.DataFrame | None = None
) -> None:
    """Write PREFIX.pgen, .pvar and .psam with dosages, and the effect allele as ALT."""
    path = os.fsencode(f"{prefix}.pgen")
    with pgenlib.PgenWriter(path, *genotypes.shape, dosage_present=True) as writer:
        for dosages in genotypes.map_chunks(lambda _, store: store.decode_rows()):
            # fmax replaces NaN several times faster than nan_to_num.
            writer.append_dosages_batch(np.fmax(dosages, _MISSING_DOSAGE_CODE, out=dosages))
    pvar = genotypes.variants.select(
        pl.col("chromosome").fill_null("0").alias("#CHROM"),
        POS=pl.col("position").fill_null(0),
        ID=pl.col("variant_id").fill_null("."),
        REF=pl.col("other_allele").fill_null("."),
        ALT=pl.col("effect_allele").fill_null("."),
    )
    with Path(f"{prefix}.pvar").open("wb", buffering=0) as file:
        if (genotypes.ploidy or 2) > 2:
            file.write(f"##ploidy={genotypes.ploidy}\n".encode())
        write_plink_table(pvar, file, header=True)
    psam = build_fam_table(genotypes.samples, pedigree).rename({"FID": "#FID"})
    write_plink_table(psam, Path(f"{prefix}.psam"), header=True)


def _open_pgen(path: Path, n_samples: int, allele_offsets: Integers) -> Any:
    with _translate_pgen_errors(path):
        return pgenlib.PgenReader(
            os.fsencode(path), n_samples, len(allele_offsets) - 1, allele_idx_offsets=allele_offsets
        )


def _has_only_hard_calls(path: Path) -> bool:
    """Return whether the header excludes dosages (fixed 2-bit layout or 4-bit types)."""
    with path.open("rb") as file:
        header = file.read(12)
    return header[2] in (0x01, 0x02) or (header[2] == 0x10 and header[11] & 0x0F < 4)


@contextmanager
def _translate_pgen_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = error.args[0]
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise InputError(
            f"Cannot read {path}: {' '.join(reason.split()).rstrip('.')}. It is damaged, or the "
            ".pgen, .pvar and .psam are not from one set."
        ) from error
