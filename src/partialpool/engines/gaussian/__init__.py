"""Normal rows: exact linear algebra."""
