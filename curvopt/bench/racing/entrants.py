"""A user's optimizers, as contestants and as code."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import optax

import curvopt
from curvopt.bench.baselines.optimizers import lbfgs, muon
from curvopt.bench.racing import contestants
from curvopt.bench.racing.problem import Contestant
from curvopt.core.trees import Tree, nodes_of
from curvopt.optimizers.matrices import matrix_shapes

_HOMES = {
    "curvopt": curvopt,
    "curvopt.bench": SimpleNamespace(muon=muon),
    "optax": optax,
    "optax.contrib": optax.contrib,
}
_REMARKS = {
    curvopt.GaussNewtonState: "pass residual_fn; or call curvopt.least_squares",
    curvopt.QuasiNewtonState: "pass value=loss; end with curvopt.best_params",
    optax.ScaleByZoomLinesearchState: "pass value, grad and value_fn",
    optax.contrib.ScheduleFreeState: "end with optax.contrib.schedule_free_eval_params",
}
# Stand for the schedule, and for the tuned settings, in an optimizer's code.
RATE, SETTINGS = "\0", "\1"


def remark(state: optax.OptState) -> str:
    """A comment on what else a loop must do to repeat the run, if anything."""
    nodes = nodes_of(state, *_REMARKS)
    return f"  # {_REMARKS[type(nodes[0])]}" if nodes else ""


def defaults(
    params: Tree, full_batch: bool, residuals: bool = False
) -> dict[Contestant, str]:
    """The baselines, the usual one first, and those of ours that suit the problem."""
    first, field = {}, {"AdamW": optax.adamw}
    if full_batch:
        first[lbfgs(optax.tree.size(params))] = f"tx = optax.lbfgs({SETTINGS})"
        field["quasi_newton"] = curvopt.quasi_newton
    if full_batch and residuals:
        field["gauss_newton"] = curvopt.gauss_newton
    shapes = matrix_shapes(jax.eval_shape(lambda: params), None)
    if any(shape.rows > 1 for shape in shapes):
        field |= {
            "Muon": muon,
            "low_rank": curvopt.low_rank,
            "kronecker": curvopt.kronecker,
        }
    return first | entrants(
        field | {"ROC": curvopt.roc, "AngularGrad": curvopt.angulargrad}
    )


def entrants(optimizers: Any) -> dict[Contestant, str]:
    """The contestants in a dict or a list, each with the line that builds it."""
    if isinstance(optimizers, Mapping):
        named = [(str(key), key, value) for key, value in optimizers.items()]
    elif isinstance(optimizers, (list, tuple)) and not _is_built(optimizers):
        named = [(_name(value, i), i, value) for i, value in enumerate(optimizers)]
    else:
        raise TypeError(
            "`optimizers` must be a dict or a list, such as "
            "[optax.adamw, curvopt.kronecker]."
        )
    names = [name for name, *_ in named]
    if not names:
        raise ValueError("`optimizers` is empty. Leave it out to get the default ones.")
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(
            f"`optimizers` has {repeated.pop()!r} twice. Name each one, in a dict."
        )
    return dict(_entrant(name, value, f"optimizers[{k!r}]") for name, k, value in named)


def _entrant(name: str, value: Any, reference: str) -> tuple[Contestant, str]:
    if _is_built(value):
        return Contestant(name, lambda _: value), f"tx = {reference}"
    # L-BFGS takes a rate too, but that would undo its line search.
    tuned = value is not optax.lbfgs and _accepts(value, 1.0)
    if not tuned and not _accepts(value):
        raise TypeError(
            f"`{reference}` must be an Optax transformation, or a function that makes "
            f"one from a learning rate alone; got {value!r}. Fix its other arguments "
            "with functools.partial."
        )

    def build(rate: Any, **settings: Any) -> optax.GradientTransformation:
        tx = value(rate, **settings) if tuned else value()
        if not _is_built(tx):
            raise TypeError(f"`{reference}` must make a transformation; got {tx!r}.")
        return tx

    function, keywords = _spelling(value) or (reference, [])
    known = contestants.known(value)
    # A user who has fixed some arguments means the others to keep their defaults.
    choices = known.choices if known.build is value else {}
    arguments = ", ".join([RATE] * tuned + keywords + [SETTINGS] * bool(choices))
    contestant = Contestant(name, build, known.rate if tuned else None, choices=choices)
    return contestant, f"tx = {function}({arguments})"


def _is_built(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _accepts(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _name(value: Any, index: int) -> str:
    if spelling := _spelling(value):
        function, keywords = spelling
        return ", ".join([function.rpartition(".")[2], *keywords])
    return f"optimizers[{index}]"


def _spelling(value: Any) -> tuple[str, list[str]] | None:
    """The function's name and its fixed keywords, if they can be written as code."""
    keywords = {}
    if isinstance(value, functools.partial) and not value.args:
        value, keywords = value.func, value.keywords
    name = getattr(value, "__name__", "")
    if not name.isidentifier() or not all(map(_is_literal, keywords.values())):
        return None
    homes = [f"{at}." for at, m in _HOMES.items() if getattr(m, name, None) is value]
    # A wrapper may have borrowed its name from the function inside.
    if not homes and getattr(value, "__globals__", {}).get(name) is not value:
        return None
    name = "".join(homes[:1]) + name
    return name, [f"{key}={fixed!r}" for key, fixed in keywords.items()]


def _is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False
