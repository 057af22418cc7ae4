"""The call that reproduces a fit."""

from pathlib import PurePath

from partialpool.inference.result import Result


def call(result: Result) -> str:
    """Only the file's name is given: its folder is the author's own business."""
    request = result.request
    origin = result.engine.data.origin
    options: dict[str, object] = {"family": request.family}
    if request.likelihood.link != request.likelihood.links[0]:
        options["link"] = request.likelihood.link.name
    usual = {"method": "bayes", "seed": 0, "parameterization": "auto"}
    options |= {
        name: getattr(request, name)
        for name, value in usual.items()
        if getattr(request, name) != value
    }
    options |= {name: value for name, value in vars(request.reading).items() if value is not None}
    if request.own_noise:
        options["noise"] = "per-group"
    if request.effects_df:
        options["effects"] = f"student_t({request.effects_df:g})"
    if request.tolerance.stated:
        options["tolerance"] = request.tolerance.limit
    arguments = [
        repr(request.formula.text),
        repr(PurePath(origin.path).name) if origin.path else "data",
    ]
    arguments += [f"{name}={value!r}" for name, value in options.items()]
    given = {key: prior for key, prior in request.priors.given.items() if prior}
    if given:
        values = {
            key: str(p) if p.kind == "scipy" else repr(str(p) if p.known is None else p.known)
            for key, p in given.items()
        }
        arguments.append(
            f"priors={{{', '.join(f'{key!r}: {value}' for key, value in values.items())}}}"
        )
    uses_scipy = any(prior.kind == "scipy" for prior in given.values())
    imports = "import scipy.stats\n" if uses_scipy else ""
    return (
        f"{imports}import partialpool as pp\n\nfit = pp.fit(\n"
        + "".join(f"    {a},\n" for a in arguments)
        + ")"
    )
