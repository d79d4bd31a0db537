"""Ordinary training scripts, changed by the diffs in the manual, resume bit for bit on 2 ranks."""

import json
import re

import numpy as np
import pytest

from ..support import ROOT
from .jobs import EXAMPLES, run_forked

MODULES = {
    "torch_ddp": "torch._dynamo",
    "lightning_images": "lightning,torch._dynamo",
    "accelerate_images": "accelerate,torch._dynamo",
    "transformers_masked": "transformers.trainer,transformers.models.bert.modeling_bert",
    "trl_sft": "trl.trainer.sft_trainer,transformers.models.llama.modeling_llama",
}


def hunks(name):
    """Return the lines of each hunk of the diff that the manual shows for a script."""
    page = (ROOT / "docs/reference/trainers.md").read_text()
    (diff,) = re.findall(rf"^```diff\n--- {name}\.py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    return [hunk.splitlines() for hunk in diff.split("@@\n")[1:]]


def changed(name):
    text = (EXAMPLES / f"ordinary/{name}.py").read_text()
    for hunk in hunks(name):
        old, new = ("".join(f"{x[1:]}\n" for x in hunk if x[:1] != sign) for sign in "+-")
        assert text.count(f"\n{old}") == 1, old
        text = text.replace(f"\n{old}", f"\n{new}")
    return text


@pytest.mark.parametrize("name", MODULES)
def test_a_diff_applies_and_changes_as_many_lines_as_the_manual_says(name):
    assert "import iterstate" not in (original := (EXAMPLES / f"ordinary/{name}.py").read_text())
    assert "from iterstate" not in original
    compile(changed(name), name, "exec")
    signs = "".join(line[:1] for hunk in hunks(name) for line in hunk)
    added, removed = signs.count("+"), signs.count("-")
    page = (ROOT / "docs/reference/trainers.md").read_text()
    if name == "torch_ddp":
        assert f"gets {added} new lines in place of {removed}" in page
    else:
        assert max(added, removed) in (2, 3) and "change in 2 or 3 lines" in page


def write_images(root):
    image, rng = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    for split, count in ("train", 60), ("val", 8):
        for index in range(count):
            (folder := root / split / ["cat", "dog"][index % 2]).mkdir(parents=True, exist_ok=True)
            image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="u1")).save(
                folder / f"{index}.png"
            )
    return str(root)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.usefixtures("no_alarms")
def test_a_changed_script_is_killed_twice_and_ends_as_if_unbroken(name, tmp_path):
    pytest.importorskip(name.split("_")[0])
    original, script = EXAMPLES / f"ordinary/{name}.py", tmp_path / "changed.py"
    script.write_text(changed(name))
    data = [write_images(tmp_path / "images")] if "IMAGES" in original.read_text() else []
    # An epoch has 4 steps. A kill at step 3 resumes mid-epoch, and one at 5 at an epoch's end.
    runs = [("original", 0, original, "original"), ("whole", 0, script, "whole")]
    runs += [(f"part{kill_at}", kill_at, script, "broken") for kill_at in (3, 5, 0)]
    run_forked(MODULES[name], [[tmp_path / r, k, s, tmp_path / to, *data] for r, k, s, to in runs])

    def steps(report, rank):
        return json.loads((tmp_path / f"{report}-{rank}.json").read_text())

    for rank in 0, 1:
        whole = steps("whole", rank)
        assert len(whole) == len(steps("original", rank)) == 12
        parts = [steps(f"part{kill_at}", rank) for kill_at in (3, 5, 0)]
        late = [0, 1] if name == "torch_ddp" else [0]  # Its last save may not have been written.
        assert parts[0] == whole[:3] and parts[1] in [whole[2 - n : 5] for n in late]
        assert parts[2] in [whole[4 - n :] for n in late]
    assert len({step["data"] for rank in (0, 1) for step in steps("whole", rank)}) == 24
    assert len({step["weights"] for rank in (0, 1) for step in steps("whole", rank)}) == 12
