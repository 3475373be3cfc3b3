"""The Flax networks of the workloads."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Mlp(nn.Module):
    """Dense layers with ReLU between them. The last width is the output's."""

    widths: tuple[int, ...]
    last: str = "head"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1], name=self.last)(x)


class Cnn(nn.Module):
    """Convolutions of stride 2, then an `Mlp`."""

    channels: tuple[int, ...]
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for channels in self.channels:
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        return Mlp(self.widths)(x)


class Autoencoder(nn.Module):
    """Narrows to a linear code of the last width, and mirrors back to pixel logits."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        code = Mlp(self.widths, last="code")(x)
        return Mlp((*self.widths[-2::-1], x[0].size))(code).reshape(x.shape)


class Transformer(nn.Module):
    """A causal, pre-norm transformer with learned positions."""

    vocabulary: int
    width: int
    layers: int
    heads: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x = _blocks(x, self.layers, self.heads, causal=True)
        return nn.Dense(self.vocabulary, name="head")(x)


class VisionTransformer(nn.Module):
    """The same blocks on 7 × 7 patches, whose mean is classified."""

    width: int
    layers: int
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        patches = x.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
        x = nn.Dense(self.width, name="embed_patches")(patches)
        x = _blocks(x, self.layers, self.heads, causal=False)
        return nn.Dense(10, name="head")(x.mean(1))


def _blocks(x: jax.Array, layers: int, heads: int, causal: bool) -> jax.Array:
    batch, length, width = x.shape
    x += nn.Embed(length, width)(jnp.arange(length))
    for _ in range(layers):
        qkv = nn.Dense(3 * width)(nn.LayerNorm()(x))
        q, k, v = jnp.split(qkv.reshape(batch, length, 3 * heads, -1), 3, 2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=causal)
        x += nn.Dense(width)(mixed.reshape(x.shape))
        hidden = nn.relu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
        x += nn.Dense(width)(hidden)
    return nn.LayerNorm()(x)


class Recurrent(nn.Module):
    """One layer of gated recurrent units."""

    vocabulary: int
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width // 2)(tokens)
        return nn.Dense(self.vocabulary, name="head")(nn.RNN(nn.GRUCell(self.width))(x))
