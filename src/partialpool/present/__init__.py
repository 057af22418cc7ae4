"""Results for people: text, pictures and reports."""
