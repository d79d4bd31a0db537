"""For each kind of sampler and data set, the batches are torch's and every restore is exact."""

import pytest

import iterstate as its

torch = pytest.importorskip("torch")

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import KINDS, LIBRARIES, in_new_process, make, seed_all, train, with_states  # noqa: E402

WORKERS = {
    "no workers": {},
    "2 workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def cases():
    for kind in KINDS:
        for name, options in WORKERS.items():
            marks = [pytest.mark.slow] if options or kind in LIBRARIES else []
            if marks and (kind, name) not in [("endless", "2 workers"), ("stream", "persistent")]:
                marks.append(pytest.mark.soak)
            yield pytest.param(kind, options, id=f"{kind}, {name}", marks=marks)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # WebDataset leaves its files open.
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("kind", "options"), list(cases()))
def test_batches_are_torch_s_and_resume_at_every_position(kind, options, tmp_path, monkeypatch):
    pytest.importorskip(LIBRARIES.get(kind, "torch"))
    monkeypatch.chdir(tmp_path)
    if kind == "distributed":
        options = options | {"dataset": range(11)}

    def run(cls, script):
        seed_all(1)
        return script(make(cls, kind, **options))

    def resume(steps, epoch, done, state, generators):
        seed_all(2)
        with make(DataLoader, kind, **options) as loader:
            loads = [(loader, state), (its.GlobalRNG(), generators)]
            for item, saved in loads[:: 1 if steps % 2 else -1]:
                item.load_state_dict(saved)
            # A sampler without epochs cannot tell the loader that the script is still in the last.
            if loader.epoch > epoch and not hasattr(loader.sampler, "set_epoch"):
                epoch, done = loader.epoch, 0
            return train(loader, epoch, done)

    seen, checkpoints = in_new_process(run, DataLoader, with_states)
    assert seen == in_new_process(run, torch.utils.data.DataLoader, train)
    assert len(seen) >= 4
    for checkpoint in checkpoints:
        assert in_new_process(resume, *checkpoint) == seen[checkpoint[0] :], checkpoint[:3]
