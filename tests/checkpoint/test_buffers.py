"""The memory that a saver keeps between background saves."""

import gc
import random
import tracemalloc

import numpy as np
import pytest

import iterstate as its
from iterstate.store import buffers, storage

MIB = 1 << 20


class Memory:
    """What has been allocated since the start, in whole MiB. NumPy reports its arrays too."""

    @property
    def held(self):
        return round(tracemalloc.get_traced_memory()[0] / MIB)

    def peak_of_save(self, saver, wait=False):
        tracemalloc.reset_peak()
        saver.save(saver.step + 1, wait=wait)
        saver.wait()
        return tracemalloc.get_traced_memory()[1] / MIB


@pytest.fixture
def memory(tmp_path_factory):
    its.Saver(tmp_path_factory.mktemp("imports"), {"a": {}}).save(1)
    gc.disable()  # Memory must not wait for the collector.
    tracemalloc.start()
    yield Memory()
    tracemalloc.stop()
    gc.enable()


@pytest.fixture
def allocated(monkeypatch):
    sizes, allocate = [], buffers._allocate
    monkeypatch.setattr(buffers, "_allocate", lambda n, pin: sizes.append(n) or allocate(n, pin))
    return sizes


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.fixture(scope="module")
def pool():
    return noise(16 * MIB)


def slices(pool, size, count):
    return {f"{size}-{i}": pool[i * size : (i + 1) * size] for i in range(count)}


@pytest.mark.parametrize("end", ["close", "with", "drop", "restore"])
def test_one_copy_is_kept_until_the_end(tmp_path, pool, memory, allocated, end):
    weights = slices(pool, MIB, 8)
    saver = its.Saver(tmp_path, {"w": weights, "tied": dict(weights), "n": {}})
    assert memory.peak_of_save(saver, wait=True) < 1
    for wait in False, False, True, False:
        assert memory.peak_of_save(saver, wait) < 9
        assert memory.held == 8
    assert allocated == [MIB] * 8
    if end == "drop":
        del saver
    elif end == "restore":
        saver.restore(only=["n"])
    elif end == "close":
        saver.close()
    else:
        with saver:
            pass
    assert memory.held == 0


def test_new_shapes_replace_the_old_buffers(tmp_path, pool, memory):
    weights = slices(pool, MIB, 12)
    saver = its.Saver(tmp_path, {"w": weights})
    memory.peak_of_save(saver)
    for size, count in (2 * MIB, 6), (3 * MIB, 1):
        weights.clear()
        weights.update(slices(pool, size, count))
        assert memory.peak_of_save(saver) < 15
        assert memory.held == size * count // MIB


def test_a_second_loop_uses_the_buffers_of_the_first(tmp_path, allocated):
    data = iter(its.range(9))
    with its.Saver(tmp_path, {"data": data, "w": noise(MIB)}) as saver:
        for until in 3, 6:
            list(saver.loop(data, every_steps=1, until=until))
    assert allocated == [MIB]


def test_bytes_that_a_failed_upload_still_reads_are_left_alone(tmp_path, monkeypatch):
    weights, stuck, put = noise(MIB), [], storage.Folder.put

    def fail(self, name, pieces):
        if "rank-0" in name:
            stuck.extend(piece for piece in pieces if len(piece) == MIB)
            raise OSError("the connection is lost")
        put(self, name, pieces)

    saver = its.Saver(tmp_path, {"w": weights})
    with monkeypatch.context() as patch:
        patch.setattr(type(saver._coordinator.store), "put", fail)
        saver.save(1, wait=False)
        with pytest.raises(its.Error, match="connection is lost"):
            saver.wait()
    gc.collect()
    weights[:] = noise(MIB, 1)
    saver.save(2, wait=False)
    saver.close()
    assert list(map(bytes, stuck)) == [noise(MIB).tobytes()]
    assert (its.load(tmp_path)["w"] == noise(MIB, 1)).all()


def test_changing_items_and_failed_saves_leave_each_checkpoint_right(tmp_path):
    def new_array(seed):
        dtype = rng.choice(["<f4", ">i2", "M8[s]", "S4", "i2,i2"])
        array = noise(rng.choice([1 << 10, 1 << 17, 1 << 18]), seed).view(dtype).reshape(32, -1)
        return rng.choice(
            [array, array.T, array[::-1, ::2], np.broadcast_to(array[0], array.shape)]
        )

    def described(arrays):
        return {key: (one.dtype, one.shape, one.tobytes()) for key, one in arrays.items()}

    rng, weights, wanted = random.Random(0), {}, {}
    with its.Saver(tmp_path, {"w": weights}, keep=None) as saver:
        for step in range(1, 16):
            weights.clear()
            weights |= {key: new_array(step * 9 + key) for key in rng.sample(range(9), 5)}
            if step % 4 == 0:
                weights["bad"] = object()  # The arrays before it have been copied by then.
                with pytest.raises(its.UnstorableError):
                    saver.save(step, wait=False)
            else:
                wanted[step] = described(weights)
                saver.save(step, wait=False)
    assert {step: described(its.load(tmp_path, step)["w"]) for step in saver.steps()} == wanted


def test_tensors_come_back_as_from_a_save_that_makes_no_copy(tmp_path, allocated):
    torch = pytest.importorskip("torch")

    def tensors(seed):
        w = torch.randn(256, 512, generator=torch.Generator().manual_seed(seed))
        z = torch.complex(w, -w)
        kinds = [w.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool)]
        views = [w, w, w.T, w[:, ::2], w[0].expand(64, -1), z.conj(), z.conj().imag]
        return [*kinds, *views, w.to_sparse(), torch.nn.Parameter(w + 1), w[:0], w[0, 0]]

    def described(t):
        raw = t.detach().to_dense().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(t), t.dtype, t.shape, t.layout, t.requires_grad, raw

    ref = its.Ref(tensors(0))
    with its.Saver(tmp_path, {"w": ref}) as saver:
        saver.save(1, wait=False)
        first, ref.value = allocated[:], tensors(1)
        saver.save(2, wait=False)
        saver.save(3)
    assert first and allocated == first
    copied, direct = (its.load(tmp_path, step)["w"] for step in (2, 3))
    assert list(map(described, copied)) == list(map(described, direct))


def test_an_ordinary_buffer_stands_in_if_pinning_fails(monkeypatch):
    torch = pytest.importorskip("torch")

    def refuse(*args, **options):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch, "empty", refuse)
    assert buffers._allocate(MIB, is_pinned=True).nbytes == MIB


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*single process")
def test_sharded_keeps_its_buffers(tmp_path, allocated):
    torch = pytest.importorskip("torch")
    from iterstate.integrations.torch import Sharded

    model = torch.nn.Linear(512, 512)
    optimizer, wanted = torch.optim.Adam(model.parameters()), {}
    with its.Saver(tmp_path, {"model": Sharded(model, optimizer)}) as saver:
        for step in 1, 2, 3:
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            wanted[step] = model.weight.detach().clone()
            saver.save(step, wait=False)
        assert allocated == [MIB] * 3
        for step, weight in wanted.items():
            saver.restore(step)
            assert model.weight.equal(weight)


@pytest.mark.slow
def test_jax_arrays_are_copied_into_kept_buffers(tmp_path, allocated):
    jax = pytest.importorskip("jax")
    ref = its.Ref(jax.numpy.zeros(MIB // 2, "bfloat16"))
    add = jax.jit(lambda x: x + 1, donate_argnums=0)
    with its.Saver(tmp_path, {"w": ref}) as saver:
        for step in 1, 2, 3:
            ref.value = add(ref.value)
            saver.save(step, wait=False)
    assert allocated == [MIB]
    assert all((its.load(tmp_path, step)["w"] == step).all() for step in (1, 2, 3))
