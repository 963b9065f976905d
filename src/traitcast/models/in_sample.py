"""DPR for large cohorts, from in-sample GWAS summary statistics and in-sample LD."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from traitcast.errors import InputError
from traitcast.inference.estimate import EffectEstimate
from traitcast.ld_statistics.mismatch import LDMismatch
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats
from traitcast.models.dpr import DPR
from traitcast.models.gwas_method import GWASMethod

_MAX_BETWEEN_BLOCK_LD = 0.1  # the maximum fraction of LD that may lie between blocks


class InSampleDPR(DPR):
    """DPR that computes a GWAS and LD blocks in a few passes, then samples from those.

    On a cluster no process holds all the genotypes, and the time per sweep is independent
    of the sample count. Samples should be unrelated, because LD between blocks is ignored.
    Binary traits and counts are fitted without a latent trait, as in `LMM`.

    The parameters are those of `DPR`.
    """

    name = "dpr-ld"
    samples_latent_traits = keeps_constant_variants = False

    _estimate_effects = GWASMethod._estimate_effects  # type: ignore[assignment]

    def _estimate_from_sumstats(
        self, sumstats: HarmonizedSumstats, rng: Generator
    ) -> EffectEstimate:
        dpr = replace(DPR(**self.get_settings()), trait_type="quantitative")
        if sumstats.mismatch is not None:  # an external GWAS
            return dpr._estimate_from_sumstats(sumstats, rng)
        if (between_block_ld := sumstats.ld.details["ld_lost_at_cuts"]) > _MAX_BETWEEN_BLOCK_LD:
            raise InputError(
                f"Long-range LD is too strong for dpr-ld: {between_block_ld:.0%} of LD lies "
                f"between blocks (maximum {_MAX_BETWEEN_BLOCK_LD:.0%}), so signals would be "
                "counted twice. Set `method` to dpr."
            )
        zero_mismatch = LDMismatch(np.zeros(sumstats.ld.n_blocks), np.ones(sumstats.ld.n_blocks))
        sumstats = replace(sumstats, ld=sumstats.ld.load(), mismatch=zero_mismatch)
        (estimate,) = dpr._fit_with_divergence_retry([sumstats], [None], rng).estimates
        if (heritability := estimate.heritability or 0) >= 0.99:
            raise InputError(
                f"dpr-ld estimates a heritability of {heritability:.2f}, so relatedness "
                "or population structure inflates the in-sample GWAS. Set `method` to "
                "dpr."
            )
        traces = {"heritability": estimate.traces["heritability"]}
        return replace(estimate, residual_variance=1 - heritability, outcome=None, traces=traces)
