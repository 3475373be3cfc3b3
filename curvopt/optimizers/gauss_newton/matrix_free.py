"""Many params and residuals: conjugate gradients, preconditioned by a sketch of J."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from curvopt.core.trees import Tree
from curvopt.optimizers.gauss_newton.model import Model
from curvopt.optimizers.gauss_newton.residuals import Chunk, Residuals

# The sketch has up to so many rows and entries, and is made so many rows at a time.
_MOST_ROWS, _MOST_ENTRIES, _LEAST_ROWS, _ROWS_AT_ONCE = 1024, 2**25, 4, 8
_ROWS_PER_PARAM = 4
_MOST_ITERATIONS, _TOLERANCE = 50, 1e-5
# The preconditioner is a difference, which must stay this many roundings above zero.
_ROUNDINGS = 100


class MatrixFree(Model):
    """Keeps a sketch S = ΩJ with random signs Ω, and residuals as Jᵀr."""

    corrections, good = 1, 0.5

    def __init__(self, residuals: Residuals, pinned: jax.Array) -> None:
        super().__init__(residuals, pinned)
        self.norm = residuals.norm(self.x)
        self.gradient = self.reduced = self.reduce(self.x, None)
        self._sketch = self._unpinned(self._sketched())
        self.columns = jnp.sqrt(jnp.einsum("ij,ij->j", self._sketch, self._sketch))
        # Signs may cancel by chance, but no column is shorter than its slope.
        self.columns = jnp.maximum(self.columns, jnp.abs(self.gradient))

    def prepare(self, mobility: jax.Array) -> None:
        self._sketch *= mobility
        self._spectrum = jnp.linalg.eigh(self._sketch @ self._sketch.T)

    def factor(self, mobility: jax.Array, damping: jax.Array) -> Tree:
        return mobility, damping

    def solve(self, factor: Tree, reduced: jax.Array) -> jax.Array:
        (mobility, damping), (values, vectors) = factor, self._spectrum
        # What the sketch missed is taken to be as steep as the least that it found.
        rest = jnp.maximum(values[0], _ROUNDINGS * self.least_damping * values[-1])

        def precondition(t: jax.Array) -> jax.Array:
            weights = (self._sketch @ t) @ vectors / (values + rest + damping)
            return t - (vectors @ weights) @ self._sketch

        found, _ = jax.scipy.sparse.linalg.cg(
            lambda t: mobility * self.image(mobility * t) + damping * t,
            mobility * reduced,
            tol=_TOLERANCE,
            maxiter=_MOST_ITERATIONS,
            M=precondition,
        )
        return -mobility * found

    def image(self, step: jax.Array) -> jax.Array:
        def pushed(chunk: Chunk) -> jax.Array:
            push = jax.linearize(chunk.residuals, self.x)[1]
            return jax.linear_transpose(push, self.x)(
                push(step) / self.unit / self.unit
            )[0]

        return self._summed(pushed)

    def gain(self, step: jax.Array) -> jax.Array:
        return -step @ (2 * self.reduced + self.image(step))

    def reduce(self, x: jax.Array, kept: Any) -> jax.Array:
        def pulled(chunk: Chunk) -> jax.Array:
            pull = jax.vjp(chunk.residuals, self.x)[1]
            return pull(chunk.residuals(x) / self.unit / self.unit)[0]

        return self._summed(pulled)

    def _summed(self, term: Any) -> jax.Array:
        zero = jnp.zeros_like(self.x)
        return self._unpinned(self.residuals.fold(lambda s, c: s + term(c), zero))

    def _sketched(self) -> jax.Array:
        """Each chunk adds random sums of its rows to its share of the sketch's."""
        x, size = self.x, self.residuals.size
        rows = min(_MOST_ROWS, _MOST_ENTRIES // x.size, _ROWS_PER_PARAM * x.size)
        rows = max(rows, _LEAST_ROWS)

        def visit(carry: tuple, chunk: Chunk) -> tuple:
            sketch, first, key = carry
            own = chunk.kind.shards * chunk.length * chunk.kind.width
            count = min(math.ceil(rows * own / size), rows)
            # A row sums over few points, so the whole sketch costs about one gradient.
            length = math.ceil(chunk.length / count)
            starts = jnp.arange(count) * chunk.length // count
            repeats = count * length / chunk.length
            keys = jax.random.split(key, count + 1)

            def row(start_and_key: tuple) -> jax.Array:
                start, key = start_and_key
                r, pull = jax.vjp(chunk.part(start, length).residuals, x)
                signs = jax.random.rademacher(key, r.shape, r.dtype)
                return pull(signs / (self.unit * math.sqrt(repeats)))[0]

            found = jax.lax.map(
                row, (starts, keys[1:]), batch_size=min(count, _ROWS_AT_ONCE)
            )
            places = (first + jnp.arange(count, dtype=jnp.int32)) % rows
            return sketch.at[places].add(found), (first + count) % rows, keys[0]

        start = jnp.zeros((rows, x.size), x.dtype), jnp.int32(0), jax.random.key(0)
        return self.residuals.fold(visit, start)[0]
