import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import iterstate as its
from iterstate.cli.inspect import verify

from ...support import python
from ..jobs import free_port

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Each step adds 1 to a tree that is sharded over all devices, and gives up the old tree's memory.
JOB = """
        import jax
        from iterstate.integrations.jax import Group, Sharded
        rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
        values = np.arange(24, dtype="f4").reshape(12, 2)
        weights = jax.make_array_from_callback(values.shape, rows, values.__getitem__)
        ref = its.Ref({"w": weights, "count": 0})
        saver = its.Saver(sys.argv[1], {"params": Sharded(ref)}, group=Group(), keep=2)
        train = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)

        def assert_at(step):
            assert ref.value["count"] == step and ref.value["w"].sharding.is_equivalent_to(rows, 2)
            for shard in ref.value["w"].addressable_shards:
                assert shard.data.tolist() == (values + step)[shard.index].tolist()
"""


@pytest.fixture
def jax():
    pytest.importorskip("orbax.checkpoint")
    return pytest.importorskip("jax")


def saver_of(folder, ref, **options):
    from iterstate.integrations.jax import Sharded

    return its.Saver(folder, {"params": Sharded(ref)}, **options)


def spread(jax, array):
    return jax.device_put(array, jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))


def devices(count):
    return {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count}"}


@pytest.mark.soak
def test_four_devices_save_while_they_train_are_killed_and_resume_on_two(jax, tmp_path):
    code = """
        import threading
        from orbax.checkpoint import StandardCheckpointHandler as Handler
        trained, finalize = threading.Event(), Handler.finalize
        Handler.finalize = lambda *args: (trained.wait(60), finalize(*args))
        ref.value = train(ref.value)
        saver.save(1, wait=False)
        ref.value = train(ref.value)
        assert_at(2)
        assert saver.steps() == []
        trained.set()
        saver.wait()
        Handler.finalize = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        saver.save(2, wait=False)
        saver.wait()
    """
    python(JOB + code, tmp_path, env=devices(4), code_is=-signal.SIGKILL)
    (leftover,) = tmp_path.glob("000000000002-*")
    assert any(path.is_file() for path in leftover.rglob("*"))
    ref = its.Ref({"w": spread(jax, np.zeros((12, 2), "f4")), "count": 0})
    saver, sharding = saver_of(tmp_path, ref), ref.value["w"].sharding
    assert saver.restore() == 1
    assert ref.value["w"].ravel().tolist() == list(range(1, 25))
    assert (ref.value["count"], ref.value["w"].sharding) == (1, sharding)
    saver.save(2)
    assert not leftover.exists() and verify(str(tmp_path)).ok


@pytest.mark.soak
@pytest.mark.usefixtures("jax")
def test_two_processes_save_arrays_that_span_them_and_one_resumes(tmp_path):
    start = """
        import jax
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address, 2, int(sys.argv[3]), coordinator_bind_address=address,
            cluster_detection_method="deactivate"
        )
    """
    code = """
        for step in range(1, 4):
            ref.value = train(ref.value)
            saver.save(step, wait=False)
            assert ref.value["w"].sum() == values.sum() + 24 * step
        ref.value = train(ref.value)
        assert saver.restore() == 3
        assert_at(3)
        ref.value = train(ref.value)

        def own_leaves(n):
            return {"key": jax.random.key(n), "seen": np.full(2, n), "w": ref.value["w"]}

        rank, own = jax.process_index(), its.Ref(None)
        with its.Saver(f"{sys.argv[1]}/own", {"own": Sharded(own)}, group=Group()) as other:
            own.value = own_leaves(rank)
            other.save(1)
            own.value = own_leaves(9)
            other.restore()
        assert own.value["key"] == jax.random.key(rank) and own.value["seen"].tolist() == [rank] * 2
        saver.save(4, wait=False)
    """
    port, program = free_port(), start + JOB + code
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: python(program, tmp_path, port, rank, env=devices(2)), range(2)))
    python(JOB + "        assert saver.restore() == 4; assert_at(4)", tmp_path, env=devices(3))


def test_every_kind_of_leaf_comes_back_sharded_or_on_one_device(jax, tmp_path):
    optax = pytest.importorskip("optax")

    def make(n, place):
        params = {"mlp/~/w": place(jax.numpy.full((4, 2), n, "bfloat16"))}
        keys = place(jax.random.split(jax.random.key(n)))
        state = jax.tree.map(lambda x: x + n, optax.adam(0.1).init(params))
        return params, state, keys, np.full(2, n), f"name {n}", None

    def plain(tree):
        tree = (*tree[:2], jax.random.key_data(tree[2]), *tree[3:])
        return jax.tree.map(lambda x: (np.asarray(x).dtype, np.asarray(x).tolist()), tree)

    places = [lambda array: spread(jax, array), lambda array: array]
    for number, save_place in enumerate(places):
        saved = make(1, save_place)
        with saver_of(tmp_path / str(number), its.Ref(saved)) as saver:
            saver.save(1, wait=False)
            saved[3][:] = 9
        for place in places:
            ref = its.Ref(old := make(2, place))
            saver_of(tmp_path / str(number), ref).restore()
            assert plain(ref.value) == plain(make(1, place))
            for new, was in zip(jax.tree.leaves(ref.value[:3]), jax.tree.leaves(old), strict=False):
                assert (new.sharding, new.committed) == (was.sharding, was.committed)


def test_two_items_are_written_at_the_same_time(jax, tmp_path):
    from iterstate.integrations.jax import Sharded

    refs = {name: its.Ref(None) for name in "ab"}
    saver = its.Saver(tmp_path, {name: Sharded(ref) for name, ref in refs.items()})
    for step in (1, 2):
        refs["a"].value, refs["b"].value = (spread(jax, np.full(2, n)) for n in (step, -step))
        saver.save(step, wait=False)
    saver.restore(1)
    assert [ref.value.tolist() for ref in refs.values()] == [[1, 1], [-1, -1]]


def test_a_damaged_or_missing_file_makes_the_restore_fall_back(jax, tmp_path):
    ref = its.Ref(None)
    saver = saver_of(tmp_path, ref)
    for step in (1, 2):
        ref.value = spread(jax, np.full(4, step))
        saver.save(step)
    files = [path for path in tmp_path.glob("*2-*/external-0/**/*") if path.is_file()]
    assert len(files) > 3
    for number, path in enumerate(files):
        good = path.read_bytes()
        path.write_bytes(good + b"!") if number % 2 else path.unlink()
        with pytest.warns(UserWarning, match=f"2 is damaged.*{path.name}"):
            assert (saver.restore(), ref.value.tolist()) == (1, [1] * 4)
        path.write_bytes(good)


def test_a_tree_that_does_not_fit_is_refused_and_nothing_changes(jax, tmp_path):
    w, b = spread(jax, np.ones(4, "f4")), jax.numpy.ones(2)
    saver_of(tmp_path, its.Ref({"w": w, "b": b})).save(1)
    for tree, message in [
        ({"w": w}, "was saved with the parts"),
        ({"w": spread(jax, np.ones(6, "f4")), "b": b}, r"float32\[4\] and now has float32\[6\]"),
        ({"w": w.astype("bfloat16"), "b": b}, r"value\['w'\] .* now has bfloat16"),
        ({"w": w, "b": b[:1]}, r"value\['b'\] was saved with float32\[2\]"),
    ]:
        ref = its.Ref(tree)
        with pytest.raises(its.MismatchError, match=f'does not fit "params": .*{message}'):
            saver_of(tmp_path, ref).restore()
        assert ref.value is tree


@pytest.mark.usefixtures("jax")
def test_what_cannot_work_is_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match="its.Ref"):
        saver_of(tmp_path, {})
    with pytest.raises(ValueError, match="directory to be a path"):
        saver_of("memory://sharded", its.Ref(0)).save(1)
    with pytest.raises(its.UnstorableError, match=r"value\['f'\]"):
        saver_of(tmp_path, its.Ref({"f": abs})).save(1)
    its.Saver(tmp_path, {"params": its.External(len, len)}).save(1)
    with pytest.raises(its.MismatchError, match="not saved by JAX's Sharded"):
        saver_of(tmp_path, its.Ref(0)).restore()
