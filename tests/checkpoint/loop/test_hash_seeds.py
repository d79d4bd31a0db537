"""Each process hashes text in its own way, so `hash` cannot divide the data among ranks."""

import pytest

from ...integrations.jobs import run, script

JOB = """
    import torch.distributed as dist
    from iterstate.integrations.torch import Group

    dist.init_process_group("gloo")
    group = Group()
    rank = group.rank
    data = iter(its.range(200).filter(lambda n: hash(str(n)) % 2 == rank))
    loop = its.Saver(sys.argv[1], {"data": data}, group=group).loop(data, uneven="pad")
    found = group.all_gather([n for _, n in loop if n is not None])
    assert sorted(found[0] + found[1]) == list(range(200))
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["random", "0"])
def test_a_filter_by_hash_needs_one_hash_seed(tmp_path, monkeypatch, seed):
    pytest.importorskip("torch")
    monkeypatch.setenv("PYTHONHASHSEED", seed)
    is_refused = seed == "random"
    _, errors = run(script(tmp_path, JOB), tmp_path / "run", ranks=2, fails=is_refused)
    assert ("a filter that calls hash()" in errors) == is_refused
