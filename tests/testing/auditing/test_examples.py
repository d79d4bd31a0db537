"""The audit raises no alarm on the scripts of docs/examples."""

import ast
import importlib.util
import json
import random
import wave

import numpy as np
import pytest

from ...integrations.jobs import EXAMPLES as FOLDER
from ...support import ROOT
from ...test_docs import run, servers  # noqa: F401
from ...token_files import megatron
from .examples import Example

FUNCTION = "(rank, world_size)"
TITAN = """LanesLoader.Config(dataset_path="web/a/*.jsonl", lanes=8).build(
    dp_world_size=world_size, dp_rank=rank, seq_len=16, local_batch_size=2,
    tokenizer=type("Bytes", (), {"encode": lambda text, **_: list(text.encode())}),
).batches"""
EXAMPLES = {
    "async_rollouts": Example("", ["first_read(job, 'run', 1000, None, True)"]),
    "balanced_images": Example("images run", ["train"], against="batches(validation)"),
    "changing_a_run": Example(
        ".", ["make_rows(rank, 8)", "make_rows(rank, 16, clean=True, code=True)"], 2
    ),
    "dask_cluster": Example("", ["first_read(main, 'run')"], steps=50),
    "ddp_lanes": Example("text/*.txt run", ["batches"], 4, steps=50),
    "device_in_the_middle": Example("", ["make()"]),
    "finetune_by_tokens": Example("sums.jsonl run", ["train"]),
    "finetune_packed": Example("sums.jsonl run", [f"train_pipeline{FUNCTION}"], 2),
    "fsdp": Example("run", ["loader"], 3, against="validation"),
    "jax_optax": Example("text.txt run", ["batches"]),
    "keras_loop": Example("run", ["loader"]),
    "lightning_fit": Example("text.txt run", [f"train{FUNCTION}"], 2, against=f"val{FUNCTION}"),
    "other_data": Example("run", ["table(20, np.float32)"]),
    "own_stages": Example("", [f"read_fasta('genes.fasta').shard{FUNCTION}"], 2),
    "pretrain_tokens": Example("tokens-web tokens-code run", ["batches"], 2, steps=100),
    "shuffle_sorted_data": Example(
        "",
        [
            f"first_read(accuracy, (None, range(8000)), None, {shuffle})"
            for shuffle in ("", "block=8, window=64", "buffer=512")
        ],
    ),
    "speech_by_seconds": Example("clips.jsonl run", ["train"], 2),
    "switch_cached": Example("cache", ["cached"], steps=50),
    "torch_loop": Example("text.txt run", ["train"], against="first_read(validate, 0)"),
    "torchtitan_loader": Example("", [TITAN], 2, steps=100),
    "train_and_evaluate": Example("train cifar.bin run", ["batches"], steps=20, against="held_out"),
    "transformers_trainer": Example("text.txt run", [f"train_pipeline{FUNCTION}"], 2, steps=200),
}
LEFT_OUT = {
    f"ordinary/{name}": "It has torch's DataLoader or a trainer's own, and builds no pipeline."
    for name in (
        "accelerate_images",
        "lightning_images",
        "torch_ddp",
        "transformers_masked",
        "trl_sft",
    )
}


def test_each_example_is_audited_or_has_a_reason_not_to_be():
    scripts = [path.relative_to(FOLDER).with_suffix("").as_posix() for path in FOLDER.rglob("*.py")]
    assert sorted(scripts) == sorted([*EXAMPLES, *LEFT_OUT])
    for name in LEFT_OUT:
        assert "import iterstate" not in (FOLDER / f"{name}.py").read_text()


def write_data(folder):
    rng, words = random.Random(0), ["to", "be", "or", "not", "that", "is", "the", "question"]
    lines = [" ".join(rng.choices(words, k=rng.randrange(1, 14))) for _ in range(1200)]

    def write(name, records, encode=json.dumps):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{encode(record)}\n" for record in records))

    write("text.txt", lines, str)
    write("genes.fasta", [f">{i}\nACGT" for i in range(40)], str)
    write("sums.jsonl", [{"question": line, "answer": line[::2]} for line in lines[:400]])
    clips = [{"path": "a.wav", "seconds": len(line) / 10, "text": line} for line in lines[:300]]
    write("clips.jsonl", clips)
    for i in range(48):
        write(f"text/{i}.txt", lines[i::48], str)
    for name, files in ("web/a", range(16)), ("code", range(16, 32)):
        for i in files:
            ids = range(1 + 10 * i, 11 + 10 * i)
            write(
                f"{name}/{i}.jsonl", [{"id": n, "junk": not n % 7, "text": lines[n]} for n in ids]
            )
    with wave.open(str(folder / "a.wav"), "wb") as clip:
        clip.setparams((1, 2, 16_000, 0, "NONE", ""))
        clip.writeframes(bytes(1280))
    (folder / "cifar.bin").write_bytes(bytes(3073 * 1500))
    for name in "web", "code":
        megatron(folder / f"tokens-{name}", np.ones((100, 200), int).tolist())
    for i in range(200):  # Each is a picture of one pixel.
        write(f"images/{'cat' if i % 5 else 'dog'}/{i}.ppm", [f"P3 1 1 255 {i} 0 0"], str)


@pytest.fixture
def reports(run, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))

    def audit_example(name, change=lambda source: source):
        source = change((FOLDER / f"{name}.py").read_text())
        imports = [x for x in ast.parse(source).body if isinstance(x, ast.Import | ast.ImportFrom)]
        for one in imports:
            library = (getattr(one, "module", None) or one.names[0].name).partition(".")[0]
            if not importlib.util.find_spec(library):
                pytest.skip(f"{library} is not installed")
        write_data(tmp_path)
        code = [
            f"import sys; sys.path.append({str(ROOT)!r})",
            *map(ast.unparse, imports),
            "from tests.testing.auditing.examples import Example, print_reports",
            f"print_reports({source!r}, {EXAMPLES[name]!r})",
        ]
        lines = run("\n".join(code)).splitlines()
        return [json.loads(x.removeprefix("REPORT")) for x in lines if x.startswith("REPORT")]

    return audit_example


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_pipelines_of_an_example_have_no_problem(name, reports):
    found, example = reports(name), EXAMPLES[name]
    assert [report["problems"] for report in found] == [[]] * len(example.pipelines)
    for report in found:
        assert len(report["steps"]) == example.world_size and all(report["steps"])
        assert "cannot be followed" not in str(report["unknown"])
        assert report["records"] or report["files"]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "old", "new", "problem"),
    [
        ("fsdp", ".shuffle()", ".shuffle(seed=rank)", "same seed"),
        ("ddp_lanes", ", rank=group.rank, world_size=group.world_size", "", "rank=rank"),
        ("torch_loop", "skip(50)", "skip(40)", "10 records of the pipeline also came out"),
    ],
)
def test_a_mistake_in_an_example_would_be_found(name, old, new, problem, reports):
    (report,) = reports(name, lambda source: source.replace(old, new))
    assert problem in str(report["problems"])
