# Helpers for the scripts in this directory. Run each from here, as in: Rscript margins.R
d <- read.csv("../marginal_data.csv", na.strings = "")
d$share <- d$y / 20

# `fit` holds the options of olsformula's fit.
model_of <- function(formula, fit) {
  columns <- lapply(fit[names(fit) %in% c("weights", "offset")], as.name)
  do.call("lm", c(list(as.formula(formula, globalenv()), quote(d)), columns), envir = globalenv())
}

covariance_of <- function(model, fit) {
  if (!is.null(fit$cluster)) {
    return(sandwich::vcovCL(model, reformulate(fit$cluster), type = "HC1"))
  }
  if (is.null(fit$cov_type)) vcov(model, complete = FALSE) else sandwich::vcovHC(model, fit$cov_type)
}

df_of <- function(model, fit) {
  if (is.null(fit$cluster)) df.residual(model) else length(unique(d[[fit$cluster]])) - 1
}

record <- function(...) {
  jsonlite::toJSON(list(...), auto_unbox = TRUE, digits = I(12), na = "null", null = "null")
}
