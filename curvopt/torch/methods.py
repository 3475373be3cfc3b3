"""The optimizers that take each tensor alone."""

import torch
from torch.optim.optimizer import ParamsT

from curvopt.optimizers.angulargrad import Variant, angulargrad
from curvopt.optimizers.kronecker.builders import kronecker
from curvopt.optimizers.low_rank.builders import low_rank
from curvopt.torch import blocks
from curvopt.torch.blocks import Block, Layout
from curvopt.torch.optimizer import Group, Optimizer


class PerTensor(Optimizer):
    """Each tensor has its own state and count, as under PyTorch's optimizers."""

    def _grouped(
        self, params: list[torch.Tensor], layouts: list[Layout]
    ) -> list[Block]:
        return blocks.stacks(params, layouts)


class AngularGrad(PerTensor):
    """`curvopt.angulargrad`, whose arguments these are."""

    _oriented = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        variant: Variant = "cos",
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, angulargrad, **adam, variant=variant)


class LowRank(PerTensor):
    """`curvopt.low_rank`, whose arguments these are, in place of AdamW.

    Examples:
      >>> import curvopt.torch, torch
      >>> model = torch.nn.Linear(4, 3)
      >>> optimizer = curvopt.torch.LowRank(model.parameters(), lr=0.015)
      >>> model(torch.ones(4)).sum().backward()
      >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.015,
        betas: tuple[float, float] = (0.93, 0.93),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        rank: int = 16,
        stacked: int = 0,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, low_rank, **adam, rank=rank, stacked=stacked)

    def _layouts(self, params: list[torch.Tensor], group: Group) -> list[Layout]:
        """The rule reads a matrix either way round, which spares two slow copies."""

        def cheapest(param: torch.Tensor, layout: Layout) -> Layout:
            if [axis for axis in layout.axes if param.shape[axis] > 1] != [1, 0]:
                return layout
            return Layout(tuple(range(param.ndim)), (("transposed", True),))

        return list(map(cheapest, params, super()._layouts(params, group)))


class Kronecker(PerTensor):
    """`curvopt.kronecker`, whose arguments these are: SOAP."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        block_size: int = 128,
        refresh_every: int = 20,
        stacked: int = 0,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {
            "block_size": block_size,
            "refresh_every": refresh_every,
            "stacked": stacked,
        }
        super().__init__(params, kronecker, **adam, **own)
