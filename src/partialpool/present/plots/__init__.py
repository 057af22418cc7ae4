"""Pictures. Importing one of these loads matplotlib."""
