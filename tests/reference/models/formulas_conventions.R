# Makes R follow olsformula where the two differ on purpose (docs/differences-from-r.md).
# R still does all the work: these only edit the terms object that lm() is given.

# Spellings from Python, and the names that the tests pass as `env`.
True <- TRUE
False <- FALSE
np.log <- log
np.log1p <- log1p
np.sqrt <- sqrt
np.exp <- exp
np.abs <- abs
np.power <- `^`
np.maximum <- pmax
np.where <- ifelse
shift <- 0.75
double <- function(x) 2 * x

called <- function(expression) if (is.call(expression)) as.character(expression[[1]]) else ""

# Rule: a transform learns from the non-missing training values, at any depth, and is then frozen.
freeze <- function(expression, data) {
  if (!is.call(expression)) return(expression)
  name <- called(expression)
  if (name == "Q") return(as.name(expression[[2]]))
  if (name == "C") return(freeze(call("as.factor", expression[[2]]), data))
  expression[-1] <- lapply(as.list(expression[-1]), freeze, data)
  value <- function(of = expression) eval(of, data, globalenv())
  x <- expression[[2]]
  switch(name,
    mean = , sd = , var = , median = , min = , max = , quantile = {
      expression$na.rm <- TRUE
      unname(value())
    },
    # Rule: missing stays missing through every comparison.
    `%in%` = bquote(ifelse(is.na(.(x)), NA, .(expression))),
    center = freeze(bquote(.(x) - mean(.(x))), data),
    standardize = freeze(bquote((.(x) - mean(.(x))) / sqrt(mean((.(x) - mean(.(x)))^2))), data),
    scale = bquote(drop(.(makepredictcall(value(), match.call(scale, expression))))),
    bs = , ns = makepredictcall(value(), expression),
    poly = freeze_poly(expression, value),
    cut = freeze_cut(match.call(cut.default, expression), value),
    factor = {
      expression <- match.call(factor, expression)
      known <- levels(factor(value(x)))
      if (is.null(expression$levels) && is.null(expression$labels)) {
        expression$levels <- bquote(union(.(known), levels(factor(.(x)))))
      }
      if (is.null(expression$levels)) expression$levels <- known
      expression
    },
    expression
  )
}

freeze_poly <- function(expression, value) {
  if (!is.null(expression$raw)) return(expression)
  arguments <- as.list(expression[-1])
  variables <- arguments[-length(arguments)]
  degree <- arguments[[length(arguments)]]
  coefs <- lapply(variables, function(x) attr(poly(c(na.omit(value(x))), degree), "coefs"))
  if (length(coefs) == 1) coefs <- coefs[[1]]
  as.call(c(quote(poly), unname(variables), degree = degree, coefs = list(coefs)))
}

freeze_cut <- function(expression, value) {
  count <- value(expression$breaks)
  if (length(count) > 1) return(expression)
  learned <- value(expression)
  ends <- range(value(expression$x), na.rm = TRUE)
  margins <- c(-1, rep(0, count - 1), 1) * diff(ends) / 1000
  expression$breaks <- seq(ends[1], ends[2], length.out = count + 1) + margins
  stopifnot(identical(value(expression), learned))
  expression
}

# Rule: a removed term costs no rows.
frozen_terms <- function(model, data) {
  variables <- as.list(attr(model, "variables"))[-1]
  in_terms <- if (length(labels(model)) > 0) which(rowSums(attr(model, "factors")) > 0)
  used <- c(attr(model, "response"), attr(model, "offset"), in_terms)
  variables[used] <- lapply(variables[used], freeze, data)
  variables[-used] <- list(quote(as.numeric(new)))
  attr(model, "predvars") <- as.call(c(quote(list), variables))
  model
}

# Rule: a factor is reduced to contrasts only when earlier terms span the rest of its term.
# R also counts an earlier term with further numeric variables, as x:z for the x of x:g.
spanning_terms <- function(model, is_factor) {
  codes <- attr(model, "factors")
  for (term in seq_along(labels(model))) {
    for (variable in which(codes[, term] == 1 & is_factor)) {
      rest <- replace(codes[, term] > 0, variable, FALSE)
      spans <- function(earlier) all(codes[rest, earlier] > 0) && all(is_factor[codes[, earlier] > 0 & !rest])
      if (any(rest) && !any(vapply(seq_len(term - 1), spans, NA))) codes[variable, term] <- 2L
    }
  }
  attr(model, "factors") <- codes
  model
}

# Rule: C() holds for the levels that are left. R forgets it when a level is dropped.
coding_of <- function(variable, levels) {
  if (called(variable) != "C" || length(variable) < 3) return(NULL)
  choice <- variable[[3]]
  if (!is.null(variable$base)) return(contr.treatment(levels, variable$base))
  if (called(choice) == "Treatment") {
    if (!choice[[2]] %in% levels) refuse("the reference level has no rows")
    return(contr.treatment(levels, match(choice[[2]], levels)))
  }
  paste0("contr.", sub("^diff$", "sdif", sub("contr.", "", tolower(deparse(choice)), fixed = TRUE)))
}

refuse <- function(reason) stop(errorCondition(reason, class = "refusal"))
