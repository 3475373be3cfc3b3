"""Lightning, the Hugging Face Trainer, and two processes."""

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import curvopt.torch
from tests.torch.helpers import assert_equal, train


@pytest.fixture
def device():
    """These stacks place their own tensors."""
    torch.set_num_threads(1)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()


INPUTS = torch.linspace(-3, 3, 64).double().square().sin().reshape(16, 4)


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.network, self.kind = network(), kind

    def training_step(self, batch):
        return (self.network(batch) - batch).square().mean()

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [scheduler]


@pytest.mark.parametrize(
    "kind", [curvopt.torch.ROC, curvopt.torch.LowRank, curvopt.torch.QuasiNewton]
)
def test_lightning_trains_and_resumes(kind, tmp_path):
    def fit(epochs, **resume):
        quiet = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_checkpointing": False,
        }
        trainer = lightning.Trainer(
            accelerator="cpu", precision="64-true", max_epochs=epochs, **quiet
        )
        trainer.fit(
            module := Module(kind), torch.utils.data.DataLoader(INPUTS, 16), **resume
        )
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module

    whole, half = fit(6), fit(3)
    assert whole.training_step(INPUTS) < half.training_step(INPUTS)
    assert_equal(fit(6, ckpt_path=tmp_path / "3.ckpt").state_dict(), whole.state_dict())


def test_the_hugging_face_trainer_resumes_bit_for_bit(tmp_path):
    tokens = torch.arange(128).reshape(16, 8) * 7 % 20

    def fit(resume=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=8,
            save_steps=4,
            logging_steps=1,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
            optimizer_cls_and_kwargs=(curvopt.torch.LowRank, {"lr": 0.015}),
        )
        trainer.train(resume)
        return trainer

    whole = fit()
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.05
    assert_equal(
        fit(str(tmp_path / "checkpoint-4")).model.state_dict(), whole.model.state_dict()
    )


def fitted(model, inputs):
    for kind in curvopt.torch.ROC, curvopt.torch.LowRank:
        train(
            kind(model.parameters()),
            None,
            4,
            lambda _: (model(inputs) - inputs).square().mean(),
        )
    return [param.detach() for param in model.parameters()]


def one_process(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    torch.save(fitted(model, INPUTS[rank::2]), folder / f"{rank}.pt")
    sharded = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(TypeError, match="cannot take sharded tensors"):
        fitted(sharded, INPUTS)
    dist.destroy_process_group()


def test_two_processes_give_ones_result_and_sharding_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    torch.multiprocessing.spawn(one_process, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_equal(first, second)
    torch.testing.assert_close(first, fitted(network(), INPUTS))
