"""Arrays, small matrices, special functions, distributions, threads and costs."""
