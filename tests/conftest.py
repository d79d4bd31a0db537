import gc
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.request
import uuid

import pytest
from hypothesis import HealthCheck, settings

from .support import DATA, ROOT, our_threads, wait_for

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    "GLOO_SOCKET_IFNAME": "lo" if os.path.exists("/sys/class/net/lo") else "lo0",
    "OMP_NUM_THREADS": "1",
}

NO_DATA = "the real data files are absent"
NO_GPU = "this machine has too few CUDA devices"

quick = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **quick)
settings.register_profile("deep", max_examples=3000, **quick)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    # A shell's background jobs ignore Ctrl-C, which some tests send.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Many tests read a weighted mix of short sources to its end.
    config.addinivalue_line("filterwarnings", "ignore:source .* mix, has run dry")
    config.addinivalue_line("markers", "soak: long runs that CI leaves out; run with -m soak")
    config.addinivalue_line("markers", "gpu(count=1): needs so many CUDA devices, or is skipped")
    config.addinivalue_line("markers", "slow_except(*ids): all other cases of this test are slow")
    config.addinivalue_line("markers", "soak_except(*ids): all other cases of this test are soaks")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Give the cases of a test the marks that `slow_except` and `soak_except` stand for."""
    made = yield
    cases = [x for x in made if isinstance(x, pytest.Function)] if isinstance(made, list) else []
    ids = [case.name.partition("[")[2].removesuffix("]") for case in cases]
    for name, marks in {"slow_except": ["slow"], "soak_except": ["slow", "soak"]}.items():
        if cases and (marker := cases[0].get_closest_marker(name)):
            if unknown := set(marker.args) - set(ids):
                pytest.fail(f"{name} names {unknown}, but {cases[0].originalname} has {ids}")
            for case, case_id in zip(cases, ids, strict=True):
                for mark in () if case_id in marker.args else marks:
                    case.add_marker(mark)
    return made


def pytest_collection_finish():
    # Each full run of the garbage collector would otherwise visit all that was imported.
    gc.freeze()


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch", reason=NO_GPU)
        if torch.cuda.device_count() < marker.kwargs.get("count", 1):
            pytest.skip(NO_GPU)
    # An earlier test may have left an iterator in a cycle, and this one may count threads.
    if our_threads():
        gc.collect()


def fail_if_skipped(report):
    """In CI, a missing library or server is a failure. Only GPUs and real data may be absent."""
    skipped = report.skipped and not hasattr(report, "wasxfail")
    excused = any(reason in str(report.longrepr) for reason in (NO_DATA, NO_GPU))
    if skipped and os.environ.get("ITERSTATE_NO_SKIPS") and not excused:
        report.outcome, report.longrepr = "failed", f"ITERSTATE_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(scope="session", autouse=True)
def _keep_indexes_out_of_the_users_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip(NO_DATA)
    return DATA


@pytest.fixture
def no_alarms(tmp_path_factory, monkeypatch):
    """Fail if iterstate warns in a program that the test starts.

    The test adds a pattern to this list for each warning that is expected.
    """
    (file := tmp_path_factory.mktemp("alarms") / "log").touch()
    monkeypatch.setenv("ALARMS_FILE", str(file))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/alarms"), prepend=os.pathsep)
    expected = []
    yield expected
    alarms = file.read_text().splitlines()
    assert [text for text in alarms if not any(re.search(x, text) for x in expected)] == []
    assert [x for x in expected if not any(re.search(x, text) for text in alarms)] == []


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The storage options of a MinIO server on this machine."""
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.skip("minio is not on the PATH")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"MINIO_ROOT_USER": "test-key", "MINIO_ROOT_PASSWORD": "test-secret"}
    env |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", "--quiet", "--address", address, tmp_path_factory.mktemp("s3")]

    def ready():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            opener.open(f"http://{address}/minio/health/cluster", timeout=5).close()
        except OSError as error:
            getattr(error, "close", lambda: None)()
            return False
        return True

    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as server:
        try:
            wait_for(ready)
            yield {"key": "test-key", "secret": "test-secret", "endpoint_url": f"http://{address}"}
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server):
    """A new bucket's URL, the storage options, and a file system."""
    import s3fs

    fs, bucket = s3fs.S3FileSystem(use_listings_cache=False, **s3_server), uuid.uuid4().hex
    fs.mkdir(bucket)
    return f"s3://{bucket}", s3_server, fs


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A saver's directory and its storage options, on each kind of store."""
    if request.param == "disk":
        return str(tmp_path / "run"), None
    url, options, _ = request.getfixturevalue("s3")
    return f"{url}/run", options
