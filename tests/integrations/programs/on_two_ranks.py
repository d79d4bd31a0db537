"""One job that tries every trainer on two ranks, because starting a job takes many seconds.

Rank 0 prints what each rank saw, and test_two_ranks.py judges it.
"""

import json
import sys

import torch

import iterstate as its
from iterstate.integrations.torch import DataLoader, Group

QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def outcome(action):
    """What `action` returns, or the refusal that it raises."""
    try:
        return action()
    except ValueError as error:
        return str(error)


def numbers(rank, world_size):
    return its.range(8).shard(rank, world_size).batch(2)


def lightning_cases(folder):
    import lightning
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from iterstate.integrations.lightning import DataModule

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen, self.validated = torch.nn.Linear(1, 2), [], []

        def configure_model(self):
            if self.device_mesh is not None:
                parallelize_module(
                    self.layer, self.device_mesh["tensor_parallel"], ColwiseParallel()
                )

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.layer(batch[:, None].float()).sum()

        def validation_step(self, batch, index, dataloader_idx=0):
            self.validated.append(batch.tolist())

        def on_train_batch_end(self, *_):
            if self.global_step == 1:
                self.trainer.save_checkpoint(f"{folder}/1.ckpt")

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class Theirs(lightning.LightningDataModule):
        def __init__(self, kind=DataLoader, **options):
            super().__init__()
            self.kind, self.options = kind, options

        def train_dataloader(self):
            return self.kind(range(self.options.pop("size", 4)), 2, **self.options)

    def fit(data, strategy="ddp", path=None):
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(strategy=strategy, **options, **QUIET)
        trainer.fit(model := Model(), datamodule=data, ckpt_path=path)
        return model.seen + model.validated

    def tensor_parallel():
        return lightning.pytorch.strategies.ModelParallelStrategy(1, 2, False)

    def fabric(kind):
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        loader = fabric.setup_dataloaders(kind(range(11), 2, shuffle=True))
        epochs = [[batch.tolist() for batch in loader] for _ in range(2)]
        if kind is not DataLoader:
            return epochs
        next(iter(loader))
        fabric.save(f"{folder}/fabric.ckpt", {"loader": loader})
        epochs += [[batch.tolist() for batch in loader._dataloader._rest_of_epoch()]]
        epochs += [[batch.tolist() for batch in loader]]
        loader = fabric.setup_dataloaders(kind(range(11), 2, shuffle=True))
        fabric.load(f"{folder}/fabric.ckpt", {"loader": loader})
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == epochs[2:]
        return epochs[:2]

    def own_part(rank, world_size):
        return torch.utils.data.DataLoader(range(20 + rank, 24, world_size), 2)

    val = [torch.utils.data.DataLoader(range(10, 14), 2), own_part]
    return {
        "Lightning": lambda: fit(Theirs(size=11, shuffle=True)),
        "Lightning with torch's": lambda: fit(
            Theirs(torch.utils.data.DataLoader, size=11, shuffle=True)
        ),
        "Lightning with a group": lambda: fit(Theirs(group=Group())),
        "Lightning uneven": lambda: fit(
            DataModule(lambda *part: its.range(5).shard(*part).batch(1))
        ),
        "Lightning validation": lambda: fit(DataModule(numbers, val))[2:],
        "Lightning tensor parallel": lambda: fit(DataModule(numbers), tensor_parallel()),
        "Lightning tensor parallel resumed": lambda: fit(
            DataModule(numbers), tensor_parallel(), f"{folder}/1.ckpt"
        ),
        "Fabric": lambda: fabric(DataLoader),
        "Fabric with torch's": lambda: fabric(torch.utils.data.DataLoader),
    }


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": self.weight + 1, "logits": labels}


def trainer_for(folder, model, eval_dataset=None, compute_metrics=None, **options):
    import transformers

    from iterstate.integrations.transformers import Trainer

    options |= {"use_cpu": True, "disable_tqdm": True, "num_train_epochs": 1, "save_steps": 1}
    return Trainer(
        model,
        transformers.TrainingArguments(folder, per_device_eval_batch_size=2, **options),
        train_pipeline=lambda *ranks: numbers(*ranks).map(lambda batch: {"labels": batch}),
        eval_dataset=eval_dataset,
        compute_metrics=compute_metrics,
    )


def evaluate_pipelines(folder):
    examples = [{"labels": n} for n in range(11)]
    pipeline = its.from_sequence(examples)
    forms = {"list": examples, "examples": pipeline, "batches": pipeline.batch(2)}
    forms["function"] = lambda rank, world_size: pipeline.shard(rank, world_size).batch(2)
    trainer = trainer_for(folder, Regression(), forms, lambda p: {"all": p.label_ids.tolist()})
    found = trainer.evaluate()
    assert trainer.predict(pipeline).label_ids.tolist() == found["eval_list_all"]
    return {name: [found[f"eval_{name}_loss"], found[f"eval_{name}_all"]] for name in forms}


def hugging_face_cases(folder):
    import transformers

    from iterstate.integrations.transformers import Trainer

    def tensor_parallel(resume=None):
        model = Regression()
        model._tp_size = 2  # This is how from_pretrained records that it has split a model.
        trainer_for(folder, model).train(resume)
        return model.seen

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, start):
            self.start = start

        def __iter__(self):
            return ({"labels": n} for n in range(self.start, 8))

    def stream(start):
        options = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
        args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
        Trainer(model := Regression(), args, train_dataset=Stream(start)).train()
        return model.seen

    return {
        "transformers stream": lambda: stream(0),
        "transformers streams that differ": lambda: stream(Group().rank),
        "transformers evaluation": lambda: evaluate_pipelines(folder),
        "transformers tensor parallel": tensor_parallel,
        "transformers tensor parallel resumed": lambda: tensor_parallel(f"{folder}/checkpoint-1"),
    }


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    cases = lightning_cases(sys.argv[1]) | hugging_face_cases(sys.argv[1])
    results = {name: Group().all_gather(outcome(case)) for name, case in cases.items()}
    if Group().rank == 0:
        print("results", json.dumps(results), flush=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
