"""What a diagnosis returns."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl


@dataclass(frozen=True)
class Diagnosis:
    table: pl.DataFrame
    notes: list[str]  # the conclusion, in words
    flagged: list[str] = field(default_factory=list)  # what deserves attention, by name
    detail: Any = None  # what a picture of it needs
