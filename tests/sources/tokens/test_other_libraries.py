"""Other libraries' own writers and readers, and the pretraining example."""

import re
import shutil
import sys

import numpy as np
import pytest

import iterstate as its

from ...integrations.jobs import EXAMPLES, run
from ...support import ROOT, plain, read, restored, state_after
from ...token_files import MEGATRON_CODES, datatrove, documents, import_alone, megatron

pytestmark = [pytest.mark.slow, pytest.mark.soak, pytest.mark.filterwarnings("ignore")]

DOCS = documents(50)


@pytest.mark.parametrize("dtype", MEGATRON_CODES)
@pytest.mark.parametrize("multimodal", [False, True])
def test_megatron_cores_files_read_as_it_reads_them(tmp_path, dtype, multimodal):
    library = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    prefix = str(tmp_path / "a")
    builder = library.IndexedDatasetBuilder(f"{prefix}.bin", np.dtype(dtype).type, multimodal)
    for doc in DOCS:
        lengths = [len(doc)] if len(doc) < 4 else [1, 2, len(doc) - 3]
        builder.add_document(doc, lengths, [1] * len(lengths))
    builder.finalize(f"{prefix}.idx")
    theirs = library.IndexedDataset(prefix, multimodal)
    sequences = [theirs[i][0] if multimodal else theirs[i] for i in range(len(theirs))]
    bounds = theirs.document_indices.tolist()
    expected = [np.concatenate(sequences[bounds[i] : bounds[i + 1]]) for i in range(len(DOCS))]
    assert plain(read(its.read_tokens(prefix))) == plain(expected)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("tokenizer", ["org/name", None])
def test_datatroves_files_read_as_it_reads_them(tmp_path, size, tokenizer):
    writer = pytest.importorskip("datatrove.pipeline.tokens.tokenizer").TokenizedFile
    from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends
    from datatrove.utils.dataset import DatatroveFileDataset

    options = {"save_loss_metadata": True, "save_final_metadata": True, "token_size": size}
    file = writer(str(tmp_path), "a.ds", tokenizer_name_or_path=tokenizer, **options)
    for doc in DOCS:
        file.write([256**size - 1 - token for token in doc], np.ones(len(doc), bool))
    file.close()
    ends = load_doc_ends((tmp_path / "a.ds.index").open("rb"))
    expected = list(get_data_reader((tmp_path / "a.ds").open("rb"), ends, size))
    assert [doc.tobytes() for doc in read(its.read_tokens(tmp_path))] == expected
    theirs = DatatroveFileDataset(str(tmp_path / "a.ds"), seq_len=8, token_size=size)
    expected = [theirs[i]["input_ids"].tolist() for i in range(len(theirs))]
    assert [row.tolist() for row in read(its.read_tokens(tmp_path, length=9))] == expected != []


def write_arrow(docs):
    pytest.importorskip("datasets").Dataset.from_dict({"input_ids": docs}).save_to_disk("corpus")


def write_mds(docs):
    try:
        local = import_alone("streaming.base.local")
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    sys.modules["streaming"].LocalDataset = local.LocalDataset
    writer = sys.modules["streaming.base.format"].MDSWriter
    with writer(out="corpus", columns={"input_ids": "ndarray:int32"}, size_limit=600) as out:
        for doc in docs:
            out.write({"input_ids": np.array(doc, "int32")})


@pytest.mark.parametrize(("block", "write"), [(0, write_arrow), (1, write_mds)])
def test_the_manuals_arrow_and_mds_folders_resume(tmp_path, monkeypatch, block, write):
    def from_the_manual():
        page = (ROOT / "docs/reference/language-models.md").read_text()
        exec(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[block], names := {"its": its})
        return names["documents"]

    monkeypatch.chdir(tmp_path)
    write(DOCS)
    whole = [doc.tolist() for doc in read(from_the_manual())]
    assert sorted(whole) == DOCS != whole
    state = state_after(from_the_manual(), 9)
    shutil.move("corpus", "moved/corpus")
    monkeypatch.chdir("moved")
    assert [doc.tolist() for doc in restored(from_the_manual(), state)] == whole[9:]
    shutil.rmtree("corpus")
    write([[token + 1 for token in doc] for doc in DOCS])
    with pytest.raises(its.MismatchError, match="other items"):
        restored(from_the_manual(), state)


@pytest.mark.usefixtures("no_alarms")
def test_pretraining_is_killed_on_two_ranks_and_resumes_on_one(tmp_path):
    pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    web = megatron(tmp_path / "web", rng.integers(0, 50, (40, 200)).tolist())
    code = datatrove(tmp_path / "code.ds", rng.integers(200, 250, (40, 100)).tolist(), "u4")
    job = EXAMPLES / "pretrain_tokens.py", web, code
    first = [line.split() for line in run(*job, tmp_path / "run", ranks=2, stop_at=24)[0]]
    rest = [line.split() for line in run(*job, tmp_path / "run", ranks=1)[0]]
    assert len(first) == 24 and int(rest[0][1]) in (16, 21) and rest[-1][1] == "40"
    # The steps after the checkpoint ran twice, with the same global batches and counts.
    repeated = first[int(rest[0][1]) - 1 :]
    assert [line[:5] for line in rest[: len(repeated)]] == [line[:5] for line in repeated]
    assert len({line[2] for line in first + rest}) == 40
    from_web, from_code = map(int, rest[-1][3:5])
    assert from_web + from_code == 40 * 16 * 32 and 0.2 < from_code / (40 * 16 * 32) < 0.3
    assert float(rest[0][-1]) < float(first[0][-1]) - 0.2  # The weights were restored too.
