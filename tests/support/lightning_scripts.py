"""A Lightning script with many common idioms, each behind an option. It knows nothing of ours."""

import copy
import importlib
import os

import torch
import torchmetrics
from torch.utils.data import DataLoader

from support.ordinary_data import LazyBatches, Points, Stateful, Stream, bits, network

L = importlib.import_module(os.environ.get("TEST_LIGHTNING", "lightning.pytorch"))


class Net(L.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.options, self.net = options, network(options.get("width", 8))
        self.error, self.outputs, self.seen = torchmetrics.MeanAbsoluteError(), [], 0
        if options.get("teacher"):
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        if options.get("branches"):
            self.bias = torch.nn.Parameter(torch.zeros(()))
        if options.get("frozen"):
            self.net[4].requires_grad_(False)

    def on_train_start(self):
        self.probe = torch.randn(4)

    def on_train_epoch_start(self):
        self.scale = 1 + torch.rand(()).item() / (1 + self.current_epoch)
        self.seen += 100
        if self.options.get("unfreezes") and self.current_epoch == 1:
            added = self.net[4].requires_grad_(True).parameters()
            self.trainer.optimizers[0].add_param_group({"params": list(added), "lr": 0.003})

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.training and isinstance(batch, dict):
            batch["x"] += 0.01 * torch.randn_like(batch["x"])
        return batch

    def loss_of(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        x, labels = (torch.cat([part[key] for part in parts]) for key in ("x", "labels"))
        self.seen += len(x)
        predicted = self.net(x + self.probe / self.seen)
        self.error(predicted, labels)
        loss = self.scale * torch.nn.functional.mse_loss(predicted, labels)
        return loss + (self.teacher(x) * predicted).mean() if hasattr(self, "teacher") else loss

    def training_step(self, batch, index):
        loss = self.loss_of(batch) * (1 + index / 100)
        if self.options.get("branches") and index % 2 == 0:
            loss = loss + (self.bias - batch["x"].mean()) ** 2
        self.outputs.append(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=4)
        self.log("error", self.error, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def on_train_batch_end(self, *_):
        if hasattr(self, "teacher"):
            for old, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                old.data.lerp_(new.data, 0.1)

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.outputs).mean(), sync_dist=True)
        self.outputs.clear()

    def validation_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch["x"]), batch["labels"])
        loss += 10 * self.global_step * self.options.get("worsens", 0)
        self.log("val_loss", loss, sync_dist=True, batch_size=4)

    def test_step(self, batch):
        self.log("test_mean", self.net(batch["x"]).mean(), sync_dist=True, batch_size=4)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.options.get("lr", 0.02))
        rates = torch.optim.lr_scheduler
        if self.options.get("plateau"):
            schedule = rates.ReduceLROnPlateau(optimizer, threshold=0.5, patience=0)
            return [optimizer], [{"scheduler": schedule, "monitor": "val_loss"}]
        if self.options.get("unfreezes"):
            return optimizer
        interval = "epoch" if self.options.get("swa") else "step"
        return [optimizer], [{"scheduler": rates.StepLR(optimizer, 2, 0.9), "interval": interval}]


class Manual(Net):
    """Two optimizers, of which one accumulates by hand."""

    def __init__(self, options):
        super().__init__(options)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        parts = self.net[:4], self.net[4:]
        return [torch.optim.Adam(part.parameters(), 0.02) for part in parts]


class Average(L.Callback):
    """Keeps an average of the weights, and has no state dict."""

    def on_fit_start(self, trainer, module):
        self.net, self.count = copy.deepcopy(module.net), 0

    def on_train_batch_end(self, trainer, module, *_):
        self.count += 1
        for old, new in zip(self.net.parameters(), module.net.parameters(), strict=True):
            old.data.lerp_(new.data, 1 / self.count)


class Curriculum(L.LightningDataModule):
    def train_dataloader(self):
        rows = torch.randperm(46)[: 24 + 4 * self.trainer.current_epoch].tolist()
        return DataLoader(torch.utils.data.Subset(Points(), rows), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(8, noise=0), 4)


class Watcher(L.Callback):
    def __init__(self, after_step):
        self.after_step = after_step

    def on_train_batch_end(self, trainer, *_):
        self.after_step(trainer.global_step)


def training_data(kind, workers):
    if kind == "stream":
        return DataLoader(Stream(), 4, drop_last=True, **workers)
    if kind == "lazy":
        return DataLoader(Points(), batch_sampler=LazyBatches(46, 4), **workers)
    if kind == "stateful":
        return Stateful()
    loader = DataLoader(Points(), 4, shuffle=True, **workers)
    return [loader, DataLoader(Points(12), 4, shuffle=True, **workers)] if kind == "two" else loader


def train(options, after_step):
    L.seed_everything(0, workers=options.get("seeds_workers", False), verbose=False)
    module = (Manual if options.get("manual") else Net)(options)
    count, is_kept = options.get("workers", 0), options.get("persistent", False)
    workers = {"num_workers": count, "persistent_workers": is_kept}
    best = L.callbacks.ModelCheckpoint(options.get("folder"), monitor="val_loss", save_last=True)
    callbacks = [average := Average(), best, Watcher(after_step)]
    if options.get("stops"):
        callbacks.append(L.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2))
    if options.get("swa"):
        callbacks.append(L.callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2))
    if options.get("ema"):
        callbacks.append(L.callbacks.WeightAveraging())
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    settings = {
        "max_epochs": 3,
        "accelerator": "cpu",
        "devices": ranks,
        "strategy": "ddp" if ranks > 1 else "auto",
        "log_every_n_steps": 2,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "use_distributed_sampler": options.get("data") != "lazy",
    }
    trainer = L.Trainer(callbacks=callbacks, **settings | options.get("trainer", {}))
    validation = DataLoader(Points(8, noise=0), 4, **workers)
    if options.get("data") == "curriculum":
        trainer.fit(module, datamodule=Curriculum())
    else:
        loader = training_data(options.get("data"), workers)
        trainer.fit(module, loader, validation, ckpt_path=options.get("start"))
    result = {
        "bits": bits(module, average.net),
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "logged": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "next draw": torch.rand(()).item(),
    }
    if options.get("tests"):
        trainer.test(module, validation, ckpt_path="best", verbose=False)
        result["best"] = bits(module)
    return result
