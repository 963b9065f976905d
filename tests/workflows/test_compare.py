import json

import numpy as np
import polars as pl
import pytest
from scipy import stats

import traitcast as tc
from traitcast.cli import main
from traitcast.data.covariates import Covariate, CovariateCoding
from traitcast.data.splits import Split
from traitcast.data.training_data import TrainingData
from traitcast.models.holdout import HoldoutEvaluator, split_covariate_design
from traitcast.models.registry import METHODS


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write 30 families of 10, with heritable, binary, null and age-driven traits."""
    directory = tmp_path_factory.mktemp("compare")
    tc.simulate(
        out=directory, scenario="III-10", pve=0.7, samples=300, variants=400, family_size=10, seed=1
    )
    age, noise = np.random.default_rng(0).normal(size=(2, 300))
    trait = pl.col("trait")
    table = pl.read_csv(directory / "phenotypes.tsv", separator="\t").with_columns(
        sick=(trait > 0.3).cast(int) + 1, noise=noise, aged=trait + pl.Series(2 * age)
    )
    table.write_csv(directory / "traits.csv")
    table.select("IID", herd="FID", age=age).write_csv(directory / "covariates.csv")
    table.select("IID", age=age).write_csv(directory / "age.csv")
    return directory


@pytest.fixture
def run_compare(data_directory, tmp_path):
    def run_with_defaults(**options):
        defaults = {"trait": "trait", "methods": "lmm", "report": False, "threads": 1}
        files = {
            "genotypes": data_directory / "genotypes",
            "phenotypes": data_directory / "traits.csv",
        }
        return tc.compare(**files, out=tmp_path, **defaults | options)

    return run_with_defaults


def test_command_writes_results_paired_differences_and_report(data_directory, tmp_path):
    arguments = (
        f"--genotypes {data_directory}/genotypes --phenotypes {data_directory}/traits.csv --out "
        f"{tmp_path}"
    )
    assert main(f"compare {arguments} --trait trait --methods lmm,dpr --splits 4".split()) == 0

    results = pl.read_csv(tmp_path / "results.tsv", separator="\t")
    assert {"method", "split", "r2", "mse", "seconds"} <= set(results.columns)
    assert results["n_test"].to_list() == [60] * 8
    r2 = results.pivot("method", index="split", values="r2")
    assert r2["dpr"].mean() > 0.25
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["comparisons"]
    gains = r2["lmm"] - r2["dpr"]
    expected = stats.t.interval(0.95, 3, gains.mean(), gains.std() * np.sqrt(1 / 4 + 60 / 240))
    assert summary["methods"]["lmm"]["differences"]["r2"]["interval"] == pytest.approx(expected)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert summary["verdict"].partition(". ")[0] in page
    assert "R2, against DPR" in page


def test_results_do_not_depend_on_threads(run_compare):
    one, two = (
        run_compare(methods="dpr", splits=3, iterations=60, threads=n).results for n in (1, 2)
    )
    assert one.drop("seconds").equals(two.drop("seconds"))


def test_metrics_match_trait_type(run_compare, tmp_path):
    comparison = run_compare(trait="all", folds=5, prevalence=0.38, report=True)
    by_trait = {entry.trait: entry for entry in comparison.standings}
    assert list(by_trait) == ["trait", "sick", "noise", "aged"]
    assert [by_trait[name].beats_chance for name in ("trait", "noise")] == [True, False]
    sick = by_trait["sick"].methods["lmm"].measures
    assert sick["auc"].mean > 0.65
    assert sick["brier"].mean < 0.38 * 0.62
    assert sick["liability_r2"].mean > sick["r2"].mean
    assert "No method clearly predicts noise" in (tmp_path / "report.html").read_text("utf-8")


def test_incremental_r2_excludes_covariates(run_compare, data_directory):
    (comparison,) = run_compare(
        trait="aged", covariates=data_directory / "age.csv", folds=5
    ).standings
    measures = {name: entry.mean for name, entry in comparison.methods["lmm"].measures.items()}
    assert measures["covariates_r2"] == pytest.approx(0.8, abs=0.06)
    assert 0.03 < measures["incremental_r2"] < 0.14  # 0.14 is the total genetic proportion


def test_family_holdout_lowers_accuracy_even_with_family_covariate(run_compare, data_directory):
    random = run_compare(folds=5).results
    by_family = run_compare(folds=5, split_by="FID").results
    by_herd = run_compare(
        folds=5, split_by="herd", covariates=data_directory / "covariates.csv"
    ).results
    assert by_family["n_test"].to_list() == by_herd["n_test"].to_list() == [60] * 5
    assert max(by_family["r2"].mean(), by_herd["r2"].mean()) < random["r2"].mean()


def test_split_by_family_keeps_relatives_without_fid_together(tmp_path):
    tc.simulate(out=tmp_path, samples=200, variants=3000, family_size=10, seed=1)
    table = pl.read_csv(tmp_path / "phenotypes.tsv", separator="\t")
    (tmp_path / "genotypes.fam").write_text("".join(f"0 {iid} 0 0 0 -9\n" for iid in table["IID"]))
    table.drop("FID").write_csv(tmp_path / "traits.csv")
    files = {"genotypes": tmp_path / "genotypes", "phenotypes": tmp_path / "traits.csv"}

    tc.compare(**files, methods="lmm", folds=2, split_by="family", report=False, out=tmp_path / "c")

    predictions = pl.read_csv(tmp_path / "c/predictions.tsv", separator="\t")
    folds_by_family = table.join(predictions, on="IID").group_by("FID").agg(pl.n_unique("split"))
    assert folds_by_family["split"].to_list() == [1] * 20


def test_relatedness_splits_have_expected_sizes(run_compare):
    comparison = run_compare(relatedness=True, splits=2)
    sizes = comparison.results.select("design", "n_train", "n_test").unique(maintain_order=True)
    assert sizes.rows() == [
        ("within related", 120, 30),
        ("within unrelated", 120, 30),
        ("related to unrelated", 150, 150),
        ("unrelated to related", 150, 150),
    ]
    assert comparison.standings[0].me < comparison.standings[2].me


@pytest.mark.parametrize("method", METHODS)
def test_predictions_are_independent_of_test_phenotypes(data_directory, method):
    genotypes = tc.read_genotypes(data_directory / "genotypes")
    split = Split.from_test_mask(np.arange(300) < 60)
    y = np.exp(pl.read_csv(data_directory / "traits.csv")["trait"].to_numpy())
    original, altered = (
        HoldoutEvaluator(
            TrainingData.from_arrays(genotypes, values), split, normalise=True
        ).evaluate_method(method, random_state=0)
        for values in (y, np.r_[-y[:60], y[60:]])
    )
    assert original.predicted.std() > 0
    np.testing.assert_array_equal(original.predicted, altered.predicted)


def test_unseen_covariate_level_gets_training_mean():
    coding = CovariateCoding((Covariate("site", dict.fromkeys("abc", 1 / 3)),))
    design = np.array([[1, 0], [1, 0], [1, 0], [0, 1], [0, 0], [0, 1.0]])  # b b b c, then a c
    training, test = split_covariate_design(design, coding, Split(np.arange(4), np.arange(4, 6)))
    assert training.tolist() == [[1], [1], [1], [0]]
    assert test.tolist() == [[0.75], [0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "lmm,gblub"}, "no method 'gblub'"),
        ({"splits": 5, "folds": 5}, "not both"),
        ({"splits": 0}, "`splits` must be"),
        ({"folds": 100}, "fewer --folds"),
        ({"split_by": "farm"}, "neither a column nor a file"),
        ({"split_by": "FID", "folds": 31}, "30 groups"),
        ({"trait": "sick", "split_by": "sick"}, "constant in the training set"),
        ({"prevalence": 0.1}, "is for binary traits"),
        ({"methods": "dpr", "chains": 0}, "chains"),
    ],
)
def test_invalid_settings_raise_and_write_nothing(run_compare, tmp_path, options, message):
    with pytest.raises(tc.InputError, match=message):
        run_compare(**options)
    assert not list(tmp_path.iterdir())


def test_split_without_test_cases_is_skipped(data_directory, tmp_path):
    table = pl.read_csv(data_directory / "traits.csv").with_columns(region=pl.int_range(300) // 100)
    table = table.with_columns(sick=pl.when(pl.col("region") > 0).then("sick").otherwise(1))
    table.write_csv(tmp_path / "traits.csv")
    comparison = tc.compare(
        genotypes=data_directory / "genotypes",
        phenotypes=tmp_path / "traits.csv",
        trait="sick",
        methods="lmm,dpr-vb",
        split_by="region",
        folds=3,
        out=tmp_path,
    )
    aucs = comparison.results.filter(method="lmm")["auc"]
    assert aucs.is_null().to_list() == [True, False, False]
    assert comparison.standings[0].methods["lmm"].measures["auc"].mean == pytest.approx(aucs.mean())
