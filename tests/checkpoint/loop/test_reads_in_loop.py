"""A script that reads the loop's source itself, or calls the loop again, loses no data unawares."""

import pytest

import iterstate as its

DATA = its.range(6).shuffle()
EPOCHS = [x for epoch in range(3) for x in DATA.iterate(epoch)]


@pytest.mark.parametrize("look", [list, lambda loader: next(iter(loader))])
def test_on_epoch_end_reads_a_copy(tmp_path, look):
    saver = its.Saver(tmp_path, {"data": (loader := its.Loader(DATA))})
    steps = saver.loop(loader, epochs=3, on_epoch_end=lambda _: look(loader))
    assert [x for _, x in steps] == EPOCHS


def test_a_step_may_drop_a_batch_but_not_make_a_pass(tmp_path):
    saver, seen = its.Saver(tmp_path, {"data": (loader := its.Loader(DATA))}), []
    for step, x in saver.loop(loader, epochs=3):
        seen.append(x)
        if step in (2, 6):
            with pytest.raises(its.Error, match="inside a step"):
                list(loader)
        if step == 8:
            next(iter(loader))
    assert seen == EPOCHS[:8] + EPOCHS[9:] and len(list(loader)) == 6


def test_one_call_for_each_epoch_needs_a_growing_total(tmp_path):
    saver = its.Saver(tmp_path, {"data": (loader := its.Loader(DATA))})
    assert [x for total in (1, 2, 3) for _, x in saver.loop(loader, epochs=total)] == EPOCHS
    with pytest.raises(its.Error, match="made no step"):
        list(saver.loop(loader, epochs=3))


@pytest.mark.parametrize("goes_back", [True, False])
def test_a_loop_after_an_interrupted_step_is_refused_until_the_script_chooses(tmp_path, goes_back):
    torch = pytest.importorskip("torch")
    data, optimizer = iter(its.range(5)), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    saver = its.Saver(tmp_path, {"data": data, "optimizer": optimizer})
    with pytest.raises(KeyboardInterrupt):
        for _, x in saver.loop(data, every_steps=1):
            if x == 2:
                raise KeyboardInterrupt
            optimizer.step()
    with pytest.raises(its.Error, match="left in step 3"):
        saver.loop(data)
    saver.restore() if goes_back else saver.save(saver.step)
    for _, x in saver.loop(data):
        assert x == 3 - goes_back
        optimizer.step()
        break
    assert next(saver.loop(data))[1] == 4 - goes_back
    saver.close()
