"""From a table's cells to the model's own columns, checked and complete."""
