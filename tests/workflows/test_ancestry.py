"""Scores and principal components of samples from several ancestries."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from structured_samples import build_genotypes, simulate_population_frequencies

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1

VARIANT_COUNT = 1500


def write_cohort(prefix, frequencies, rng, *, is_swapped=False):
    """Draw one sample for each row of ``frequencies``, and return the counts of allele A."""
    counts = (rng.random((2, *frequencies.shape), np.float32) < frequencies).sum(0, dtype=np.int8)
    variants = build_genotypes(counts[:1]).variants.with_columns(
        variant_id=pl.format("rs{}", pl.int_range(pl.len())),
        effect_allele=pl.lit("G" if is_swapped else "A"),
        other_allele=pl.lit("A" if is_swapped else "G"),
    )
    ids = [f"{prefix.name}{index}" for index in range(len(counts))]
    samples = pl.DataFrame({"FID": ids, "IID": ids})
    stored = 2 - counts if is_swapped else counts
    write_plink1(tc.Genotypes.from_array(stored, samples, variants), prefix)
    return counts


def write_scoring_file(path, weights, **columns):
    ids = [f"rs{index}" for index in range(len(weights))]
    table = {"rsID": ids, "effect_allele": "A", "other_allele": "G", "effect_weight": weights}
    pl.DataFrame(table | columns).write_csv(path, separator="\t")


def read_table(path):
    return pl.read_csv(path, separator="\t", null_values="NA")


@pytest.fixture(scope="module")
def frequencies():
    """Four populations, of which the second has drifted most, so its scores vary least."""
    rng = np.random.default_rng(0)
    frequencies = simulate_population_frequencies(rng, VARIANT_COUNT, 4, 0.1)
    frequencies[1] = rng.beta(frequencies[1], 1 - frequencies[1])
    return frequencies


@pytest.fixture
def run_predict(tmp_path):
    write_scoring_file(tmp_path / "score.tsv", np.random.default_rng(1).normal(0, 1, VARIANT_COUNT))
    options = {"model": tmp_path / "score.tsv", "genotypes": tmp_path / "new"}
    return lambda **extra: tc.predict(**options, out=tmp_path / "scores.tsv", **extra)


def test_each_ancestry_has_a_tenth_in_the_top_decile(frequencies, run_predict, tmp_path):
    rng = np.random.default_rng(2)
    write_cohort(tmp_path / "panel", frequencies[:3].repeat(1200, axis=0), rng)
    admixture = rng.dirichlet([2, 2, 2], 1500)
    proportions = np.vstack([np.eye(3).repeat(1500, axis=0), admixture])
    write_cohort(tmp_path / "new", proportions @ frequencies[:3], rng, is_swapped=True)

    adjusted = run_predict(reference=tmp_path / "panel")
    unadjusted = run_predict(reference=tmp_path / "panel", adjust_ancestry=False)

    z = adjusted["z"].to_numpy().reshape(4, -1)
    assert z.mean(axis=1) == pytest.approx(0, abs=0.1)
    assert z.std(axis=1) == pytest.approx(1, abs=0.07)
    top_fractions = (adjusted["percentile"] > 90).to_numpy().reshape(4, -1).mean(axis=1)
    assert top_fractions == pytest.approx(0.1, abs=0.025)
    assert adjusted.get_column("outside_reference", default=pl.Series([0])).mean() < 0.002
    assert np.ptp(unadjusted["z"].to_numpy().reshape(4, -1).mean(axis=1)) > 0.5
    assert np.corrcoef(unadjusted["z"], unadjusted["prediction"])[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("reference_has_ids", [True, False])
def test_reference_on_the_build_before_lifting_gives_the_same_z(
    reference_has_ids, frequencies, run_predict, tmp_path
):
    rng = np.random.default_rng(5)
    write_cohort(tmp_path / "panel", frequencies[:2].repeat(100, axis=0), rng)
    write_cohort(tmp_path / "new", frequencies[:2].repeat(20, axis=0), rng, is_swapped=True)
    positions = 1000 * np.arange(1, VARIANT_COUNT + 1)
    weights = rng.normal(0, 1, VARIANT_COUNT)
    write_scoring_file(
        tmp_path / "score.tsv",
        weights,
        chr_name=pl.Series(["1"] * VARIANT_COUNT),
        chr_position=positions,
    )

    def rewrite_variants(name, shift, has_ids):
        path = tmp_path / f"{name}.bim"
        alleles = path.read_text().split()[4:6]
        rows = (
            ["1", f"rs{index}" if has_ids else ".", "0", str(position + shift), *alleles]
            for index, position in enumerate(positions)
        )
        path.write_text("".join("\t".join(row) + "\n" for row in rows))

    rewrite_variants("panel", 0, True)
    rewrite_variants("new", 0, True)
    expected = run_predict(reference=tmp_path / "panel")
    rewrite_variants("panel", 0, reference_has_ids)
    rewrite_variants("new", 7, False)
    chain = tmp_path / "lift.chain"
    chain.write_text("chain 1 1 2000000 + 0 1900000 1 2000000 + 7 1900007 1\n1900000\n")

    actual = run_predict(reference=tmp_path / "panel", chain=chain)

    np.testing.assert_allclose(actual["z"], expected["z"], atol=1e-4)


@pytest.mark.parametrize("reference_size", [10, 40, 300])
def test_homogeneous_reference_gives_unadjusted_z(
    reference_size, frequencies, run_predict, tmp_path
):
    rng = np.random.default_rng(3)
    write_cohort(tmp_path / "panel", frequencies[[0] * reference_size], rng)
    write_cohort(tmp_path / "new", frequencies[[0] * 50], rng)

    actual = run_predict(reference=tmp_path / "panel")

    assert actual.equals(run_predict(reference=tmp_path / "panel", adjust_ancestry=False))


@pytest.mark.parametrize("populations", [[0], [0, 1, 2]])
def test_samples_outside_the_reference_are_marked(
    populations, frequencies, run_predict, tmp_path, caplog
):
    rng = np.random.default_rng(4)
    write_cohort(tmp_path / "panel", frequencies[populations].repeat(100, axis=0), rng)
    write_cohort(tmp_path / "new", frequencies[[0] * 97 + [3] * 3], rng)

    actual = run_predict(reference=tmp_path / "panel")

    assert actual["outside_reference"].to_list() == [0] * 97 + [1] * 3
    assert "3 of 100 samples ('new97'" in caplog.text


def test_projection_does_not_shrink_new_samples(tmp_path):
    rng = np.random.default_rng(5)
    frequencies = simulate_population_frequencies(rng, 6000, 2, 0.01).repeat(50, axis=0)
    write_cohort(tmp_path / "old", frequencies, rng)
    write_cohort(tmp_path / "new", frequencies, rng, is_swapped=True)
    (tmp_path / "half.txt").write_text("".join(f"rs{index}\n" for index in range(0, 6000, 2)))
    original = tc.pca(genotypes=tmp_path / "old", pcs=3, out=tmp_path / "pcs.tsv").scores

    def project(name, **options):
        options |= {"project": tmp_path / "pcs.tsv", "out": tmp_path / "projected.tsv"}
        return tc.pca(genotypes=tmp_path / name, **options).scores

    def compute_separation(scores):
        return scores[:50, 0].mean() - scores[50:, 0].mean()

    # Without the correction, the separation is halved.
    expected = compute_separation(original)
    assert compute_separation(project("new")) == pytest.approx(expected, rel=0.1)
    partial = project("new", extract=tmp_path / "half.txt")
    assert compute_separation(partial) == pytest.approx(expected, rel=0.12)
    assert project("new")[:, 1:].std() < 1.5
    assert project("old") == pytest.approx(original)


def test_projection_without_loadings_raises_input_error(frequencies, tmp_path):
    write_cohort(tmp_path / "new", frequencies, np.random.default_rng(0))
    (tmp_path / "pcs.tsv").write_text("IID\tPC1\nnew0\t1\n")
    with pytest.raises(tc.InputError, match=r"needs .*pcs\.loadings"):
        tc.pca(genotypes=tmp_path / "new", project=tmp_path / "pcs.tsv", out=tmp_path / "out.tsv")


def test_prevalence_gives_the_risk_of_a_logistic_model(frequencies, tmp_path):
    rng = np.random.default_rng(6)
    population = frequencies[0, :200]
    weights = rng.normal(0, 0.07, 200)
    counts = write_cohort(tmp_path / "new", np.tile(population, (3000, 1)), rng)
    write_cohort(tmp_path / "one", population[None], rng)
    write_scoring_file(tmp_path / "score.tsv", weights, allelefrequency_effect=population)
    write_scoring_file(tmp_path / "bare.tsv", weights)
    write_scoring_file(tmp_path / "scaled.tsv", 100 * weights)
    expected = expit(logit(0.05) + (counts - 2 * population) @ weights)

    def predict_risk(model, genotypes="new", **options):
        options |= {"prevalence": expected.mean(), "out": tmp_path / "risk.tsv"}
        scores = tc.predict(model=tmp_path / model, genotypes=tmp_path / genotypes, **options)
        return scores["prediction"].to_numpy()

    assert predict_risk("score.tsv") == pytest.approx(expected, rel=0.04)
    assert predict_risk("bare.tsv") == pytest.approx(expected, rel=0.04)
    single_risk = predict_risk("bare.tsv", "one", reference=tmp_path / "new")
    assert predict_risk("score.tsv", "one") == pytest.approx(single_risk, rel=0.05)
    with pytest.raises(tc.InputError, match="Add --reference"):
        predict_risk("bare.tsv", "one")
    with pytest.raises(tc.InputError, match="not log odds ratios"):
        predict_risk("scaled.tsv")


def test_prevalence_without_reference_holds_in_each_ancestry(frequencies, run_predict, tmp_path):
    rng = np.random.default_rng(9)
    write_cohort(tmp_path / "new", frequencies[:3].repeat(200, axis=0), rng)
    drift = frequencies[0] - frequencies[2]
    write_scoring_file(tmp_path / "score.tsv", rng.normal(0.02 * drift, 0.02))

    risks = run_predict(prevalence=0.1)["prediction"].to_numpy()

    assert risks.reshape(3, -1).mean(axis=1) == pytest.approx(0.1, abs=0.01)


def test_prevalence_calibrates_a_model_of_a_gwas(frequencies, tmp_path):
    rng = np.random.default_rng(7)
    population = frequencies[0, :40]
    counts = write_cohort(tmp_path / "new", np.tile(population, (6000, 1)), rng)
    expected = expit(-1.5 + (counts - 2 * population) @ rng.normal(0, 0.15, 40))
    ids = [f"new{index}" for index in range(6000)]
    pl.DataFrame({"IID": ids, "ill": rng.binomial(1, expected)}).write_csv(tmp_path / "traits.csv")
    cohort = {"genotypes": tmp_path / "new", "report": False}
    tc.gwas(**cohort, phenotypes=tmp_path / "traits.csv", trait="ill", out=tmp_path / "gwas.tsv")
    tc.fit(**cohort, sumstats=tmp_path / "gwas.tsv", method="lmm", out=tmp_path / "model")
    command = f"predict --model {tmp_path}/model --genotypes {tmp_path}/new --out {tmp_path}/r.tsv"

    assert main([*command.split(), f"--prevalence={expected.mean()}"]) == 0

    risks = read_table(tmp_path / "r.tsv")["prediction"].to_numpy()
    assert risks.mean() == pytest.approx(expected.mean(), rel=0.02)
    assert np.polyfit(risks, expected, 1)[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("prefix", ["PC", "axis"])
def test_components_of_another_pca_are_replaced_by_projections(
    prefix, frequencies, tmp_path, caplog
):
    rng = np.random.default_rng(8)
    populations = {"old": np.repeat([0, 1, 2], 150), "new": np.repeat([0, 2], [80, 20])}
    population_means = np.array([3.0, 0, -1])

    def write_covariates(name, **options):
        scores = tc.pca(
            genotypes=tmp_path / name, pcs=3, out=tmp_path / f"{name}.tsv", **options
        ).scores
        table = pl.DataFrame(scores, [f"{prefix}{index}" for index in (1, 2, 3)])
        ids = read_table(tmp_path / f"{name}.tsv")["IID"]
        table = table.with_columns(ids, age=np.cos(np.arange(len(ids))))
        table.write_csv(tmp_path / "covariates.csv")
        return table

    def predict_trait():
        scores = tc.predict(
            model=tmp_path / "model",
            genotypes=tmp_path / "new",
            covariates=tmp_path / "covariates.csv",
            out=tmp_path / "scores.tsv",
        )
        return scores["prediction"].to_numpy()

    write_cohort(tmp_path / "old", frequencies[populations["old"]], rng)
    write_cohort(tmp_path / "new", frequencies[populations["new"]], rng, is_swapped=True)
    training = write_covariates("old")
    y = population_means[populations["old"]] + training["age"].to_numpy() + rng.normal(0, 0.5, 450)
    training.select("IID", y=y).write_csv(tmp_path / "traits.csv")
    tc.fit(
        genotypes=tmp_path / "old",
        phenotypes=tmp_path / "traits.csv",
        trait="y",
        covariates=tmp_path / "covariates.csv",
        method="lmm",
        out=tmp_path / "model",
        report=False,
    )

    age = write_covariates("new", project=tmp_path / "old.tsv")["age"].to_numpy()
    expected = population_means[populations["new"]] + age
    assert np.abs(predict_trait() - expected).mean() < 0.2
    assert "another PCA" not in caplog.text
    write_covariates("new")
    assert np.abs(predict_trait() - expected).mean() < 0.2
    assert "another PCA" in caplog.text
