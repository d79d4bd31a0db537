import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import iterstate as its

from ...support import python, take
from ..jobs import free_port

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_orbax_takes_the_state_when_the_save_begins(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint").v1
    from iterstate.integrations.jax import Checkpointable, Group

    first, second = (its.Loader(its.range(20).shuffle(buffer=5).prefetch(2)) for _ in range(2))
    take(first, 7)
    response = ocp.save_checkpointables_async(tmp_path / "1", {"data": Checkpointable(first)})
    rest = list(first)
    response.result()
    ocp.load_checkpointables(tmp_path / "1", {"data": Checkpointable(second)})
    assert list(second) == rest
    changed = its.Loader(its.range(20).shuffle(buffer=5).map(str))
    with pytest.warns(UserWarning, match="restored although"):
        ocp.load_checkpointables(tmp_path / "1", {"data": Checkpointable(changed, allow="stages")})
    assert list(changed) == list(map(str, rest))
    assert Group().all_gather(1) == [1]
    with pytest.raises(TypeError, match="Iterator"):
        Checkpointable(its.range(1))


@pytest.mark.slow
@pytest.mark.soak
def test_two_jax_processes_share_a_checkpoint(tmp_path):
    pytest.importorskip("jax")
    code = """
        import jax
        address, rank = f"127.0.0.1:{sys.argv[2]}", int(sys.argv[3])
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address,
            cluster_detection_method="deactivate"
        )
        from iterstate.integrations.jax import Group
        group = Group()
        data, model = iter(its.range(12).shard(group.rank, 2)), its.Ref(jax.numpy.zeros(()))
        items = {"data": data, "model": model}
        saver = its.Saver(sys.argv[1], items, group=group, replicated=["model"])
        for _, x in saver.loop(data, until=3, every_steps=2):
            model.value += sum(group.all_gather(x))
        next(data)
        print(json.dumps([saver.restore(), next(data), float(model.value)]))
    """
    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(
            lambda rank: python(code, tmp_path, port, rank, env={"XLA_FLAGS": ""}), range(2)
        )
    assert [json.loads(out.splitlines()[-1]) for out in outputs] == [[3, 6, 15], [3, 7, 15]]
