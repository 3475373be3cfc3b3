"""Scaling: the diagonal of the inverse Hessian, as first guessed and then learned.

Each entry is its parameter's squared scale, in the models' unit of loss. One that is 0
is not yet known.
"""

import math

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import safe_sqrt
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.quasi_newton import step_length
from curvopt.optimizers.quasi_newton.evaluation import Point
from curvopt.optimizers.quasi_newton.limited import LimitedModelState, Pair

# The first step moves the params by about this share of their scales.
_FIRST_STEP = 0.01
# Up to this many params each have a meaning and a unit. In a network, a weight that
# is near zero is so by chance, and its neighbours tell its scale better.
_MOST_DISTINCT = 8
# Chance explains this variance of log sizes. Normal draws have π²/8, and layers differ.
_CHANCE = 4.0
# A slope that changed by less than this share of itself was left alone.
_UNCHANGED = 0.01
# A diagonal must fit a pair this many times better than one scale for all would.
_CLEARLY = 2
# How many pairs judge an entry, and the most by which they can find it too small.
_JUDGES, _MOST_SHORTFALL = 10, 256.0
# Entries. Fewer pairs judge where more would not stay in a CPU's cache.
_CACHED = 2**20


def first_model(
    space: Space, start: Point, value: jax.Array, eps: float
) -> tuple[Vector, jax.Array, jax.Array]:
    """The diagonal, the unit of loss that it is in, and the first trust region.

    A parameter's scale is its own size. One that starts at zero takes the distance
    over which its slope would change the loss by a unit. Among n params, each is drawn
    towards the typical one, by at most a factor of n / 8 for a size and its square
    for a distance.
    """
    info, count = jnp.finfo(space.dtype), max(space.size, 1)
    sizes, slopes = jax.tree.map(jnp.abs, tuple(start))
    unit = space.dot(sizes, slopes) / math.sqrt(count)
    for other in jnp.abs(value), space.sum(lambda g: g / count, slopes), 1:
        unit = jnp.where(unit > 0, unit, other)
    unit = jnp.clip(unit, info.tiny, 1 / info.tiny)
    least, most = 4 * float(info.tiny) ** 0.5, float(info.max) ** 0.5 / 4
    distances = [1 / jnp.clip(g / unit, 1 / most, 1 / least) for g in slopes]

    sized = [x > 0 for x in sizes]
    sloped = [(x == 0) & (g > 0) for x, g in zip(sizes, slopes, strict=True)]
    typical, trust_in_sizes = _log_mean_and_trust(space, sizes, sized)
    typical_distance, trust_in_distances = _log_mean_and_trust(space, distances, sloped)
    total = space.sum(lambda x: x, sizes)
    typical = jnp.where(total > 0, typical, typical_distance)
    # A slope that is zero but for rounding must not make a scale of any size.
    longest = jnp.where(total > 0, total / eps**0.5, info.max)
    # Many sizes that are alike show a network, where symmetry can make a bias's slope
    # as small as it likes.
    many = space.sum(lambda c: c.astype(space.dtype), sized) > _MOST_DISTINCT
    longest = jnp.where(many & (trust_in_sizes == 0), total, longest)
    spread = max(1.0, count / _MOST_DISTINCT)

    def scale(x: jax.Array, g: jax.Array, distance: jax.Array) -> jax.Array:
        guess = jnp.where(x > 0, x, distance)
        trust = jnp.where(x > 0, trust_in_sizes, trust_in_distances)
        drawn = jnp.exp(typical + trust * (jnp.log(guess) - typical))
        own = jnp.clip(drawn, x / spread, jnp.clip(distance, x, x * spread))
        borrowed = jnp.minimum(jnp.clip(drawn, distance / spread**2, distance), longest)
        known = jnp.clip(jnp.where(x > 0, own, borrowed), least, most)
        return jnp.where((x > 0) | (g > 0), known, 0)

    scales = jax.tree.map(scale, sizes, slopes, distances)
    room = max(_FIRST_STEP, 8 * eps) * space.dot(scales, slopes)
    return jax.tree.map(jnp.square, scales), unit, jnp.minimum(room, info.max)


def _log_mean_and_trust(
    space: Space, guesses: Vector, counted: Vector
) -> tuple[jax.Array, jax.Array]:
    """Their mean log, and the share of its variance that chance does not explain."""
    logs = jax.tree.map(lambda x, c: jnp.log(jnp.where(c, x, 1)), guesses, counted)
    count = jnp.maximum(space.sum(lambda c: c.astype(space.dtype), counted), 1)
    mean = space.sum(lambda x: x, logs) / count
    variance = space.sum(jnp.square, logs) / count - mean**2
    return mean, 1 - _CHANCE / jnp.maximum(variance, _CHANCE)


def grown(diagonal: Vector, g: Vector, y: Vector, too_short: jax.Array) -> Vector:
    """After a first step that was too short, raises the entries that it left alone.

    Were all to grow alike, those that were right would soon be far too large.
    """

    def entry(d: jax.Array, g: jax.Array, y: jax.Array) -> jax.Array:
        larger = jnp.minimum(step_length.GROWTH * d, jnp.finfo(d.dtype).max)
        return jnp.where(too_short & (jnp.abs(y) < _UNCHANGED * jnp.abs(g)), larger, d)

    return jax.tree.map(entry, diagonal, g, y)


def learned(
    model: LimitedModelState, space: Space, pair: Pair, g: Vector, has_pairs: jax.Array
) -> Vector:
    """The diagonal of a rescaled BFGS update (Gilbert and Lemaréchal, 1989).

    That update is slow to raise an entry, since a parameter whose scale is too small
    has little part in any step. So an entry also rises towards the ratio of its
    parameter's recent changes to its slope's.
    """
    (s, y, curvature), info = pair, jnp.finfo(space.dtype)
    old, memory = model.diagonal, len(model.pair_curvatures)

    def energy(d: jax.Array, s: jax.Array) -> jax.Array:
        return s * (s / jnp.where(d > 0, d, 1))

    stiffening = space.sum(lambda d, y: y * (d * y), old, y) / curvature
    total = space.sum(energy, old, s)
    typical = space.sum(lambda s: s * (s / total), s) / stiffening
    # Entries that drift apart for no clear gain are drawn together again.
    uniform = space.sum(lambda y: y * (y / curvature), y) * typical < _CLEARLY
    ages = jnp.arange(min(_JUDGES, memory // 2, _CACHED // max(space.size, 1)))
    places = (model.pairs - 1 - ages) % memory
    counts = (ages < model.pairs) & has_pairs
    weights = jnp.where(
        counts, 1 / jnp.where(counts, model.pair_curvatures[places], 1), 0
    )

    def recent(ring: jax.Array, new: jax.Array) -> jax.Array:
        rows = (ring[place] for place in places)
        squares = sum(row * (row * w) for row, w in zip(rows, weights, strict=True))
        return safe_sqrt(squares + new * (new / curvature))

    def updated(*pieces: jax.Array) -> jax.Array:
        d, s, y, g, param_changes, grad_changes = pieces
        change = stiffening * (1 - energy(d, s) / total) + (d * y) * (y / curvature)
        new = d / jnp.maximum(change, info.eps)
        moves, responses = recent(param_changes, s), new * recent(grad_changes, y)
        shortfall = moves / jnp.where((responses > 0) & (s != 0), responses, jnp.inf)
        new *= jnp.sqrt(jnp.sqrt(jnp.clip(shortfall, 1, _MOST_SHORTFALL)))
        new = jnp.where(uniform, safe_sqrt(new) * safe_sqrt(typical), new)
        # With this entry, its parameter alone would account for the pair's curvature.
        squares = y * (y / curvature) + g * (g / curvature)
        sloped = squares > info.tiny
        whole = jnp.where(sloped, 1 / jnp.where(sloped, squares, 1), 0)
        first = whole if space.size <= _MOST_DISTINCT else jnp.minimum(whole, typical)
        new = jnp.where(d > 0, jnp.clip(new, info.tiny, info.max), first)
        return jnp.where(jnp.isnan(new), d, new)

    return jax.tree.map(updated, old, s, y, g, model.param_changes, model.grad_changes)
