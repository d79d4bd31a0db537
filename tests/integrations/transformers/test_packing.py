"""Packed rows give a transformers model the loss of their documents alone."""

import json
import random
import warnings

import numpy as np
import pytest

import iterstate as its

from ...support import ROOT
from ..jobs import EXAMPLES, run, steps, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DOCUMENTS = [np.random.default_rng(n).integers(1, 50, n).tolist() for n in (5, 1, 9, 3, 12, 7, 4)]
EXAMPLES_WITH_PROMPTS = [
    {"input_ids": d, "labels": [-100] * (len(d) // 2) + d[len(d) // 2 :], "attention_mask": d}
    for d in DOCUMENTS
]
ROWS = its.from_sequence(EXAMPLES_WITH_PROMPTS).pack(16, split=False, lookahead=4)


@pytest.fixture(autouse=True)
def ours():
    pytest.importorskip("transformers")
    from iterstate.integrations import transformers

    return transformers


def tiny(kind="llama", attention="eager", **settings):
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 16, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


def loss_alone(model, examples):
    import torch

    total = count = 0
    for example in examples:
        logits = model(torch.tensor([example["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(example["labels"])[1:]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += (targets != -100).sum().item()
    return pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_loss_is_that_of_the_documents_alone(ours, kind, attention):
    model = tiny(kind, attention)
    arrays = its.from_sequence(DOCUMENTS).map(np.uint16)
    alone = loss_alone(model, [{"input_ids": d, "labels": d} for d in DOCUMENTS])
    for length in (16, 41, 64):  # Several padded rows, one full row, and one padded row.
        (inputs,) = arrays.pack(length, split=False).batch(9).map(ours.causal_lm_inputs)
        assert model(**inputs).loss.item() == alone
        assert model(inputs["input_ids"], labels=inputs["labels"]).loss.item() != alone
    (inputs,) = ROWS.batch(9).to_device("cpu").map(ours.causal_lm_inputs)
    assert model(**inputs).loss.item() == loss_alone(model, EXAMPLES_WITH_PROMPTS)


@pytest.mark.parametrize(
    ("fields", "labels"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [-100, -100, 3, 4]),
        ({"assistant_masks": [True, True, False, True]}, [-100, 2, -100, 4]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [-100, -100, 3, -100]),
        ({"completion_mask": [0, 0, 1, 1], "labels": [5, 6, 7, -100]}, [-100, -100, 7, -100]),
    ],
)
def test_completion_and_assistant_masks_are_applied_to_the_labels(ours, fields, labels):
    examples = its.from_sequence([{"input_ids": [1, 2, 3, 4], **fields}] * 2)
    (inputs,) = examples.pack(9).batch(1).map(ours.causal_lm_inputs)
    assert inputs["labels"].tolist() == [[*labels, *labels, -100]]
    assert inputs["input_ids"].tolist() == [[1, 2, 3, 4, 1, 2, 3, 4, 0]]
    assert not {"completion_mask", "assistant_masks"} & set(inputs)


def test_an_attention_that_reads_only_the_bounds_as_flash_does_keeps_documents_apart(ours):
    import torch
    import transformers

    def by_bounds(module, *qkv_and_mask, cu_seq_lens_q, max_length_q, **_):
        sizes, shape = cu_seq_lens_q.diff().tolist(), qkv_and_mask[0].transpose(1, 2).shape
        assert cu_seq_lens_q.dtype == torch.int32 and max(sizes) <= max_length_q
        parts = [x.transpose(0, 1).flatten(1, 2).split(sizes, 1) for x in qkv_and_mask[:3]]
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [attend(*qkv, is_causal=True) for qkv in zip(*parts, strict=True)]
        return torch.cat(outputs, 1).transpose(0, 1).reshape(shape), None

    transformers.AttentionInterface.register("by_bounds", by_bounds)
    (inputs,) = ROWS.batch(9).map(ours.causal_lm_inputs)
    loss = tiny(attention="by_bounds")(**inputs).loss.item()
    assert loss == loss_alone(tiny(), EXAMPLES_WITH_PROMPTS)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (ROWS, "needs a batch of rows"),
        (its.from_sequence(DOCUMENTS).batch(2, pad=0), "segment_ids"),
        (its.from_sequence([{"ids": [1]}]).pack(2).batch(1), 'no "input_ids" or "tokens"'),
    ],
)
def test_what_is_not_a_packed_batch_is_named(ours, pipeline, message):
    with pytest.raises(ValueError, match=message):
        list(pipeline.map(ours.causal_lm_inputs))


@pytest.fixture
def trainer(ours, tmp_path):
    import transformers

    def make(model, batches=None, **data):
        options = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        args = transformers.TrainingArguments(tmp_path, **options)
        data |= {} if batches is None else {"train_pipeline": lambda *_: batches}
        return ours.Trainer(model, args, **data)

    return make


def test_the_trainer_trains_and_evaluates_with_the_loss_of_the_documents_alone(ours, trainer):
    model, batches = tiny(), ROWS.batch(9).map(ours.causal_lm_inputs)
    alone, fitting = loss_alone(model, EXAMPLES_WITH_PROMPTS), trainer(model, batches)
    model.config.use_cache = True
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*attend to each other")
        assert fitting.evaluate(batches)["eval_loss"] == alone
        assert fitting.train().training_loss == alone


@pytest.mark.parametrize("form", ["batches", "list", "table", "evaluation"])
def test_the_trainer_refuses_packed_rows_as_they_are(trainer, form):
    with pytest.raises(ValueError, match="attend to each other.*causal_lm_inputs"):
        if form == "batches":
            trainer(tiny(), ROWS.batch(2)).train()
        elif form == "evaluation":
            trainer(tiny()).evaluate(ROWS)
        else:
            table = pytest.importorskip("datasets").Dataset.from_list if form == "table" else list
            trainer(tiny(), train_dataset=table(list(ROWS))).train()


def test_a_model_that_reads_segment_ids_gets_them_with_no_warning(trainer):
    import torch

    class Model(torch.nn.Linear):
        def forward(self, tokens, segment_ids, positions):
            return {"loss": self.weight.sum() * 0 + segment_ids.max()}

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*attend to each other")
        batches = its.from_sequence(DOCUMENTS).pack(64).batch(1)
        assert trainer(Model(1, 1), batches).train().training_loss == len(DOCUMENTS)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
@pytest.mark.parametrize("half", [False, True])
def test_a_model_that_does_not_keep_documents_apart_is_refused(ours, trainer, kind, half):
    model = tiny(kind, initializer_range=0.02)
    model, batches = model.bfloat16() if half else model, ROWS.batch(2).map(ours.causal_lm_inputs)
    with pytest.raises(ValueError, match="ForCausalLM lets the documents .* padded batches"):
        trainer(model, batches).train()
    with pytest.raises(ValueError, match="ForCausalLM lets the documents"):
        trainer(model).evaluate(batches)


def test_opt_is_refused_in_just_the_releases_that_let_its_documents_attend(ours, trainer):
    model, (batch,) = tiny("opt"), (batches := ROWS.batch(9).map(ours.causal_lm_inputs))
    if model(**batch).loss.item() == loss_alone(model, EXAMPLES_WITH_PROMPTS):
        assert trainer(model, batches).train().global_step == 1
    else:
        with pytest.raises(ValueError, match="OPTForCausalLM lets the documents"):
            trainer(model, batches).train()


def test_documents_may_attend_to_each_other_on_purpose_or_be_alone_in_their_rows(ours, trainer):
    batches = ROWS.batch(2).map(ours.causal_lm_inputs)
    plain = batches.map(lambda batch: {key: batch[key] for key in ("input_ids", "labels")})
    alone = its.from_sequence([[1, 2, 3]] * 2).pack(5, split=False).batch(2)
    for data in plain, alone.map(ours.causal_lm_inputs):
        assert trainer(tiny("bloom"), data).train().global_step == 1


def test_a_run_of_format_2_that_is_now_refused_goes_on_with_plain_rows(ours, tmp_path):
    import transformers

    def resume(batches):
        args = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, optim="sgd")
        model = tiny("bloom", hidden_size=4, num_hidden_layers=1)
        fitting = ours.Trainer(model, args, train_pipeline=lambda *_: batches, allow={"stages"})
        model.register_forward_pre_hook(lambda *a: seen.append(a[2]["input_ids"]), with_kwargs=True)
        fitting.train(ROOT / "fixtures/format-2/upgrades/transformers/packed")

    batches, seen = ROWS.batch(1).map(ours.causal_lm_inputs), []
    with pytest.raises(ValueError, match="lets the documents"):
        resume(batches)
    seen.clear()
    resume(batches.map(lambda batch: {key: batch[key] for key in ("input_ids", "labels")}))
    assert [ids.tolist() for ids in seen] == [list(batches)[1]["input_ids"].tolist()]


def test_an_attention_mask_that_hides_the_documents_is_refused(ours, trainer):
    batches = ROWS.batch(2).map(ours.causal_lm_inputs)
    masked = batches.map(lambda batch: batch | {"attention_mask": batch["input_ids"] > 0})
    with pytest.raises(ValueError, match="Leave out the attention_mask"):
        trainer(tiny(), masked).train()


@pytest.mark.parametrize("half", [False, True])
def test_a_mixture_of_experts_is_accepted(ours, trainer, half):
    model = tiny("mixtral", num_key_value_heads=2, output_router_logits=True)
    fitting = trainer(model.bfloat16() if half else model, ROWS.batch(9).map(ours.causal_lm_inputs))
    assert fitting.train().global_step == 1


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_model_that_returns_only_its_loss_is_tried_too(ours, trainer, kind):
    import torch

    class Wrapper(torch.nn.ModuleList):
        def forward(self, **inputs):
            return {"loss": self[0](**inputs).loss}

    fitting = trainer(Wrapper([tiny(kind)]), ROWS.batch(2).map(ours.causal_lm_inputs))
    if kind == "llama":
        assert fitting.train().global_step == 1
    else:
        with pytest.raises(ValueError, match="Wrapper lets the documents"):
            fitting.train()


def test_trying_the_model_leaves_dropout_as_it_would_be(ours, trainer):
    import transformers

    (batch,) = batches = ROWS.batch(9).map(ours.causal_lm_inputs)
    fitting, model = trainer(tiny("gpt2"), batches), tiny("gpt2").train()
    transformers.set_seed(0)
    loss = model(**batch).loss.item()
    transformers.set_seed(0)
    assert fitting.train().training_loss == pytest.approx(loss)


@pytest.mark.soak
@pytest.mark.usefixtures("no_alarms")
def test_the_example_resumes_with_the_same_weights_and_ends_with_its_data(tmp_path):
    rng, path = random.Random(0), tmp_path / "examples.jsonl"
    rows = [{"question": "q" * rng.randrange(99), "answer": str(7**i)} for i in range(100)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = EXAMPLES / "finetune_packed.py", path
    whole = [line for line in run(*job, tmp_path / "whole")[0] if line.startswith("step ")]
    tokens = 2 * sum(len(row["question"] + row["answer"]) + 2 for row in rows)
    assert tokens / 1024 <= len(whole) <= tokens / 1024 + 2
    assert whole[-1] == f"step {len(whole)} of {len(whole)} 0.0"
    run(*job, tmp_path / "broken", stop_at=8)
    assert steps(run(*job, tmp_path / "broken")[0]) == steps(whole)[5:]
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
