from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag

import traitcast as tc
from traitcast.nonlinear.layers import ARCHITECTURES, NumpyBackend, apply_locally_connected
from traitcast.nonlinear.network import NetworkTerm
from traitcast.nonlinear.network_config import PUBLISHED_NETWORK_CONFIG, NetworkTrainingConfig
from traitcast.nonlinear.screening import VariantScreening


@pytest.fixture(scope="module")
def training_module():
    pytest.importorskip("torch")
    from traitcast.nonlinear import training

    return training


def simulate_cohort(n, m):
    rng = np.random.default_rng(0)
    counts = rng.binomial(2, 0.4, (n, m)).astype(float)
    counts[rng.random(counts.shape) < 0.05] = np.nan
    return tc.Genotypes.from_array(counts), rng.normal(size=n)


def make_uniform_screening(genotypes):
    screening = VariantScreening.from_genotypes(
        genotypes, np.arange(len(genotypes)) * 1.0, np.ones(len(genotypes))
    )
    return replace(screening, chi_squares=np.full(genotypes.n_variants, 20.0))


@pytest.mark.parametrize("width", [20, 23])
@pytest.mark.parametrize("published", [True, False])
def test_locally_connected_layer_matches_block_diagonal_matrix(width, published):
    rng = np.random.default_rng(0)
    chunks = -(-width // 5)
    weight = rng.normal(size=(chunks, 3, 5))
    bias = rng.normal(size=chunks * 3)
    x = rng.normal(size=(width, 4))

    out = apply_locally_connected(
        NumpyBackend(np.r_[weight.ravel(), bias]), x, 5, 3, published=published
    )

    by_position = block_diag(*weight)[:, :width] @ x + bias[:, None]
    by_channel = [by_position[h * 3 + c] for c in range(3) for h in range(chunks)]
    assert out == pytest.approx(np.array(by_channel) if published else by_position)


def test_published_first_layer_is_genotype_lookup():
    counts = np.float32([[0, 1, 2, np.nan, 0.25]])
    table = np.arange(16.0).reshape(4, 4) ** 2

    inputs = ARCHITECTURES["published"].encode_inputs(counts, None, None, float)
    out = apply_locally_connected(NumpyBackend(np.r_[table.ravel(), np.zeros(4)]), inputs, 4, 4)

    assert out == pytest.approx(np.c_[table, 0.75 * table[:, 0] + 0.25 * table[:, 1]])


@pytest.mark.parametrize(
    ("n_variants", "widths", "total"),
    [
        (1000, [4000, 252], 16_670_780),
        (13_048, [52_192, 3264], 18_863_516),
        (100_000, [400_000, 25_000, 1564], 22_851_040),
    ],
)
def test_published_network_has_expected_widths_and_parameter_count(n_variants, widths, total):
    specs = ARCHITECTURES["published"].list_parameters(n_variants)

    assert sum(item.size for item in specs if item.role != "slope") == total
    normalised = [item.size for item in specs if item.role == "gain"]
    assert normalised == [*widths, 256, 256, *[1024] * 8]


def test_published_schedule_stays_in_warmup_on_small_cohort():
    n_steps = PUBLISHED_NETWORK_CONFIG.max_epochs * PUBLISHED_NETWORK_CONFIG.get_steps_per_epoch(
        2700
    )

    assert n_steps == 400
    assert PUBLISHED_NETWORK_CONFIG.get_learning_rate(n_steps) == pytest.approx(2e-6)
    assert PUBLISHED_NETWORK_CONFIG.get_learning_rate(3000, n_rate_reductions=1) == pytest.approx(
        2e-6
    )


def test_screening_matches_weighted_genotypic_regression():
    genotypes, trait = simulate_cohort(200, 6)
    weights = np.arange(200) % 3 * 1.0

    screening = VariantScreening.from_genotypes(genotypes, trait, weights)

    for j, counts in enumerate(np.asarray(genotypes).T):
        rows = np.repeat(np.arange(200), (weights * ~np.isnan(counts)).astype(int))
        design = np.c_[np.ones(len(rows)), counts[rows], counts[rows] == 1]
        explained = len(rows) * np.var(design @ np.linalg.lstsq(design, trait[rows])[0])
        variance = np.repeat(trait, weights.astype(int)).var()
        assert screening.chi_squares[j] == pytest.approx(explained / variance, rel=1e-3)
        assert screening.centres[j] == pytest.approx(design[:, 1:].mean(axis=0))


def test_selection_includes_top_variants_and_covers_genome():
    chi_squares = np.r_[9, 8, 7, 6, 5, 0, 0, 1, 0, 0]

    assert VariantScreening(None, chi_squares).select_variants(4).tolist() == [0, 1, 2, 7]


@pytest.mark.parametrize(
    "config",
    [NetworkTrainingConfig(), PUBLISHED_NETWORK_CONFIG],
    ids=lambda item: item.architecture,
)
def test_numpy_matches_pytorch_output_and_gradient(training_module, config):
    torch = training_module.torch
    rng = np.random.default_rng(0)
    genotypes, _ = simulate_cohort(5, 1100)
    counts = genotypes.store().decode_rows()
    architecture = ARCHITECTURES[config.architecture]
    network = training_module.NetworkTrainer(config, make_uniform_screening(genotypes), rng).network
    values = network.parameters + np.resize(rng.normal(0, 0.01, 9973), len(network.parameters))
    inputs = architecture.encode_inputs(counts, network.centres, network.scales, float)
    sizes = [item.size for item in architecture.list_parameters(1100)]

    tensor = torch.tensor(values, requires_grad=True)
    out = architecture.forward(
        training_module.TorchBackend(tensor.split(sizes), None), torch.tensor(inputs)
    )
    out.sum().backward()

    stored = replace(network, parameters=values.astype(np.float32))
    assert stored.evaluate(counts) == pytest.approx(out.detach().numpy(), abs=1e-5)
    step = 1e-7 * np.resize(rng.normal(size=9967), len(values))
    above, below = (architecture.forward(NumpyBackend(values + d), inputs) for d in (step, -step))
    assert (above - below).sum() / 2 == pytest.approx(tensor.grad.numpy() @ step, rel=1e-6)


def test_unregularized_network_overfits_64_samples(training_module):
    genotypes, trait = simulate_cohort(64, 100)
    duplicated_rows = np.tile(np.arange(64), 2)

    network = training_module.train_network(
        genotypes[duplicated_rows],
        trait[duplicated_rows],
        weights=np.ones(128),
        validation_mask=np.arange(128) >= 64,
        screening=make_uniform_screening(genotypes),
        config=NetworkTrainingConfig(weight_decay=0, max_epochs=200),
        rng=np.random.default_rng(0),
    )

    assert network.predict_values(genotypes) == pytest.approx(trait, abs=0.01)


def test_cutmix_mixes_targets_in_proportion(training_module):
    genotypes, trait = simulate_cohort(8, 40)
    trainer = training_module.NetworkTrainer(
        NetworkTrainingConfig(cutmix_alpha=5),
        make_uniform_screening(genotypes),
        np.random.default_rng(0),
    )
    # each call holds its sample index
    counts = np.tile(np.arange(8, dtype=np.float32), (40, 1))

    loss = trainer.compute_loss(counts, trait, np.ones(8), np.random.default_rng(0))

    assert (counts != np.arange(8)).any()
    assert loss.item() == pytest.approx(np.mean(trait[counts.astype(int)].mean(0) ** 2), rel=0.05)


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"architecture": "other"},
        {"columns": np.arange(4)},
        {"parameters": np.zeros(5, np.float32)},
        {"scales": np.float32([1, np.inf, 1])},
    ],
)
def test_invalid_network_raises_value_error(invalid_fields):
    network = NetworkTerm(
        columns=np.arange(3),
        architecture="compact",
        centres=np.ones((3, 2), np.float32),
        scales=np.ones(3, np.float32),
        parameters=np.zeros(4946, np.float32),
    )

    with pytest.raises(ValueError, match="network"):
        replace(network, **invalid_fields)


def test_cpu_device_is_used_although_a_gpu_is_available(training_module, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    devices = []
    create_trainer = training_module.NetworkTrainer

    def record_device(config, screening, rng, device):
        devices.append(device)
        return create_trainer(config, screening, rng, device)

    monkeypatch.setattr(training_module, "NetworkTrainer", record_device)

    tc.GLN(device="cpu", random_state=0).fit(*simulate_cohort(60, 20))

    assert set(devices) == {"cpu"}
