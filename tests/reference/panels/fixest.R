# Records fixest's results for the models of cases.py or slope_cases.py, which run this script.
library(fixest)
library(jsonlite)
paths <- commandArgs(trailingOnly = TRUE)
setFixest_notes(FALSE)

record <- function(case) {
  data <- read.csv(case$file, na.strings = "")
  clusters <- unlist(case$clusters)
  data <- data[complete.cases(data[clusters]), ]
  weights <- if (!is.null(case$weights)) data[[case$weights]]
  m <- feols(as.formula(case$formula), data, weights = weights, fixef.tol = 1e-11, fixef.iter = 1e5)
  variances <- function(...) I(unname(diag(suppressWarnings(vcov(m, ..., vcov_fix = FALSE)))))
  toJSON(auto_unbox = TRUE, digits = I(11), list(
    name = case$name,
    nobs = nobs(m),
    params = I(unname(coef(m))),
    ssr = deviance(m),
    r2 = unname(r2(m, c("r2", "wr2"))),
    HC0 = variances("hetero", ssc = ssc(K.adj = FALSE)),
    one_way = variances(cluster = clusters[1]),
    two_way = variances(cluster = clusters)
  ))
}
writeLines(vapply(read_json(paths[1]), record, ""), paths[2])
