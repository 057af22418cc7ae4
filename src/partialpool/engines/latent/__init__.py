"""Any likelihood with normal effects: corrected expectation propagation. docs/method.md derives it."""
