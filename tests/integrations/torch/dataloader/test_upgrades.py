"""DataLoader states of format 2 go on as they did under the release that wrote them.

That release wrote the fixture with: python -m tests.integrations.torch.dataloader.test_upgrades
"""

import gzip
import json
import warnings

import pytest

from ....support import ROOT, take

pytest.importorskip("torch")

from iterstate.integrations.torch import DataLoader

from .loaders import KINDS, LIBRARIES, Noisy, in_new_process, make, seed_all
from .scripts import listed

FIXTURE = ROOT / "fixtures/format-2/upgrades/loaders.json.gz"
WORKERS = {"": {}, "workers": {"num_workers": 2}}
WORKERS["persistent"] = WORKERS["workers"] | {"persistent_workers": True}
CASES = [(kind, "") for kind in [*KINDS, "shuffled", "noisy"] if kind not in LIBRARIES]
CASES += [(kind, "") for kind in ("torchdata", "Hugging Face", "Hugging Face shuffled")]
CASES += [(kind, "workers") for kind in ("stateful sampler", "stateful stream", "noisy")]
CASES += [(kind, "persistent") for kind in ("stream", "stateful stream", "stateful rows")]


def new(kind, workers):
    if kind in ("shuffled", "noisy"):
        order = {"shuffle": True} if kind == "shuffled" else {"sampler": range(7)}
        return DataLoader(Noisy(), 2, **order, **WORKERS[workers])
    extra = {"dataset": range(11)} if kind == "distributed" else {}
    return make(DataLoader, kind, **WORKERS[workers] | extra)


def rest(kind, workers, state):
    warnings.simplefilter("ignore")
    with new(kind, workers) as loader:
        loader.load_state_dict(state)
        seed_all(5)
        return [listed(take(loader, 5)) for _ in range(2)]


def states(kind, workers):
    """Return those in the second epoch, and after the first."""
    seed_all(1)
    with new(kind, workers) as loader:
        found = [] if kind == "endless" else [list(loader) and loader.state_dict()]
        batches = iter(loader)
        return found + [take(batches, 1) and loader.state_dict() for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), CASES)
def test_a_state_of_format_2_gives_the_same_batches(kind, workers):
    pytest.importorskip(LIBRARIES.get(kind, "torch"))
    for state, expected in json.loads(gzip.decompress(FIXTURE.read_bytes()))[f"{kind} {workers}"]:
        assert in_new_process(rest, kind, workers, state) == expected and any(expected)


if __name__ == "__main__":
    stored = {
        " ".join(case): [(one, in_new_process(rest, *case, one)) for one in states(*case)]
        for case in CASES
    }
    FIXTURE.write_bytes(gzip.compress(json.dumps(stored).encode(), mtime=0))
