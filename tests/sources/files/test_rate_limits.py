"""A store that asks its clients to wait is left alone for that long."""

import contextlib
import email.utils
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import iterstate as its
from iterstate.sources.files.access import open_access
from iterstate.store import rate_limits, remote

from ...support import read


@pytest.fixture(autouse=True)
def no_holds(monkeypatch):
    monkeypatch.setattr(rate_limits, "_held_until", {})


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "300"}, 300),
        ({"retry-after": "soon"}, 0),
        ({"Retry-After": email.utils.formatdate(0, usegmt=True)}, 0),
        ({"RateLimit": '"api";r=0;t=280'}, 281),
        ({"RateLimit": '"api";r=10;t=280'}, 0),
    ],
)
def test_the_pause_is_read_from_the_headers(headers, seconds):
    assert rate_limits.requested_pause(headers) == seconds


@pytest.mark.slow
@pytest.mark.soak_except("http-429", "s3-503")
@pytest.mark.parametrize("status", [429, 503])
def test_threads_wait_together_with_one_log_line(store, status, caplog, monkeypatch):
    def refuse(request):
        if len(server.requests) <= 9:
            together.wait()
            return status, {"Retry-After": 1}

    url, options, server, write = store
    write("f", b"01234567")
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    with contextlib.closing(open_access(f"{url}/f", options)) as access:
        access.read(0, 1)
        together, server.fault = threading.Barrier(8, timeout=20), refuse
        with ThreadPoolExecutor(8) as pool:
            assert (
                b"".join(data for data, _ in pool.map(access.read, range(8), [1] * 8))
                == b"01234567"
            )
    assert ["limits the rate" in message for message in caplog.messages] == [True]


def test_a_long_wait_holds_other_readers_but_no_saver_and_ends_on_ctrl_c(proxied_s3):
    def interrupt_the_wait():
        while not rate_limits._held_until:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    url, options, proxy, fs = proxied_s3
    fs.pipe_file(f"{url}/f", b"1\n")
    pipeline = its.read_lines(f"{url}/f", storage_options=options)
    proxy.fail((429, {"Retry-After": 600}), 1)
    threading.Thread(target=interrupt_the_wait, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        read(pipeline)
    with ThreadPoolExecutor() as pool:
        held = pool.submit((access := open_access(f"{url}/f", options)).read, 0, 1)
        try:
            (saver := its.Saver(f"{url}/run", {}, storage_options=options)).save(1)
            assert saver.steps() == [1]
            assert not held.done()
        finally:
            access.close()
        assert isinstance(held.exception(), OSError)


def test_a_wait_of_more_than_an_hour_is_an_error(web):
    web.fail((429, {"Retry-After": 86400}), 99)
    with pytest.raises(OSError, match="Too Many Requests"):
        its.files(f"{web.url}/f")
