"""The speech, image and fine-tuning examples: killed in mid-epoch, they end as if unbroken."""

import json
import random
import re

import numpy as np
import pytest

from .jobs import EXAMPLES, run, run_forked, steps, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_alarms")]

# The examples save every 5 steps in the background, so step 5 or 10 is on the disk by then.
KILL_AT = 12


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # A killed run then shows all its steps.


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def column(lines, name):
    return [float(re.search(rf" {name} (\S+)", x)[1]) for x in lines if x.startswith("step ")]


def check_schedule(lines):
    """The learning rate reaches 0 at the last step, and no sooner."""
    *earlier, last = column(lines, "lr")
    assert min(earlier) > 1e-6 and last == pytest.approx(0, abs=1e-12)


def kill_and_resume(script, data, tmp_path, *, epochs, ranks=1):
    """Compare a killed and resumed run with an unbroken one. Return that one's lines and errors."""
    runs = [(0, "whole"), (KILL_AT, "broken"), (0, "broken")]
    runs = [[tmp_path / "report", kill_at, script, data, tmp_path / to] for kill_at, to in runs]
    lines, errors = run_forked("torch._dynamo", runs, ranks)
    second = lines.index(lines[0], 1)
    whole, rest = lines[:second], lines[second + KILL_AT - 1 :]

    assert steps(whole)[-1] / epochs > KILL_AT + 1  # The kill fell inside the first epoch.
    assert steps(rest)[0] in (6, 11) and rest == whole[-len(rest) :]
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    check_schedule(whole)
    losses = column(whole, "loss")
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    return whole, errors


@pytest.fixture
def speech(tmp_path):
    """The script, and a manifest of clips in which each letter is a tone. One file is corrupt."""
    soundfile = pytest.importorskip("soundfile")
    rng, clips = random.Random(0), []
    tones = {letter: np.sin(np.arange(8000) * ord(letter) % 7) / 2 for letter in "abc"}
    for i in range(300):
        text = "".join(rng.choices("abc", k=rng.randrange(2, 13)))
        soundfile.write(tmp_path / f"{i}.wav", np.concatenate([tones[x] for x in text]), 16_000)
        clips.append({"path": f"{i}.wav", "seconds": len(text) / 2, "text": text})
    (tmp_path / "7.wav").write_bytes(b"not a sound")
    return EXAMPLES / "speech_by_seconds.py", write_jsonl(tmp_path / "manifest.jsonl", clips)


@pytest.mark.soak
def test_speech_by_seconds_on_two_ranks(speech, tmp_path):
    _, errors = kill_and_resume(*speech, tmp_path, epochs=2, ranks=2)
    assert "Cannot read 7.wav" in errors


@pytest.mark.soak
def test_speech_goes_from_two_ranks_to_four_to_one(speech, tmp_path):
    whole, _ = run(*speech, tmp_path / "whole", ranks=2)
    run(*speech, tmp_path / "resized", ranks=2, stop_at=KILL_AT)
    middle, _ = run(*speech, tmp_path / "resized", ranks=4, stop_at=KILL_AT + 10)
    rest, _ = run(*speech, tmp_path / "resized", ranks=1)
    assert 1 < steps(middle)[0] < steps(rest)[0] and steps(rest)[-1] == steps(whole)[-1]
    check_schedule(rest)
    # Each step has the same clips, but their gradients are summed in another order.
    ours, theirs = (b"".join(weights(tmp_path / name).values()) for name in ("resized", "whole"))
    np.testing.assert_allclose(np.frombuffer(ours, "f4"), np.frombuffer(theirs, "f4"), atol=1e-3)


@pytest.mark.soak
def test_balanced_images(tmp_path, no_alarms):
    image = pytest.importorskip("PIL.Image")
    rng = np.random.default_rng(0)
    for channel, (name, count) in enumerate({"red": 450, "green": 50, "blue": 20}.items()):
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(150, size=(8, 8, 3)) + 100 * (np.arange(3) == channel)
            image.fromarray(pixels.astype("u1")).save(folder / f"{i}.png")
    # Pillow's error for a file that is cut short has no name, so the log line must supply it.
    (folder / "7.png").write_bytes((folder / "7.png").read_bytes()[:100])
    no_alarms.append(r"skipped .*blue/7\.png")

    script = EXAMPLES / "balanced_images.py"
    whole, _ = kill_and_resume(script, tmp_path / "images", tmp_path, epochs=3)
    assert whole[-1] == "epoch 2 accuracy 1.0"


@pytest.mark.soak
def test_finetune_by_tokens(tmp_path):
    rng = random.Random(0)
    sums = [rng.choices(range(100), k=rng.randrange(2, 40)) for _ in range(600)]
    records = [
        {"question": f"What is {' + '.join(map(str, x))}?", "answer": f"It is\n#### {sum(x)}"}
        for x in sums
    ]
    data = write_jsonl(tmp_path / "sums.jsonl", records)
    kill_and_resume(EXAMPLES / "finetune_by_tokens.py", data, tmp_path, epochs=2)
