"""A resumable trainer goes on exactly in its ordinary train_dataset."""

import json
import random
import shutil

import pytest

import iterstate as its

from ...support import ROOT
from ..jobs import run_forked, script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
soak = pytest.mark.soak


def rows(count=10):
    return [{"input_ids": [index + 3] * (2 + index % 4)} for index in range(count)]


def masking(seed=None):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(number): number for number in range(40)}, "1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="2"
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=seed)


def data_of(kind):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows())

    if kind in ("list", "stream"):
        return rows() if kind == "list" else Stream()
    table = pytest.importorskip("datasets").Dataset.from_list(rows())
    stream = table.to_iterable_dataset(2)
    return {"table": table, "hub stream": stream, "shuffled": stream.shuffle(0, buffer_size=3)}[
        kind
    ]


@pytest.fixture
def train(tmp_path):
    transformers = pytest.importorskip("transformers")
    import torch

    from iterstate.integrations.transformers import resumable

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def forward(self, input_ids, labels, attention_mask=None):
            if self.training:
                self.seen.append((input_ids.tolist(), labels.tolist()))
            return {"loss": ((self.weight - input_ids * torch.rand(())) ** 2).mean()}

    def train(data, resume=None, collator=None, kind=None, callbacks=None, **options):
        defaults = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "max_steps": 7,
            "save_steps": 1,
            "eval_strategy": "epoch",
        }
        folder = tmp_path / ("again" if type(resume) is int else "run")
        args = transformers.TrainingArguments(
            folder, disable_tqdm=True, use_cpu=True, **defaults | options
        )
        kind = kind or resumable(transformers.Trainer)
        trainer = kind(Model(), args, collator or masking(), data, rows(2), callbacks=callbacks)
        trainer.train(tmp_path / f"run/checkpoint-{resume}" if type(resume) is int else resume)
        return trainer.model.seen, trainer.model.weight.item()

    return train


def examples(seen):
    """Return the numbers of the examples in each batch, from under their masks."""
    return [
        [ids[0] if labels[0] < 0 else labels[0] for ids, labels in zip(*batch, strict=True)]
        for batch in seen
    ]


@pytest.mark.parametrize(
    ("kind", "seed", "options"),
    [
        ("list", 3, {}),
        pytest.param("list", None, {"train_sampling_strategy": "group_by_length"}, marks=soak),
        pytest.param("hub stream", None, {"eval_strategy": "steps", "eval_steps": 2}, marks=soak),
        pytest.param("table", None, {"train_sampling_strategy": "batch_rebalance"}, marks=soak),
        pytest.param("table", 3, {"dataloader_num_workers": 2}, marks=soak),
        pytest.param("hub stream", 3, {"dataloader_num_workers": 2}, marks=soak),
        pytest.param("shuffled", None, {}, marks=soak),
        pytest.param("stream", None, {}, marks=soak),
    ],
    ids=str,
)
def test_every_checkpoint_resumes_exactly(train, kind, seed, options):
    seen, weight = train(data_of(kind), collator=masking(seed), **options)
    first_epoch = [number for batch in examples(seen) for number in batch][:10]
    assert sorted(first_epoch) == list(range(3, 13))
    assert len(set(map(str, seen))) > 8  # The masks differ from one epoch to the next.
    for step in [2, 3] if "dataloader_num_workers" in options else range(1, 7):
        rest, final = train(data_of(kind), step, masking(seed), **options)
        assert (rest, final) == (seen[-len(rest) :], weight)


@pytest.mark.parametrize("kind", ["table", pytest.param("shuffled", marks=soak)])
def test_the_examples_come_in_the_order_of_the_plain_trainer(train, kind):
    import transformers

    plain = examples(train(data_of(kind), kind=transformers.Trainer, save_strategy="no")[0])
    assert examples(train(data_of(kind), save_strategy="no")[0])[: len(plain)] == plain
    assert plain[:5] != plain[5:10]


@soak
def test_a_resume_at_step_100_000_reads_no_more_than_one_at_step_10(train, tmp_path):
    import transformers

    from iterstate.integrations.transformers import resumable

    class Counted:
        reads = 0

        def __len__(self):
            return 100_100

        def __getitem__(self, index):
            self.reads += 1
            return {"input_ids": [index], "labels": [index]}

    class Hurried(resumable(transformers.Trainer)):
        """Takes its first step on the last of many batches, as if it had trained on them all."""

        def get_batch_samples(self, batches, *rest):
            for _ in range(self.args.max_steps - 2 - self.state.global_step):
                next(batches)
                self.state.global_step += 1
            return super().get_batch_samples(batches, *rest)

    def reads_to_resume_at(step):
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        options |= {"max_steps": step + 1, "eval_strategy": "no"}
        collator, data = transformers.default_data_collator, Counted()
        seen, _ = train(Counted(), None, collator, Hurried, **options)
        assert train(data, step, collator, **options)[0] == seen[1:]
        return data.reads

    assert reads_to_resume_at(100_000) <= reads_to_resume_at(10) < 40


def callback(function, *events):
    import transformers

    return type("Callback", (transformers.TrainerCallback,), dict.fromkeys(events, function))()


@pytest.mark.soak_except("list")
@pytest.mark.parametrize("kind", ["list", "hub stream"])
def test_callbacks_that_read_the_training_loader_do_not_disturb_training(train, kind):
    counts = []

    def look(*_, train_dataloader, **__):
        next(iter(train_dataloader))
        counts.append(sum(1 for _ in train_dataloader))

    looks = callback(look, "on_train_begin", "on_step_end", "on_evaluate")
    seen, weight = train(data_of(kind), max_steps=4, save_strategy="no")
    assert train(data_of(kind), callbacks=[looks], max_steps=4) == (seen, weight)
    assert train(data_of(kind), 1, callbacks=[looks], max_steps=4) == (seen[2:], weight)
    assert set(counts) == {5}


@pytest.mark.soak_except("epoch")
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_an_epoch_s_end_is_run_once_with_its_evaluation_and_its_random_draws(train, strategy):
    import torch

    evaluated, numbers, events = [], [], ["on_epoch_begin", "on_epoch_end", "on_save"]
    notes = callback(lambda _, args, state, *a, **k: evaluated.append(state.epoch), "on_evaluate")
    draws = callback(lambda *_, **__: numbers.append(torch.rand(())), *events)
    options = {
        "callbacks": [notes, draws],
        "save_strategy": strategy,
        "save_steps": 3,
        "max_steps": 9,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.999},
        "metric_for_best_model": "eval_loss",
    }
    seen, weight = train(rows(), **options)
    evaluated.clear()
    assert train(rows(), 3, **options) == (seen[5:], weight)
    assert evaluated == ([1, 2, 3] if strategy == "steps" else [2, 3])


@pytest.mark.soak_except("steps")
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_finished_run_trains_no_further_when_it_is_run_again(train, strategy):
    options = {"max_steps": 2, "save_strategy": strategy, "lr_scheduler_type": "constant"}
    _, weight = train(rows(), **options)
    assert train(rows(), True, **options) == ([], weight)


def test_a_first_checkpoint_that_was_cut_short_is_to_be_deleted(train, tmp_path):
    (tmp_path / "run/checkpoint-1").mkdir(parents=True)
    with pytest.raises(its.CorruptError, match="delete it and train from the start"):
        train(rows(), True)


def test_a_checkpoint_that_was_cut_short_is_refused_or_passed_over(train, tmp_path):
    seen, weight = train(rows(), max_steps=3)
    (tmp_path / "run/checkpoint-3/trainer_state.json").write_text('{"global_st')
    with pytest.raises(its.CorruptError, match="checkpoint-3.* was cut short"):
        train(rows(), 3, max_steps=3)
    with pytest.warns(UserWarning, match="checkpoint-3.* is passed over"):
        assert train(rows(), True, max_steps=3) == (seen[4:], weight)
    assert json.loads((tmp_path / "run/checkpoint-3/trainer_state.json").read_text())


@pytest.mark.slow
@pytest.mark.soak
def test_changed_settings_or_data_are_refused_by_name(train, tmp_path):
    seen, _ = train(rows(), max_steps=4)
    for name, value in {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "seed": 1,
    }.items():
        with pytest.raises(its.MismatchError, match=name.removeprefix("per_device_") + "="):
            train(rows(), 1, **{name: value})
    for other in rows(12), rows()[::-1]:
        with pytest.raises(its.MismatchError, match="(data|length)[^{]* set ignore_data_skip=True"):
            train(other, 1)
    with pytest.warns(UserWarning, match="the epoch starts again"):
        assert train(rows(), 4, ignore_data_skip=True)[0][:2] == seen[5:]
    folder = tmp_path / "run/checkpoint-1"
    state = json.loads((folder / "iterstate-0-of-1.json").read_text())
    state["settings"]["world_size"] = 2
    (folder / "iterstate-0-of-1.json").unlink()
    (folder / "iterstate-0-of-2.json").write_text(json.dumps(state))
    with pytest.raises(its.CorruptError, match="iterstate-1-of-2.json"):
        train(rows(), 1)
    shutil.copy(folder / "iterstate-0-of-2.json", folder / "iterstate-1-of-2.json")
    with pytest.raises(its.MismatchError, match="world_size=2, which is now 1"):
        train(rows(), 1)


def test_a_save_in_the_middle_of_a_step_holds_the_generators_of_its_start(train):
    import transformers

    from iterstate.integrations.transformers import resumable

    class Interrupted(transformers.Trainer):
        def _clip_grad_norm(self, model):
            if self.state.global_step == 1:
                self._save_checkpoint(model, None)
            return super()._clip_grad_norm(model)

    seen, weight = train(rows(), kind=resumable(Interrupted), save_strategy="no")
    assert train(rows(), 1, save_strategy="no") == (seen[2:], weight)


def test_a_generator_in_a_collator_of_your_own_is_saved(train):
    def shuffling():
        own, collator = random.Random(0), masking()
        return lambda batch: collator(own.sample(batch, len(batch)))

    seen, weight = train(rows(), collator=shuffling())
    assert train(rows(), 1, collator=shuffling()) == (seen[2:], weight)


def test_a_class_that_cannot_be_made_to_resume_is_refused(train):
    import torch
    import transformers

    from iterstate.integrations.transformers import resumable

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(rows(), 2, collate_fn=masking())

    methods = {"get_train_dataloader": get_train_dataloader}
    with pytest.raises(TypeError, match="takes transformers.Trainer or a subclass"):
        resumable(dict)
    with pytest.raises(TypeError, match="replaces the loader that resumes"):
        train(rows(), kind=type("After", (resumable(transformers.Trainer),), methods))
    before = resumable(type("Before", (transformers.Trainer,), methods))
    seen, weight = train(rows(), kind=before, max_steps=2)
    assert train(rows(), 1, kind=before, max_steps=2) == (seen[2:], weight)


def test_a_checkpoint_of_format_2_resumes_exactly(train):
    folder = ROOT / "fixtures/format-2/upgrades/transformers"
    seen, weight = json.loads((folder / "result.json").read_text())
    rest, final = train(rows(), folder / "checkpoint-2", max_steps=4)
    assert (list(map(list, rest)), final) == (seen[4:], weight)


def test_early_stopping_keeps_the_patience_that_it_has_used(train):
    import transformers

    def run(resume):
        stopping = transformers.EarlyStoppingCallback(3, early_stopping_threshold=1e9)
        options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
        return train(rows(), resume, callbacks=[stopping], **options)

    seen, weight = run(None)
    assert run(3) == (seen[5:], weight) and len(seen) == 7


def test_a_round_that_is_trained_on_for_several_steps_is_saved(train):
    import torch
    import transformers

    from iterstate.integrations.transformers import resumable

    class InRounds(transformers.Trainer):
        """Keeps its round under the names that TRL's trainers use."""

        _step, _buffered_inputs = 0, None

        def training_step(self, model, inputs, *rest):
            if self._step % 4 == 0:
                self._buffered_inputs = [{**inputs, "input_ids": torch.rand(3)}]
            self._step += 1
            return super().training_step(model, self._buffered_inputs[0], *rest)

    seen, weight = train(rows(), kind=resumable(InRounds), max_steps=4)
    for step, count in (1, 2), (3, 5):
        assert train(rows(), step, kind=resumable(InRounds), max_steps=4) == (seen[count:], weight)


@soak
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRPO", {"num_iterations": 2}),
        ("GRPO", {"steps_per_generation": 3, "gradient_accumulation_steps": 2}),
        ("GRPO", {"beta": 1.0, "sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("RLOO", {"num_iterations": 2}),
    ],
    ids=str,
)
def test_trl_s_generating_trainers_resume_exactly(tmp_path, name, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import transformers

    from iterstate.integrations.transformers import resumable

    tokenizer = masking().tokenizer
    tokenizer.eos_token = "1"
    config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    options = options | {"max_steps": 4, "save_steps": 1, "use_cpu": True, "bf16": False}
    options |= {"per_device_train_batch_size": 4, "num_generations": 2, "learning_rate": 0.1}

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    def train(folder, resume=None):
        trainer = resumable(getattr(trl, f"{name}Trainer"))(
            str(tmp_path / "model"),
            reward,
            getattr(trl, f"{name}Config")(tmp_path / folder, max_completion_length=3, **options),
            train_dataset=datasets.Dataset.from_dict({"prompt": list(map(str, range(3, 15)))}),
            processing_class=tokenizer,
        )
        trainer.train(resume and tmp_path / f"run/checkpoint-{resume}")
        return trainer.model.lm_head.weight.tolist()

    assert [train("run")] * 3 == [train("again", step) for step in (1, 2, 3)]


@soak
def test_trl_s_trainer_resumes_a_pipeline(tmp_path):
    trl = pytest.importorskip("trl")
    import transformers

    from iterstate.integrations.transformers import resumable

    def train_pipeline(rank, world_size):
        tokens = its.range(3, 40).shuffle().batch(4, drop_remainder=True).batch(1)
        return tokens.map(lambda ids: {"input_ids": ids, "labels": ids, "attention_mask": ids > 0})

    def train(resume):
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=1)
        model, tokenizer = transformers.GPT2LMHeadModel(config), masking().tokenizer
        tokenizer.eos_token = "1"
        trainer = resumable(trl.SFTTrainer)(
            model,
            trl.SFTConfig(tmp_path, max_steps=4, save_steps=2, use_cpu=True, bf16=False),
            train_dataset=data_of("table"),
            processing_class=tokenizer,
            train_pipeline=train_pipeline,
        )
        trainer.train(resume)
        assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == (1, 4)
        return model.lm_head.weight.tolist()

    assert train(None) == train(tmp_path / "checkpoint-2")


@soak
def test_two_ranks_get_the_plain_trainer_s_examples_and_resume_exactly(tmp_path):
    pytest.importorskip("transformers")
    code = """
        import torch, transformers
        from iterstate.integrations.transformers import resumable
        from tests.integrations.transformers.test_resumable import data_of, examples, masking

        class Model(torch.nn.Linear):
            def forward(self, input_ids, labels, attention_mask=None):
                seen.append((input_ids.tolist(), labels.tolist()))
                return {"loss": super().forward(torch.rand(1) * input_ids.sum()).square().sum()}

        def train(trainer_class, kind, config, options, resume=None):
            global seen
            args = transformers.TrainingArguments(
                sys.argv[1], max_steps=6, per_device_train_batch_size=2, use_cpu=True,
                save_steps=0 if resume else 1, accelerator_config=config, **options
            )
            seen, model, collator = [], Model(1, 1), masking()
            collator.pad_to_multiple_of = 8
            trainer = trainer_class(model, args, collator, data_of(kind))
            trainer.train(resume and f"{sys.argv[1]}/checkpoint-{resume}")
            trainer.accelerator.wait_for_everyone()
            return seen, model.weight.item()

        ours = resumable(transformers.Trainer)
        for case in [
            ("hub stream", {}, {}),
            ("hub stream", {"dispatch_batches": False}, {}),
            ("stream", {"dispatch_batches": False}, {}),
            ("stream", {"split_batches": True}, {}),
            ("list", {"dispatch_batches": True}, {}),
            ("list", {}, {"train_sampling_strategy": "batch_rebalance"}),
            ("list", {}, {"train_sampling_strategy": "group_by_length"}),
        ]:
            plain = examples(train(transformers.Trainer, *case)[0])
            whole, weight = train(ours, *case)
            if "group_by_length" not in case[2].values():  # Its order is from the global generator.
                assert examples(whole)[:2] == plain[:2], case
            both = [None, None]
            torch.distributed.all_gather_object(both, sum(examples(whole)[:2], []))
            assert not set(both[0]) & set(both[1]), case
            for step in 2, 3, 4:
                assert train(ours, *case, step) == (whole[step:], weight), (case, step)
    """
    run = [tmp_path / "report", 0, script(tmp_path, code), tmp_path / "run"]
    run_forked("transformers.trainer", [run])
