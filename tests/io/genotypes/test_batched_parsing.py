"""The batched and fixed-width parsers agree with the general ones that they bypass."""

import numpy as np
import pytest

from traitcast import InputError, read_genotypes
from traitcast.io.genotypes import vcf
from traitcast.io.genotypes.key_factorizer import KeyFactorizer
from traitcast.io.tables import delimited_text
from traitcast.kernels.vcf import UNREAD


def test_key_factorizer_numbers_keys_in_order_of_appearance_as_it_grows():
    keys = np.random.default_rng(0).integers(0, 5000, 20_000).astype(np.uint64) << np.uint64(20)
    factorizer = KeyFactorizer()
    indices = np.concatenate([factorizer.factorize_keys(part) for part in np.split(keys, 4)])
    distinct_keys = factorizer.list_distinct_keys()
    assert distinct_keys.tolist() == list(dict.fromkeys(keys.tolist()))
    np.testing.assert_array_equal(distinct_keys[indices], keys)


def test_vcf_batches_equal_single_records(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    cells_by_format = {
        "GT": ["0/0", "0|1", "1/1", "./.", ".", "1"],
        "GT:DP": ["0/1:7", "1/1", ".:3"],
        "GT:DS:GP": ["0/1:0.9:0.1,0.9,0", "./.:1.5", "0/0:.", "1:0.8"],
        "DS:GT": ["0.25:0/0", "2:1/1"],
        "GT:GP": ["0/1:0.1,0.9,0", "1/1"],
        "GT:ADS": ["0/1:0.2", "0/0:1"],
        "DP": ["3"],
    }
    lines = ["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c"]
    for position, keys in enumerate(rng.choice(list(cells_by_format), 200), 1):
        alts = "G,T" if keys == "GT" and position % 2 else "G"
        cells = " ".join(rng.choice(cells_by_format[keys], 3))
        lines.append(f"{rng.choice(['1', 'X'])} {position} . A {alts} . . é,DS {keys} {cells}")
    path = tmp_path / "g.vcf"
    path.write_text("\n".join(lines).replace(" ", "\t"), "utf-8")
    batched = np.asarray(read_genotypes(path))
    monkeypatch.setattr(vcf, "parse_biallelic_lines", lambda *arrays: arrays[-1].fill(UNREAD))
    np.testing.assert_array_equal(batched, np.asarray(read_genotypes(path)))


def test_long_table_with_irregular_lines_in_some_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited_text, "_BLOCK_LENGTH", 200)
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 3, (8, 25))
    header = "Sample,Marker,Genotype"
    lines = [f"s{i},rs{j},{['AA', 'AG', 'GG'][counts[i, j]]}" for i, j in np.ndindex(counts.shape)]
    lines[30] = lines[30].replace(",", ", ")
    lines[70] = '"' + lines[70].replace(",", '","') + '"'
    lines[100] += f"\n{header}"
    lines[140] += "\n# s1,rs1,AA\n,,\n"
    path = tmp_path / "g.csv"
    path.write_text("\n".join([header, *lines]))
    np.testing.assert_array_equal(np.asarray(read_genotypes(path)), counts)
    path.write_text("\n".join([header, *lines[:99], ",rs1,AA"]))
    with pytest.raises(InputError, match=r"Line 101 of .* lacks an ID"):
        read_genotypes(path)
