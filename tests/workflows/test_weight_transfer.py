from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from simulated_gwas import get_simulated_gwas, make_ld_reference, simulate_correlation_matrix

import traitcast as tc
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.ld.reference_file import write_ld_file
from traitcast.io.sumstats.sumstats_file import write_sumstats
from traitcast.ld_statistics.proxy_regression import regress_on_proxies

IS_PRESENT = np.random.default_rng(1).random(900) > 0.4


def swap_alleles(genotypes, prefix):
    """Write ``genotypes`` in reverse order, counting the other allele."""
    write_plink1(genotypes[:, ::-1], prefix)
    bim_rows = [line.split() for line in prefix.with_suffix(".bim").read_text().splitlines()]
    prefix.with_suffix(".bim").write_text(
        "".join("\t".join([*row[:4], row[5], row[4]]) + "\n" for row in bim_rows)
    )
    bed = np.fromfile(prefix.with_suffix(".bed"), np.uint8)
    is_homozygous = ~(bed[3:] ^ (bed[3:] >> 1)) & 0x55
    bed[3:] ^= is_homozygous * 3
    bed.tofile(prefix.with_suffix(".bed"))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transfer")
    data = get_simulated_gwas()
    write_plink1(data.test, directory / "complete")
    write_plink1(data.test[:, IS_PRESENT], directory / "partial")
    write_plink1(data.panel, directory / "panel")
    write_ld_file(data.ld, directory / "panel.ld")
    write_sumstats(data.stats, directory / "gwas.tsv")
    tc.fit(
        sumstats=directory / "gwas.tsv",
        ld=directory / "panel.ld",
        method="lmm",
        out=directory / "model",
        report=False,
    )
    return directory


@pytest.fixture
def predict(directory, tmp_path):
    def run_predict(genotypes, model="model", **options):
        paths = {name: directory / value for name, value in options.items() if type(value) is str}
        return tc.predict(
            model=directory / model,
            genotypes=directory / genotypes,
            out=tmp_path / "scores.tsv",
            **options | paths,
        )

    return run_predict


def compute_mse(actual, expected, column="prediction"):
    return ((actual[column] - expected[column]) ** 2).mean()


def test_proxy_regression_matches_dense_solution():
    rng = np.random.default_rng(0)
    matrices = [simulate_correlation_matrix(12, rng) for _ in range(2)]
    sds = rng.uniform(0.3, 0.7, 24)
    ld = replace(make_ld_reference(*matrices), sds=sds)
    absent = np.array([14, 19])
    present = np.setdiff1d(np.arange(12, 24), absent)
    weights = np.array([[1.0, -2.0], [0.0, 3.0]])

    actual = regress_on_proxies(ld, absent, weights, ~np.isin(np.arange(24), absent))

    covariance = np.kron(np.diag([0, 1]), matrices[1]) * np.outer(sds, sds)
    expected = np.linalg.solve(
        covariance[np.ix_(present, present)] + 0.002 * np.eye(10),
        covariance[np.ix_(present, absent)] @ weights.T,
    ).T
    errors = np.zeros((2, 24))
    errors[:, absent] = weights
    errors[:, present] = -expected
    np.testing.assert_array_equal(actual.proxy_indices, present)
    np.testing.assert_allclose(actual.weights, expected, atol=5e-3)
    np.testing.assert_allclose(
        actual.residual_variances, np.vecdot(errors @ covariance, errors), rtol=5e-3
    )


@pytest.mark.parametrize("model", ["model", "model/weights.tsv"])
@pytest.mark.parametrize("ld", ["panel.ld", "panel"])
def test_transfer_approaches_complete_scores(predict, model, ld):
    expected = predict("complete", model)

    actual = predict("partial", model, ld=ld)

    assert compute_mse(actual, expected) < 0.3 * compute_mse(predict("partial", model), expected)
    assert actual["prediction"].mean() == pytest.approx(expected["prediction"].mean(), abs=0.1)


def test_sparse_score_uses_proxies_outside_it(predict, directory, tmp_path):
    weights = pl.read_csv(directory / "model/weights.tsv", separator="\t")
    weights.gather_every(20).write_csv(score_path := tmp_path / "sparse.tsv", separator="\t")
    expected = predict("complete", score_path)

    actual = predict("partial", score_path, ld="panel.ld", min_overlap=0.1)

    dropped = predict("partial", score_path, min_overlap=0.1)
    assert np.var((actual["prediction"] - expected["prediction"]).to_numpy()) < 0.6 * np.var(
        (dropped["prediction"] - expected["prediction"]).to_numpy()
    )


def test_transfer_is_invariant_to_alleles_order_and_batch(predict, tmp_path):
    swap_alleles(get_simulated_gwas().test[:, IS_PRESENT], tmp_path / "swapped")
    write_plink1(get_simulated_gwas().test[:1, IS_PRESENT], tmp_path / "single")
    expected = predict("partial", ld="panel.ld")["breeding_value"]

    for name in "swapped", "single":
        actual = predict(tmp_path / name, ld="panel.ld")["breeding_value"]
        np.testing.assert_allclose(actual, expected[: len(actual)], atol=1e-4)


def test_complete_genotypes_are_unaffected(predict):
    assert predict("complete", ld="panel.ld").equals(predict("complete"))


def write_mismatched_ld(path, flipped_fraction):
    ld = get_simulated_gwas().ld
    is_flipped = np.random.default_rng(2).random(len(ld)) < flipped_fraction
    signs = np.where(is_flipped, -1, 1).astype(np.float32)

    def read_with_random_signs(block):
        return ld.read(block) * np.outer(signs[ld.rows(block)], signs[ld.rows(block)])

    write_ld_file(replace(ld, read=read_with_random_signs), path)
    return path


def test_unrelated_ld_is_refused(predict, tmp_path):
    with pytest.raises(tc.InputError, match="does not predict masked variants"):
        predict("partial", ld=write_mismatched_ld(tmp_path / "other.ld", 0.5))

    assert not (tmp_path / "scores.tsv").exists()


def test_scores_with_mismatched_ld_do_not_depend_on_batch(predict, tmp_path, caplog):
    ld = write_mismatched_ld(tmp_path / "other.ld", 0.1)
    write_plink1(get_simulated_gwas().test[:1, IS_PRESENT], tmp_path / "single")

    expected = predict("partial", ld=ld)["prediction"][0]

    assert "predicts masked variants of these genotypes poorly" in caplog.text
    assert predict(tmp_path / "single", ld=ld)["prediction"][0] == pytest.approx(expected, abs=1e-5)


def test_reference_samples_get_the_same_transfer(predict):
    actual = predict("partial", ld="panel.ld", reference="complete", adjust_ancestry=False)

    assert actual["z"].mean() == pytest.approx(0, abs=1e-4)
    assert actual["z"].std() == pytest.approx(1, abs=0.01)


def test_reliability_is_between_dropped_and_complete(predict):
    dropped, transferred, complete = (
        predict(name, uncertainty=True, ld=ld)
        for name, ld in [("partial", None), ("partial", "panel.ld"), ("complete", None)]
    )

    assert dropped["reliability"].mean() < transferred["reliability"].mean()
    assert transferred["reliability"].mean() < complete["reliability"].mean()
    errors = transferred["genetic_value"] - get_simulated_gwas().true_genetic_values
    assert transferred["sd"].mean() == pytest.approx(errors.std(), rel=0.2)
