"""Records, families and pedigrees, against dense mixed models and simulated truth."""

import json
import zipfile

import numpy as np
import polars as pl
import pytest
from pedigrees import (
    build_kernel,
    build_pedigree_table,
    compute_projection,
    compute_single_step_relationships,
    compute_tabular_relationships,
    drop_genes,
    fit_dense_reml,
    simulate_pedigree,
)

import traitcast
from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.models.genetic_evaluation import GeneticEvaluation


def name_individuals(indices):
    return [f"i{index}" for index in indices]


def write_genotypes(directory, dosages, indices, families=None):
    ids = name_individuals(indices)
    count = dosages.shape[1]
    variants = pl.DataFrame(
        {
            "variant_id": [f"v{index}" for index in range(count)],
            "chromosome": [str(1 + 4 * index // count) for index in range(count)],
            "position": 10**6 * np.arange(1, count + 1),
            "effect_allele": "A",
            "other_allele": "G",
        }
    )
    fids = ids if families is None else [f"cross{family}" for family in families]
    samples = pl.DataFrame({"FID": fids, "IID": ids})
    write_plink1(Genotypes.from_array(dosages, samples, variants), directory / "markers")
    return directory / "markers"


def fit_records(directory, records, **options):
    """Return the summary, and the ranking in the order of the individuals' indices."""
    pl.DataFrame(records).write_csv(directory / "records.csv")
    traitcast.fit(
        phenotypes=directory / "records.csv",
        trait="y",
        out=directory / "model",
        breeding_values=directory / "ranking.tsv",
        **{"method": "lmm", "report": False, "threads": 1} | options,
    )
    ranking = pl.read_csv(directory / "ranking.tsv", separator="\t")
    summary = json.loads((directory / "model" / "summary.json").read_text())
    return summary, ranking.sort(pl.col("IID").str.slice(1).cast(int))


def simulate_trials(rng, values, recorded, record_count):
    """Return unbalanced records, in which better individuals are in worse environments."""
    individuals = np.concatenate([recorded, rng.choice(recorded, record_count - len(recorded))])
    environments = (values[individuals] / 2 + rng.normal(3, 1, record_count)).clip(0, 5).astype(int)
    blocks = rng.integers(6, size=record_count)
    response = 50 + values[individuals] - 2 * environments + rng.normal(0, 1, record_count)
    response += rng.normal(0, 0.7, 36)[6 * environments + blocks]
    response += rng.normal(0, 0.6, len(values))[individuals]
    records = {"IID": name_individuals(individuals), "site": environments, "block": blocks}
    return records | {"y": response}, individuals


def build_trial_kernels(records, individuals):
    return {
        "individual": build_kernel(individuals),
        "site:block": build_kernel(6 * records["site"] + records["block"]),
        "residual": np.eye(len(individuals)),
    }


def simulate_values(rng, dosages):
    values = dosages @ rng.normal(size=dosages.shape[1])
    return (values - values.mean()) / values.std()


def test_variance_components_match_dense_reml_with_weights_and_redundant_fixed_terms(tmp_path):
    rng = np.random.default_rng(0)
    records, individuals = simulate_trials(rng, rng.normal(size=60), np.arange(60), 200)
    extra = {"region": records["site"] // 2, "age": rng.random(200), "w": rng.uniform(1, 3, 200)}
    summary, ranking = fit_records(
        tmp_path, records | extra, fixed="site,region,age", random="site:block", weights="w"
    )
    kernels = build_trial_kernels(records, individuals) | {"residual": np.diag(1 / extra["w"])}
    design = np.column_stack([np.eye(6)[records["site"]], extra["age"]])
    expected = fit_dense_reml(records["y"], design, np.array(list(kernels.values())))
    assert summary["variance_components"] == pytest.approx(
        dict(zip(kernels, expected, strict=True)), rel=5e-3
    )
    assert ranking["n_records"].to_list() == np.bincount(individuals).tolist()
    assert ranking.sort("rank")["breeding_value"].is_sorted(descending=True)


def test_integer_measurements_get_a_curve_and_integer_codes_get_levels(tmp_path, caplog):
    rng = np.random.default_rng(0)
    individuals = np.repeat(np.arange(600), 3)
    herds = rng.integers(70, size=600)[individuals]
    ages = rng.integers(700, 800, size=600)[individuals]
    days, years = rng.integers(5, 305, size=1800), rng.integers(2020, 2026, size=1800)
    response = rng.normal(size=600)[individuals] + rng.normal(size=70)[herds] + ages / 30
    response += 8 * days**0.2 * np.exp(-days / 250) + years / 2 + rng.normal(size=1800)
    terms = {"herd": herds, "age": ages, "days": days, "year": years}
    records = {"IID": name_individuals(individuals), "y": response} | terms
    with caplog.at_level("INFO", "traitcast"):
        summary, _ = fit_records(tmp_path, records, fixed=list(terms))
        fit_records(tmp_path, records, fixed="age", categorical="age")
    assert (
        "herd (fixed, 70 levels), age (fixed, a slope), days (fixed, a spline), "
        "year (fixed, 6 levels)"
    ) in caplog.text
    assert f"age (fixed, {len(set(ages))} levels)" in caplog.text
    expected = {"individual": 1, "residual": 1}
    assert summary["variance_components"] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("method", "min_correlation"), [("lmm", 0.9999), ("dpr", 0.995), ("auto", 0.995)]
)
def test_single_step_matches_dense_reference(tmp_path, method, min_correlation):
    rng = np.random.default_rng(1)
    parents = simulate_pedigree(rng, 70, 4, 8)
    dosages = drop_genes(rng, parents, 200)
    genotyped = np.arange(100, 280, 2)
    records, individuals = simulate_trials(rng, simulate_values(rng, dosages), np.arange(240), 450)
    build_pedigree_table(parents).write_csv(tmp_path / "pedigree.csv", null_value="0")
    summary, ranking = fit_records(
        tmp_path,
        records,
        genotypes=write_genotypes(tmp_path, dosages[genotyped], genotyped),
        pedigree=tmp_path / "pedigree.csv",
        fixed="site",
        random="site:block",
        method=method,
    )
    relationships = compute_single_step_relationships(
        compute_tabular_relationships(parents), dosages[genotyped], genotyped
    )
    kernels = build_trial_kernels(records, individuals)
    kernels["additive"] = relationships[np.ix_(individuals, individuals)]
    variances = summary["variance_components"]
    design = np.eye(6)[records["site"]]
    projection = compute_projection(sum(variances[k] * kernels[k] for k in kernels), design)
    covariance = variances["additive"] * (relationships - relationships[:240].mean(axis=0))
    covariance = covariance[:, individuals]
    expected = covariance @ projection @ records["y"]
    assert np.corrcoef(expected, ranking["breeding_value"])[0, 1] > min_correlation
    assert np.flatnonzero(ranking["is_genotyped"]).tolist() == genotyped.tolist()
    if method == "lmm":
        centering = np.eye(280) - (np.arange(280) < 240) / 240
        prior = variances["additive"] * (centering @ relationships @ centering.T).diagonal()
        reliabilities = (covariance @ projection @ covariance.T).diagonal() / prior
        assert np.abs(reliabilities - ranking["reliability"].to_numpy()).mean() < 0.04
        exact = fit_dense_reml(records["y"], design, np.array(list(kernels.values())))
        for name, variance in zip(kernels, exact, strict=True):
            standard_error = summary["variance_component_standard_errors"][name]
            assert abs(variances[name] - variance) < 0.5 * standard_error


@pytest.fixture(scope="module")
def crosses(tmp_path_factory):
    """100 full-sib families with effects of their own. Variant 0 tags the worst; 60 are new."""
    rng = np.random.default_rng(2)
    families = np.repeat(np.arange(100), 15)
    parents = np.vstack([np.full((200, 2), -1), np.column_stack([families, families + 100])])
    dosages = drop_genes(rng, parents, 240)[200:]
    dosages[:, 0] = 0
    effects = rng.normal(size=100)
    effects[0] = -4
    values = simulate_values(rng, dosages) + effects[families]
    dosages[:, 0] = 2 * (families == 0)
    directory = tmp_path_factory.mktemp("crosses")
    return write_genotypes(directory, dosages, range(1500), families), values, families


def test_family_effect_prevents_false_marker_and_calibrates_reliabilities(tmp_path, crosses):
    genotypes, values, families = crosses
    recorded = np.flatnonzero((families < 40) & (np.arange(1500) % 5 > 0))
    response = values[recorded] + np.random.default_rng(0).normal(size=len(recorded))
    records = {"IID": name_individuals(recorded), "y": response}
    _, ranking = fit_records(tmp_path, records, genotypes=genotypes, method="dpr", report=True)
    weights = pl.read_csv(tmp_path / "model" / "weights.tsv", separator="\t")
    assert weights["pip"][0] < 0.5
    assert abs(weights["effect_weight"][0]) < 0.2  # the tag alone would need -2
    scores = traitcast.predict(
        model=tmp_path / "model", genotypes=genotypes, uncertainty=True, out=tmp_path / "scores.tsv"
    )
    truth = values - values[recorded].mean()
    for table in ranking, scores:
        estimates = table["breeding_value"].to_numpy()
        reliabilities = table["reliability"].to_numpy()
        assert estimates[families == 0].mean() < -3
        for group in families < 40, families >= 40:
            realized = 1 - np.mean((estimates - truth)[group] ** 2) / np.mean(truth[group] ** 2)
            assert reliabilities[group].mean() == pytest.approx(realized, abs=0.1)
        assert reliabilities[families >= 40].mean() < 0.4
    best = ranking.sort("rank")["IID"][0]
    assert f">{best}<" in (tmp_path / "model" / "report.html").read_text()
    with zipfile.ZipFile(tmp_path / "model" / "model.traitcast") as archive:
        assert not any(f'"{best}"'.encode() in archive.read(name) for name in archive.namelist())


def test_large_families_get_a_random_effect_by_default(tmp_path):
    rng = np.random.default_rng(5)
    families = np.repeat(np.arange(10), 50)
    dosages = rng.binomial(2, 0.5, (500, 40)).astype(float)
    dosages[:, 0] = 2 * (families == 0)
    effects = np.append(-4, rng.normal(size=9))
    records = {"IID": name_individuals(range(500)), "y": effects[families] + rng.normal(size=500)}
    pl.DataFrame(records).write_csv(tmp_path / "means.csv")
    genotypes = write_genotypes(tmp_path, dosages, range(500), families)
    estimator = traitcast.fit(
        genotypes=genotypes,
        phenotypes=tmp_path / "means.csv",
        method="dpr",
        out=tmp_path / "model",
        report=False,
    )
    assert abs(estimator.coef_[0]) < 0.2  # the tag alone would need -2
    predictions = estimator.predict(traitcast.read_genotypes(genotypes))
    np.testing.assert_allclose(predictions.reshape(10, 50).mean(axis=1), effects, atol=0.5)


def test_several_traits_in_large_families_share_marker_effects_only(tmp_path):
    rng = np.random.default_rng(6)
    families = np.repeat(np.arange(10), 70)
    dosages = rng.binomial(2, 0.5, (700, 150)).astype(float)
    values = simulate_values(rng, dosages[:, 1:])
    dosages[:, 0] = 2 * (families == 0)
    effects = {"a": np.append(-4, rng.normal(size=9)), "b": rng.normal(size=10)}
    records = {
        "IID": name_individuals(range(700)),
        "a": effects["a"][families] + values + rng.normal(0, 3, 700),
        "b": effects["b"][families] - values + rng.normal(0, 0.5, 700),
    }
    pl.DataFrame(records).write_csv(tmp_path / "means.csv")
    path = write_genotypes(tmp_path, dosages, range(700), families)
    options = {"genotypes": path, "phenotypes": tmp_path / "means.csv", "linear": True}
    options |= {"report": False, "threads": 1}
    joint = traitcast.fit(**options, trait="a,b", out=tmp_path / "joint")["a"]
    single = traitcast.fit(**options, trait="a", out=tmp_path / "single")
    summary = json.loads((tmp_path / "joint" / "summary.json").read_text())
    assert summary["genetic_correlations"]["a"]["b"] < -0.6
    assert joint.heritability_ == pytest.approx(single.heritability_)
    assert abs(joint.coef_[0]) < 0.2  # the tag alone would need -2
    truth = effects["a"][families] + values
    genotypes = traitcast.read_genotypes(path)
    joint_error, single_error = (
        np.var(each.predict(genotypes) - truth) for each in (joint, single)
    )
    assert joint_error < 0.7 * single_error


def test_selection_candidates_do_not_inflate_the_joint_gain(tmp_path):
    rng = np.random.default_rng(7)
    dosages = rng.binomial(2, 0.5, (500, 150)).astype(float)
    response = simulate_values(rng, dosages)[:250] + rng.normal(size=250)
    records = {"IID": name_individuals(range(250)), "a": response}
    records["b"] = response + rng.normal(0, 0.3, 250)  # a's residual too, so it adds nothing
    pl.DataFrame(records).write_csv(tmp_path / "means.csv")
    gains = []
    for count in 250, 500:
        traitcast.fit(
            genotypes=write_genotypes(tmp_path, dosages[:count], range(count)),
            phenotypes=tmp_path / "means.csv",
            trait="a,b",
            linear=True,
            iterations=32,
            breeding_values=tmp_path / "ranking.tsv",
            out=tmp_path / "model",
            report=False,
            threads=1,
        )
        joint = json.loads((tmp_path / "model" / "a" / "summary.json").read_text())["joint"]
        gains.append(joint["stacked_r2"] - joint["single_trait_r2"])
    assert gains[1] == pytest.approx(gains[0], abs=0.005)


def test_random_term_is_skipped_for_a_trait_measured_in_one_block(tmp_path):
    rng = np.random.default_rng(4)
    records, _ = simulate_trials(rng, rng.normal(size=30), np.arange(30), 600)
    records["y"][records["block"] > 0] = np.nan
    summary, _ = fit_records(tmp_path, records, fixed="site", random="site:block")
    expected, _ = fit_records(tmp_path, records, fixed="site")
    assert summary["variance_components"] == expected["variance_components"]


def test_dpr_keeps_its_gain_from_a_major_locus(tmp_path):
    rng = np.random.default_rng(7)
    dosages = rng.binomial(2, 0.5, (150, 400)).astype(float)
    values = 1.5 * dosages[:, 0] + 0.3 * simulate_values(rng, dosages)
    records, _ = simulate_trials(rng, values - values.mean(), np.arange(100), 200)
    options = {"genotypes": write_genotypes(tmp_path, dosages, range(150)), "fixed": "site"}
    accuracies = {}
    for method in "lmm", "dpr":
        _, ranking = fit_records(tmp_path, records, method=method, **options)
        accuracies[method] = np.corrcoef(ranking["breeding_value"][100:], values[100:])[0, 1]
    assert accuracies["dpr"] > 0.8 > 0.7 > accuracies["lmm"]


def test_binary_records_are_analyzed_on_the_observed_scale(tmp_path):
    rng = np.random.default_rng(8)
    records, _ = simulate_trials(rng, 2 * rng.normal(size=60), np.arange(60), 240)
    is_case = records["y"] > np.median(records["y"])
    _, expected = fit_records(
        tmp_path, records | {"y": 1 * is_case}, fixed="site", trait_type="quantitative"
    )
    summary, actual = fit_records(
        tmp_path, records | {"y": np.where(is_case, "Yes", "no")}, fixed="site"
    )
    assert actual.equals(expected)
    assert "differences in the proportion of 'yes'" in summary["warnings"][0]


def test_field_book_joins_ids_in_any_letter_case(tmp_path):
    rng = np.random.default_rng(9)
    parents = simulate_pedigree(rng, 20, 3, 4)
    dosages = drop_genes(rng, parents, 60)
    records, _ = simulate_trials(rng, simulate_values(rng, dosages), np.arange(60), 180)
    pedigree = build_pedigree_table(parents)
    pedigree.write_csv(tmp_path / "pedigree.csv", null_value="0")
    options = {
        "genotypes": write_genotypes(tmp_path, dosages[30:], range(30, 60)),
        "pedigree": tmp_path / "pedigree.csv",
        "fixed": "site",
    }
    _, expected = fit_records(tmp_path, records, random="IID:site", **options)
    pedigree.select(
        pl.row_index("No."),
        Line=pl.when(pl.row_index() > 40).then(pl.col("IID").str.to_uppercase()).otherwise("IID"),
        Female=pl.col("sire").str.to_uppercase(),
        Male="dam",
    ).write_csv(tmp_path / "pedigree.csv", null_value="Unknown")
    lines = [name.upper() if rng.random() < 0.3 else name for name in records.pop("IID")]
    field_book = {"Plot": range(180), "Line": lines, **records}
    _, actual = fit_records(tmp_path, field_book, random="line:site", **options)
    assert actual.equals(expected)
    with pytest.raises(InputError, match="is genotyped or in the pedigree"):
        fit_records(tmp_path, {"IID": range(180), **records}, **options)


def test_families_without_fids_reach_untested_siblings_and_crosses(tmp_path):
    rng = np.random.default_rng(10)
    families = np.repeat(np.arange(8), 30)
    parents = np.vstack([np.full((16, 2), -1), np.column_stack([families, families + 8])])
    genotypes = write_genotypes(tmp_path, drop_genes(rng, parents, 400)[16:], range(240))
    effects = 3 * rng.normal(size=8)
    is_tested = np.arange(240) % 6 > 0
    tested = np.flatnonzero(is_tested)
    records = {
        "IID": name_individuals([*tested, 240, 240]),  # a check, with no family or genotypes
        "Cross": [*(f"c{family}" for family in families[tested]), None, None],
        "y": np.append(effects[families[tested]], [0, 0]) + rng.normal(size=202),
    }
    summary, ranking = fit_records(tmp_path, records, genotypes=genotypes, random="cross")
    assert summary["n_records"] == 202
    options = {"model": tmp_path / "model", "genotypes": genotypes, "out": tmp_path / "scores.tsv"}
    scores = traitcast.predict(**options)["breeding_value"].to_numpy()
    for values in ranking["breeding_value"].to_numpy()[:240], scores:
        errors = values - (effects - effects.mean())[families]
        assert np.median(np.abs(errors[~is_tested])) < 0.4
    (tmp_path / "crosses.csv").write_text("Female,Male\nI1,i31\ni0,i239\n")
    crosses = traitcast.predict(**options, crosses=tmp_path / "crosses.csv")
    expected = scores[[[1, 31], [0, 239]]].mean(axis=1)
    np.testing.assert_allclose(crosses["progeny_mean"], expected, atol=1e-4)
    pl.DataFrame(records | {"IID": name_individuals([*tested, 0, 0])}).write_csv(tmp_path / "a.csv")
    comparison = traitcast.compare(
        genotypes=genotypes,
        phenotypes=tmp_path / "a.csv",
        random="cross",
        split_by="cross",
        methods="lmm",
        folds=2,
        report=False,
        out=tmp_path / "comparison",
    )
    assert comparison.results["n_test"].sum() == 201  # also the line with no label


def test_fit_without_genotypes_keeps_an_earlier_model(tmp_path):
    rng = np.random.default_rng(6)
    dosages = rng.binomial(2, 0.5, (30, 20)).astype(float)
    records, _ = simulate_trials(rng, simulate_values(rng, dosages), np.arange(30), 90)
    fit_records(tmp_path, records, genotypes=write_genotypes(tmp_path, dosages, range(30)))
    with pytest.raises(InputError, match="holds a model"):
        fit_records(tmp_path, records)


def test_compare_adjusts_unbalanced_records(tmp_path):
    rng = np.random.default_rng(3)
    dosages = rng.binomial(2, 0.5, (200, 40)).astype(float)
    records, _ = simulate_trials(rng, simulate_values(rng, dosages), np.arange(200), 600)
    pl.DataFrame(records).write_csv(tmp_path / "records.csv")
    options = {
        "genotypes": write_genotypes(tmp_path, dosages, range(200)),
        "phenotypes": tmp_path / "records.csv",
        "trait": "y",
        "methods": "lmm",
        "folds": 3,
        "report": False,
        "out": tmp_path / "comparison",
    }
    assert traitcast.compare(**options).results["r2"].mean() < 0.1
    assert (
        traitcast.compare(**options, fixed="site", random="site:block").results["r2"].mean() > 0.3
    )
    with pytest.raises(InputError, match="its 'site' varies"):
        traitcast.compare(**options, split_by="site")


@pytest.mark.parametrize("option", ["forward", "split_by"])
def test_compare_hides_ungenotyped_records_of_held_out_groups(tmp_path, monkeypatch, option):
    rng = np.random.default_rng(11)
    parents = simulate_pedigree(rng, 60, 3, 5)
    dosages = drop_genes(rng, parents, 60)
    build_pedigree_table(parents).write_csv(tmp_path / "pedigree.csv", null_value="0")
    years = np.arange(180) // 60
    response = simulate_values(rng, dosages) + rng.normal(size=180)
    records = {"IID": name_individuals(range(180)), "year": years, "y": response}
    pl.DataFrame(records).write_csv(tmp_path / "records.csv")
    held_out_counts = []
    exclude_individuals = GeneticEvaluation.exclude_individuals

    def count_held_out(evaluation, individuals):
        held_out_counts.append(len(individuals))
        return exclude_individuals(evaluation, individuals)

    monkeypatch.setattr(GeneticEvaluation, "exclude_individuals", count_held_out)
    traitcast.compare(
        genotypes=write_genotypes(tmp_path, dosages[::2], range(0, 180, 2)),
        phenotypes=tmp_path / "records.csv",
        pedigree=tmp_path / "pedigree.csv",
        methods="lmm",
        report=False,
        out=tmp_path / "comparison",
        **{"forward": {"forward": "year"}, "split_by": {"split_by": "year", "folds": 3}}[option],
    )
    assert held_out_counts == {"forward": [120, 60], "split_by": [60, 60, 60]}[option]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": "sight"}, "no column 'sight'"),
        ({"random": "plot"}, "'plot' of `random` has 90 levels for 90 records"),
        ({"fixed": "site", "random": "site"}, "exactly as 'site'"),
        ({"fixed": "IID"}, "a level for each individual"),
        ({"random": "family"}, "have several values of 'family'"),
        ({"pcs": 2}, "takes no --pcs"),
        ({"fixed": "y"}, "would predict itself"),
    ],
)
def test_invalid_terms_name_the_cause(tmp_path, options, message):
    rng = np.random.default_rng(4)
    records, _ = simulate_trials(rng, rng.normal(size=30), np.arange(30), 90)
    with pytest.raises(InputError, match=message):
        fit_records(tmp_path, records | {"plot": range(90), "family": records["block"]}, **options)
    assert not (tmp_path / "ranking.tsv").exists()
