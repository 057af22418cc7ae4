"""partialpool fit"""

from dataclasses import asdict

from partialpool.cli.options import ROWS, Data, Formula, Model, Output


def fit(
    data: Data, formula: Formula, /, *, model: Model = Model(), output: Output = Output()
) -> None:
    """Estimate each group's value, with an interval.

    ```
    partialpool fit cells.csv "fade ~ (1 | cell)"
    partialpool fit trials.csv "y | se(se) ~ (1 | study)" --level 0.9
    partialpool fit rats.csv "tumours | trials(rats) ~ (1 | experiment)" \\
        --family beta-binomial --prior "dispersion=flat" --out groups.csv
    ```
    """
    output.check(data)
    fitted = model.fit(data, formula)
    groups = fitted.groups(output.level)
    document = {
        "population": fitted.population(output.level),
        "groups": groups,
        "accuracy": asdict(fitted.accuracy) | {"met": fitted.accuracy.met},
        "notes": fitted.notes,
    }
    text = fitted.summary(output.level, ROWS, notes=False) if output.format == "table" else ""
    output.emit(text, groups, document)
