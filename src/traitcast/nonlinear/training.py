"""Training a genome-local-net in PyTorch, from genotypes that stay packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional
from torch.optim.adam import adam

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotype_stores import GenotypeStore
from traitcast.data.genotypes import Genotypes
from traitcast.nonlinear.layers import ARCHITECTURES, ParameterSpec, Tensor, TensorBackend
from traitcast.nonlinear.network import NetworkTerm
from traitcast.nonlinear.network_config import NetworkTrainingConfig
from traitcast.nonlinear.screening import VariantScreening

_BATCHES_PER_READ = 16  # subsetting samples costs a pass over all of them


@dataclass
class _TrainingState:
    trainer: "NetworkTrainer"
    progress: "_TrainingProgress"


def train_network(
    genotypes: Genotypes,
    target: Floats,
    *,
    weights: Floats,
    validation_mask: Mask,
    screening: VariantScreening,
    config: NetworkTrainingConfig,
    rng: Generator,
) -> NetworkTerm | None:
    """Train a network on ``target``, with early stopping on ``validation_mask``.

    ``target`` should be centred, with variance near 1. Return None if a network that is
    initialised to output zero never improves on that.
    """
    store = genotypes.store()
    training_rows = np.flatnonzero(~validation_mask)
    validation_rows = np.flatnonzero(validation_mask)
    validation_store = store.take_samples(validation_rows)
    seed = int(rng.integers(2**63))
    n_steps = config.max_epochs * config.get_steps_per_epoch(len(training_rows))
    interval = config.get_validation_interval(len(training_rows))

    def score_validation() -> float:
        predictions = trainer.predict(validation_store)
        return _compute_validation_score(
            config, predictions, target[validation_rows], weights[validation_rows]
        )

    def iterate(state: _TrainingState) -> Iterator[None]:
        progress = state.progress
        batches = iter_training_batches(store, training_rows, config, seed, progress.step)
        for samples, counts in batches:
            progress.step += 1
            learning_rate = config.get_learning_rate(progress.step, progress.n_rate_reductions)
            step_rng = np.random.default_rng([seed, 1, progress.step])
            trainer.run_training_step(
                counts, target[samples], weights[samples], learning_rate, step_rng
            )
            if progress.step % interval == 0 or progress.step == n_steps:
                progress.record_validation(score_validation(), trainer, config)
                if progress.n_checks_without_improvement >= config.checks_before_stopping:
                    return
            advance(1)
            yield

    context = genotypes.context
    device = "cuda" if context.allows_gpu and torch.cuda.is_available() else "cpu"
    with _use_single_thread(), context.track_progress("Training the network") as advance:
        trainer = NetworkTrainer(config, screening, np.random.default_rng(seed), device)
        initial_score = score_validation() if config.is_zero_initialized else -np.inf
        state = _TrainingState(trainer, _TrainingProgress(initial_score))
        parameters = context.run_solver("network", state, iterate).progress.best_parameters
    return None if parameters is None else replace(trainer.network, parameters=parameters)


def iter_training_batches(
    store: GenotypeStore,
    samples: Integers,
    config: NetworkTrainingConfig,
    seed: int,
    n_done: int = 0,
) -> Iterator[tuple[Integers, Floats]]:
    """Yield each step's sample indices and allele counts, reshuffling every epoch."""
    n_steps = config.get_steps_per_epoch(len(samples))
    size = config.batch_size
    for epoch in range(n_done // n_steps, config.max_epochs):
        order = np.random.default_rng([seed, 0, epoch]).permutation(samples)
        remaining = order[max(n_done - epoch * n_steps, 0) * size : n_steps * size]
        yield from _iter_sample_batches(store, remaining, size)


def _iter_sample_batches(
    store: GenotypeStore, samples: Integers, size: int
) -> Iterator[tuple[Integers, Floats]]:
    for first in range(0, len(samples), size * _BATCHES_PER_READ):
        group = samples[first : first + size * _BATCHES_PER_READ]
        group_store = store.take_samples(group)
        for rows in np.split(np.arange(len(group)), range(size, len(group), size)):
            yield group[rows], group_store.take_samples(rows).decode_rows()


class NetworkTrainer:
    """A network's parameters as one flat tensor, with Adam's moment estimates."""

    def __init__(
        self,
        config: NetworkTrainingConfig,
        screening: VariantScreening,
        rng: Generator,
        device: str = "cpu",
    ) -> None:
        self._config = config
        self._architecture = ARCHITECTURES[config.architecture]
        self._device = device
        specs = self._architecture.list_parameters(len(screening.chi_squares))
        self._sizes = [spec.size for spec in specs]
        self.network = NetworkTerm(
            columns=np.arange(len(screening.chi_squares)),
            architecture=config.architecture,
            centres=screening.centres.astype(np.float32),
            scales=config.compute_input_scales(screening.chi_squares).astype(np.float32),
            parameters=np.concatenate([_initialize_parameter(spec, rng) for spec in specs]),
        )
        self.parameters = self._to_tensor(self.network.parameters.copy()).requires_grad_()
        self._moments = torch.zeros_like(self.parameters), torch.zeros_like(self.parameters)
        self._n_steps = self._to_tensor(np.zeros(()))
        is_decayed = [spec.role in config.decayed_roles for spec in specs]
        self._weight_decays = config.weight_decay * self._to_tensor(
            np.repeat(is_decayed, self._sizes)
        )

    def get_state(self) -> list[Floats]:
        return [tensor.numpy(force=True) for tensor in self._get_mutable_tensors()]

    def set_state(self, state: list[Floats]) -> None:
        for tensor, values in zip(self._get_mutable_tensors(), state, strict=True):
            tensor.detach().copy_(self._to_tensor(values))

    def predict(self, store: GenotypeStore) -> Floats:
        parts = _iter_sample_batches(store, np.arange(store.n_samples), self._config.batch_size)
        with torch.no_grad():
            return (
                torch.cat([self._run_forward_pass(counts, None) for _, counts in parts])
                .cpu()
                .numpy()
            )

    def compute_loss(
        self, counts: Floats, target: Floats, weights: Floats, rng: Generator
    ) -> Tensor:
        """Compute a batch's loss, applying input masking and CutMix to ``counts`` in place."""
        config = self._config
        if config.masking_rate:
            counts[rng.random(counts.shape, np.float32) < config.masking_rate] = np.nan
        if config.cutmix_alpha:
            mixing_fraction = rng.beta(config.cutmix_alpha, config.cutmix_alpha)
            partners = rng.permutation(len(target))
            length = round((1 - mixing_fraction) * len(counts))
            segment = counts[rng.integers(len(counts) - length + 1) :][:length]
            segment[:] = segment[:, partners]
            # The mix of two squared errors is the squared error from the mix, plus a constant.
            sample_weights = mixing_fraction * weights
            partner_weights = (1 - mixing_fraction) * weights[partners]
            weights = sample_weights + partner_weights
            target = (sample_weights * target + partner_weights * target[partners]) / weights
        errors = self._run_forward_pass(counts, rng) - self._to_tensor(target)
        return (self._to_tensor(weights) * errors.square()).mean()

    def run_training_step(
        self, counts: Floats, target: Floats, weights: Floats, learning_rate: float, rng: Generator
    ) -> None:
        config = self._config
        values = self.parameters.detach()
        (gradient,) = torch.autograd.grad(
            self.compute_loss(counts, target, weights, rng), self.parameters
        )
        first_layer = slice(self._sizes[0])
        gradient[first_layer].add_(values[first_layer].sign(), alpha=config.first_layer_l1)
        gradient /= gradient.norm().clamp(min=1)
        if config.decouples_weight_decay:
            values.addcmul_(values, self._weight_decays, value=-learning_rate)
        else:
            gradient.addcmul_(values, self._weight_decays)
        first_moment, second_moment = self._moments
        # The class torch.optim.Adam imports torch._dynamo, which takes as long as a small fit.
        adam(
            *([values], [gradient], [first_moment], [second_moment], [], [self._n_steps]),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            lr=learning_rate,
            weight_decay=0,
        )

    def _run_forward_pass(self, counts: Floats, rng: Generator | None) -> Tensor:
        network = self.network
        inputs = self._architecture.encode_inputs(
            counts, network.centres, network.scales, np.float32
        )
        backend = TorchBackend(self.parameters.split(self._sizes), rng)
        return self._architecture.forward(backend, self._to_tensor(inputs))

    def _get_mutable_tensors(self) -> tuple[Tensor, ...]:
        return self.parameters, *self._moments, self._n_steps

    def _to_tensor(self, values: Floats) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._device)


class TorchBackend(TensorBackend):
    """The PyTorch backend. With ``rng``, it applies dropout and stochastic depth."""

    def __init__(self, parameters: tuple[Tensor, ...], rng: Generator | None) -> None:
        self._remaining = iter(parameters)
        self._rng = rng

    def next_parameter(self, parameter: ParameterSpec) -> Tensor:
        return next(self._remaining).view(parameter.shape)

    def pad(self, x: Tensor, width: int) -> Tensor:
        return functional.pad(x, (0, 0, 0, width - len(x)))

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def standardize_activations(self, x: Tensor) -> Tensor:
        centred = x - x.mean(dim=0)
        return centred * (centred.square().mean(dim=0) + 1e-5).rsqrt()

    def apply_dropout(self, x: Tensor, dropout_rate: float, *, drop_branch: bool = False) -> Tensor:
        if self._rng is None or not dropout_rate:
            return x
        keep_mask = (
            self._rng.random((1, 1) if drop_branch else tuple(x.shape), np.float32) >= dropout_rate
        )
        return x * torch.as_tensor(keep_mask / np.float32(1 - dropout_rate), device=x.device)


@dataclass
class _TrainingProgress:
    """The best parameters so far, and counters for rate reduction and early stopping."""

    best_score: float
    best_parameters: Floats | None = None
    step: int = 0
    n_rate_reductions: int = 0
    n_plateau_checks: int = 0
    n_checks_without_improvement: int = 0

    def record_validation(
        self, score: float, trainer: NetworkTrainer, config: NetworkTrainingConfig
    ) -> None:
        if score > self.best_score:
            self.best_score = score
            self.best_parameters = trainer.parameters.numpy(force=True).copy()
            self.n_plateau_checks = self.n_checks_without_improvement = 0
        elif self.step >= config.warmup_steps:
            self.n_plateau_checks += 1
            self.n_checks_without_improvement += 1
            if self.n_plateau_checks == config.checks_before_rate_reduction:
                self.n_plateau_checks = 0
                self.n_rate_reductions += 1


def _compute_validation_score(
    config: NetworkTrainingConfig, predicted: Floats, target: Floats, weights: Floats
) -> float:
    loss = float(np.average((predicted - target) ** 2, weights=weights))
    if config.is_zero_initialized or not (predicted.std() > 0 and target.std() > 0):
        return -loss
    correlation = float(np.corrcoef(predicted, target)[0, 1])
    return (1 - loss + correlation + 1 - loss / float(target.var())) / 3


def _initialize_parameter(parameter: ParameterSpec, rng: Generator) -> Floats:
    offsets = (2 * rng.random(parameter.size, np.float32) - 1) * np.float32(parameter.init_bound)
    return offsets + np.float32(parameter.role in ("gain", "slope"))


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit PyTorch to one thread, since its rounding depends on the thread count."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
