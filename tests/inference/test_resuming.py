"""A repeatedly interrupted fit, with varying thread counts, equals an uninterrupted one."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from simulated_gwas import get_simulated_gwas

import traitcast as tc
from traitcast.backends.cpu import block_statistics
from traitcast.inference import elastic_net, spectrum
from traitcast.inference.mcmc import backend_factory, runs
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.inference.multi_trait.design import (
    MultiTraitDesign,
    RelationshipOperator,
    TraitRecords,
)
from traitcast.models.dpr import DPR
from traitcast.models.fitted_model import FittedModel
from traitcast.models.joint.methods import sample_joint_dpr
from traitcast.runtime import checkpoint_store
from traitcast.runtime.context import use_checkpoints
from traitcast.runtime.serialization import serialize_value

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CASES = {  # each with the number of saves after which it is stopped
    "dpr": (tc.DPR(n_chains=3, n_draws=9), 13),
    "every sweep": (tc.DPR(n_chains=2, n_iterations=24, n_draws=4), 1),
    "binary": (tc.DPR(n_chains=2, n_iterations=110, trait_type="binary"), 17),
    "count": (tc.BayesR(n_chains=1, n_iterations=30, trait_type="count"), 7),
    "adaptive": (tc.DPR(n_components="adaptive", preset="published", n_iterations=12), 9),
    "variational": (tc.VariationalDPR(n_draws=8), 3),
    "lmm": (tc.LMM(n_draws=8), 3),
    "multiblup": (tc.MultiBLUP(n_draws=0), 9),
    "enet": (tc.ElasticNet(), 8),
    "prs-cs": (tc.PRSCS(n_iterations=20, n_draws=4), 7),
    "prs-cs at once": (tc.PRSCS(n_iterations=20, by_chromosome=False), 3),
}


@pytest.fixture(scope="module")
def cohort():
    genotypes = tc.simulate_genotypes(200, 150, n_chromosomes=2, random_state=1).load()
    return genotypes, tc.simulate_trait(genotypes, "III-10", pve=0.7, random_state=1).values


@pytest.fixture(autouse=True)
def force_large_data_paths(monkeypatch):
    monkeypatch.setattr(checkpoint_store, "LOOP_SECONDS", 0)
    monkeypatch.setattr(block_statistics, "_MIN_CHECKPOINT_GENOTYPES", 20_000)
    monkeypatch.setattr(elastic_net, "MAX_GRAM_OPERATIONS", 0)
    monkeypatch.setattr(runs, "_UPDATES_PER_SEGMENT", 0)
    monkeypatch.setattr(backend_factory, "_MIN_VARIANTS_FOR_THREADS", 0)
    monkeypatch.setattr(spectrum, "EXACT_SAMPLES", 0)
    monkeypatch.setattr(spectrum, "EXACT_VARIANTS", 0)


def assert_resume_matches_uninterrupted(fit, saves_per_attempt, directory, monkeypatch):
    expected = fit(1)
    add = checkpoint_store.CheckpointStore.add_entry

    def add_or_interrupt(job, *arguments, **options):
        add(job, *arguments, **options)
        if next(saves) > saves_per_attempt:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint_store.CheckpointStore, "add_entry", add_or_interrupt)
    for attempt in range(200):  # bounded, in case a fit restarts from scratch
        saves = count(1)
        actual = None
        try:
            with use_checkpoints(directory):
                actual = fit(1 + attempt % 2)
            break
        except KeyboardInterrupt:
            pass

    assert attempt > 1
    assert serialize_value(replace(actual, variants=None)) == serialize_value(
        replace(expected, variants=None)
    )


@pytest.mark.parametrize("name", CASES)
def test_individual_level_fit_resumes_from_checkpoint(name, cohort, tmp_path, monkeypatch):
    estimator, saves_per_attempt = CASES[name]
    genotypes, trait = cohort
    trait = {"binary": trait > 0, "count": np.exp(trait).round()}.get(name, trait)

    def fit(n_threads):
        estimator.set_params(random_state=0, n_threads=n_threads)
        return estimator.fit(genotypes, trait).model_

    assert_resume_matches_uninterrupted(fit, saves_per_attempt, tmp_path / "state", monkeypatch)


@pytest.mark.parametrize("estimator", [tc.DPR(n_iterations=30, n_chains=6), tc.LMM(n_draws=0)])
def test_summary_statistic_fit_resumes_from_checkpoint(estimator, tmp_path, monkeypatch):
    def fit(n_threads):
        estimator.set_params(random_state=0, n_threads=n_threads)
        return estimator.fit_summary(get_simulated_gwas().stats, get_simulated_gwas().ld).model_

    assert_resume_matches_uninterrupted(fit, 5, tmp_path / "state", monkeypatch)


def test_joint_sampler_resumes_from_checkpoint(cohort, tmp_path, monkeypatch):
    genotypes, trait = cohort
    responses = trait + np.random.default_rng(0).normal(size=(3, len(trait)))
    all_rows = [np.arange(start, 200, step) for start, step in [(20, 1), (0, 2), (0, 1)]]
    records = [
        TraitRecords(rows, np.ones(len(rows)), np.empty((len(rows), 0))) for rows in all_rows
    ]

    def fit(n_threads):
        dpr = DPR(n_chains=2, n_iterations=24, n_draws=4, n_threads=n_threads, random_state=0)
        with dpr.use_resources() as context:
            relationships = RelationshipOperator.from_genotypes(genotypes.with_context(context))
            design = MultiTraitDesign(relationships, records)
            whitened = design.whiten_records(list(map(np.take, responses, all_rows)))
            model = MultiTraitModel.from_responses(design, whitened, np.random.default_rng(0))
            estimate = sample_joint_dpr(model, dpr)[1]
        return FittedModel("dpr", None, estimate.effects, estimate.deviations, pip=estimate.pip)

    assert_resume_matches_uninterrupted(fit, 7, tmp_path / "state", monkeypatch)
