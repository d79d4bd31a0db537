"""Remote files are found with few requests, or with many at once, and with their versions."""

import contextlib
import threading

import pytest

import iterstate as its
from iterstate.sources.files.access import open_access
from iterstate.sources.files.listing import Listing
from iterstate.store import remote

from ... import servers
from ...support import read


def assert_versions_are_those_of_reads(url, options):
    for pattern in ("d/*", "d/0", "d/{0..4}"):
        listing = Listing([f"{url}/{pattern}"], options)
        listing = listing.only([len(listing.paths) - 1])
        with contextlib.closing(open_access(listing.locations[0], options)) as access:
            assert access.read(0, 1)[1] == access.stamp() == (1, listing.versions[0])
        assert listing.versions[0]


def test_listed_versions_are_those_of_reads(store):
    url, options, _, write = store
    for i in range(5):
        write(f"d/{i}", b"%d" % i)
    assert_versions_are_those_of_reads(url, options)


@pytest.mark.parametrize("cloud", ["gcs", "azure", "hub"], indirect=True)
def test_listed_versions_are_those_of_reads_in_clouds(cloud):
    server, url, options = cloud
    server.files |= {f"d/{i}": b"%d" % i for i in range(5)}
    assert_versions_are_those_of_reads(url, options)


def test_listed_versions_are_those_of_reads_on_sftp(sftp, put):
    for i in range(5):
        put(str(i), f"d/{i}")
    assert_versions_are_those_of_reads(sftp.url, sftp.options)
    assert len(sftp.connections) == 1


@pytest.mark.slow_except("{00..63}/f-HEAD")
@pytest.mark.parametrize(
    ("pattern", "method"), [("{00..63}/f", "HEAD"), ("*/f", "GET"), ("{00..63}/*", "GET")]
)
def test_files_and_folders_are_looked_up_at_once(web, pattern, method):
    def meet(request):
        if request.method == method and request.path != "/d/":
            together.wait()

    together, web.fault = threading.Barrier(64, timeout=20), meet
    web.files |= {f"d/{i:02}/f": b"1" for i in range(64)}
    assert read(its.files(f"{web.url}/d/{pattern}")) == [f"{web.url}/{one}" for one in web.files]
    assert not together.broken


@pytest.mark.parametrize("cloud", ["gcs", "azure"], indirect=True)
def test_a_thousand_files_take_few_requests(cloud):
    server, url, options = cloud
    server.files |= {f"d/{i:03}": b"1" for i in range(1000)}
    for paths in (f"{url}/d/*", url + "/d/{000..999}", [f"{url}/{one}" for one in server.files]):
        server.forget()
        assert len(its.files(paths, storage_options=options)) == 1000
        assert len(server.requests) <= 5


def test_the_first_error_of_many_lookups_is_raised():
    assert remote.look_up_each(str, range(200)) == list(map(str, range(200)))
    with pytest.raises(KeyError, match="70"):
        remote.look_up_each(dict.fromkeys(range(70)).__getitem__, range(200))


@pytest.mark.parametrize("pattern", ["d/part-*", "d*/part-?", "**/part-*", "d/part-{0..4}"])
def test_a_directory_bucket_is_asked_only_for_whole_folders(proxied_s3, pattern):
    class DirectoryBucket(servers.Server):
        def reply(self, request):
            prefix = request.query.get("prefix", "")
            assert not prefix or prefix.endswith("/")
            keys = "".join(
                f"<CommonPrefixes><Prefix>{prefix}{name}</Prefix></CommonPrefixes>"
                if name.endswith("/")
                else f"<Contents><Key>{prefix}{name}</Key><Size>1</Size></Contents>"
                for name in self.below(prefix)
            )
            if "list-type" not in request.query:
                return 404, {}, b""
            return 200, {}, f"<ListBucketResult>{keys}</ListBucketResult>".encode()

    _, options, _, _ = proxied_s3
    with DirectoryBucket() as server:
        server.files |= {f"d/part-{i}": b"1" for i in range(5)} | {"d/other": b"1"}
        config = options["config_kwargs"] | {"signature_version": "s3v4"}
        options |= {"endpoint_url": server.url, "config_kwargs": config}
        found = read(its.files(f"s3://a--use1-az4--x-s3/{pattern}", storage_options=options))
    assert found == [f"s3://a--use1-az4--x-s3/d/part-{i}" for i in range(5)]
