# Time cv.glmnet's elastic net (alpha 0.5) on a PLINK 1 fileset.
#
#   Rscript glmnet.R PREFIX TABLE OUT
#
# TABLE has a header and a row for each sample of the .fam, with the columns `trait` and `fold`.
# OUT gets a line for each sample: a prediction if its trait is NA, and otherwise NA.
# The seconds printed leave out reading the genotypes.

suppressMessages(library(glmnet))
source(file.path(dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))), "read.R"))

seconds <- cpu_seconds(fit <- cv.glmnet(training, trait, alpha = 0.5, foldid = folds))

write_predictions(function(genotypes) predict(fit, genotypes, s = "lambda.min"))
cat(seconds, "\n")
