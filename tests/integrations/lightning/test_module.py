"""Lightning's traps: it reads ahead, saves only rank 0, and does not always load a loader."""

import json

import pytest

import iterstate as its

from ..jobs import run, script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def fit(tmp_path):
    lightning = pytest.importorskip("lightning")
    import torch

    from iterstate.integrations.lightning import DataModule

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.seen, self.validated, self.saved = [], [], []

        def training_step(self, batch, index):
            self.save("in the step")
            self.seen.append((batch.tolist(), (index, torch.rand(()).item())))
            return self.weight * batch.sum()

        def validation_step(self, batch, index, dataloader_idx=0):
            self.validated.append(batch.tolist())
            torch.rand(())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

        def save(self, when):
            if self.trainer.ckpt_path is None:
                self.trainer.save_checkpoint(path := tmp_path / f"{len(self.saved)}.ckpt")
                self.saved.append((when, len(self.seen), path))

        def on_train_batch_end(self, *_):
            self.save("after the step")

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.save("after validation")

        def on_train_epoch_end(self):
            self.save("after the epoch")

    def fit(pipeline, path=None, val=True, **options):
        torch.manual_seed(path is not None)
        model = Model()
        val = (lambda *_: its.range(4).shuffle().batch(2)) if val is True else val or None
        is_pipeline = isinstance(pipeline, its.Pipeline)
        module = DataModule(lambda *_: pipeline, val) if is_pipeline else pipeline
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer = lightning.Trainer(
            **{"max_epochs": 3} | options, **quiet, accelerator="cpu", num_sanity_val_steps=1
        )
        trainer.fit(model, datamodule=module, ckpt_path=path)
        return model

    return fit


KNOWN = its.range(8).shuffle().batch(2).prefetch(2)
UNKNOWN = its.range(8).shuffle().filter(lambda _: True).batch(2)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("val", [True, False])
@pytest.mark.parametrize("pipeline", [KNOWN, UNKNOWN], ids=["known", "unknown"])
def test_a_checkpoint_from_any_moment_resumes_exactly(fit, pipeline, val):
    whole = fit(pipeline, val=val)
    assert [batch for batch, _ in whole.seen] == [
        b.tolist() for e in range(3) for b in pipeline.iterate(e)
    ]
    assert not val or whole.validated[1:] == whole.validated[1:3] * 3
    wrong = [
        (when, count)
        for when, count, path in whole.saved
        if fit(pipeline, path, val).seen != whole.seen[count:]
    ]
    assert not wrong


@pytest.mark.parametrize(
    "pipeline", [KNOWN, UNKNOWN, KNOWN.repeat()], ids=["known", "unknown", "endless"]
)
def test_short_epochs_go_on_with_the_stream(fit, pipeline):
    options = {"limit_train_batches": 3, "max_epochs": -1, "max_steps": 9}
    whole = fit(pipeline, **options)
    assert sorted(x for batch, _ in whole.seen[:4] for x in batch) == list(range(8))
    wrong = [
        (when, count)
        for when, count, path in whole.saved
        if fit(pipeline, path, **options).seen != whole.seen[count:]
    ]
    assert not wrong


def test_a_checkpoint_without_the_state_is_an_error(fit):
    import torch

    path = fit(KNOWN).saved[3][2]
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["DataModule"]
    torch.save(checkpoint, path)
    with pytest.raises(its.MismatchError, match="would start again"):
        fit(KNOWN, path)


def test_validation_takes_loaders_lists_and_dicts(fit):
    import torch

    from iterstate.integrations.torch import DataLoader

    loader, pipeline = torch.utils.data.DataLoader(range(4), 2), its.range(4).batch(2)
    once = [[0, 1], [2, 3]]
    for val, expected in [
        (loader, once),
        (pipeline, once),
        (DataLoader(range(4), 2), once),
        (list(loader), once),
        ([pipeline, loader], once * 2),
        ({"a": pipeline, "b": loader}, once * 2),
    ]:
        for given in (val, lambda *_, val=val: val):
            whole = fit(KNOWN, val=given, max_epochs=2)
            assert whole.validated[len(expected) // 2 :] == expected * 2
        when, count, path = whole.saved[9]
        assert when == "after the epoch"
        assert fit(KNOWN, path, val, max_epochs=2).seen == whole.seen[count:]
    with pytest.raises(TypeError, match="val must be a pipeline"):
        fit(KNOWN, val=5)


@pytest.mark.parametrize("reload", [0, 1])
def test_our_loader_in_another_data_module_follows_lightning_s_epoch(fit, reload):
    import lightning

    from iterstate.integrations.torch import DataLoader

    class Theirs(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(range(8), 2, shuffle=True, seed=0)

    def batches(model):
        return [batch for batch, _ in model.seen]

    options = {"reload_dataloaders_every_n_epochs": reload, "limit_val_batches": 0}
    whole, loader = fit(Theirs(), **options), Theirs().train_dataloader()
    assert batches(whole) == [batch.tolist() for _ in range(3) for batch in loader]
    assert batches(whole)[:4] != batches(whole)[4:8]
    wrong = [
        (when, count)
        for when, count, path in whole.saved
        if when != "in the step"
        and batches(fit(Theirs(), path, **options)) != batches(whole)[count:]
    ]
    assert not wrong
    assert batches(fit(KNOWN, **options)) == batches(fit(KNOWN))


@pytest.mark.soak
def test_a_checkpoint_of_two_ranks_resumes_on_two_and_on_one(tmp_path):
    pytest.importorskip("lightning")
    code = """
        import lightning, os, torch
        from iterstate.integrations.lightning import DataModule
        from iterstate.integrations.torch import Group

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

            def training_step(self, batch):
                self.seen.append(sorted(sum(Group().all_gather(batch.tolist()), [])))
                return self.weight * (batch * torch.rand(len(batch))).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        def fit(known, path):
            def train(rank, world_size):
                rows = its.range(16).shuffle()
                rows = rows if known else rows.filter(lambda _: True)
                return rows.shard(rank, world_size).batch(4 // world_size)

            torch.manual_seed(int(os.environ.get("RANK", 0)) + 10 * bool(path))
            saving = lightning.pytorch.callbacks.ModelCheckpoint(
                sys.argv[1], f"{known}-{{step}}",
                every_n_train_steps=0 if path else 1, save_top_k=0 if path else -1
            )
            path = path and f"{sys.argv[1]}/{known}-step={path}.ckpt"
            model, ranks = Model(), int(os.environ.get("WORLD_SIZE", 1))
            lightning.Trainer(
                max_epochs=3, devices=ranks, accelerator="cpu", logger=False, callbacks=[saving],
                enable_progress_bar=False, strategy="ddp" if ranks > 1 else "auto",
            ).fit(model, DataModule(train), ckpt_path=path)
            return model.seen, model.weight.item()

        found = [[fit(known, path) for path in json.loads(sys.argv[2])] for known in (0, 1)]
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps(found))
    """
    job = script(tmp_path, code), tmp_path
    two = json.loads(run(*job, "[null, 4, 6]", ranks=2)[0][-1])
    one = json.loads(run(*job, "[6]")[0][-1])
    for ((seen, weight), at_4, at_6), (alone,) in zip(two, one, strict=True):
        assert len(seen) == 12
        assert (at_4, at_6, alone[0]) == ([seen[4:], weight], [seen[6:], weight], seen[6:])


def test_allow_accepts_a_new_stage(fit):
    from iterstate.integrations.lightning import DataModule

    _, _, path = fit(its.range(6).batch(2), val=False, max_epochs=1).saved[1]
    changed = its.range(6).map(lambda x: -x).batch(2)
    with pytest.raises(its.MismatchError, match=r'DataModule\(..., allow={"stages"}\)') as caught:
        fit(changed, path, val=False)
    assert "map" in caught.value.comparison
    rest = fit(DataModule(lambda *_: changed, allow={"stages"}), path, max_epochs=1)
    assert [batch for batch, _ in rest.seen] == [[-2, -3], [-4, -5]]
