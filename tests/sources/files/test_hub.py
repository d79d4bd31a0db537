"""A run reads one commit on the Hugging Face Hub, with few requests to its API."""

import base64

import pytest

import iterstate as its

from ...support import read, restored, state_after

pytestmark = pytest.mark.parametrize("cloud", ["hub"], indirect=True)


def shards(count, label="a"):
    return {f"d/{i:04}.txt": f"{label}{i}\n".encode() for i in range(count)}


def directly(pattern, options):
    return its.read_lines(pattern, storage_options=options)


def interleaved(pattern, options):
    return its.files(pattern, storage_options=options).interleave(its.read_lines, cycle=2)


def in_a_worker(pattern, options):
    return interleaved(pattern, options).prefetch(2, executor="process")


@pytest.mark.parametrize("make", [directly, interleaved, in_a_worker])
def test_a_run_reads_the_commit_that_it_listed_and_asks_the_api_nothing_more(cloud, make):
    hub, url, options = cloud
    hub.files |= shards(20)
    pipeline = make(f"{url}/d/*.txt", options)
    assert len(hub.api_requests) == 3
    hub.files |= shards(20, "b")
    hub.forget()
    assert read(pipeline) == [f"a{i}" for i in range(20)]
    assert not hub.api_requests
    assert read(directly(f"{url}/d/0000.txt", options)) == ["b0"]


def test_a_path_that_is_derived_from_a_listed_one_is_read_at_the_same_commit(cloud):
    hub, url, options = cloud
    hub.files |= {"a.txt": b"", "a.csv": b"old\n"}
    paths = its.files(f"{url}/*.txt", storage_options=options)
    hub.files["a.csv"] = b"new\n"
    beside = paths.interleave(lambda path: directly(path[:-3] + "csv", options), cycle=1)
    assert read(beside) == ["old"]


@pytest.mark.parametrize("make", [directly, interleaved])
def test_a_state_holds_no_commit_and_resumes_at_a_newer_one(cloud, make):
    hub, url, options = cloud
    hub.files |= shards(6)
    state = state_after(make(f"{url}/d/*", options), 3)
    assert hub.head().encode() not in base64.b64decode(state["iterstate"])
    hub.files["README.md"] = b"new"
    assert state_after(make(f"{url}/d/*", options), 3) == state
    assert list(restored(make(f"{url}/d/*", options), state)) == ["a3", "a4", "a5"]
    hub.files["d/0004.txt"] = b"longer\n"
    with pytest.raises(its.MismatchError):
        restored(make(f"{url}/d/*", options), state)


@pytest.mark.parametrize("pattern", ["d/*", "**/*.txt", "d/{0000..1199}.txt"])
@pytest.mark.parametrize("revision", ["", "@main"])
def test_many_files_are_listed_with_few_requests(cloud, pattern, revision):
    hub, url, options = cloud
    hub.files |= shards(1200) | {"d/.hidden.txt": b""}
    found = read(its.files(f"{url}{revision}/{pattern}", storage_options=options))
    assert found == [f"{url}{revision}/{name}" for name in shards(1200)]
    assert len(hub.requests) <= 6


@pytest.mark.parametrize("rest", ["/e/*", "/d/x", "/d", "@gone/d/*", "s/d/0000.txt"])
def test_what_is_missing_is_named(cloud, rest):
    hub, url, options = cloud
    hub.files |= shards(1)
    hub.fail(
        (404, {"X-Error-Code": "RepoNotFound"}), 9, lambda request: "sets/user/sets" in request.path
    )
    with pytest.raises(its.DataError, match="no file matches"):
        its.files(url + rest, storage_options=options)


@pytest.mark.soak_except("/resolve/-hub")
@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
def test_the_rate_limit_is_waited_out(cloud, caplog, part):
    hub, url, options = cloud
    hub.files |= shards(1)
    hub.fail((429, {"RateLimit": '"api";r=0;t=0'}), 1, lambda request: part in request.path)
    assert read(directly(f"{url}/d/*", options)) == ["a0"]
    assert [message.endswith("Waiting 1 s, as it asks") for message in caplog.messages] == [True]


def test_the_companions_of_token_files_are_looked_for_together(cloud):
    hub, url, options = cloud
    hub.files |= {f"{i}/tokens.bin": bytes(20) for i in range(30)}
    tokens = its.read_tokens(f"{url}/*/*.bin", length=10, dtype="uint16", storage_options=options)
    assert len(read(tokens)) == 30
    assert len(hub.api_requests) <= 5
