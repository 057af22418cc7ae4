import os

# The suite runs one process on each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
