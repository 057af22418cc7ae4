"""partialpool fit"""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

from partialpool.cli.options import ROWS, Data, Formula, ModelOptions, Output
from partialpool.data.output import REPORT_ENDINGS, check_destination
from partialpool.data.read.files import input_paths
from partialpool.present.summary import places
from partialpool.present.text import table_lines


def fit(
    data: Data,
    formula: Formula,
    /,
    *,
    report: Path | None = None,
    transform: Literal["exp"] | None = None,
    model: ModelOptions = ModelOptions(),
    output: Output = Output(),
) -> None:
    """Estimate each group's value, with an interval.

    ```
    partialpool fit cells.csv "fade ~ (1 | cell)"
    partialpool fit trials.csv "y | se(se) ~ (1 | study)" --level 0.9
    partialpool fit rats.csv "tumours | trials(rats) ~ (1 | experiment)" \\
        --family beta-binomial --prior "dispersion=flat" --out groups.csv
    ```

    Args:
        report: Also write a self-contained .html report.
        transform: Also give the coefficients as ratios, such as odds ratios.
    """
    output.check(data)
    if report is not None:
        check_destination(report, input_paths(data), REPORT_ENDINGS)
    fitted = model.fit(data, formula)
    groups = fitted.groups(output.level)
    printed = output.format == "table" and output.out is None  # whose headings say where
    document = {
        "population": fitted.population(output.level),
        "groups": groups,
        "accuracy": asdict(fitted.accuracy)
        | {"met": fitted.accuracy.met, "route": [step._asdict() for step in fitted.accuracy.route]},
        "notes": [*([] if printed else places(fitted._result)), *fitted.notes],
    }
    text = fitted.summary(output.level, ROWS, notes=False) if output.format == "table" else ""
    if transform:
        document["ratios"] = ratios = fitted.population(output.level, transform=transform)
        text += "\n".join(["\n\nAs ratios", *("  " + line for line in table_lines(ratios))])
    output.emit(text, groups, document)
    if report is not None:
        fitted.report(report, output.level)
