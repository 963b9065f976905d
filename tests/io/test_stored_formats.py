"""Files written by released versions must open unchanged. Never remake those in stored/."""

import json
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import traitcast as tc

STORED_DIRECTORY = Path(__file__).parent / "stored"
FORMAT_3_DIRECTORY = STORED_DIRECTORY / "release-0.3"
FORMAT_3_MODELS = ("ancestry", "components", "records")


def read_stored_table(path):
    return pl.read_csv(path, separator="\t", schema_overrides={"FID": pl.String, "IID": pl.String})


def test_format_1_model_reproduces_stored_predictions(tmp_path):
    actual = tc.predict(
        model=STORED_DIRECTORY / "model-1.traitcast",
        genotypes=STORED_DIRECTORY / "genotypes",
        covariates=STORED_DIRECTORY / "covariates.tsv",
        uncertainty=True,
        out=tmp_path / "scores.tsv",
    )

    expected = read_stored_table(STORED_DIRECTORY / "model-1.tsv")
    assert_frame_equal(actual.select(expected.columns), expected, abs_tol=1e-4)
    assert tc.load(STORED_DIRECTORY / "model-1.traitcast").prevalence == 0.2


@pytest.mark.parametrize(("first_variant", "column"), [(0, "all_variants"), (3, "without_three")])
def test_format_2_model_reproduces_stored_predictions(first_variant, column):
    model = tc.load(STORED_DIRECTORY / "model-2.traitcast")
    genotypes = tc.read_genotypes(STORED_DIRECTORY / "genotypes")

    actual = model.predict(genotypes[:, first_variant:])

    expected = pl.read_csv(STORED_DIRECTORY / "model-2.tsv", separator="\t")[column]
    assert actual == pytest.approx(expected.to_numpy(), abs=1e-4)
    assert [term.kind for term in model.model_.terms] == ["pairs", "trees", "network"]


@pytest.mark.parametrize("name", FORMAT_3_MODELS)
def test_format_3_model_reproduces_stored_predictions(name, tmp_path):
    actual = tc.predict(
        model=FORMAT_3_DIRECTORY / f"model-3-{name}.traitcast",
        genotypes=FORMAT_3_DIRECTORY / "genotypes",
        uncertainty=True,
        out=tmp_path / "scores.tsv",
    )

    expected = read_stored_table(FORMAT_3_DIRECTORY / f"model-3-{name}.tsv")
    assert_frame_equal(actual.select(expected.columns), expected, abs_tol=1e-3)


def test_format_1_loadings_reproduce_stored_projections(tmp_path):
    tc.pca(
        genotypes=FORMAT_3_DIRECTORY / "genotypes",
        project=FORMAT_3_DIRECTORY / "pca-1.loadings",
        out=tmp_path / "pcs.tsv",
    )

    expected = read_stored_table(FORMAT_3_DIRECTORY / "pca-1.tsv")
    assert_frame_equal(read_stored_table(tmp_path / "pcs.tsv"), expected, abs_tol=1e-4)


@pytest.mark.parametrize(
    "name", ["model-1", "model-2", *(f"release-0.3/model-3-{name}" for name in FORMAT_3_MODELS)]
)
def test_saving_a_loaded_model_preserves_every_stored_key(name, tmp_path):
    original_path = STORED_DIRECTORY / f"{name}.traitcast"
    tc.save(tc.load(original_path), tmp_path / "copy.traitcast")

    with (
        zipfile.ZipFile(original_path) as original,
        zipfile.ZipFile(tmp_path / "copy.traitcast") as copy,
    ):
        expected = json.loads(original.read("model.json"))
        actual = json.loads(copy.read("model.json"))
        has_additive_weights = "additive_weights.npy" in original.namelist()
        default_entries = {} if has_additive_weights else {"additive_weights": None}
        assert actual["model"] == default_entries | expected["model"]
        assert actual["terms"] == expected.get("terms", [])
        assert sorted(copy.namelist()) == sorted(original.namelist())
        for member in original.namelist():
            if member.endswith(".npy"):
                assert copy.read(member) == original.read(member)


def test_format_1_ld_reference_matches_genotype_correlations():
    reference = tc.read_ld(STORED_DIRECTORY / "reference-1.ld")
    expected = np.corrcoef(np.transpose(tc.read_genotypes(STORED_DIRECTORY / "genotypes")))

    blocks = list(reference.map_blocks(lambda _, matrix: matrix.copy(), "Reading"))

    assert sum(map(len, blocks)) == len(expected)
    for block, matrix in enumerate(blocks):
        rows = reference.rows(block)
        assert matrix == pytest.approx(expected[rows, rows], abs=1e-4)
