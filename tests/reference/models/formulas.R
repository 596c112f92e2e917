# R's results to the cases on standard input. Run by formulas.py.

source("formulas_record.R")
source("formulas_conventions.R")

MAX_COLUMNS <- 30    # keeps the output small
MAX_CONDITION <- 1e5 # beyond it, R's own rounding error passes the tests' tolerance

rows <- read.csv("formulas_data.csv", check.names = FALSE, na.strings = "")
rows$f <- factor(rows$f, c("west", "south", "east", "north"))
rows$o <- ordered(rows$o, c("low", "mid", "high", "top"))
rows$flag <- as.logical(rows$flag)
rows$new <- as.logical(rows$new)
rows$day <- as.Date(rows$day)
rows$wait <- as.difftime(rows$wait, units = "days")

exclude <- function(rule) stop(errorCondition(rule, class = "exclusion"))
is_categorical <- function(values) is.factor(values) || is.character(values) || is.logical(values)

# Rule: a subset is the same as filtering first, and weight zero is the same as no row.
training_rows <- function(case) {
  data <- rows[!rows$new, ]
  if (!is.null(case$subset)) data <- data[which(eval(str2lang(case$subset), data)), ]
  if (!is.null(case$weights)) data <- data[!data$w %in% 0, ]
  data
}

run_lm <- function(model, data, case, contrasts, ...) {
  column <- function(name) if (!is.null(name)) as.name(name)
  eval(bquote(lm(
    model, data, weights = .(column(case$weights)), offset = .(column(case$offset)),
    contrasts = .(if (length(contrasts) > 0) contrasts), ...
  )))
}

fit_by_conventions <- function(model, data, case) {
  model <- frozen_terms(model, data)
  variables <- as.list(attr(model, "variables"))[-1]
  frame <- run_lm(model, data, case, NULL, method = "model.frame")[seq_along(variables)]
  is_factor <- vapply(frame, is_categorical, NA) & seq_along(frame) > 1
  codings <- case$contrasts[intersect(names(case$contrasts), names(frame)[is_factor])]
  for (i in which(is_factor)) {
    levels <- levels(factor(frame[[i]]))
    if (length(levels) < 2) refuse("a factor has one level")
    coding <- coding_of(variables[[i]], levels)
    if (!is.null(coding)) codings[[names(frame)[i]]] <- coding
    coding <- codings[[names(frame)[i]]]
    if (is.matrix(coding) && nrow(coding) != length(levels)) refuse("contrasts of the wrong size")
  }
  run_lm(spanning_terms(model, is_factor), data, case, codings)
}

# R stops at a level that it has not seen, as we do, so such rows are left out.
predictable_rows <- function(fit) {
  new <- rows[rows$new, ]
  frame <- suppressWarnings(model.frame(delete.response(terms(fit)), new, na.action = na.pass))
  seen <- function(name) is.na(frame[[name]]) | frame[[name]] %in% fit$xlevels[[name]]
  which(Reduce(`&`, lapply(names(fit$xlevels), seen), rep(TRUE, nrow(new))))
}

check_comparable <- function(fit) {
  if (length(coef(fit)) > MAX_COLUMNS) exclude("too many columns")
  if (fit$rank == 0) exclude("no columns")
  if (scaled_condition(fit) > MAX_CONDITION) exclude("ill-conditioned")
  # Rule: only rounding error counts as aliased. R also drops columns that are nearly collinear.
  if (qr(model.matrix(fit), tol = 1e-12)$rank != fit$rank) exclude("nearly collinear")
}

# Whether lm() gives these estimates for the formula as it stands, with none of the rules above.
is_plain_r <- function(fit, model, case) {
  data <- rows[!rows$new, ]
  if (!is.null(case$subset)) data <- data[which(eval(str2lang(case$subset), data)), ]
  plain <- try(suppressWarnings(run_lm(model, data, case, case$contrasts)), silent = TRUE)
  inherits(plain, "lm") && isTRUE(all.equal(unname(coef(plain)), unname(coef(fit))))
}

answer <- function(case) {
  case$contrasts <- lapply(case$contrasts, function(x) if (is.matrix(x)) x else paste0("contr.", x))
  data <- training_rows(case)
  model <- terms(as.formula(case$formula, globalenv()), data = data[case$columns])
  fit <- suppressWarnings(fit_by_conventions(model, data, case))
  check_comparable(fit)
  kept <- predictable_rows(fit)
  new <- rows[rows$new, ][kept, ]
  c(
    list(plain_r = is_plain_r(fit, model, case), new_rows = I(kept - 1)),
    record(fit, new, if (is.null(case$weights)) 1 else new$w)
  )
}

# A coding for a column that no term uses is an error in olsformula, and a warning in R.
without_idle_contrasts <- function(case) {
  model <- terms(as.formula(case$formula), data = rows[case$columns])
  used <- unlist(strsplit(labels(model), ":", fixed = TRUE))
  case$contrasts <- case$contrasts[names(case$contrasts) %in% used]
  if (length(case$contrasts) == 0) case$contrasts <- NULL
  case
}

lines <- character()
exclusions <- character()
for (case in lapply(read_cases(), without_idle_contrasts)) {
  tryCatch(
    lines <- c(lines, as_json(c(case, answer(case)))),
    refusal = function(e) lines <<- c(lines, as_json(c(case, refused = conditionMessage(e)))),
    exclusion = function(e) exclusions <<- c(exclusions, conditionMessage(e)),
    simpleError = function(e) stop(case$formula, ": ", conditionMessage(e))
  )
}
writeLines(lines, commandArgs(TRUE)[1])
cat(length(lines), "cases written\n")
print(table(exclusions))
