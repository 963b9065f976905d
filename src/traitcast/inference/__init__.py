"""Samplers, variational fits, REML, priors and diagnostics."""
