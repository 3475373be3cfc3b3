"""Hugging Face's GPT-2 on Tiny Shakespeare, in the one harness."""

import copy
import functools
import multiprocessing
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pytorch_optimizer
import torch
import transformers

import curvopt.torch
from curvopt.bench.baselines.optimizers import B2, DECAY, NESTEROV
from curvopt.bench.problems import datasets
from curvopt.bench.racing import schedule, standings
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.results import NUMBER
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.trainer import Loop, Stretch
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports.report import Report

PRETRAINED, _CONTEXT = "distilbert/distilgpt2", 64
Optimizers = list[torch.optim.Optimizer]


class Task(NamedTuple):
    """A model, and how long it trains.

    Attributes:
      name: "scratch" or "fine-tune".
      steps: Of a run.
      batch_size: In windows of 64 tokens.
      held_out: The windows in each of the validation and test sets.
      stretch: The steps that are timed together.
      rate_factor: On each contestant's usual rate, where its tuning starts.
      device: PyTorch's.
      folders: Of the data.
    """

    name: str
    steps: int
    batch_size: int
    held_out: int
    stretch: int
    rate_factor: float
    device: str = "cpu"
    folders: Sequence[Path] = ()

    def model(self, seed: int) -> Any:
        """Without dropout, which would only add noise to such short runs."""
        drops: dict = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        if self.name == "fine-tune":
            model = transformers.GPT2LMHeadModel.from_pretrained(PRETRAINED, **drops)
            # Only the last block trains, so that all four optimizers fit in minutes.
            model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
        else:
            torch.manual_seed(seed)
            sizes: dict = {
                "n_positions": _CONTEXT,
                "n_embd": 128,
                "n_layer": 2,
                "n_head": 4,
            }
            config = transformers.GPT2Config(
                vocab_size=65, bos_token_id=0, eos_token_id=0, **sizes, **drops
            )
            model = transformers.GPT2LMHeadModel(config)
        return model.to(self.device)

    def windows(self) -> np.ndarray:
        """Of characters from scratch, and otherwise of the model's own tokens."""
        text = datasets.read(datasets.SHAKESPEARE, self.folders)
        if self.name == "fine-tune":
            tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
            tokens = np.array(tokenizer(text.decode(), verbose=False)["input_ids"])
        else:
            tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)[1]
        return tokens[: len(tokens) // _CONTEXT * _CONTEXT].reshape(-1, _CONTEXT)


TASKS = {
    "scratch": Task("scratch", 200, 16, 128, 10, 1.0),
    "fine-tune": Task("fine-tune", 20, 2, 8, 5, 0.1),
}


def _adamw(
    params: list,
    rate: float,
    nesterov: bool = False,
    b2: float = 0.95,
    weight_decay: float = 0.1,
) -> Optimizers:
    options: dict = {"lr": rate, "betas": (0.9, b2), "weight_decay": weight_decay}
    if nesterov:
        return [torch.optim.NAdam(params, **options, decoupled_weight_decay=True)]
    return [torch.optim.AdamW(params, **options, fused=True)]


class _WithoutBfloat16(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (kwargs or {}).get("dtype") is torch.bfloat16:
            return args[0].clone()
        return func(*args, **kwargs or {})


class _CpuMuon(torch.optim.Muon):
    """In float32. Without bfloat16 hardware, its own cast is tens of times slower."""

    def step(self, closure: Any = None) -> Any:
        with _WithoutBfloat16():
            return super().step(closure)


def _muon(params: list, rate: float) -> Optimizers:
    """Its authors advise it for hidden matrices, and AdamW for all else."""
    hidden = [(name, p) for name, p in params if p.ndim == 2 and ".h." in name]
    rest = [(name, p) for name, p in params if name not in dict(hidden)]
    kind = _CpuMuon if hidden[0][1].is_cpu else torch.optim.Muon
    muon = kind(hidden, rate, 0.1, adjust_lr_fn="match_rms_adamw")
    return [muon, *_adamw(rest, rate)]


def _soap(params: list, rate: float) -> Optimizers:
    return [pytorch_optimizer.SOAP([p for _, p in params], rate, weight_decay=0.1)]


def _low_rank(params: list, rate: float) -> Optimizers:
    return [curvopt.torch.LowRank(params, rate, weight_decay=0.1)]


_FIELD = {
    "AdamW": (_adamw, 3e-3),
    "Muon": (_muon, 3e-3),
    "SOAP": (_soap, 3e-3),
    "LowRank": (_low_rank, 0.015),
}


def race(report: Report, task: Task, seeds: int) -> None:
    """Reports steps, seconds and peak memory to tuned AdamW's test loss."""
    models = functools.cache(task.model)
    loop = functools.partial(_loop, task, models)
    choices: dict = {"AdamW": NESTEROV | B2 | DECAY}
    field = [
        Contestant(
            name, build, rate * task.rate_factor, loop, choices=choices.get(name, {})
        )
        for name, (build, rate) in _FIELD.items()
    ]
    runner = Runner(_problem(task, models), report, report.out)
    found = standings.measure(runner, field, Search(trials=5), range(seeds), rounds=1)
    rows = standings.rows(found, task.steps, "Test loss")
    for row, standing in zip(rows, found, strict=True):
        measure = functools.partial(
            _in_a_new_process, task, standing.name, standing.settings
        )
        peak = runner.results.recall(f"peak bytes, {standing.name}", measure, NUMBER)
        row["Peak GB"] = f"{peak / 1e9:.2f}"
    title = f"{task.name}: {runner.parameters:,} parameters train"
    title += f", {task.steps} steps of {task.batch_size}"
    report.table(task.name, f"{title}; median and range of {seeds} seeds", rows)


def _trained(model: Any) -> list[tuple[str, torch.Tensor]]:
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def _arrays(model: Any) -> dict[str, np.ndarray]:
    return {name: param.numpy(force=True) for name, param in _trained(model)}


def _loss(model: Any, windows: np.ndarray) -> torch.Tensor:
    tokens = torch.tensor(windows, device=model.device)
    return model(tokens, labels=tokens).loss


def _problem(task: Task, models: Callable) -> Problem:
    windows, judge = task.windows(), task.model(0)
    cut = len(windows) * 9 // 10
    rest = np.random.default_rng(0).permutation(windows[cut:])
    held_out = {"validation": rest[: task.held_out], "test": rest[-task.held_out :]}

    @torch.no_grad()
    def metrics(params: dict, batch: np.ndarray) -> dict:
        for name, param in _trained(judge):
            param.copy_(torch.tensor(np.asarray(params[name])))
        return {"loss": _loss(judge, batch).item()}

    return Problem(
        task.name,
        lambda seed: _arrays(models(seed)),
        metrics,
        task.steps,
        windows[:cut],
        task.batch_size,
        held_out,
        traceable=False,
    )


def _train(model: Any, optimizers: Optimizers, batch: np.ndarray, rate: float) -> float:
    loss = _loss(model, batch)
    loss.backward()
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def _loop(task: Task, models: Callable, problem: Problem, entry: Contestant) -> Loop:
    def run(rate: float, steps: int, seed: int) -> Iterator[Stretch]:
        model = copy.deepcopy(models(seed))
        optimizers, order = (
            entry.build(_trained(model), rate),
            problem.order(seed, steps),
        )
        rates = rate * np.asarray(schedule.multiplier(np.arange(steps), steps))  # type: ignore[arg-type]
        for first in range(0, steps, task.stretch):
            losses = [
                _train(model, optimizers, problem.train[order[i]], float(rates[i]))
                for i in range(first, min(first + task.stretch, steps))
            ]
            yield Stretch(_arrays(model), None, np.array(losses))

    return run


def _in_a_new_process(*arguments: Any) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_peak_bytes, *arguments).result()


def _peak_bytes(task: Task, name: str, settings: dict) -> int:
    """Of a whole process that takes three steps. On a GPU, of both libraries there."""
    model = task.model(0)
    optimizers = _FIELD[name][0](_trained(model), 1e-4, **settings)
    for _ in range(3):
        _train(model, optimizers, np.zeros((task.batch_size, _CONTEXT), int), 1e-4)
    if task.device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    in_jax = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    return torch.cuda.max_memory_allocated() + in_jax
