import pytest

from iterstate.store.storage import open_store


def test_publishing_under_a_taken_name_is_refused_and_keeps_the_first_file(place):
    # An old botocore does not know conditional writes, and s3fs then silently overwrites.
    store = open_store(*place)
    store.make("drafts")
    store.publish("manifest", b"first", via="drafts", replace=False)
    with pytest.raises(FileExistsError):
        store.publish("manifest", b"second", via="drafts", replace=False)
    assert store.get("manifest") == b"first"
