"""Files that other people wrote, against their published facts and against independent readers."""

import csv
import gzip
import io
import itertools
import json
import struct
import tarfile

import numpy as np
import pytest
import zstandard

import iterstate as its

from ..support import DATA, assert_exact, plain, read

COUNTS = json.loads((DATA / "counts.json").read_text()) if DATA.is_dir() else {"absent": 0}
HEADLESS = ("mnist_5k", "optdigits", "mgsm")


def pipeline(name):
    path, kind = DATA / name, name.split("/")[0]
    if kind in ("csv", "tsv"):
        return its.read_csv(path, header=not any(word in name for word in HEADLESS))
    if kind == "idx":
        return (
            its.read_records(path, 784, header_bytes=16)
            if "images" in name
            else its.read_records(path, 1, header_bytes=8)
        )
    if kind == "npy":
        return its.from_arrays(np.load(path, "r"))
    return getattr(its, "read_lines" if kind == "text" else f"read_{kind}")(path)


def independent(name):
    content, kind = (DATA / name).read_bytes(), name.split("/")[0]
    if name.endswith(("gz", "zst")):
        content = (
            gzip.decompress(content)
            if name.endswith("gz")
            else zstandard.open(io.BytesIO(content)).read()
        )
    file = io.BytesIO(content)
    if kind == "text":
        return [line.decode() for line in content.splitlines()]
    if kind == "jsonl":
        return list(map(json.loads, content.splitlines()))
    if kind in ("csv", "tsv"):
        reader = csv.reader if any(word in name for word in HEADLESS) else csv.DictReader
        return list(
            filter(None, reader(io.StringIO(content.decode(), ""), delimiter=",\t"[kind == "tsv"]))
        )
    if kind == "parquet":
        return pytest.importorskip("pyarrow.parquet").read_table(DATA / name).to_pylist()
    if kind == "npy":
        return list(np.load(file))
    if kind == "idx":
        count = struct.unpack(">I", content[4:8])[0]
        return [
            row.tobytes()
            for row in np.frombuffer(content[4 + 4 * content[3] :], "u1").reshape(count, -1)
        ]
    if kind == "tfrecord":
        return [
            file.read(struct.unpack("<Q4x", head)[0] + 4)[:-4]
            for head in iter(lambda: file.read(12), b"")
        ]
    with tarfile.open(fileobj=file) as archive:
        members = [
            (*m.name.split(".", 1), archive.extractfile(m).read()) for m in archive if m.isfile()
        ]
    groups = itertools.groupby(members, lambda member: member[0])
    return [{"__key__": key} | {ext: data for _, ext, data in group} for key, group in groups]


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTS)
def test_each_file_has_the_known_count_and_content_and_resumes(data, name):
    elements = read(pipeline(name))
    assert len(elements) == COUNTS[name]
    assert (
        elements == independent(name)
        if "csv" in name
        else plain(elements) == plain(independent(name))
    )
    assert_exact(lambda: pipeline(name).shuffle(buffer=3), min(COUNTS[name], 60), window=9)
    with pipeline(name).iterate() as iterator:
        for stride in itertools.repeat(COUNTS[name] // 5 + 1, 5):
            iterator.skip(stride)
            with pipeline(name).iterate() as other:
                other.load_state_dict(iterator.state_dict())
                assert plain(list(itertools.islice(other, 9))) == plain(
                    elements[iterator.position :][:9]
                )


def test_the_data_sets_agree_with_their_published_facts(data):
    def first(name):
        return read(pipeline(name), 1)[0]

    shakespeare, alice = (
        read(pipeline("text/tinyshakespeare.txt")),
        read(pipeline("text/alice29.txt")),
    )
    assert (shakespeare[0], shakespeare[-1], shakespeare.count("")) == (
        "First Citizen:",
        "Whiles thou art waking.",
        7223,
    )
    assert (alice[4].strip(), alice[-1], alice.count("")) == (
        "ALICE'S ADVENTURES IN WONDERLAND",
        "\x1a",
        876,
    )
    assert first("jsonl/gsm8k_train.jsonl")["answer"].endswith("#### 72")
    assert first("jsonl/dolma_test.jsonl.zst") == {"message": "this is a test"}
    for name, pixels, labels in [
        ("optdigits_test.csv", 294, 8070),
        ("mnist_5k.csv.gz", 31095, 22500),
    ]:
        assert sum(map(int, first(f"csv/{name}")[:-1])) == pixels
        assert sum(int(row[-1]) for row in pipeline(f"csv/{name}")) == labels
    for path in (data / "csv/spectrum").glob("*.csv"):
        assert read(its.read_csv(path)) == json.loads(path.with_suffix(".json").read_bytes())
    assert (
        first("tsv/mgsm_ja.tsv")[0].startswith("ジャネットのアヒル")
        and first("tsv/mgsm_en.tsv")[1] == "18"
    )
    mnist, cifar, penguin = (
        its.parse_example(first(f"tfrecord/{name}"))
        for name in ("mnist.tfrecord", "cifar10_train.tfrecord", "penguin_train.tfrecord.gz")
    )
    assert (
        mnist["image_class"].tolist(),
        mnist["image_floats"].shape,
        mnist["image_floats"][0],
    ) == ([9], (784,), -0.5)
    assert (cifar["id"], len(cifar["image"][0]), cifar["label"].tolist()) == (
        [b"train_16399"],
        2535,
        [7],
    )
    assert f"{penguin['body_mass_g'][0]:.6}" == "0.291667"
    with pytest.raises(its.DataError, match="SequenceExample"):
        its.parse_example(first("tfrecord/sequence_example.tfrecord.gz"))
    assert gzip.decompress(first("webdataset/compressed.tar")["txt.gz"]) == b"hello\n"
    assert first("webdataset/sample.tgz")["cls"] == b"0"
    assert (
        str(first("parquet/alltypes_tiny_pages.parquet")["timestamp_col"])
        == "2009-01-13 01:02:05.410000"
    )
    assert sum(first("idx/t10k-images-idx3-ubyte.gz")) == 18454
    assert sum(b"".join(pipeline("idx/t10k-labels-idx1-ubyte"))) == 44434
    assert first("npy/x_train.npy")[0] == 1.9283278011324267


@pytest.mark.slow
@pytest.mark.soak
def test_a_pretraining_pipeline_is_exact_at_300_positions(data, tmp_path):
    web = (data / "jsonl/gsm8k_train.jsonl").read_bytes().splitlines()[:2000]
    code = [
        json.dumps({"question": line}).encode()
        for line in (data / "text/alice29.txt").read_text().splitlines()
    ]
    for i in range(5):
        (tmp_path / f"web-{i}.jsonl.gz").write_bytes(gzip.compress(b"\n".join(web[i::5]), 1))
        (tmp_path / f"code-{i}.jsonl.zst").write_bytes(zstandard.compress(b"\n".join(code[i::5])))

    def documents(pattern):
        return its.files(tmp_path / pattern).shuffle().repeat().interleave(its.read_jsonl, cycle=4)

    def make():
        sources = {"web": documents("web-*.jsonl.gz"), "code": documents("code-*.jsonl.zst")}
        mixed = its.mix(sources, weights={"web": 0.7, "code": 0.3}).shuffle(buffer=10_000)
        return mixed.map(lambda row: row["question"].encode()).pack(2048).batch(8).prefetch(4)

    with make().iterate() as iterator:
        wanted = plain(next(iterator))
        state = make().iterate().state_dict()
        for _ in range(300):
            after = iterator.state_dict()
            with make().iterate() as other:
                other.load_state_dict(state)
                assert plain(next(other)) == wanted
            state, wanted = after, plain(next(iterator))
