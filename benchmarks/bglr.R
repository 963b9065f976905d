# Time BGLR's BayesC on a PLINK 1 fileset.
#
#   Rscript bglr.R PREFIX TABLE OUT
#
# The arguments are those of glmnet.R. It prints the seconds of a default run of 1,500 iterations,
# without reading the genotypes, and then the seconds of one iteration.

suppressMessages(library(BGLR))
source(file.path(dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))), "read.R"))

set.seed(1)
run <- function(iterations) {
  BGLR(
    trait, ETA = list(list(X = training, model = "BayesC")), nIter = iterations,
    burnIn = iterations %/% 3, thin = min(5, iterations %/% 3), saveAt = tempfile(), verbose = FALSE
  )
}
setting_up <- cpu_seconds(run(6))
seconds <- cpu_seconds(fit <- run(1500))

write_predictions(function(genotypes) genotypes %*% fit$ETA[[1]]$b)
cat(seconds, (seconds - setting_up) / 1494, "\n")
