"""The `partialpool` command."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from cyclopts import App, CycloptsError, Group

from partialpool.cli import answers, averages, over_time, population, trust
from partialpool.cli.fit import fit
from partialpool.cli.mcmc import funnel
from partialpool.cli.plot import plot
from partialpool.errors import InputError, printable_lines
from partialpool.version import __version__

app = App(
    name="partialpool",
    version=__version__,
    help="""Bayesian partial pooling of grouped data, without MCMC.

    ```
    partialpool fit cells.csv "fade ~ (1 | cell)"
    partialpool fit --help
    ```
    """,
    result_action="return_value",
)
_COMMANDS: dict[str, list[Any]] = {
    "Fit": [fit, plot],
    "Answers": [
        answers.predict,
        averages.average,
        averages.effect,
        answers.rank,
        answers.contrast,
        answers.probability,
        over_time.crossing,
        over_time.life,
    ],
    "Population": [population.means, population.hypothesis, population.terms, population.variance],
    "Meta-analysis": [averages.effect_sizes, averages.heterogeneity],
    "Trust": [
        trust.check,
        over_time.backtest,
        trust.residuals,
        trust.loo,
        trust.compare,
        trust.sensitivity,
        funnel,
    ],
    "Design": [trust.study, trust.simulate],
}
for heading, commands in _COMMANDS.items():
    group = Group.create_ordered(heading)
    for command in commands:
        app.command(command, group=group)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    elif isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the letters of a label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except (InputError, CycloptsError) as error:
        print(f"Error: {printable_lines(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:  # such as a full disk under standard output
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
