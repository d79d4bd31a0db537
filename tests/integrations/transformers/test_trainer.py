"""The transformers Trainer resumes exactly from any checkpoint, and evaluates pipelines."""

import pytest

import iterstate as its

from ..jobs import assert_evaluated_alike

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def train(tmp_path):
    transformers = pytest.importorskip("transformers")
    import torch

    from iterstate.integrations.transformers import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def forward(self, x):
            self.seen.append(x.tolist())
            return {"loss": ((self.weight - x * torch.rand(len(x))) ** 2).sum()}

    def train(pipeline, resume=None, hook=None, folder="run", allow=(), **options):
        options = {"gradient_accumulation_steps": 2, "save_steps": 1, "use_cpu": True} | options
        args = transformers.TrainingArguments(tmp_path / folder, disable_tqdm=True, **options)
        model = Model()
        batches = pipeline.map(lambda x: {"x": x})
        trainer = Trainer(model, args, train_pipeline=lambda *_: batches, allow=allow)
        if hook:
            callback = transformers.TrainerCallback()
            callback.on_step_begin = lambda *_, **__: hook(trainer)
            trainer.add_callback(callback)
        trainer.train(str(tmp_path / f"run/checkpoint-{resume}") if type(resume) is int else resume)
        return model.seen, model.weight.item()

    return train


@pytest.mark.parametrize("known", [True, False])
def test_every_checkpoint_resumes_exactly_with_no_replay(train, known):
    calls = []
    rows = its.range(10).shuffle().map(lambda x: calls.append(x) or x)
    pipeline = (rows if known else rows.filter(lambda _: True)).batch(2)
    options = {"num_train_epochs": 3} if known else {"max_steps": 7}
    seen, weight = train(pipeline, **options)
    assert (
        seen
        == [b.tolist() for epoch in range(3) for b in pipeline.iterate(epoch)][
            : 15 if known else 14
        ]
    )
    for step, count in enumerate([2, 4, 5, 7, 9, 10, 12, 14] if known else range(2, 14, 2), 1):
        calls.clear()
        assert train(pipeline, step, folder="again", **options) == (seen[count:], weight)
        assert len(calls) <= 2 * len(seen[count:]) + 2 * (not known)


def test_allow_accepts_a_new_stage(train):
    train(its.range(8).batch(2), max_steps=1)
    changed = its.range(8).map(lambda x: -x).batch(2)
    with pytest.raises(its.MismatchError, match=r'Trainer\(..., allow={"stages"}\)') as caught:
        train(changed, 1, max_steps=2)
    assert "map" in caught.value.comparison
    assert train(changed, 1, max_steps=2, allow={"stages"})[0] == [[-4, -5], [-6, -7]]


def test_a_just_in_time_save_leaves_out_batches_that_were_read_but_not_trained_on(train):
    def hook(trainer):
        if trainer.state.global_step == 2:
            trainer._save_checkpoint(trainer.model, trial=None)

    pipeline = its.range(20).shuffle().batch(2)
    seen, weight = train(pipeline, hook=hook, save_strategy="no")
    assert train(pipeline, True, save_strategy="no") == (seen[4:], weight)


def test_a_checkpoint_without_the_state_is_an_error(train, tmp_path):
    pipeline = its.range(8).batch(2)
    train(pipeline)
    path = tmp_path / "run/checkpoint-1/iterstate-0-of-1.json"
    path.write_text("{")
    with pytest.raises(its.CorruptError, match="missing or damaged"):
        train(pipeline, 1)
    path.unlink()
    with pytest.raises(its.MismatchError, match="would start again"):
        train(pipeline, 1)
    with pytest.warns(UserWarning, match="would start again"):
        assert train(pipeline, 1, ignore_data_skip=True)[0][0] == [0, 1]


def test_a_pipeline_is_evaluated_like_the_list_of_its_examples(tmp_path):
    pytest.importorskip("transformers")
    from ..programs.on_two_ranks import evaluate_pipelines

    assert_evaluated_alike(evaluate_pipelines(tmp_path))


def test_each_row_counts_once_in_the_loss_whatever_the_size_of_its_batch(tmp_path):
    pytest.importorskip("transformers")
    from ..programs.on_two_ranks import Regression, trainer_for

    class Mean(Regression):
        def forward(self, labels):
            return {"loss": labels.float().mean()}

    batches = its.range(11).map(lambda n: {"labels": n}).batch(5)
    assert trainer_for(tmp_path, Mean()).evaluate(batches)["eval_loss"] == pytest.approx(5)
