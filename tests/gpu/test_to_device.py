import numpy as np
import pytest

import iterstate as its

from ..support import assert_exact, on_ranks, python, read

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 20_000_000  # Some milliseconds, in which the host runs well ahead of the stream.


def filled(count):
    return its.range(count).map(lambda i: {"x": np.full(1 << 18, i, np.float32)})


def test_arrays_and_tensors_arrive_with_their_values_and_the_rest_stays():
    base = torch.arange(24.0).reshape(1, 2, 3, 4)
    arrays = {
        "array": np.arange(6, dtype=np.int32)[::-1],
        "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
        "half": base.bfloat16(),
        "transposed": base[0, 0].T,
        "expanded": torch.arange(3).expand(4, 3),
        "windows": torch.arange(6).unfold(0, 3, 1),
        "channels last": base.to(memory_format=torch.channels_last),
        "empty": torch.empty(0, 2),
    }
    element = arrays | {"sparse": torch.eye(2).to_sparse(), "text": "a"}
    (moved,) = read(its.range(1).map(lambda _: element).to_device("cuda").prefetch(2))
    for name, array in arrays.items():
        assert moved[name].is_cuda and moved[name].tolist() == array.tolist(), name
    assert moved["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert moved["sparse"].is_cuda and moved["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert moved["text"] == "a"


def test_a_buffer_of_tensors_on_the_gpu_resumes_there():
    def make():
        return its.range(12).batch(2).to_device("cuda").shuffle(buffer=3).prefetch(1)

    assert_exact(make)
    first, second = iter(make()), iter(make())
    next(first)
    second.load_state_dict(first.state_dict())
    assert [batch.is_cuda for batch in second] == [True] * 5
    first.close()


@pytest.mark.parametrize("make", [iter, its.Loader])
def test_a_batch_is_not_overwritten_while_a_step_on_another_stream_reads_it(make):
    stream, seen = torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        for batch in make(filled(32).filter(len).to_device("cuda").prefetch(2)):
            torch.cuda._sleep(BUSY_CYCLES)
            seen.append(batch["x"].clone())
    stream.synchronize()
    assert [x.unique().tolist() for x in seen] == [[i] for i in range(32)]


def test_a_step_on_another_stream_waits_for_a_map_on_the_gpu():
    def slowly_negated(batch):
        torch.cuda._sleep(BUSY_CYCLES)
        return -batch["x"]

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        seen = [x.clone() for x in filled(8).to_device("cuda").map(slowly_negated).prefetch(2)]
    stream.synchronize()
    assert [x.unique().tolist() for x in seen] == [[-i] for i in range(8)]


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_rank_on_the_second_gpu_makes_no_context_on_the_first(device):
    code = """
        import torch
        torch.cuda.set_device(1)
        batches = its.range(8).batch(2).to_device(sys.argv[1]).prefetch(2)
        print({str(batch.device) for batch in batches}, torch._C._cuda_hasPrimaryContext(0))
    """
    assert python(code, device) == "{'cuda:1'} False\n"


@pytest.mark.gpu(count=2)
def test_a_replicated_buffer_is_restored_to_each_rank_s_device(tmp_path):
    def job(group):
        torch.cuda.set_device(group.rank)
        rows = iter(filled(9).to_device("cuda").shuffle(buffer=4))
        with its.Saver(tmp_path, {"rows": rows}, group=group, replicated=["rows"]) as saver:
            if not saver.restore():
                next(rows)
                saver.save(1)
            return {row["x"].device.index for row in rows}

    assert on_ranks(2, job) == on_ranks(2, job) == [{0}, {1}]
