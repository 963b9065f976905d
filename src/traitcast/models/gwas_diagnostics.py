"""Detect sample overlap with a GWAS, and reversed effect signs, from training phenotypes."""

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.splits import select_evenly_spaced
from traitcast.data.training_data import TrainingData
from traitcast.data.variant_matching import match_variants
from traitcast.metrics.accuracy import compute_correlation, regress_out_covariates
from traitcast.models.fitted_model import FittedModel

_MAX_NULL_Z = 3.0
_OVERLAP_Z_THRESHOLD = 4.0
_MIN_OVERLAP_CORRELATION = 0.08
_MIN_OVERLAP_CORRELATION_IF_RELATED = 0.4
# Per unit of heritability. Whitened z scores keep some signal that the polygenic score misses.
_MAX_SIGNAL_CORRELATION = 0.16
_SIGN_FLIP_Z_THRESHOLD = 3.0
_RIDGES = (0.005, 2.0, 20.0)  # the first keeps the sampling error, and the others only the signal
_MAX_RELATEDNESS = 0.5  # two siblings for each sample
_BLOCK_SIZE = 500
_MAX_BLOCKS = 40
_MAX_LD_SAMPLES = 1500
_MIN_GENOTYPE_VARIANCE = 0.02
_REVERSAL_Z_THRESHOLD = 3.0
_MIN_MAJOR_LOCUS_PIP = 0.1
_MAX_MAJOR_LOCI = 100
_MIN_SAMPLES_PER_LOCUS = 20

_SAMPLE_OVERLAP_TEXT = (
    "The training samples, or their close relatives, seem to be in the GWAS: its sampling error "
    "predicts their trait. So {}. To combine both, use a GWAS that excludes them."
)
GWAS_EXCLUDED_WARNING = _SAMPLE_OVERLAP_TEXT.format("the GWAS is left out of the model")
PHENOTYPES_EXCLUDED_WARNING = _SAMPLE_OVERLAP_TEXT.format(
    "the model is the score of the GWAS, which is much larger, and they cannot measure its accuracy"
)
SIGN_REVERSAL_WARNING = (
    "The GWAS's score predicts the opposite of the trait. Check its effect allele "
    "(`effect_allele`), and that it codes the trait as the phenotypes do."
)


def detect_sign_reversal(data: TrainingData, score: Floats) -> bool:
    partial_correlation = compute_correlation(
        *(regress_out_covariates(values, data.covariates) for values in (data.response, score))
    )
    return partial_correlation < -_REVERSAL_Z_THRESHOLD / np.sqrt(len(score))


def detect_sample_overlap(
    data: TrainingData, checks: pl.DataFrame, score: Floats, dpr: FittedModel
) -> bool:
    """Return whether the records appear to overlap the GWAS.

    GWAS sampling error predicts the trait only in the GWAS's own samples. Each of two tests
    builds a score of mostly sampling error, and adjusts for the polygenic ``score`` to remove
    the remaining signal. ``checks`` is the QC table of the harmonised summary statistics, and
    ``dpr`` is fitted to the records.
    """
    matching = match_variants(checks, data.genotypes.variants)
    z, expected_z = np.full((2, data.genotypes.n_variants), np.nan)
    for values, name in (z, "z"), (expected_z, "expected_z"):
        values[matching.target_indices] = (
            checks[name].to_numpy()[matching.query_indices] * matching.signs
        )
    design = np.column_stack(
        [data.covariates, *[score] * bool(np.ptp(score)), _select_major_loci(data, dpr.pip)]
    )
    return _test_weak_z_residuals(data, z, expected_z, design) or _test_whitened_z(
        data, z, design, dpr.heritability or 0
    )


def _select_major_loci(data: TrainingData, pip: Floats | None) -> Floats:
    """Return their genotypes. What ``score`` misses of such a locus would pass for overlap."""
    if pip is None:
        return np.zeros((len(data), 0))
    pip = pip * data.genotypes.moments.is_polymorphic
    columns = np.argsort(-pip)[: min(_MAX_MAJOR_LOCI, len(data) // _MIN_SAMPLES_PER_LOCUS)]
    columns = np.sort(columns[pip[columns] > _MIN_MAJOR_LOCUS_PIP])
    if not len(columns):
        return np.zeros((len(data), 0))
    calls = np.asarray(data.genotypes[:, columns], float)
    return np.nan_to_num(calls - data.genotypes.moments.mean[columns])


def _test_weak_z_residuals(
    data: TrainingData, z: Floats, expected_z: Floats, design: Floats
) -> bool:
    """Test the residuals of weak z scores given the variants in LD. This works without LD."""
    residuals = np.where(np.abs(z) < _MAX_NULL_Z, np.nan_to_num(z - expected_z), 0)
    sds = np.sqrt(data.genotypes.moments.variance).clip(0.05)
    weights = residuals.clip(-_MAX_NULL_Z, _MAX_NULL_Z) / sds
    genotypes = data.genotypes.centred()
    # Among relatives any score correlates with the trait by chance, so test the terms' signs too.
    terms = weights * (genotypes.T @ regress_out_covariates(data.response, design))
    return bool(terms.sum() > _SIGN_FLIP_Z_THRESHOLD * np.linalg.norm(terms)) and _predicts_trait(
        data, genotypes @ weights, design, _MIN_OVERLAP_CORRELATION
    )


def _test_whitened_z(data: TrainingData, z: Floats, design: Floats, heritability: float) -> bool:
    """Test the part of ``z`` along the small eigenvalues of LD. This is stronger in dense LD."""
    moments = data.genotypes.moments
    columns = np.flatnonzero(np.isfinite(z) & (moments.variance > _MIN_GENOTYPE_VARIANCE))
    if not np.any(z[columns]):
        return False
    blocks = np.split(columns, range(_BLOCK_SIZE, len(columns), _BLOCK_SIZE))
    rows = select_evenly_spaced(len(data), _MAX_LD_SAMPLES)
    sds = np.sqrt(moments.variance)
    weights = np.zeros((len(z), len(_RIDGES)))
    for index in select_evenly_spaced(len(blocks), _MAX_BLOCKS):
        block = blocks[index]
        calls = np.asarray(data.genotypes[rows][:, block], float)
        standardized = np.nan_to_num((calls - moments.mean[block]) / sds[block])
        eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(rows))
        coefficients = (z[block] @ eigenvectors)[:, None] / np.add.outer(eigenvalues, _RIDGES)
        weights[block] = eigenvectors @ coefficients / sds[block, None]
    scores = data.genotypes.centred() @ weights
    # In large families and crosses, some true signal lies along those eigenvectors too.
    is_related = data.structure.relatedness > _MAX_RELATEDNESS or data.structure.has_long_range_ld
    threshold = _MIN_OVERLAP_CORRELATION_IF_RELATED if is_related else _MIN_OVERLAP_CORRELATION
    threshold = max(threshold, _MAX_SIGNAL_CORRELATION * heritability)
    return _predicts_trait(data, scores[:, 0], np.column_stack([design, scores[:, 1:]]), threshold)


def _predicts_trait(
    data: TrainingData, score: Floats, design: Floats, min_correlation: float
) -> bool:
    partial_correlation = compute_correlation(
        *(regress_out_covariates(values, design) for values in (data.response, score))
    )
    return partial_correlation > max(_OVERLAP_Z_THRESHOLD / np.sqrt(len(score)), min_correlation)
