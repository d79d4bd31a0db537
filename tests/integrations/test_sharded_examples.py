"""The examples for FSDP and torchtitan, under torchrun."""

import json

import pytest

from .jobs import EXAMPLES, run, script, steps

pytestmark = [pytest.mark.slow, pytest.mark.soak, pytest.mark.usefixtures("no_alarms")]


def test_fsdp_validates_on_uneven_shards_and_goes_on_with_three_ranks_after_a_kill(tmp_path):
    pytest.importorskip("torch")
    example = EXAMPLES / "fsdp.py"
    unbroken, _ = run(example, tmp_path / "unbroken", ranks=2)
    run(example, tmp_path / "run", ranks=2, stop_at=16)
    resumed, _ = run(example, tmp_path / "run", ranks=3)
    assert steps(resumed) in (list(range(11, 41)), list(range(16, 41)))
    expected, found = ([x.split() for x in out if x[:5] == "epoch"] for out in (unbroken, resumed))
    assert [words[2] for words in expected + found] == ["37"] * 4
    losses = [float(words[-1]) for words in expected]
    assert [float(words[-1]) for words in found] == pytest.approx(losses, abs=1e-4)


def test_the_torchtitan_loader_gives_each_record_once_across_changes_of_size(tmp_path):
    pytest.importorskip("torchtitan")
    for file in range(6):
        lines = (json.dumps({"text": str(12 * file + i)}) + "\n" for i in range(12))
        (tmp_path / f"{file}.jsonl").write_text("".join(lines))
    code = """
        import os, time, types
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        examples, folder, part, size = *sys.argv[1:3], *map(int, sys.argv[3:])
        sys.path.append(examples)
        from torchtitan_loader import LanesLoader

        dist.init_process_group("gloo")
        rank = dist.get_rank()  # Ranks beyond `size` share a shard, as in tensor parallelism.
        # A record is three tokens and a row is two, so a save finds records half packed.
        tokenizer = types.SimpleNamespace(encode=lambda text, **_: [-1, int(text), -2, -3])
        loader = LanesLoader.Config(dataset_path=f"{folder}/*.jsonl", lanes=6).build(
            dp_world_size=size, dp_rank=rank % size, tokenizer=tokenizer, seq_len=2,
            local_batch_size=6 // size, snapshot_every_n_steps=1,
        )
        if part:
            dcp.load({"dataloader": loader}, checkpoint_id=f"{folder}/{part - 1}")
        batches = iter(loader)
        labels = [next(batches)[1].flatten().tolist() for _ in range([5, 6, 7][part])]
        dcp.async_save({"dataloader": loader}, checkpoint_id=f"{folder}/{part}").result()
        if rank < size:
            os.write(1, (json.dumps(sum(labels, [])) + "\\n").encode())
        dist.destroy_process_group()
        time.sleep(0.1)
    """
    program, tokens = script(tmp_path, code), []
    for part, (ranks, size) in enumerate([(2, 2), (2, 1), (3, 3)]):
        for line in run(program, EXAMPLES, tmp_path, part, size, ranks=ranks)[0]:
            tokens += json.loads(line)
    assert sorted(tokens) == [-3] * 72 + [-2] * 72 + list(range(72))
