import numpy as np
import pytest

import iterstate as its

from ..support import (
    assert_exact,
    plain,
    read,
    restored,
    state_after,
)

ROWS = its.from_sequence(
    [{"x": np.full((2, 2), i, "f4"), "n": i, "s": np.array(["a"])} for i in range(8)]
)


def test_arrays_move_to_a_torch_device_and_other_values_stay():
    torch = pytest.importorskip("torch")
    row = read(ROWS.to_device("cpu").shuffle().to_device(torch.device("meta")))[0]
    assert row["x"].is_meta and type(row["n"]) is int and isinstance(row["s"], np.ndarray)
    assert_exact(lambda: ROWS.to_device("cpu").shuffle(buffer=3).prefetch(1))
    rest = list(restored(ROWS.to_device("cpu"), state_after(ROWS, 7)))
    assert plain(rest[0]["x"]) == plain(torch.full((2, 2), 7.0))
    with pytest.raises(ValueError, match="not a torch device"):
        ROWS.to_device("nowhere")


def test_arrays_keep_their_jax_sharding_through_a_restore():
    jax = pytest.importorskip("jax")
    second, split = jax.devices()[1], jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    assert read(ROWS.to_device(second))[0]["x"].devices() == {second}
    pipeline = ROWS.to_device(split).shuffle(buffer=3)
    assert_exact(lambda: pipeline)
    assert {row["x"].sharding for row in restored(pipeline, state_after(pipeline, 3))} == {split}


def test_integers_that_jax_would_cut_to_32_bits_are_refused():
    device = pytest.importorskip("jax").devices()[0]
    assert read(its.range(2**31 - 1, 2**31).batch(1).to_device(device))[0].tolist() == [2**31 - 1]
    with pytest.raises(ValueError, match="do not fit JAX's int32"):
        read(its.range(2**31, 2**31 + 1).batch(1).to_device(device))
