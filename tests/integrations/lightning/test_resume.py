"""With the Resume callback, Lightning goes on exactly from a checkpoint of any moment."""

import json
import random
import signal
import threading

import numpy as np
import pytest

import iterstate as its

from ...support import ROOT
from ..jobs import run_forked, script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class Noisy:
    """The numbers up to `size`, each with a random fraction. It counts its reads."""

    def __init__(self, size):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        import torch

        self.reads += 1
        return index + torch.rand(())


@pytest.fixture
def fit(tmp_path):
    lightning = pytest.importorskip("lightning")
    import torch

    from iterstate.integrations.lightning import Resume

    paths = (tmp_path / f"{number}.ckpt" for number in range(10**6))

    class Model(lightning.LightningModule):
        def __init__(self, saves):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.saves, self.seen, self.saved = saves, [], []

        def on_train_epoch_start(self):
            torch.rand(())

        def training_step(self, batch, index):
            noise = torch.rand(()).item()
            self.save("in the step")
            self.seen.append((batch.tolist(), self.current_epoch, index, noise))
            return self.weight * batch.sum() * noise

        def validation_step(self, batch):
            torch.rand(())

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def save(self, when):
            if self.saves and not self.trainer.sanity_checking:
                self.trainer.save_checkpoint(path := next(paths))
                self.saved.append((when, len(self.seen), path))

        def on_train_batch_end(self, *_):
            self.save("after the step")

        def on_validation_end(self):
            self.save("after validation")

        def on_train_epoch_end(self):
            self.save("after the epoch")

    class Data(lightning.LightningDataModule):
        def __init__(self, make):
            super().__init__()
            self.make = make

        def train_dataloader(self):
            return self.make(self.trainer.current_epoch)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(Noisy(2), 2)

    def fit(make, path=None, saves=None, given_to="module", methods=None, **options):
        torch.manual_seed(path is not None)
        model = type("Model", (Model,), methods or {})(path is None if saves is None else saves)
        options = QUIET | {"max_epochs": 3, "callbacks": [Resume()]} | options
        trainer = lightning.Trainer(**options, accelerator="cpu")
        if given_to == "model":
            model.train_dataloader = lambda: make(0)
        data = {"module": Data(make), "fit": given_to == "fit" and make(0), "model": None}
        trainer.fit(model, data[given_to], ckpt_path=path)
        return model

    return fit


def loader(kind):
    import torch

    from iterstate.integrations.torch import DataLoader

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Noisy(8).__getitem__, range(8))

    def weighted():
        return torch.utils.data.WeightedRandomSampler(range(1, 9), 8)

    return {
        "shuffled": lambda _: DataLoader(Noisy(8), 2, shuffle=True),
        "weighted": lambda _: DataLoader(Noisy(8), 2, sampler=weighted()),
        "stream": lambda _: DataLoader(Stream(), 2),
        "growing": lambda epoch: DataLoader(Noisy(4 + epoch // 2 * 2), 2, shuffle=True),
        "pipeline": lambda _: its.Loader(
            its.range(8).shuffle().filter(bool).batch(2).to_device("cpu")
        ),
    }[kind]


def inexact(fit, make, whole, offset=0, saved=None, **options):
    """List the checkpoints from which the batches, the random draws or the weight differ."""
    found = []
    for when, count, path in saved or whole.saved:
        rest = fit(make, path, **options)
        if (rest.seen, rest.weight.item()) != (whole.seen[offset + count :], whole.weight.item()):
            found.append((when, count))
    return found


soak = pytest.mark.soak


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("shuffled", {}),
        ("stream", {}),
        ("growing", {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}),
        pytest.param("weighted", {"val_check_interval": 2}, marks=soak),
        pytest.param("weighted", {"reload_dataloaders_every_n_epochs": 1}, marks=soak),
        pytest.param("shuffled", {"max_steps": 10, "limit_val_batches": 0}, marks=soak),
        pytest.param("shuffled", {"limit_train_batches": 3, "given_to": "fit"}, marks=soak),
        pytest.param("stream", {"val_check_interval": 3, "max_steps": 11}, marks=soak),
        pytest.param("stream", {"limit_train_batches": 6}, marks=soak),
        pytest.param("pipeline", {"given_to": "model"}, marks=soak),
    ],
    ids=str,
)
def test_a_checkpoint_from_any_moment_resumes_exactly(fit, kind, options):
    whole = fit(loader(kind), **options)
    assert len({str(step[0]) for step in whole.seen}) > 8
    assert inexact(fit, loader(kind), whole, **options) == []


def test_a_resumed_run_saves_checkpoints_that_resume_exactly(fit):
    make = loader("shuffled")
    whole = fit(make)
    (path,) = [path for *moment, path in whole.saved if moment == ["after the step", 4]]
    second = fit(make, path, saves=True)
    assert inexact(fit, make, whole, 4, second.saved[:10]) == []


def test_a_run_that_max_steps_ended_mid_epoch_goes_on_in_that_epoch(fit):
    make = loader("shuffled")
    when, count, path = fit(make, max_steps=6).saved[-1]
    assert (when, count) == ("after the epoch", 6)
    assert fit(make, path).seen == fit(make, saves=False).seen[6:]


def test_a_look_at_the_first_batch_before_fit_does_not_shorten_the_epoch(fit):
    make = loader("shuffled")
    next(iter(peeked := make(0)))
    assert fit(lambda _: peeked, saves=False).seen == fit(make, saves=False).seen


@pytest.mark.parametrize("kind", ["shuffled", "weighted", "stream", "pipeline"])
def test_hooks_that_read_the_training_loader_do_not_disturb_training(fit, kind):
    counts = []

    def look(self, *_):
        next(iter(self.trainer.train_dataloader))
        counts.append(sum(1 for _ in self.trainer.train_dataloader))

    methods = dict.fromkeys(["on_train_start", "on_train_batch_end", "on_train_epoch_end"], look)
    options = {"saves": False, "max_epochs": 2}
    assert fit(loader(kind), methods=methods, **options).seen == fit(loader(kind), **options).seen
    assert counts == [4] * 11


def test_a_hook_that_reads_a_data_module_s_loader_does_not_disturb_training():
    lightning = pytest.importorskip("lightning")
    import torch

    from iterstate.integrations.lightning import DataModule

    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            seen.extend(batch.tolist())

        def on_train_batch_end(self, *_):
            assert next(iter(self.trainer.train_dataloader)).shape == (2,)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **QUIET)
    trainer.fit(Model(), DataModule(lambda *_: its.range(6).batch(2)))
    assert seen == [*range(6)] * 2


def test_a_look_at_a_stream_that_cannot_be_copied_is_refused(fit):
    stream = loader("stream")(0)
    stream.dataset.lock = threading.Lock()
    methods = {"on_train_start": lambda self: next(iter(self.trainer.train_dataloader))}
    with pytest.raises(TypeError, match="Make another data set and loader"):
        fit(lambda _: stream, methods=methods)


def plateau(monitor="val", **config):
    """Return a model's methods for a learning rate that is halved at nearly every chance."""
    import torch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
        config.update(scheduler=scheduler, monitor=monitor)
        return {"optimizer": optimizer, "lr_scheduler": config}

    return {
        "configure_optimizers": configure_optimizers,
        "validation_step": lambda self, _: self.log("val", self.weight),
        "on_train_batch_start": lambda self, *_: self.log("mean", self.weight, on_epoch=True),
    }


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        pytest.param({}, {"val_check_interval": 3}, marks=soak),
        pytest.param({"frequency": 2}, {"max_epochs": 5}, marks=soak),
        pytest.param({"interval": "step", "frequency": 2}, {"val_check_interval": 2}, marks=soak),
    ],
    ids=str,
)
def test_reduce_on_plateau_resumes_exactly_from_any_moment(fit, config, options):
    make, options = loader("shuffled"), options | {"methods": plateau(**config)}
    whole = fit(make, **options)
    assert whole.trainer.optimizers[0].param_groups[0]["lr"] <= 0.5
    assert inexact(fit, make, whole, **options) == []


def test_a_plateau_of_a_training_average_resumes_exactly(fit):
    make, options = loader("shuffled"), {"methods": plateau("mean_epoch"), "max_epochs": 2}
    whole = fit(make, **options)
    for _, _, path in whole.saved[3:10:2]:
        rest = fit(make, path, **options)
        assert rest.lr_schedulers().state_dict() == whole.lr_schedulers().state_dict()


def draw():
    import torch

    return torch.rand(()).item() + random.random() + np.random.random()


def test_hooks_may_draw_before_and_after_they_save(fit):
    drawn = []

    def hook(when):
        return lambda self, *_: (draw(), self.save(when), drawn.append(draw()))

    methods = {"on_train_batch_end": hook("step"), "on_train_epoch_end": hook("epoch")}
    make, options = loader("shuffled"), {"methods": methods, "max_epochs": 2}
    whole = fit(make, **options)
    numbers = drawn.copy()
    assert len(set(numbers)) == 10
    assert inexact(fit, make, whole, saved=whole.saved[3:10:2], **options) == []
    assert set(drawn) == set(numbers)


@pytest.mark.parametrize("source", ["loader", "pipeline"])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 2}, {}], ids=["steps", "epochs"])
def test_what_hooks_do_after_model_checkpoint_s_turn_is_kept(fit, tmp_path, source, when):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from iterstate.integrations.lightning import DataModule, Resume

    def shake(self, *_):
        self.weight.data += draw()

    def run(path=None):
        saving = ModelCheckpoint(tmp_path / "auto", "{step}", save_top_k=0 if path else -1, **when)
        data = DataModule(lambda *_: its.range(8).shuffle().batch(2))
        return fit(
            loader("shuffled") if source == "loader" else lambda _: data,
            path,
            saves=False,
            given_to="module" if source == "loader" else "fit",
            methods=dict.fromkeys(["on_train_batch_end", "on_train_epoch_end"], shake),
            callbacks=[saving, Resume()],
            enable_checkpointing=True,
            max_epochs=2,
        ).weight.item()

    weight, paths = run(), sorted((tmp_path / "auto").iterdir())[:-1]
    assert paths and [run(path) for path in paths] == [weight] * len(paths)


def test_a_plateau_that_the_model_steps_itself_misses_no_step(fit):
    methods = plateau() | {"automatic_optimization": False}
    methods["on_train_epoch_end"] = lambda self: self.lr_schedulers().step(0)
    make, options = loader("shuffled"), {"methods": methods, "max_epochs": 2}
    whole = fit(make, **options)
    assert fit(make, whole.saved[7][2], **options).lr_schedulers().last_epoch == 2


def test_metrics_keep_their_counts(fit):
    import torchmetrics

    def setup(self, stage):
        self.total, self.logged = torchmetrics.SumMetric(), torchmetrics.MeanMetric()
        self.validated, self.results = torchmetrics.CatMetric(), []

    def on_train_batch_start(self, batch, index):
        self.total.update(batch)
        self.logged.update(batch)
        self.log("logged", self.logged, on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics["logged"]
        values = self.total.compute(), logged, self.validated.compute()
        self.results.append([value.tolist() for value in values])

    hooks = setup, on_train_batch_start, on_train_epoch_end
    methods = {hook.__name__: hook for hook in hooks}
    methods["validation_step"] = lambda self, _: self.validated.update(self.weight.item())
    make = loader("shuffled")
    options = {"methods": methods, "max_epochs": 2, "num_sanity_val_steps": 0}
    whole = fit(make, **options)
    for when, count, path in whole.saved[:13]:
        if when != "in the step":
            results = fit(make, path, **options).results
            assert results == whole.results[(count - 1) // 4 :], (when, count)


def test_a_hook_that_needs_what_the_saved_epoch_collected_does_not_stop_the_run(fit):
    methods = {"on_train_epoch_end": lambda self: 1 / len(self.seen)}
    make, options = loader("shuffled"), {"methods": methods, "max_epochs": 2}
    whole = fit(make, **options)
    with pytest.warns(UserWarning, match="raised ZeroDivisionError.*on_save_checkpoint"):
        assert inexact(fit, make, whole, saved=whole.saved[7:8], **options) == []


@pytest.mark.parametrize(
    ("source", "name"),
    [("loader", "validation-4")]
    + [(s, name) for s in ("loader", "pipeline") for name in ("step-2", "step-4", "epoch-4")],
)
def test_a_checkpoint_of_format_2_resumes_exactly(fit, source, name):
    from iterstate.integrations.lightning import DataModule

    folder = ROOT / "fixtures/format-2/upgrades/lightning"
    data = DataModule(lambda *_: its.range(8).shuffle().batch(2))
    make, given_to = (
        (loader("shuffled"), "module") if source == "loader" else (lambda _: data, "fit")
    )
    rest = fit(make, folder / f"{source}-{name}.ckpt", given_to=given_to, max_epochs=2)
    seen, weight = json.loads((folder / f"{source}.json").read_text())
    assert list(map(list, rest.seen)) == seen[int(name[-1]) :]
    assert rest.weight.item() == weight


def test_slurm_s_signal_saves_between_steps(fit, tmp_path, monkeypatch):
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    scontrol = tmp_path / "scontrol"
    scontrol.write_text("#!/bin/sh\n")
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, value in {"JOB_ID": 1, "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    def on_after_backward(self):
        if len(self.seen) == 3 and not self.trainer.ckpt_path:
            signal.raise_signal(signal.SIGUSR1)

    make, options = loader("shuffled"), {"max_epochs": 2, "accumulate_grad_batches": 2}
    options |= {"methods": {"on_after_backward": on_after_backward}, "saves": False}
    whole = fit(make, plugins=[SLURMEnvironment()], default_root_dir=tmp_path, **options)
    saved = [("at the signal", 3, tmp_path / "hpc_ckpt_1.ckpt")]
    assert inexact(fit, make, whole, saved=saved, **options) == []


def test_the_learning_rate_finder_leaves_the_data_at_its_start(fit, tmp_path):
    from lightning.pytorch.callbacks import LearningRateFinder

    from iterstate.integrations.lightning import Resume

    finder = LearningRateFinder(num_training_steps=3, update_attr=False)
    options = {"saves": False, "max_epochs": 2, "default_root_dir": tmp_path}
    seen = fit(loader("shuffled"), callbacks=[Resume(), finder], **options).seen[3:]
    assert [int(x) for step in seen for x in step[0]] == [
        int(x) for step in fit(loader("shuffled"), **options).seen for x in step[0]
    ]


def test_a_reloaded_subset_that_depends_on_chance_and_on_the_epoch_resumes_exactly(fit):
    import torch

    from iterstate.integrations.torch import DataLoader

    def make(epoch):
        return DataLoader((torch.randperm(50)[:4] + 100 * epoch).tolist(), 2, shuffle=True)

    options = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}
    whole = fit(make, **options)
    after_steps = [saved for saved in whole.saved if saved[0] == "after the step"]
    assert inexact(fit, make, whole, saved=after_steps, **options) == []
    second = fit(make, after_steps[4][2], saves=True, **options)
    assert inexact(fit, make, whole, 5, second.saved[:2], **options) == []


def test_gradient_accumulation_changes_only_between_epochs(fit):
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    from iterstate.integrations.lightning import Resume

    make, callbacks = loader("shuffled"), [GradientAccumulationScheduler({0: 2}), Resume()]
    whole = fit(make, callbacks=callbacks, max_epochs=1)
    assert inexact(fit, make, whole, 0, whole.saved[3:4], callbacks=callbacks, max_epochs=1) == []
    with pytest.raises(its.MismatchError, match="accumulate_grad_batches=2, which is now 3"):
        fit(make, whole.saved[3][2], accumulate_grad_batches=3)
    assert len(fit(make, whole.saved[-1][2], accumulate_grad_batches=3).seen) == 8


def test_allow_accepts_a_new_stage(fit):
    from iterstate.integrations.lightning import Resume

    def make(pipeline):
        return lambda _: its.Loader(pipeline.batch(2).to_device("cpu"))

    _, _, path = fit(make(its.range(6)), max_epochs=1, callbacks=[Resume()]).saved[1]
    changed, callback = make(its.range(6).map(lambda x: -x)), Resume(allow={"stages"})
    with pytest.raises(its.MismatchError, match=r"(?s)strict=False.*again\n\n.*map"):
        fit(changed, path, max_epochs=1, callbacks=[Resume()])
    rest = fit(changed, path, max_epochs=1, callbacks=[callback])
    assert [step[0] for step in rest.seen] == [[-2, -3], [-4, -5]]


def test_without_strict_a_checkpoint_that_does_not_fit_starts_its_epoch_again(fit):
    import torch

    from iterstate.integrations.lightning import Resume
    from iterstate.integrations.torch import DataLoader

    def make(start, kind=DataLoader):
        return lambda _: kind(range(start, start + 8), 2)

    options = {"max_epochs": 2, "callbacks": [Resume(strict=False)]}
    old = fit(make(0, torch.utils.data.DataLoader), max_epochs=2, callbacks=[])
    other = fit(make(9), **options)
    assert inexact(fit, make(9), other, saved=other.saved[3:4], **options) == []
    for run, cause in (old, "saved without Resume"), (other, "its data set has other items"):
        paths = {(when, count): path for when, count, path in run.saved}
        with pytest.raises(its.MismatchError, match=cause + r".*Resume\(strict=False") as caught:
            fit(make(0), paths["after the step", 6])
        assert ('Resume(..., allow={"data"})' in str(caught.value)) == (run is other)
        for moment in ("after the step", 6), ("after the step", 4), ("after the epoch", 4):
            with pytest.warns(UserWarning, match=cause):
                rest = fit(make(0), paths[moment], **options)
            assert [step[:3] for step in rest.seen] == [
                ([i * 2, i * 2 + 1], 1, i) for i in range(4)
            ]
            assert rest.trainer.global_step == moment[1] + 4


def test_a_refusal_names_a_changed_world_size(fit):
    import torch

    path = fit(loader("shuffled"), max_epochs=1).saved[3][2]
    checkpoint = torch.load(path)
    checkpoint["callbacks"]["Resume"]["generators"] *= 2
    torch.save(checkpoint, path)
    with pytest.raises(its.MismatchError, match="the world size was 2 and is now 1"):
        fit(loader("weighted"), path)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_checkpoint_inside_gradient_accumulation_resumes_exactly(fit, by_hand):
    def training_step(self, batch, index):
        self.seen.append(batch.tolist())
        self.manual_backward(self.weight * batch.sum())
        if index % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()

    options = {"accumulate_grad_batches": 3, "val_check_interval": 2}
    if by_hand:
        options = {"methods": {"training_step": training_step, "automatic_optimization": False}}
    whole = fit(make := loader("shuffled"), max_epochs=2, **options)
    assert inexact(fit, make, whole, saved=whole.saved[:7], max_epochs=2, **options) == []


def test_what_cannot_be_resumed_is_refused_by_name(fit):
    import torch

    from iterstate.integrations.torch import DataLoader

    make = loader("shuffled")
    with pytest.raises(TypeError, match="which is a torch.utils.data.dataloader.DataLoader"):
        fit(lambda _: torch.utils.data.DataLoader(range(4)))
    with pytest.raises(TypeError, match="one training loader"):
        fit(lambda _: [make(0), make(0)])
    with pytest.raises(its.MismatchError, match="saved without Resume"):
        fit(make, fit(make, callbacks=[], max_epochs=1).saved[3][2])
    path = fit(make, max_epochs=1).saved[3][2]
    with pytest.raises(its.MismatchError, match="Resume callback, which is needed"):
        fit(make, path, callbacks=[])
    with pytest.raises(its.MismatchError, match="epoch of 4 batches, which now has 2"):
        fit(lambda _: DataLoader(Noisy(8), 4, shuffle=True), path)
    with pytest.raises(its.MismatchError, match="seed"):
        fit(lambda _: DataLoader(Noisy(8), 2, shuffle=True, seed=5), path)


@soak
def test_two_ranks_resume_their_own_states_and_are_warned_without_the_callback(tmp_path):
    pytest.importorskip("lightning")
    code = """
        import lightning, os, torch, warnings
        from iterstate.integrations.lightning import DataModule, Resume
        from iterstate.integrations.torch import DataLoader, Group
        from tests.integrations.lightning.test_resume import QUIET, Noisy

        rank = int(os.environ["RANK"])

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

            def training_step(self, batch):
                self.seen.append(batch.tolist())
                return self.weight * (batch * torch.rand(len(batch))).sum()

            def on_train_batch_end(self, *_):
                if not self.trainer.ckpt_path:
                    self.trainer.save_checkpoint(f"{sys.argv[1]}/{len(self.seen)}.ckpt")

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return map(Noisy(16).__getitem__, range(rank, 16, 2))

        def fit(make, callbacks, step=None):
            torch.manual_seed(rank + 10 * bool(step))
            model = Model()
            lightning.Trainer(
                max_epochs=3, devices=2, strategy="ddp", accelerator="cpu", callbacks=callbacks,
                accumulate_grad_batches=3, **QUIET
            ).fit(model, make(), ckpt_path=step and f"{sys.argv[1]}/{step}.ckpt")
            return model.seen, model.weight.item()

        loaders = [
            lambda: DataLoader(Noisy(16), 2, shuffle=True),
            lambda: DataLoader(Noisy(16), 2, shuffle=True, group=Group()),
            lambda: DataLoader(Stream(), 2),
        ]
        module = lambda: DataModule(lambda *part: its.range(16).shuffle().shard(*part).batch(2))
        for make in *loaders, module:
            seen, weight = fit(make, [Resume()])
            epoch = [int(x) for part in Group().all_gather(seen[:4]) for x in sum(part, [])]
            assert sorted(epoch) == list(range(16))
            for step in 4, 6:
                assert fit(make, [Resume()], step) == (seen[step:], weight), (make, step)

        for callbacks in list, lambda: [Resume()]:
            fit(loaders[0], callbacks())
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fit(loaders[0], callbacks(), 6)
            assert sum("Resume()" in str(w.message) for w in caught) == (not callbacks())
    """
    run_forked("lightning", [[tmp_path / "report", 0, script(tmp_path, code), tmp_path]])
