"""Inference of a marker table's ploidy and orientation, and the handling of invalid markers."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from traitcast import LMM, InputError, read_genotypes
from traitcast.cli import main

TETRAPLOID_PATH = Path(__file__).parent / "cases" / "tetraploid" / "dosage.csv"
YIELD_PATH = Path(__file__).parent / "cases" / "dart" / "yield.csv"


def write_table(directory, values, corner="IID", row_names=None, column_names=None):
    n_rows, n_columns = np.shape(values)
    header = [corner, *(column_names or (f"m{index}" for index in range(n_columns)))]
    row_names = row_names or [f"L{index:03}" for index in range(1, n_rows + 1)]
    rows = [header, *([name, *row] for name, row in zip(row_names, values, strict=True))]
    path = directory / "table.csv"
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def simulate_dosages(ploidy, shape=(30, 20)):
    return np.random.default_rng(0).integers(0, ploidy + 1, shape)


def run_command(command, **options):
    return main([command, "--threads=1", *(f"--{name}={value}" for name, value in options.items())])


def test_tetraploid_case_is_halved():
    dosages = pl.read_csv(TETRAPLOID_PATH, null_values="NA").drop("marker").to_numpy().T
    np.testing.assert_array_equal(np.asarray(read_genotypes(TETRAPLOID_PATH)), dosages / 2)


@pytest.mark.parametrize(("name", "shape"), [("solcap", (221, 3522)), ("chip", (336, 5271))])
def test_potato_dosages_are_halved(real_data, name, shape):
    path = real_data / f"potato_{name}" / "dosages.csv.gz"
    dosages = np.genfromtxt(path, delimiter=",", skip_header=1, max_rows=5)[:, 1:]
    genotypes = read_genotypes(path)
    assert genotypes.shape == shape
    np.testing.assert_array_equal(np.asarray(genotypes[:5]), dosages / 2)


@pytest.mark.parametrize("ploidy", [4, 6, 8])
@pytest.mark.parametrize("letters", [None, "AG", "AB"])
def test_ploidy_is_detected(tmp_path, ploidy, letters):
    dosages = simulate_dosages(ploidy)
    cells = dosages
    if letters:
        calls = [letters[0] * (ploidy - count) + letters[1] * count for count in range(ploidy + 1)]
        cells = np.array(calls)[dosages]
    genotypes = read_genotypes(write_table(tmp_path, cells))
    np.testing.assert_allclose(np.asarray(genotypes), 2 * dosages / ploidy, atol=1e-4)


def test_fractional_tetraploid_dosages_with_many_distinct_values(tmp_path):
    dosages = np.random.default_rng(0).uniform(0, 4, (30, 20)).round(4)
    genotypes = read_genotypes(write_table(tmp_path, dosages))
    np.testing.assert_allclose(np.asarray(genotypes), dosages / 2, atol=1e-4)


def test_ploidy_applies_to_vcf_records_without_gt(tmp_path):
    path = tmp_path / "g.vcf"
    lines = [
        "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b",
        "1 1 m1 A G . . . DS 3.5 1",
        "1 2 m2 A G . . . GT 0/1 0/0/0/1",
    ]
    path.write_text("\n".join(lines).replace(" ", "\t") + "\n")
    with pytest.raises(InputError, match="`ploidy`"):
        read_genotypes(path).load()
    assert np.asarray(read_genotypes(path, ploidy=4)).T.tolist() == [[1.75, 0.5], [1, 0.5]]


@pytest.mark.parametrize("code", [3, 4, 5])
def test_possible_missing_code_is_not_taken_for_a_dosage(tmp_path, code):
    dosages = np.array([0, 1, 2, code])[simulate_dosages(3)]
    path = write_table(tmp_path, dosages)
    with pytest.raises(InputError, match=r"polyploid dosages or .* missing.* `ploidy`"):
        read_genotypes(path)
    genotypes = read_genotypes(path, ploidy=code)
    np.testing.assert_allclose(np.asarray(genotypes), 2 * dosages / code, atol=1e-4)


@pytest.mark.parametrize("ploidy", [2, 4])
@pytest.mark.parametrize("cell", ["7", "2024", "-1", "#REF!", "inf"])
def test_one_invalid_marker_is_left_out_and_counted(tmp_path, caplog, ploidy, cell):
    dosages = simulate_dosages(ploidy)
    cells = dosages.astype(str)
    cells[20, 3] = cell
    genotypes = read_genotypes(write_table(tmp_path, cells))
    np.testing.assert_array_equal(np.asarray(genotypes), np.delete(dosages, 3, 1) * 2 / ploidy)
    assert "Left out 1 of the 20 markers" in caplog.text


def test_tetraploid_model_scores_samples_without_a_dosage_above_two(tmp_path):
    model = tmp_path / "model"
    assert not run_command(
        "fit", genotypes=TETRAPLOID_PATH, phenotypes=YIELD_PATH, method="lmm", out=model
    )
    dosages = simulate_dosages(2, (3, 24))
    dosages[2] = 4 - simulate_dosages(2, 24)
    predictions = []
    for n_samples in (2, 3):
        names = [f"m{index + 1}" for index in range(24)]
        path = write_table(tmp_path, dosages[:n_samples], column_names=names)
        assert not run_command("predict", model=model, genotypes=path, out=tmp_path / "scores.tsv")
        predictions.append(pl.read_csv(tmp_path / "scores.tsv", separator="\t")["prediction"])
    assert predictions[0][0] != predictions[0][1]
    assert predictions[0].to_list() == pytest.approx(predictions[1][:2].to_list())


def test_tetraploid_estimator_refuses_genotypes_of_assumed_ploidy(tmp_path):
    dosages = simulate_dosages(4)
    dosages[0] %= 3
    training = read_genotypes(write_table(tmp_path, dosages))
    estimator = LMM(n_threads=1).fit(training, dosages @ np.linspace(-1, 1, 20))
    path = write_table(tmp_path, dosages[:1])
    with pytest.raises(InputError, match="`ploidy`"):
        estimator.predict(read_genotypes(path))
    assert estimator.predict(read_genotypes(path, ploidy=4)) == pytest.approx(
        estimator.predict(training)[:1]
    )


@pytest.mark.parametrize(
    ("corner", "row_names", "column_names", "n_samples"),
    [
        ("", ["rs1", "rs2"], ["Ann", "Bo", "Cy"], 3),
        ("ID", ["S1_2044", "S1_3120"], ["Ann", "Bo", "Cy"], 3),
        ("Name", ["m1", "m2"], ["L1", "L2", "L3"], 3),
        ("ID", ["Ann", "Bo"], ["AX-11", "AX-12", "AX-13"], 2),
        ("Line", ["M001", "M002"], ["x", "y", "z"], 2),
        ("<Marker>", ["Ann", "Bo"], ["x", "y", "z"], 2),
        ("CloneID", ["1001", "1002"], ["x", "y", "z"], None),
        ("Marker", ["x", "y"], ["1", "2", "3"], 3),
        ("ID", ["x", "y"], ["Ann", "Bo", "Cy"], None),
        ("", ["M001", "M002"], ["x", "y", "z"], None),
        ("Sample", ["rs1", "rs2"], ["Ann", "Bo", "Cy"], None),
        ("Line", ["m1", "m2"], ["M001", "M002", "M003"], None),
        ("Line", ["rs1", "rs2"], ["RS11", "RS12", "RS13"], None),
        ("SNP", ["Ann", "Bo"], ["rs1", "rs2", "rs3"], None),
    ],
)
def test_orientation_follows_names_or_is_refused(
    tmp_path, corner, row_names, column_names, n_samples
):
    path = write_table(tmp_path, [[0, 1, 2], [2, 2, 0]], corner, row_names, column_names)
    if n_samples:
        assert len(read_genotypes(path)) == n_samples
    else:
        with pytest.raises(InputError, match=r"`orientation` to sample-rows.* to marker-rows"):
            read_genotypes(path)
    assert read_genotypes(path, orientation="marker-rows").samples["IID"].to_list() == column_names
    assert read_genotypes(path, orientation="sample-rows").samples["IID"].to_list() == row_names


def test_orientation_follows_phenotype_and_model_ids(tmp_path):
    sample_ids = [f"x{index}" for index in range(30)]
    marker_ids = [f"y{index}" for index in range(20)]
    dosages = simulate_dosages(2)
    phenotypes = tmp_path / "traits.csv"
    pl.DataFrame({"IID": sample_ids, "trait": dosages @ np.linspace(-1, 1, 20)}).write_csv(
        phenotypes
    )
    path = write_table(tmp_path, dosages.T, "ID", marker_ids, sample_ids)
    assert run_command("qc", genotypes=path, out=tmp_path / "qc") == 2
    assert not run_command("qc", genotypes=path, orientation="marker-rows", out=tmp_path / "qc")
    model = tmp_path / "model"
    assert not run_command("fit", genotypes=path, phenotypes=phenotypes, method="lmm", out=model)
    assert not run_command("predict", model=model, genotypes=path, out=tmp_path / "scores.tsv")
    assert pl.read_csv(tmp_path / "scores.tsv", separator="\t")["IID"].to_list() == sample_ids
