# R's results to the models on standard input. Run by textbook.py.

source("formulas_record.R")

# Levels in the order that R gives them in an English locale, whatever the locale here.
as_factor <- function(text) factor(text, unique(text)[order(tolower(unique(text)))])

answer <- function(case) {
  data <- read.csv(case$path, check.names = FALSE, na.strings = "")
  data[] <- lapply(data, function(column) if (is.character(column)) as_factor(column) else column)
  parsed <- function(text) if (!is.null(text)) str2lang(text)
  contrasts <- if (!is.null(case$contrasts)) lapply(case$contrasts, function(x) paste0("contr.", x))
  fit <- eval(bquote(lm(
    .(parsed(case$formula)), data,
    weights = .(parsed(case$weights)), subset = .(parsed(case$subset)), contrasts = .(contrasts)
  )))
  new <- data[case$donor_rows[1, ] + 1, ]
  new[] <- lapply(seq_along(data), function(j) data[[j]][case$donor_rows[j, ] + 1])
  case$path <- NULL
  as_json(c(case, record(fit, new, if (is.null(case$weights)) 1 else new[[case$weights]])))
}

writeLines(vapply(read_cases(), answer, ""), commandArgs(TRUE)[1])
