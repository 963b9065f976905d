# LDpred2-auto at the settings that its authors advise.
#
#   Rscript ldpred2.R ld PLINK_PREFIX BLOCKS OUT    stores the LD of each block
#   Rscript ldpred2.R fit LD SUMSTATS OUT           writes weights per allele
#
# SUMSTATS is in the GWAS-SSF form, with the variants and alleles of the LD, in their order.
suppressPackageStartupMessages(library(bigsnpr))
arguments <- commandArgs(trailingOnly = TRUE)

store_ld <- function(prefix, blocks, out) {
  genotypes <- bed(paste0(prefix, ".bed"))
  block <- findInterval(genotypes$map$physical.pos, read.table(blocks, header = TRUE)$start)
  unlink(paste0(out, ".sbk"))
  corr <- NULL
  scores <- NULL
  for (columns in split(seq_along(block), block)) {
    r <- crossprod(scale(genotypes[, columns])) / (nrow(genotypes) - 1)
    scores <- c(scores, colSums(r^2))
    r <- as(r, "CsparseMatrix")
    if (is.null(corr)) corr <- as_SFBM(r, out, compact = TRUE) else corr$add_columns(r, nrow(corr))
  }
  saveRDS(list(corr = corr, scores = scores), paste0(out, ".rds"))
}

fit <- function(ld, sumstats, out) {
  ld <- readRDS(paste0(ld, ".rds"))
  gwas <- bigreadr::fread2(sumstats)
  effects <- data.frame(beta = gwas$beta, beta_se = gwas$standard_error, n_eff = gwas$n)
  start <- snp_ldsc(ld$scores, nrow(gwas), (gwas$beta / gwas$standard_error)^2, gwas$n, blocks = NULL)
  set.seed(1)
  chains <- snp_ldpred2_auto(
    ld$corr, effects, h2_init = max(start[["h2"]], 0.001), vec_p_init = seq_log(1e-4, 0.2, 30),
    allow_jump_sign = FALSE, shrink_corr = 0.95, ncores = 1
  )
  ranges <- sapply(chains, function(chain) diff(range(chain$corr_est)))
  kept <- chains[which(ranges > 0.95 * quantile(ranges, 0.95, na.rm = TRUE))]
  weights <- gwas[c("variant_id", "effect_allele", "other_allele")]
  weights$effect_weight <- rowMeans(sapply(kept, function(chain) chain$beta_est))
  bigreadr::fwrite2(weights, out, sep = "\t")
}

do.call(list(ld = store_ld, fit = fit)[[arguments[1]]], as.list(arguments[-1]))
