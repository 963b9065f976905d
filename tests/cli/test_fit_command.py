import json
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pytest
from sklearn.exceptions import ConvergenceWarning

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1

FIT = "fit --genotypes g --phenotypes traits.tsv --out model --no-report --trait"


def run_command(command):
    return main(command.split())


def read_tsv(path):
    return pl.read_csv(path, separator="\t", null_values="NA")


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    genotypes = tc.simulate_genotypes(200, 300, n_chromosomes=2, random_state=0).load()
    write_plink1(genotypes, tmp_path / "g")
    trait = tc.simulate_trait(genotypes, "III-10", pve=0.8, random_state=0).values
    age = np.random.default_rng(0).normal(size=200)
    pen = np.array(["north", "south"])[np.arange(200) % 2]
    samples = genotypes.samples.select("IID")
    y = trait + 2 * age + 5 * (pen == "south")
    traits = samples.with_columns(y=y, plain=trait, flat=7.5, **{"a/b": -trait})
    traits[:150].reverse().write_csv("traits.tsv", separator="\t")
    samples.with_columns(age=age, pen=pen).write_csv("covariates.tsv", separator="\t")
    samples.with_columns(age=age, months=12 * age).write_csv("collinear.tsv", separator="\t")
    traits.with_columns(IID="x" + pl.col("IID")).write_csv("unmatched.tsv", separator="\t")
    return tmp_path, y


def test_fit_then_predict_unphenotyped_samples_with_covariates(dataset):
    path, y = dataset

    assert run_command(f"{FIT} y --covariates covariates.tsv --linear") == 0
    assert (
        run_command("predict --model model --genotypes g --covariates covariates.tsv --out s.tsv")
        == 0
    )

    summary = json.loads((path / "model/summary.json").read_text())
    assert (summary["method"], summary["n_samples"], summary["converged"]) == ("auto", 150, True)
    assert summary["dropped_samples"] == {"not in the phenotype table": 50}
    assert summary["n_variants"] + sum(summary["dropped_variants"].values()) == 300
    assert summary["covariate_effects"] == pytest.approx({"age": 2, "pen=south": 5}, abs=0.3)
    assert np.std(read_tsv("s.tsv")["prediction"].to_numpy()[150:] - y[150:]) < 0.9
    assert (
        read_tsv("model/weights.tsv")["effect_weight"].to_list() == tc.load("model").coef_.tolist()
    )


def test_model_file_is_independent_of_thread_count(dataset):
    models = []
    for threads in (1, 2):
        run_command(f"{FIT} plain --seed 5 --threads {threads}")
        models.append((dataset[0] / "model/model.traitcast").read_bytes())

    assert models[0] == models[1]


def test_multi_trait_fit_matches_single_trait_fits(dataset):
    run_command(f"{FIT} plain,a/b --linear --no-joint")
    run_command(f"{FIT} a/b --linear")

    np.testing.assert_array_equal(tc.load("model/a_b").coef_, tc.load("model").coef_)
    assert tc.load("model/plain").coef_ @ tc.load("model").coef_ < 0


def test_convergence_warnings_name_each_trait(dataset):
    inputs = {"genotypes": "g", "phenotypes": "traits.tsv", "trait": "plain,a/b"}
    with pytest.warns(ConvergenceWarning) as caught:
        tc.fit(**inputs, method="dpr", iterations=8, out="model", report=False)

    assert [str(warning.message).partition(": ")[0] for warning in caught] == ["plain", "a/b"]


def test_annotations_are_joined_by_id(dataset):
    ids = tc.read_genotypes("g").variants["variant_id"]
    rows = [f"{name};{'Coding' if j % 3 else 'UTR'};0,{j}" for j, name in enumerate(ids[::-2])]
    (dataset[0] / "notes.csv").write_text("\n".join(["SNP;region;score", *rows]))

    assert run_command(f"{FIT} plain --annotations notes.csv --linear") == 0

    slopes = tc.load("model").model_.details["enrichment"]
    assert list(slopes)[2:] == ["region=coding", "region=utr", "score"]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda path: truncate_file(path / "g.bed"), "plain", "truncated"),
        (lambda path: (path / "unmatched.tsv").replace(path / "traits.tsv"), "plain", "ID"),
        (None, "flat", "constant"),
        (None, "y --covariates collinear.tsv", "collinear"),
        (None, "yy", "no column 'yy'"),
        (None, "y --method best", "no method 'best'"),
        (None, "y --chains 0", "chains"),
        (None, "y --threads 0", "threads"),
    ],
)
def test_invalid_input_preserves_previous_model(dataset, capsys, corrupt, options, message):
    path, _ = dataset
    run_command(f"{FIT} plain --method lmm")
    before = {file: file.read_bytes() for file in (path / "model").iterdir()}
    capsys.readouterr()
    if corrupt:
        corrupt(path)

    assert run_command(f"{FIT} {options}") == 2

    assert message in capsys.readouterr().err.split("Error: ")[1]
    assert {file: file.read_bytes() for file in (path / "model").iterdir()} == before


def test_corrupt_model_is_rejected_or_loads_unchanged(dataset):
    run_command(f"{FIT} plain --method lmm")
    path = dataset[0] / "model/model.traitcast"
    weights = tc.load("model").coef_
    original_bytes = path.read_bytes()
    n_rejected = 0
    for offset in np.random.default_rng(0).integers(-1500, len(original_bytes), 200):
        corrupted = bytearray(original_bytes)
        corrupted[offset] ^= 0x55
        path.write_bytes(corrupted)
        try:
            np.testing.assert_array_equal(tc.load(path).coef_, weights)
        except tc.InputError:
            n_rejected += 1

    assert n_rejected > 150
    path.write_bytes(original_bytes[: len(original_bytes) // 2])
    assert run_command("predict --model model --genotypes g --out s.tsv") == 2


def test_model_file_rejects_pickles_and_newer_formats(dataset):
    run_command(f"{FIT} plain --method lmm")
    with zipfile.ZipFile("model/model.traitcast") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def load_with(name, write):
        with zipfile.ZipFile("edited.traitcast", "w") as archive:
            for other in members.keys() - {name}:
                archive.writestr(other, members[other])
            with archive.open(name, "w") as member:
                write(member)
        tc.load("edited.traitcast")

    with pytest.raises(tc.InputError, match="allow_pickle=False"):
        load_with("weights.npy", lambda member: np.save(member, np.array([print], object)))
    newer = members["model.json"].replace(b'"version": ', b'"version": 9')
    with pytest.raises(tc.InputError, match="Upgrade"):
        load_with("model.json", lambda member: member.write(newer))


def test_help_imports_no_heavy_library():
    script = "import sys, traitcast.cli; traitcast.cli.main(['--help']); print(*sys.modules)"

    tokens = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert {"fit", "predict"} <= set(tokens)
    assert not {"numba", "sklearn", "polars", "matplotlib", "numpy"} & set(tokens)


def test_command_hides_scikit_learn_only_from_xgboost():
    script = (
        "import sys, traitcast.cli; traitcast.cli.main(); import traitcast.nonlinear.boosting;"
        "assert 'sklearn' not in sys.modules; import sklearn"
    )

    subprocess.run([sys.executable, "-c", script, "--version"], check=True)


@pytest.mark.parametrize(("trait", "min_r2"), [("CD8", 0.48), ("MCH", 0.33)])
def test_mouse_trait_accuracy(real_data, trait, min_r2):
    values = read_tsv(real_data / "mice_gemma/phenotypes.tsv")[trait].to_numpy()
    genotypes = tc.read_genotypes(real_data / "mice_gemma/genotypes")[~np.isnan(values)]
    values = values[~np.isnan(values)]
    is_test = np.arange(len(values)) % 5 == 4

    model = tc.DPR(random_state=0).fit(genotypes[~is_test], values[~is_test])

    assert np.corrcoef(model.predict(genotypes[is_test]), values[is_test])[0, 1] ** 2 > min_r2


def test_wheat_model_rejects_maize_genotypes(real_data, tmp_path):
    wheat = real_data / "wheat"
    inputs = {"genotypes": wheat / "genotypes", "phenotypes": wheat / "phenotypes.tsv"}
    tc.fit(**inputs, trait="yield_env1", method="lmm", out=tmp_path, report=False)

    with pytest.raises(tc.InputError, match="Too few variants"):
        tc.predict(
            model=tmp_path, genotypes=real_data / "maize_technow/genotypes", out=tmp_path / "s"
        )
