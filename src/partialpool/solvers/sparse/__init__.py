"""Any terms and any row weights, by a sparse Cholesky factor."""
