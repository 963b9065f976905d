"""`auto` with a GWAS that includes the training samples."""

from functools import cache

import numpy as np
import pytest

import traitcast as tc
from traitcast.association.gwas import run_gwas
from traitcast.models import gwas_diagnostics

TRAIN = slice(800)
OTHER = slice(3000, 4500)
TEST = slice(4500, None)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@cache
def simulate_cohort():
    genotypes = tc.simulate_genotypes(6000, 900, n_chromosomes=3, random_state=2).load()
    rng = np.random.default_rng(0)
    values = genotypes.centred() @ rng.normal(size=900)
    return genotypes, 0.5 * values / values.std() + rng.normal(size=6000)


def fit_auto(*gwas_rows, gwas_sign=1):
    """Return the model and its R2 in the test samples."""
    genotypes, trait = simulate_cohort()
    sources = {}
    all_stats = [run_gwas(genotypes[rows], gwas_sign * trait[rows]) for rows in gwas_rows]
    if len(all_stats) == 1:
        sources = {"sumstats": all_stats[0], "ld": tc.measure_ld(genotypes[OTHER])}
    elif all_stats:
        ld = tc.measure_ld(genotypes[OTHER])
        sources["sumstats"] = [
            tc.GWASStudy(f"g{index}", None, stats, ld) for index, stats in enumerate(all_stats)
        ]
    auto = tc.Auto(linear=True, n_chains=1, n_iterations=60, random_state=0)
    model = auto.fit(genotypes[TRAIN], trait[TRAIN], **sources)
    return model, np.corrcoef(model.predict(genotypes[TEST]), trait[TEST])[0, 1] ** 2


@pytest.mark.parametrize("gwas_rows", [[TRAIN], [TRAIN, slice(1400)]])
def test_own_gwas_is_left_out(gwas_rows):
    expected, _ = fit_auto()

    actual, _ = fit_auto(*gwas_rows)

    np.testing.assert_array_equal(actual.coef_, expected.coef_)
    assert actual.cross_validation_["r2"] == expected.cross_validation_["r2"]
    assert "the GWAS is left out" in actual.model_.summary.warnings[0]


@pytest.mark.parametrize("gwas_sign", [1, -1])
def test_other_gwas_are_refitted_without_the_overlapping_one(gwas_sign):
    model, test_r2 = fit_auto(TRAIN, OTHER, gwas_sign=gwas_sign)

    assert model.members_.keys() <= {"dpr", "joint_g1", "gwas_g1"}
    assert model.cross_validation_["r2"] == pytest.approx(test_r2, abs=0.05)
    assert model.model_.summary.warnings[0].startswith("GWAS g0")


def test_much_larger_gwas_is_used_without_cross_validation():
    model, test_r2 = fit_auto(slice(3000))

    assert model.members_ == {"gwas": 1}
    assert model.cross_validation_ is None
    assert test_r2 > fit_auto()[1]


def test_whitened_z_scores_detect_overlap_with_a_large_gwas(monkeypatch):
    monkeypatch.setattr(gwas_diagnostics, "_test_weak_z_residuals", lambda *_: False)

    assert fit_auto(slice(4500))[0].cross_validation_ is None
    assert fit_auto(slice(800, 4500))[0].cross_validation_ is not None


def test_major_loci_that_the_score_misses_are_not_taken_for_overlap():
    genotypes, _ = simulate_cohort()
    rng = np.random.default_rng(2)
    values = genotypes.centred() @ (rng.normal(size=900) * (rng.random(900) < 0.01))
    trait = 3 * values / values.std() + rng.normal(size=6000)
    sumstats = run_gwas(genotypes[2000:], trait[2000:])
    inaccurate_ld = tc.measure_ld(genotypes[1900:2000])
    auto = tc.Auto(linear=True, n_chains=1, n_iterations=60, random_state=0)

    model = auto.fit(genotypes[:1900], trait[:1900], sumstats=sumstats, ld=inaccurate_ld)

    assert model.cross_validation_ is not None
    assert "dpr" in model.members_


def test_independent_gwas_of_a_highly_heritable_trait_is_not_taken_for_overlap():
    genotypes = tc.simulate_genotypes(16000, 3000, n_chromosomes=4, random_state=77).load()
    trait = tc.simulate_trait(genotypes, "III-10", pve=0.8, random_state=4102).values
    sumstats = run_gwas(genotypes[5000:], trait[5000:])
    ld = tc.measure_ld(genotypes[4400:4900])
    auto = tc.Auto(linear=True, n_chains=1, n_iterations=60, random_state=0)

    model = auto.fit(genotypes[:4000], trait[:4000], sumstats=sumstats, ld=ld)

    assert model.cross_validation_ is not None
