"""Linear algebra that integrates normal effects out."""
