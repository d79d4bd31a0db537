from pathlib import Path

import pytest

import iterstate as its
from iterstate.store.storage import open_store

from .. import servers


def test_publishing_under_a_taken_name_is_refused_and_keeps_the_first_file(place):
    # An old botocore does not know conditional writes, and s3fs then silently overwrites.
    store = open_store(*place)
    store.make("drafts")
    store.publish("manifest", b"first", via="drafts", replace=False)
    with pytest.raises(FileExistsError):
        store.publish("manifest", b"second", via="drafts", replace=False)
    assert store.get("manifest") == b"first"


def test_a_store_without_conditional_writes_saves_and_keeps_a_taken_name(s3):
    url, options, _ = s3
    with servers.Proxy(options["endpoint_url"]) as proxy:
        proxy.fault = lambda request: 501 if "if-none-match" in request.headers else None
        options = options | {"endpoint_url": proxy.url}
        saver = its.Saver(url, {"box": (box := {})}, keep=2, storage_options=options)
        for box["step"] in (1, 2, 3):
            saver.save(box["step"])
        assert sum("if-none-match" in request.headers for request in proxy.requests) == 1
        assert (saver.steps(), saver.restore(2), box) == ([2, 3], 2, {"step": 2})
        with pytest.raises(FileExistsError):
            open_store(url, options).publish("000000000003.manifest", b"", via="", replace=False)
        assert its.load(url, storage_options=options) == {"box": {"step": 3}}


def test_a_step_that_is_uploaded_to_the_hub_later_is_found(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    writer = its.Saver(tmp_path, {"box": (written := {})}, keep=1)
    with servers.MockHub() as hub:
        url, options = "hf://datasets/user/set/run", {"endpoint": hub.url, "token": False}
        reader = its.Saver(url, {"box": (box := {})}, storage_options=options)
        for step, text in [(1, "first"), (2, "second"), (2, "the second again")]:
            written["text"] = text
            writer.save(step)
            files = filter(Path.is_file, tmp_path.rglob("*"))
            hub.files = {f"run/{file.relative_to(tmp_path)}": file.read_bytes() for file in files}
            assert (reader.restore(), box) == (step, written)
            assert its.load(url, storage_options=options) == {"box": written}
