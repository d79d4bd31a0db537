import pytest

import iterstate as its
from iterstate.store import codec

from .helpers import round_trip

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant checks)")

LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
def test_a_sparse_tensor_comes_back_in_its_layout(convert):
    for dense in (torch.zeros(2, 2), torch.eye(4, dtype=torch.bfloat16), torch.ones(200, 200)):
        found = round_trip(tensor := convert(dense))
        assert (found.layout, found.dense_dim()) == (tensor.layout, tensor.dense_dim())
        assert found.dtype == dense.dtype and found.to_dense().equal(dense)
    assert codec.pack(codec.unpack(codec.pack(tensor), inspect=True)).size > dense.nbytes


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"w": x}])
def test_a_sparse_parameter_is_filled_in_place(tmp_path, convert, wrap):
    old, new = (torch.nn.Parameter(convert(x)) for x in (torch.ones(4, 4), torch.eye(4)))
    its.Saver(tmp_path, {"item": wrap(old)}, replicated=["item"]).save(1)
    its.Saver(tmp_path, {"item": wrap(new)}, replicated=["item"]).restore()
    assert new.requires_grad and new.detach().to_dense().equal(torch.ones(4, 4))


def test_an_index_outside_the_shape_is_damage():
    bad = torch.sparse_coo_tensor([[9]], [1.0], [2], check_invariants=False)
    with pytest.raises(its.CorruptError, match="sparse tensor"):
        round_trip(bad)


@pytest.mark.parametrize("wait", [True, False])
def test_sparse_momentum_resumes_bit_for_bit(tmp_path, wait):
    def train(folder, last):
        torch.manual_seed(0)
        model = torch.nn.Embedding(5, 3, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with its.Saver(tmp_path / folder, {"model": model, "optimizer": optimizer}) as saver:
            for step in range((saver.restore() or 0) + 1, last + 1):
                optimizer.zero_grad()
                model(torch.randint(5, [8])).square().sum().backward()
                optimizer.step()
                saver.save(step, wait=wait)
        return model.weight.tolist()

    train("broken", 3)
    assert train("broken", 6) == train("whole", 6)
