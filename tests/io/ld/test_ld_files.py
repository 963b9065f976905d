import json
import zipfile
import zlib
from io import BytesIO

import numpy as np
import polars as pl
import pytest
from simulated_gwas import get_simulated_gwas, simulate_correlation_matrix, to_dense_matrix

from traitcast import InputError, read_ld
from traitcast.io.ld.block_boundaries import read_block_boundaries
from traitcast.io.ld.reference_file import write_ld_file


def write_version_1_reference(path, version=1):
    """Write format 1 from its specification. Every later release must read it."""
    blocks = [np.array([32767, -16384, 0], "<i2").tobytes(), b""]
    table = BytesIO()
    pl.DataFrame(
        {"variant_id": list("wxyz"), "chromosome": "2", "position": [1, 2, 3, 4]}
        | {"effect_allele": "A", "other_allele": "G", "mean": 0.5, "sd": 0.6}
    ).write_parquet(table)
    header = {"format": "traitcast LD reference", "version": version, "n_samples": 9, "details": {}}
    header |= {"block_sizes": [3, 1], "block_crc32": [zlib.crc32(block) for block in blocks]}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("correlations.bin", b"".join(blocks))
        archive.writestr("variants.parquet", table.getvalue())
        archive.writestr("reference.json", json.dumps(header))
    return path


def write_panel(directory, matrices, order=slice(None)):
    h5py = pytest.importorskip("h5py")
    names = iter(f"rs{j}" for j in range(1000))
    ids_by_block = [[next(names) for _ in matrix] for matrix in matrices]
    with h5py.File(directory / "ldblk_ukbb_chr7.hdf5", "w") as file:
        for k, (matrix, block) in enumerate(zip(matrices, ids_by_block, strict=True), 1):
            file[f"blk_{k}/ldblk"] = matrix
            file[f"blk_{k}/snplist"] = np.array(block, "S") if block else np.array([])
    rows = [f"7\t{name}\t{j + 1}\tA\tC\t0.2\n" for j, name in enumerate(np.hstack(ids_by_block))]
    (directory / "snpinfo_ukbb_hm3").write_text(
        "CHR\tSNP\tBP\tA1\tA2\tMAF\n" + "".join(rows[order])
    )
    return directory


def write_prscsx_directory(directory, flips=(1, -1, 1, 1)):
    """Write two panels. The index lacks rs4, and gives rs2 a frequency of 0 in AFR."""
    matrices = {}
    for seed, population in enumerate(["afr", "eur"]):
        matrices[population] = simulate_correlation_matrix(5, np.random.default_rng(seed))
        (panel_directory := directory / f"ldblk_ukbb_{population}").mkdir()
        write_panel(panel_directory, [matrices[population]])
        (panel_directory / "snpinfo_ukbb_hm3").unlink()
    pl.DataFrame(
        {"CHR": 7, "SNP": ["rs0", "rs1", "rs2", "rs3"], "BP": [1, 2, 3, 4], "A1": "A", "A2": "C"}
        | {"FRQ_AFR": [0.1, 0.8, 0, 0.3], "FRQ_EUR": 0.25, "FLP_AFR": list(flips), "FLP_EUR": 1}
    ).write_csv(directory / "snpinfo_mult_ukbb_hm3", separator="\t")
    return matrices


def test_prscsx_panel_has_population_frequencies_and_flips(tmp_path):
    matrices = write_prscsx_directory(tmp_path)

    expected = matrices["afr"][np.ix_([0, 1, 3], [0, 1, 3])] * np.outer([1, -1, 1], [1, -1, 1])
    for ld in read_ld(tmp_path, "Afr"), read_ld(tmp_path / "ldblk_ukbb_afr"):
        assert ld.variants["variant_id"].to_list() == ["rs0", "rs1", "rs3"]
        np.testing.assert_allclose(ld.means, [0.2, 1.6, 0.6])
        np.testing.assert_allclose(ld.read(0), expected, atol=1e-6)
    np.testing.assert_allclose(read_ld(tmp_path, "EUR").read(0), matrices["eur"][:4, :4], atol=1e-6)


@pytest.mark.parametrize(
    ("population", "message"),
    [(None, "several LD panels"), ("EAS", "only for AFR, EUR"), ("AFR", "FLP_AFR .* 1 or -1")],
)
def test_unusable_prscsx_population_raises_input_error(tmp_path, population, message):
    write_prscsx_directory(tmp_path, flips=(1, 0, 1, 1))

    with pytest.raises(InputError, match=message):
        read_ld(tmp_path, population)


def test_version_1_is_read(tmp_path):
    ld = read_ld(write_version_1_reference(tmp_path / "ld"))

    expected = [[1, 1, -0.5, 0], [1, 1, 0, 0], [-0.5, 0, 1, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(to_dense_matrix(ld), expected, atol=2e-5)
    assert (ld.n_samples, ld.variants["variant_id"].to_list()) == (9, list("wxyz"))


def test_newer_format_version_raises_upgrade_error(tmp_path):
    with pytest.raises(InputError, match="Upgrade traitcast"):
        read_ld(write_version_1_reference(tmp_path / "ld", version=2))


def test_native_and_prscs_layouts_round_trip(tmp_path):
    ld = get_simulated_gwas().ld
    write_ld_file(ld, tmp_path / "ld")
    pytest.importorskip("traitcast.io.ld.prscs_panel").write_prscs_panel(ld, tmp_path)

    for actual in read_ld(tmp_path / "ld"), read_ld(tmp_path):
        assert actual.variants.equals(ld.variants)
        np.testing.assert_array_equal(actual.edges, ld.edges)
        np.testing.assert_allclose(actual.means, ld.means)
        np.testing.assert_allclose(to_dense_matrix(actual), to_dense_matrix(ld), atol=1e-4)


def test_corruption_raises_or_leaves_data_unchanged(tmp_path):
    original_bytes = write_version_1_reference(tmp_path / "ld").read_bytes()
    clean = read_ld(write_version_1_reference(tmp_path / "clean"))
    bit_flipped = (
        original_bytes[:i] + bytes([original_bytes[i] ^ 16]) + original_bytes[i + 1 :]
        for i in range(len(original_bytes))
    )
    for case_index, damaged in enumerate([original_bytes[:-30], original_bytes[:50], *bit_flipped]):
        (path := tmp_path / str(case_index)).write_bytes(damaged)
        try:
            matrix = to_dense_matrix(actual := read_ld(path))
        except InputError:
            continue
        assert case_index > 1
        assert actual.variants.equals(clean.variants)
        np.testing.assert_array_equal(matrix, to_dense_matrix(clean))


def test_panel_blocks_are_in_numeric_order_and_empty_ones_skipped(tmp_path):
    matrices = [
        simulate_correlation_matrix(size, np.random.default_rng(size)) for size in range(1, 12)
    ]

    ld = read_ld(write_panel(tmp_path, [*matrices[:4], np.empty(0), *matrices[4:]]))

    assert np.diff(ld.edges).tolist() == list(range(1, 12))
    np.testing.assert_allclose(ld.read(10), matrices[10], atol=1e-6)


def test_indefinite_block_is_made_positive_semidefinite(tmp_path):
    matrix = np.array([[1, 0.9, 0.3], [0.9, 1, 0.9], [0.3, 0.9, 1]])

    actual = read_ld(write_panel(tmp_path, [matrix])).read(0)

    assert np.linalg.eigvalsh(actual)[0] > -1e-6
    np.testing.assert_allclose(actual, matrix, atol=0.12)


def test_misordered_panel_index_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="not, in order"):
        read_ld(write_panel(tmp_path, [np.eye(3)], slice(None, None, -1)))


def test_nan_block_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="not correlations"):
        read_ld(write_panel(tmp_path, [np.full((2, 2), np.nan)])).read(0)


@pytest.mark.parametrize(
    "text",
    [
        "chr \t start \t stop\nchr2 \t 100 \t 200\nchr2 \t 200 \t 300\n",
        "2,100,199\r\n2,200,300\r\n",
        "#chrom start end name\nCHR02 200 300 b\nCHR02 100 200 a\n",
    ],
)
def test_block_boundaries_accept_inclusive_and_exclusive_stops(tmp_path, text):
    (tmp_path / "blocks").write_text(text)
    assert read_block_boundaries(tmp_path / "blocks")["2"].tolist() == [100, 200, 301]
