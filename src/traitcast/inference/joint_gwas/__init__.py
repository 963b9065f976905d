"""Gibbs sampling of several GWAS whose effects are correlated."""
