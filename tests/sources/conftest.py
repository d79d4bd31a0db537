import socket

import pytest

from iterstate.store import remote

from .. import servers
from .sample_files import READERS, payloads


@pytest.fixture(params=READERS)
def form(request):
    """Each reader in turn, and a function that gives `n` elements and the bytes of their file."""
    reader, element, write = READERS[request.param]

    def sample(n):
        elements = list(map(element, payloads(n)))
        return elements, write(elements)

    return reader, sample


@pytest.fixture
def put(tmp_path):
    def put(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return put


@pytest.fixture
def offline(monkeypatch):
    """Make retries immediate, and fail a test that looks up any host but this one."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)


@pytest.fixture
def web(offline):
    with servers.Web() as server:
        yield server


@pytest.fixture
def proxied_s3(s3, offline):
    """A bucket's URL, storage options that go through a proxy, the proxy, and direct access."""
    url, options, fs = s3
    with servers.Proxy(options["endpoint_url"]) as proxy:
        # The client's own retries are off, so that ours are the ones under test.
        config = {"retries": {"total_max_attempts": 1}}
        yield url, options | {"endpoint_url": proxy.url, "config_kwargs": config}, proxy, fs


@pytest.fixture(params=["http", "s3"])
def store(request):
    """A folder's URL, its storage options, the server that sees requests, and a way to write."""
    if request.param == "http":
        web = request.getfixturevalue("web")
        return web.url, None, web, web.files.__setitem__
    url, options, proxy, fs = request.getfixturevalue("proxied_s3")
    return url, options, proxy, lambda name, data: fs.pipe_file(f"{url}/{name}", data)


@pytest.fixture
def cloud(request, offline, monkeypatch):
    """A mock of a cloud store, the URL of its bucket, and options that point its client there."""
    kinds = {"gcs": servers.MockGcs, "azure": servers.MockAzure, "hub": servers.MockHub}
    with kinds[request.param]() as server:
        if request.param == "gcs":
            import fsspec

            # The default class would also use gRPC, which the mock does not serve.
            plain = pytest.importorskip("gcsfs.core").GCSFileSystem
            fsspec.register_implementation("gs", plain, clobber=True)
            yield server, "gs://bucket", {"token": "anon", "endpoint_url": server.url}
        elif request.param == "azure":
            pytest.importorskip("adlfs")
            login = f"AccountName=account;AccountKey=dGVzdA==;BlobEndpoint={server.url}/account"
            yield server, "abfs://bucket@account.dfs.core.windows.net", {"connection_string": login}
        else:
            constants = pytest.importorskip("huggingface_hub.constants")
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            for_workers = {"HUB_DISABLE_TELEMETRY": "1", "HUB_OFFLINE": "0", "ENDPOINT": server.url}
            for name, value in for_workers.items():
                monkeypatch.setenv(f"HF_{name}", value)
            yield server, "hf://datasets/user/set", {"endpoint": server.url, "token": False}


@pytest.fixture
def sftp(tmp_path, offline):
    pytest.importorskip("asyncssh"), pytest.importorskip("paramiko")
    with servers.Sftp(tmp_path) as server:
        server.options = {"look_for_keys": False, "allow_agent": False}
        yield server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A user's cache folder that is this test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"
