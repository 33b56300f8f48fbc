"""Lightning. Run it again, on any number of ranks, and it resumes. It needs the lightning package.

python examples/lightning_trainer.py outputs/lightning --steps 5 --devices 2
python examples/lightning_trainer.py outputs/lightning --steps 10
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import hyper_parallel as hp
from hyper_parallel.trainer.adapters.lightning import PackedDataModule
from hyper_parallel.trainer.models import build_tiny_model


class LanguageModel(lightning.LightningModule):
    def setup(self, stage):
        self.model = hp.prepare_model(build_tiny_model(dataset=self.trainer.datamodule.loader.source))

    def training_step(self, batch):
        loss = self.trainer.datamodule.training_loss(self.model, batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def train(folder, steps, overrides=(), devices=1):
    trainer = lightning.Trainer(
        max_steps=steps,
        devices=devices,
        limit_val_batches=0,
        logger=False,
        callbacks=[ModelCheckpoint(folder, filename="last", every_n_train_steps=1, enable_version_counter=False)],
    )
    module, last = LanguageModel(), Path(folder) / "last.ckpt"
    data = PackedDataModule(hp.compose_config(list(overrides)))
    trainer.fit(module, datamodule=data, ckpt_path=last if last.exists() else None, weights_only=True)
    return module.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("overrides", nargs="*", help="such as data.path=corpus/web")
    train(**vars(parser.parse_intermixed_args()))
