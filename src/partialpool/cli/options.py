"""Options that the commands share, and how results are printed."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from cyclopts import Parameter

from partialpool.api.findings import Findings
from partialpool.api.fitted import Fit, fit
from partialpool.data.output import check_destination, csv_text, json_text, write_table, write_whole
from partialpool.data.read.files import input_paths
from partialpool.errors import AccuracyWarning, DataWarning, InputError, printable_lines, quoted
from partialpool.present.summary import note_lines, places
from partialpool.present.text import table_lines
from partialpool.spec.options import probabilities

Data = Annotated[
    str,
    Parameter(
        help="A CSV, TSV, Excel, Parquet or JSON Lines file, or - for standard input.",
        allow_leading_hyphen=True,
    ),
]
Formula = Annotated[str, Parameter(help='The model, in quotes: "y ~ x + (1 | group)".')]


Term = Annotated[str | None, Parameter(help="Which of a group's values, where it has several.")]
Factor = Annotated[str | None, Parameter(help="Which groups, where there are several kinds.")]
Scale = Annotated[
    Literal["data", "model"] | None,
    Parameter(
        help="With a response such as log(y): whether numbers are in y itself, or as modelled."
    ),
]
Groups = Annotated[
    Literal["own", "typical", "average"],
    Parameter(
        help="Each group effect is that of the row's label, zero, or integrated over the population."
    ),
]
Direction = Annotated[
    Literal["up", "down"] | None,
    Parameter(help="Which way the curves cross the threshold; by default as they go."),
]
ROWS = 100  # of a table in the terminal


def parse_pairs(
    option: str, form: str, pairs: Sequence[str] | None, numbers: bool = False
) -> dict[str, Any]:
    """With `numbers`, values that read as numbers become so."""
    parsed: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, value = (side.strip() for side in pair.rpartition("="))
        if not equals or name in parsed:
            raise InputError(f"{option} {quoted(pair)} should read {form}, once for each name.")
        parsed[name] = value
        with suppress(ValueError):
            parsed[name] = float(value) if numbers else value
    return parsed


def places_of(fitted: Fit, term: str | None, factor: str | None) -> list[str]:
    return places(fitted._result, [fitted._term(term, factor)])


def print_notes(notes: Sequence[str]) -> None:
    for line in note_lines(notes):
        print(line, file=sys.stderr)


@contextmanager
def warnings_as_notes() -> Iterator[list[str]]:
    """The list has the messages of the block's warnings once it has ended."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield notes
    notes += [str(warning.message) for warning in caught]


def check_picture(path: Path, *inputs: str) -> None:
    check_destination(
        path, [p for name in inputs for p in input_paths(name)], [".png", ".svg", ".pdf"]
    )


def save_picture(figure: Any, path: Path) -> None:
    write_whole(path, lambda draft: figure.savefig(draft, dpi=180))


@Parameter(name="*", group="Model", negative=())
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    family: str | None = None
    """Such as normal, lognormal, weibull, binomial, poisson, negative-binomial or ordinal. A wrong name lists all."""
    link: str | None = None
    """logit, probit or cloglog for proportions and ratings; identity or log for normal rows."""
    prior: list[str] | None = None
    """NAME=PRIOR, such as "sd=half_normal(1)" or "sigma=0.6". May be repeated."""
    method: str = "bayes"
    """bayes; a plug-in method, ml, reml or james-stein; or nuts."""
    noise: str = "shared"
    """shared, or per-group for a partially pooled sigma in each group."""
    effects: str = "normal"
    """normal, or "student_t(4)" for heavy tails."""
    tolerance: float | None = None
    """The numerical error allowed, in posterior SDs. By default 0.01, 0.05 or 0.15, as time allows."""
    seed: int | None = None
    """Makes draws and simulated data repeat. Summaries always do."""

    parameterization: str = "auto"
    """For NUTS: auto, centered or noncentered."""

    sheet: str | None = None
    """Of a workbook: its name, or its number from 1."""

    encoding: str | None = None
    """Of a text file that is not Unicode, cp1252 or cp949, such as shift_jis."""

    def keywords(self) -> dict[str, Any]:
        options = vars(self) | {"priors": parse_pairs("--prior", "NAME=PRIOR", self.prior)}
        del options["prior"]
        return {name: value for name, value in options.items() if value is not None}

    def fit(self, data: str, formula: str) -> Fit:
        with warnings.catch_warnings():  # they come out among the notes
            warnings.simplefilter("ignore", DataWarning)
            warnings.simplefilter("ignore", AccuracyWarning)
            return fit(formula, data, **self.keywords())


@Parameter(name="*", group="Output", negative=())
@dataclass(frozen=True, kw_only=True)
class Output:
    level: float = 0.95
    """The probability that an interval holds."""
    format: Literal["table", "csv", "json"] = "table"
    """What goes to standard output."""
    out: Path | None = None
    """Also write the table to this .csv, .tsv, .xlsx, .parquet or .json file."""

    def check(self, *inputs: str) -> None:
        probabilities(self.level)
        if self.out is not None:
            check_destination(self.out, [path for name in inputs for path in input_paths(name)])

    def emit(
        self,
        text: str,
        table: pl.DataFrame,
        document: Mapping[str, Any],
        notes_in_text: bool = False,
    ) -> None:
        """`document` is the JSON form; its notes go to stderr."""
        if self.out is not None:
            write_table(self.out, table, document)
        if self.format == "table":
            print(text)
        elif self.format == "json":
            sys.stdout.write(json_text(document))
        else:  # a pipe must get the labels unchanged
            sys.stdout.write(
                printable_lines(csv_text(table)) if sys.stdout.isatty() else csv_text(table)
            )
        sys.stdout.flush()
        print_notes(() if notes_in_text and self.format == "table" else document["notes"])

    def findings(self, findings: Findings) -> None:
        document = {"table": findings.table, "flagged": findings.flagged, "notes": findings.notes}
        self.emit(str(findings), findings.table, document, notes_in_text=True)

    def table(self, table: pl.DataFrame, notes: list[str]) -> None:
        self.emit("\n".join(table_lines(table, ROWS)), table, {"table": table, "notes": notes})
