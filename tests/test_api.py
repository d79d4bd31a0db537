"""The public names and signatures. Each has to work for ever, so lines are only ever added."""

import importlib
import inspect
import subprocess
import sys

import pytest

import iterstate as its

from .support import ROOT, python

REMOTE = "storage_options=None, cache_dir=None, cache_limit=None"
COMMON = f"on_error='raise', max_record_bytes=268435456, {REMOTE}"
INDEXED = "indexed=False, index_dir=None"
WORKERS = "workers=0, executor='thread', on_error='raise'"
STATE = ["state_dict()", "load_state_dict(state, *, allow=())", "close()"]
API = {
    "iterstate": {
        "range(start, stop=None, step=1)": [],
        "from_arrays(tree)": [],
        "from_sequence(seq, *, global_seed=None)": [],
        "from_iterable(make)": [],
        f"files(paths, *, {REMOTE})": [],
        f"read_lines(paths, *, encoding='utf-8', {INDEXED}, {COMMON})": [],
        f"read_jsonl(paths, *, encoding='utf-8', {INDEXED}, {COMMON})": [],
        "read_csv(paths, *, header=True, delimiter=None, quoting=None, dtypes=None, "
        "fill_null=None, decimal=None, "
        f"encoding='utf-8', {COMMON})": [],
        f"read_parquet(paths, *, columns=None, format='python', fill_null=None, {INDEXED}, "
        f"{COMMON})": [],
        f"read_tfrecord(paths, *, {INDEXED}, {COMMON})": [],
        f"read_webdataset(paths, *, {INDEXED}, {COMMON})": [],
        f"read_records(paths, record_bytes, *, header_bytes=0, index_dir=None, {COMMON})": [],
        "read_tokens(paths, *, length=None, stride=None, dtype=None, index_dir=None, "
        f"{REMOTE})": [],
        f"read_files(paths, parse, *, {REMOTE})": [],
        "combine(stage, inputs, /, *args, **kwargs)": [],
        "parse_example(data)": [],
        "Ledger(iterator)": [*STATE, "done(ticket)", "retry(ticket)", "pending"],
        "zip(*pipelines)": [],
        "concat(*pipelines)": [],
        "mix(sources, *, weights=None, seed=0, stop='all', size=None, schedule=None)": [],
        "lanes(make_lane, count, *, rank=0, world_size=1, workers=0, executor='thread')": [],
        "merge_states(states)": [],
        "load(directory, step=None, *, only=None, storage_options=None)": [],
        "register_type(cls, *, name=None)": [],
        "Pipeline": [
            f"map(fn, *, {WORKERS}, batch_size=None, global_seed=None)",
            f"random_map(fn, *, seed=0, {WORKERS})",
            "filter(fn)",
            "flat_map(fn)",
            "unbatch()",
            "interleave(fn, *, cycle, block=1)",
            "scan(fn, initial)",
            "shuffle(*, buffer=None, block=None, window=None, seed=0, reshuffle=None, "
            "save='contents')",
            "sample(count, *, weights=None, seed=0)",
            "repeat(count=None)",
            "take(n, *, size=None)",
            "skip(n)",
            "split(fractions, *, key=None, seed=0)",
            "enumerate()",
            "shard(index, count, *, block=1, drop_remainder=False, fill=Ellipsis)",
            "batch(size, *, drop_remainder=False, pad=None, collate=None)",
            "bucket(length, boundaries, batch_sizes, *, pad=0, collate=None)",
            "dynamic_batch(size, budget, *, lookahead=1000, multiple_of=1, max_count=None, "
            "drop_remainder=False, pad=None, collate=None, seed=0)",
            "pack(length, *, split=True, pad=0, lookahead=None, too_long='raise')",
            "cache(path=None, *, key='')",
            "prefetch(n, *, executor='thread')",
            "to_device(device)",
            "apply(stage, /, *args, **kwargs)",
            "element_spec()",
            "iterate(epoch=0)",
        ],
        "Iterator": [*STATE, "position", "skip(n)", "stats()"],
        "Loader(pipeline)": [*STATE, "epoch", "position", "set_epoch(epoch)", "stats()"],
        "Switch(pipelines, *, spec=None)": [
            *STATE,
            "active",
            "select(name)",
            "restart(name)",
            "add(name, pipeline)",
            "stats()",
        ],
        "Stage(upstream)": [
            "read(n)",
            "save()",
            "restore(state)",
            "settings()",
            "close()",
            "one_to_one",
            "rng(counter, *, seed=0)",
            "takes_lazy_blocks",
            "tracer",
            "plan(upstream, /, *args, **kwargs)",
            "input_context(recipe, context, key)",
            "reshard(recipe, ranks, rules)",
            "read_at(positions)",
            "expect(positions)",
            "read_selected(n, offsets)",
            "read_available()",
            "read_each()",
            "blocks(block)",
            "next_blocks(block, limit)",
            "save_upstream()",
            "restore_from(saved, rules)",
            "accept_change(change, rules)",
            "accept_edit(edit, saved, rules)",
            "count_held(edit)",
            "state_when_added(position, key, rules)",
            "data_fingerprint()",
        ],
        "Saver(directory, items, *, keep=3, keep_every=None, keep_best=0, best_is='lowest', "
        "group=None, replicated=(), storage_options=None)": [
            "score(value, *, step=None)",
            "best",
            "save(step, *, wait=True, score=None)",
            "restore(step=None, *, only=None, allow=(), source=None)",
            "step",
            "steps()",
            "wait()",
            "close()",
            "loop(source, *, every_steps=None, every_seconds=None, until=None, epochs=None, "
            "on_epoch_end=None, accumulate=None, allow=(), uneven='raise')",
            "replay(step, item, *, rank=None)",
            "origins(step, item, *, rank=None)",
            "stop()",
            "stopped",
            "follow(*, only=None, timeout=None)",
        ],
        "GlobalRNG()": ["state_dict()", "load_state_dict(state)"],
        "Ref(value)": [],
        "Config(value)": [],
        "External(save, load)": [],
        "Gathered(item, group)": STATE[:2],
        "Error": [],
        "MismatchError": [],
        "CorruptError": [],
        "DataError": [],
        "UnstorableError": [],
        "WorkerError": [],
        "Preempted": [],
    },
    "iterstate.testing": {
        "audit(make_pipeline, *, world_size=1, epochs=1, steps=None, against=None)": [],
        "check_resume(make_pipeline, *, limit=200, fresh_process=True)": [],
        "pipelines(elements=None)": [],
    },
    "iterstate.integrations.torch": {
        "Group(process_group=None)": ["all_gather(value)"],
        "Sharded(model, optimizer=None)": None,
        "replace_torchdata()": None,
        # Its members are those of torch's DataLoader and of Loader.
        "DataLoader(dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, "
        "num_workers=0, collate_fn=None, pin_memory=False, drop_last=False, timeout=0, "
        "worker_init_fn=None, multiprocessing_context=None, generator=None, *, "
        "prefetch_factor=None, persistent_workers=False, pin_memory_device='', in_order=True, "
        "snapshot_every_n_steps=1, seed=None, group=None)": None,
    },
    "iterstate.integrations.jax": {
        "Group()": ["all_gather(value)"],
        "Checkpointable(item, *, allow=())": ["save(directory)", "load(directory)"],
        "Sharded(ref)": None,
    },
    "iterstate.integrations.tensorflow": {"Trackable(item, *, allow=())": None},
    "iterstate.integrations.lightning": {
        "DataModule(train, val=None, *, allow=())": None,
        "Resume(*, strict=True, allow=())": None,
    },
    "iterstate.integrations.transformers": {
        "Trainer(*args, train_pipeline=None, allow=(), **kwargs)": None,
        "resumable(trainer_class)": None,
        "causal_lm_inputs(batch)": None,
    },
}


def spelled(name, thing):
    if isinstance(thing, property | bool | None):
        return name
    parameters = inspect.signature(
        thing.__init__ if "__init__" in vars(thing) else thing
    ).parameters
    bare = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("integ" in n)) for n in API]
)
def test_names_and_signatures(name):
    if "integrations" in name:
        pytest.importorskip(name.rpartition(".")[2])
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(line.partition("(")[0] for line in API[name])
    for line, members in API[name].items():
        thing = getattr(module, short := line.partition("(")[0])
        assert line == short or spelled(short, thing) == line
        if members:
            public = [member for member in dir(thing) if member[0] != "_"]
            assert sorted(spelled(m, getattr(thing, m)) for m in public) == sorted(members)


RELEASE_1_PATHS = {
    "iterstate": "Error GlobalRNG Loader MismatchError Preempted Ref Saver Stage Switch concat "
    "files from_arrays from_iterable from_sequence lanes merge_states mix parse_example range "
    "read_jsonl read_lines read_records register_type zip",
    "iterstate.testing": "check_resume pipelines",
    "iterstate.integrations.torch": "DataLoader Group",
    "iterstate.integrations.jax": "Checkpointable Group",
    "iterstate.integrations.lightning": "DataModule",
    "iterstate.integrations.transformers": "Trainer",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("integ" in n)) for n in RELEASE_1_PATHS]
)
def test_the_import_paths_in_the_manual_of_release_1_work(name):
    if "integrations" in name:
        pytest.importorskip(name.rpartition(".")[2])
    module = importlib.import_module(name)
    assert [n for n in RELEASE_1_PATHS[name].split() if not callable(getattr(module, n))] == []


def test_the_tree_of_errors():
    assert all(issubclass(getattr(its, name), its.Error) for name in its.__all__ if "Error" in name)
    assert issubclass(its.Preempted, SystemExit)


def test_importing_loads_nothing_heavy():
    loaded = python("print(*{name.partition('.')[0] for name in sys.modules})").split()
    outside = {name for name in loaded if name not in sys.stdlib_module_names and name[0] != "_"}
    assert outside - {"cython_runtime", "coverage", "$coverage", "sitecustomize"} == {
        "iterstate",
        "numpy",
        "msgpack",
        "zstandard",
        "xxhash",
    }


@pytest.mark.slow
def test_element_types_flow_through_a_chain(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text("""
from typing import assert_type
import iterstate as its

def widths(lines: list[str]) -> list[int]:
    return [len(line) for line in lines]

lines = its.files("*").shuffle().interleave(its.read_lines, cycle=2).filter(bool).prefetch(1)
assert_type(lines, its.Pipeline[str])
assert_type(lines.map(widths, batch_size=8).shuffle(buffer=3), its.Pipeline[int])
assert_type(lines.map(str.encode).enumerate().take(2), its.Pipeline[tuple[int, bytes]])
assert_type(lines.flat_map(str.split).batch(2, collate=widths), its.Pipeline[list[int]])
assert_type(its.range(3).random_map(lambda x, rng: x / 2).cache(), its.Pipeline[float])
assert_type(its.zip(lines, its.from_sequence([1.0])), its.Pipeline[tuple[str, float]])
assert_type(next(iter(its.mix({"a": its.concat(lines, lines)}))), str)
assert_type(next(its.Saver("d", {}).loop(its.Loader(lines))), tuple[int, str])
lines.map(abs)  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout
