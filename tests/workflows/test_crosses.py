import bed_reader
import numpy as np
import pytest

from traitcast import InputError, predict, read_genotypes
from traitcast.data.fit_summary import FitSummary
from traitcast.models.fitted_model import FittedModel
from traitcast.nonlinear.pairs import PairwiseInteractionTerm
from traitcast.workflows.outputs import FitResult, write_fit_outputs

N_VARIANTS = 200  # on two chromosomes of one Morgan
RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0.3, 1, N_VARIANTS)
INBREDS = 2.0 * RNG.integers(2, size=(6, N_VARIANTS))
MEANS = np.ones(N_VARIANTS)


def write_bed(prefix, counts, is_swapped=False):
    properties = {
        "iid": [f"s{index}" for index in range(len(counts))],
        "sid": [f"rs{index}" for index in range(N_VARIANTS)],
        "chromosome": np.repeat(["1", "2"], 100),
        "bp_position": np.tile(1000 * np.arange(1, 101), 2),
        "allele_1": np.where(np.broadcast_to(is_swapped, N_VARIANTS), "G", "A"),
        "allele_2": np.where(np.broadcast_to(is_swapped, N_VARIANTS), "A", "G"),
    }
    bed_reader.to_bed(f"{prefix}.bed", np.where(is_swapped, 2.0 - counts, counts), properties)
    return prefix


def simulate_gametes(first, second, count):
    rates = np.full(N_VARIANTS, (1 - np.exp(-2 / 99)) / 2)
    rates[::100] = 0.5
    is_crossover = np.random.default_rng(count).random((count, N_VARIANTS)) < rates
    return np.where(is_crossover.cumsum(axis=1) % 2, first, second)


@pytest.fixture(autouse=True)
def saved_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variants = read_genotypes(write_bed("inbreds", INBREDS)).variants
    dominance = PairwiseInteractionTerm(
        columns=np.arange(20),
        bounds=np.array([-100.0, 100]),
        loci=np.arange(20),
        effects=np.ones(20),
        means=MEANS[:20],
        linear=np.zeros(20),
        quadratic=-np.eye(20),
    )
    for name, weights, terms in [("a", WEIGHTS, (dominance,)), ("b", 2 * WEIGHTS, ())]:
        summary = FitSummary(trait_name=name)
        model = FittedModel("auto", variants, weights, MEANS, 10, terms=terms, summary=summary)
        write_fit_outputs(tmp_path / "fit" / name, FitResult(model), report=False)
    (tmp_path / "crosses.csv").write_text("female,male\ns0,s1\ns2,s2\n")


def predict_crosses(genotypes="inbreds", model="fit/a", **options):
    return predict(
        model=model, genotypes=genotypes, crosses="crosses.csv", out="out.tsv", **options
    )


def test_inbred_cross_matches_its_hybrid_and_simulated_doubled_haploids():
    crosses = predict_crosses(write_bed("swapped", INBREDS, np.arange(N_VARIANTS) % 3 == 0))
    hybrids = write_bed("hybrids", (INBREDS[[0, 2]] + INBREDS[[1, 2]]) / 2)
    expected = predict(model="fit/a", genotypes=hybrids, out="hybrids.tsv")
    np.testing.assert_allclose(crosses["prediction"], expected["prediction"], atol=1e-3)
    np.testing.assert_allclose(crosses["progeny_mean"], expected["breeding_value"], atol=1e-3)
    progeny = simulate_gametes(INBREDS[0], INBREDS[1], 4000) @ WEIGHTS
    np.testing.assert_allclose(crosses["progeny_sd"], [progeny.std(), 0], rtol=0.04)
    assert crosses["progeny_type"].to_list() == ["doubled_haploid"] * 2
    identity = np.mean(INBREDS[0] == INBREDS[1])
    np.testing.assert_allclose(crosses["coancestry"], [2 * identity - 1, 1], atol=1e-5)


def test_outbred_cross_takes_phase_from_linkage_disequilibrium():
    haplotypes = INBREDS[:2] / 2
    hybrid = haplotypes.sum(axis=0)
    population = simulate_gametes(*haplotypes, 100) + simulate_gametes(*haplotypes, 101)[1:]
    cross = predict_crosses(write_bed("outbred", np.vstack([hybrid, hybrid, population])))
    progeny = simulate_gametes(*haplotypes, 4000) + simulate_gametes(*haplotypes, 4001)[1:]
    assert cross["progeny_type"][0] == "full_sib"
    assert cross["progeny_sd"][0] == pytest.approx((progeny @ WEIGHTS).std(), rel=0.2)
    genetic_values = (progeny - 1) @ WEIGHTS - np.square(progeny[:, :20] - 1).sum(axis=1)
    assert cross["hybrid_value"][0] == pytest.approx(genetic_values.mean(), abs=0.8)


def test_index_combines_effects_before_the_sd():
    crosses = predict_crosses(model="fit", index="a=1,b=-1")
    np.testing.assert_allclose(crosses["index_mean"], -crosses["a_progeny_mean"])
    np.testing.assert_allclose(crosses["index_sd"], crosses["a_progeny_sd"])


def test_index_of_samples_sums_breeding_values():
    scores = predict(model="fit", genotypes="inbreds", index="A=1,b=-0.25", out="out.tsv")
    np.testing.assert_allclose(scores["index"], (INBREDS - 1) @ WEIGHTS / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("index", "message"),
    [("a", "TRAIT=WEIGHT"), ("c=1", "no fitted model"), ("a=1,a=2", "one"), ("a=nan", "finite")],
)
def test_invalid_index_names_the_cause(index, message):
    with pytest.raises(InputError, match=message):
        predict(model="fit", genotypes="inbreds", index=index, out="out.tsv")


@pytest.mark.parametrize(
    "text", ["Line\ns0\nS1\ns2\n", "Plan\nCross,Female,Male\nx,s0,s1\ny,s0,s2\n\nz,s1,s2\n"]
)
def test_crosses_may_be_a_list_of_parents_or_have_other_columns(tmp_path, text):
    (tmp_path / "crosses.csv").write_text(text)
    actual = predict_crosses().select("parent1", "parent2").rows()
    assert actual == [("s0", "s1"), ("s0", "s2"), ("s1", "s2")]


def test_invalid_crosses_name_the_cause(tmp_path):
    with pytest.raises(InputError, match="uncertainty applies to samples"):
        predict_crosses(uncertainty=True)
    (tmp_path / "crosses.csv").write_text("s0,s9\ns1,s2\n")
    with pytest.raises(InputError, match=r"not among the genotyped samples.*s9"):
        predict_crosses()
