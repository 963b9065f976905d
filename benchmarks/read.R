# What the R peers share: `training` genotypes, their `trait` and `folds`, and two functions.

read_bed <- function(prefix, n_samples) {
  path <- paste0(prefix, ".bed")
  file <- file(path, "rb")
  on.exit(close(file))
  stopifnot(readBin(file, "raw", 3) == c(0x6c, 0x1b, 0x01))
  width <- ceiling(n_samples / 4)
  counts <- outer(0:3, 0:255, function(place, byte) c(2, NA, 1, 0)[byte %/% 4^place %% 4 + 1])
  vapply(seq_len((file.size(path) - 3) / width), function(variant) {
    calls <- counts[, as.integer(readBin(file, "raw", width)) + 1][seq_len(n_samples)]
    replace(calls, is.na(calls), mean(calls, na.rm = TRUE))
  }, numeric(n_samples))
}

arguments <- commandArgs(trailingOnly = TRUE)
samples <- read.delim(arguments[2])
known <- !is.na(samples$trait)
training <- read_bed(arguments[1], nrow(samples))
unknown <- training[!known, , drop = FALSE]
training <- training[known, ]
trait <- samples$trait[known]
folds <- samples$fold[known]

write_predictions <- function(predict) {
  predictions <- rep(NA, nrow(samples))
  predictions[!known] <- predict(unknown)
  writeLines(format(predictions, digits = 10, trim = TRUE), arguments[3])
}

cpu_seconds <- function(work) sum(system.time(work)[c("user.self", "sys.self")])
