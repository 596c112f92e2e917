# Times one R snippet in a process of its own. See run.py for the protocol.
arguments <- commandArgs(trailingOnly = TRUE)
folder <- arguments[2]
f <- arguments[3]
if (arguments[1] == "fixest") {
  library(fixest)
  setFixest_nthreads(parallel::detectCores())
}

read_column <- function(name) {
  path <- file.path(folder, name)
  if (startsWith(name, "g")) readLines(path) else readBin(path, "double", file.size(path) / 8)
}
d <- as.data.frame(sapply(readLines(file.path(folder, "names")), read_column, simplify = FALSE))
eval(parse(text = arguments[4]))
snippet <- parse(text = arguments[5])
now <- function() as.numeric(Sys.time())

invisible(gc())
cat("start\n")
invisible(readLines(file("stdin"), 1))
slow <- 15 # seconds: a run this long is not repeated
times <- c()
while (!length(times) || (times[1] < slow && sum(times[-1]) < as.numeric(arguments[6]))) {
  start <- now()
  value <- eval(snippet)
  times <- c(times, now() - start)
  if (length(times) == 1) cat("stop\n")
}
cat(sprintf("%.17g", c(value, times)), "\n")
