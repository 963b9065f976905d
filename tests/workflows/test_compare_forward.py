from pathlib import Path

import numpy as np
import polars as pl
import pytest

from traitcast import InputError, compare, simulate_genotypes
from traitcast.metrics.selection import compute_selection_gain


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    counts = np.asarray(simulate_genotypes(150, 40, random_state=0))
    ids = pl.DataFrame({"IID": [f"s{index}" for index in range(150)]})
    ids.hstack(pl.DataFrame(counts.astype(int))).write_csv("markers.csv")
    return ids.with_columns(
        cycle=pl.Series(["C10", "C2", "C1"] * 50),
        family=pl.Series([f"f{index // 30}" for index in range(150)]),
        y=counts @ rng.normal(size=40) + rng.normal(size=150),
    )


def compare_forward(table, **options):
    table.write_csv("traits.csv")
    inputs = {"genotypes": "markers.csv", "phenotypes": "traits.csv", "trait": "y"}
    results = compare(**inputs, methods="lmm", forward="cycle", out="out", **options).results
    return results, pl.read_csv("out/predictions.tsv", separator="\t").join(table, on="IID")


def test_report_describes_forward_splits_and_counts_samples_without_records(table):
    compare_forward(table[10:], fixed="cycle")
    report = Path("out/report.html").read_text()
    assert "Each level of cycle was predicted from earlier levels" in report
    assert "no value for the trait" in report.lower()


def test_forward_splits_never_train_on_later_levels(table):
    results, predictions = compare_forward(table, report=False)
    assert results["n_train"].to_list() == [50, 100]
    assert set(predictions.select("split", "cycle").rows()) == {(1, "C2"), (2, "C10")}
    reversed_future = pl.when(cycle="C10").then(-pl.col("y")).otherwise("y").alias("y")
    _, changed = compare_forward(table.with_columns(reversed_future), report=False)
    np.testing.assert_allclose(changed["prediction"], predictions["prediction"], atol=1e-4)


def test_selection_measures_follow_from_the_predictions(table):
    results, predictions = compare_forward(table)
    tested = predictions.filter(split=2)
    gain = tested.top_k(5, by="genetic_value")["y"].mean() - tested["y"].mean()
    columns = pl.col("y", "genetic_value")
    deviations = tested.select(columns - columns.mean().over("family"))
    assert results["top_tenth_gain"][1] == pytest.approx(gain)
    assert results["within_family_r"][1] == pytest.approx(deviations.corr()[0, 1])


def test_later_records_of_training_individuals_are_left_out(table):
    _, expected = compare_forward(table, report=False)
    later = table.filter(cycle="C1").with_columns(cycle=pl.lit("C10"), y=100.0)
    _, actual = compare_forward(pl.concat([later, table]), report=False)
    assert actual["prediction"].equals(expected["prediction"])


def test_constant_predictions_have_no_selection_gain():
    assert compute_selection_gain(np.arange(20.0), np.zeros(20)) == 0


def test_forward_rejects_one_level_and_other_designs(table):
    with pytest.raises(InputError, match="needs a level of 'cycle'"):
        compare_forward(table.with_columns(cycle=2020))
    with pytest.raises(InputError, match="defines its own splits"):
        compare_forward(table, folds=3)
