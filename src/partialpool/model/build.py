"""The one place where a request and its data become a model."""

from partialpool.data.reduced import Reduced
from partialpool.likelihoods import CONJUGATE
from partialpool.model.base import Model
from partialpool.model.conjugate import ConjugateModel
from partialpool.model.curve import CurveModel
from partialpool.model.glmm import Glmm
from partialpool.model.normal import NormalModel
from partialpool.request import Request


def build_model(request: Request, data: Reduced) -> Model:
    if request.family in CONJUGATE:
        return ConjugateModel.of(request, data)
    if request.formula.curve:
        return CurveModel.of(request, data)
    if data.merging == "squares":
        return NormalModel.of(request, data)
    return Glmm.of(request, data)
