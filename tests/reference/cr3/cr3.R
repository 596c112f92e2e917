# The cluster jackknife, from sandwich. Run from this directory: Rscript cr3.R
suppressMessages({ library(sandwich); library(jsonlite) })
data <- read.csv("../covariance_data.csv")
data$one <- 1
data$pair <- seq_len(nrow(data)) %/% 2

record <- function(formula, weights, cluster) {
  model <- lm(as.formula(formula), data.frame(data, weight = data[[weights]]), weights = weight)
  list(formula = formula, weights = weights, cluster = cluster,
       covariance = unname(vcovJK(model, data[[cluster]], center = "estimate")))
}

cases <- expand.grid(formula = c("y ~ x + z + g", "y ~ 0 + x + h"), weights = c("one", "w"),
                     cluster = c("firm", "year", "pair"), stringsAsFactors = FALSE)
writeLines(sapply(unname(do.call(Map, c(record, cases))), toJSON,
                  digits = I(12), auto_unbox = TRUE), "cr3.jsonl")
