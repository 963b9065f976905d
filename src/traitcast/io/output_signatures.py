"""Recognise traitcast's own output files by their contents.

Signatures need no manifest beside the outputs, and they also match the files of version 0.2.0.
"""

import json
import re
import struct
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from traitcast.io.optional_libraries import import_format_module

_HEAD_BYTES = 4096


def is_traitcast_output(path: Path) -> bool:
    """Return whether the existing file ``path`` has the signature of the output of that name."""
    try:
        if path.name in read_json_object(path.with_name("simulation.json")).get("files", ()):
            return True
        return path.is_file() and any(
            matches(path) for name, matches in _SIGNATURES.items() if fnmatchcase(path.name, name)
        )
    except (OSError, TypeError):
        return False


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in ``path``, or an empty dict if it holds none."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _has_columns(columns: str, path: Path) -> bool:
    header = _read_head(path).partition(b"\n")[0].split(b"\t")
    return set(columns.encode().split()) <= set(header)


def _is_summary(path: Path) -> bool:
    return "traitcast" in read_json_object(path).get("provenance", ())


def _is_result_table(columns: str, path: Path) -> bool:
    """The header alone would also match a copy that the user keeps in another directory."""
    # `twas train` writes its further methods one level below the summary.
    directories = path.absolute().parents[: 2 if path.name == "genes.tsv" else 1]
    has_summary = any(_is_summary(directory / "summary.json") for directory in directories)
    return has_summary and _has_columns(columns, path)


def _is_beside_gene_table(path: Path) -> bool:
    return is_traitcast_output(path.with_name("genes.tsv"))


def _is_plot(width: int, height: int, path: Path) -> bool:
    head = _read_head(path)
    return head[16:24] == struct.pack(">II", width, height) and b"Matplotlib" in head


def _is_qc_variant_list(path: Path) -> bool:
    """Return whether ``path`` lists the variants that pass according to PREFIX.variants.tsv."""
    table = path.with_suffix(".variants.tsv")
    if not is_traitcast_output(table):
        return False
    with table.open("rb") as file:
        header = next(file).rstrip(b"\n").split(b"\t")
        id_index = header.index(b"variant_id")
        reason_index = header.index(b"dropped_for")
        rows = (line.rstrip(b"\n").split(b"\t") for line in file)
        expected = [row[id_index] for row in rows if row[reason_index:][:1] == [b"NA"]]
    return _normalize_ids(path.read_bytes().splitlines()) == _normalize_ids(expected)


def _normalize_ids(ids: list[bytes]) -> bytes:
    """Drop missing IDs, and the characters that a table quotes or escapes, or PLINK replaces."""
    text = b"\n".join(name for name in ids if name not in (b"NA", b"."))
    return text.translate(None, b" \t\r\f\v_\"'")


def _is_qc_genotype_file(variant_suffix: str, id_index: int, path: Path) -> bool:
    """`qc` writes its PLINK set after PREFIX.snplist, with exactly the variants listed there."""
    variant_list = path.with_suffix(".snplist")
    if not is_traitcast_output(variant_list):
        return False
    with path.with_suffix(variant_suffix).open("rb") as file:
        rows = (line.split() for line in file if not line.startswith(b"#"))
        ids = [row[id_index] for row in rows if len(row) > id_index]
    # A set that predates the list by more than a copy of the directory takes is from elsewhere.
    is_recent = path.stat().st_mtime > variant_list.stat().st_mtime - 60
    expected = variant_list.read_bytes().splitlines()
    return is_recent and _normalize_ids(ids) == _normalize_ids(expected)


def _is_panel_file(path: Path) -> bool:
    """The panels that PRS-CS distributes hold float64 matrices, and traitcast's hold float32."""
    return import_format_module("ld.prscs_panel", f"Reading {path}").has_float32_blocks(path)


def _is_panel_index(path: Path) -> bool:
    return any(map(is_traitcast_output, path.parent.glob("ldblk_1kg_chr*.hdf5")))


_SIGNATURES: dict[str, Callable[[Path], bool]] = {
    "model.traitcast": is_zipfile,
    "*.loadings": is_zipfile,
    "summary.json": _is_summary,
    "simulation.json": lambda path: {"scenario", "files"} <= read_json_object(path).keys(),
    "*.html": lambda path: " · traitcast</title>".encode() in _read_head(path),
    "weights.tsv": partial(_is_result_table, "variant_id effect_weight effect_allele_frequency"),
    "gwas_checks.tsv": partial(_is_result_table, "variant_id z expected_z"),
    "results.tsv": lambda path: (
        _is_result_table("trait design split method", path) or _is_result_table("arm kind", path)
    ),
    "predictions.tsv": partial(_is_result_table, "IID trait design method split observed"),
    "differences.tsv": partial(_is_result_table, "question arm difference"),
    "loci.tsv": partial(_is_result_table, "imputer"),
    "genes.tsv": partial(_is_result_table, "gene n_variants_in_model fidelity"),
    "models.db": _is_beside_gene_table,
    "covariances.txt.gz": _is_beside_gene_table,
    "*.manhattan.png": partial(_is_plot, 1520, 544),
    "*.qq.png": partial(_is_plot, 672, 640),
    "*.samples.tsv": partial(_has_columns, "IID missing dropped_for"),
    "*.variants.tsv": partial(_has_columns, "variant_id hwe_p dropped_for"),
    "*.snplist": _is_qc_variant_list,
    **dict.fromkeys(["*.bed", "*.bim", "*.fam"], partial(_is_qc_genotype_file, ".bim", 1)),
    **dict.fromkeys(["*.pgen", "*.pvar", "*.psam"], partial(_is_qc_genotype_file, ".pvar", 2)),
    "ldblk_1kg_chr*.hdf5": _is_panel_file,
    "snpinfo_1kg_hm3": _is_panel_index,
    # PRScs.py writes the same layout, so its files cannot be told from traitcast's.
    "*_pst_*_chr*.txt": lambda path: bool(re.match(rb".*\t-?\d\.\d{6}e[-+]", _read_head(path))),
}
