"""A user's optimizers, as contestants and as code."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

import curvopt
from curvopt.bench import contestants
from curvopt.bench.problem import Contestant
from curvopt.core.trees import Tree, nodes_of

_MODULES = {"curvopt": curvopt, "optax": optax, "optax.contrib": optax.contrib}
_REMARKS = {
    curvopt.QuasiNewtonState: "pass value=loss; end with curvopt.best_params",
    optax.contrib.ScheduleFreeState: "end with optax.contrib.schedule_free_eval_params",
}
# Stands for the schedule in an entrant's code.
_RATE = "\0"


class Entrant(NamedTuple):
    """A contestant, and the code that builds it."""

    contestant: Contestant
    template: str

    def code(self, schedule: str) -> str:
        """The line that builds it with a schedule."""
        return "tx = " + self.template.replace(_RATE, schedule)

    def with_remark(self, state: optax.OptState) -> "Entrant":
        """Its code, with what else a loop must do to repeat the run."""
        if not (nodes := nodes_of(state, *_REMARKS)):
            return self
        return self._replace(template=f"{self.template}  # {_REMARKS[type(nodes[0])]}")


def defaults(params: Tree, full_batch: bool) -> dict[str, Any]:
    """AdamW, and those of ours that suit the problem."""
    field: dict[str, Any] = {"AdamW": optax.adamw}
    if full_batch:
        field["quasi_newton"] = curvopt.quasi_newton
    state = jax.eval_shape(curvopt.scale_by_kronecker().init, params)
    if any(x.ndim for x in jax.tree.leaves((state.row_bases, state.column_bases))):
        field["kronecker"] = curvopt.kronecker
    return field | {"ROC": curvopt.roc, "AngularGrad": curvopt.angulargrad}


def entrants(optimizers: Any) -> list[Entrant]:
    """From a mapping of names to optimizers, or a list of optimizers."""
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
    return [_entrant(name, value, f"optimizers[{key!r}]") for name, key, value in named]


def _entrant(name: str, value: Any, reference: str) -> Entrant:
    if _is_built(value):
        return Entrant(Contestant(name, lambda _: value, None), reference)
    tuned = _accepts(value, 1.0)
    if not tuned and not _accepts(value):
        raise TypeError(
            f"`{reference}` must be an Optax transformation, or a function that makes "
            f"one from a learning rate alone; got {value!r}. Fix its other arguments "
            "with functools.partial."
        )

    def build(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        tx = value(rate) if tuned else value()
        if not _is_built(tx):
            raise TypeError(f"`{reference}` must make a transformation; got {tx!r}.")
        return tx

    function, keywords = _spelling(value) or (reference, [])
    arguments = ", ".join([_RATE] * tuned + keywords)
    rate = contestants.start_rate(value) if tuned else None
    return Entrant(Contestant(name, build, rate), f"{function}({arguments})")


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
    for prefix, module in _MODULES.items():
        if getattr(module, name, None) is value:
            name = f"{prefix}.{name}"
            break
    else:
        # A wrapper may have borrowed its name from the function inside.
        if getattr(value, "__globals__", {}).get(name) is not value:
            return None
    return name, [f"{key}={fixed!r}" for key, fixed in keywords.items()]


def _is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False
