"""Input pipelines that resume exactly, and a saver that checkpoints them with the model."""

from .api.constructors import (
    combine,
    concat,
    from_arrays,
    from_iterable,
    from_sequence,
    lanes,
    mix,
    range,
    zip,
)
from .api.ledger import Ledger
from .api.loader import Loader
from .api.pipeline import Pipeline
from .api.readers import (
    files,
    read_csv,
    read_files,
    read_jsonl,
    read_lines,
    read_parquet,
    read_records,
    read_tfrecord,
    read_tokens,
    read_webdataset,
)
from .api.switch import Switch
from .checkpoint.folder.export import load
from .checkpoint.items.config import Config
from .checkpoint.items.external import External
from .checkpoint.items.ref import Ref
from .checkpoint.saver import Saver
from .engine.iterator import Iterator
from .engine.resumable import Gathered, merge_states
from .engine.stage import Stage
from .errors import (
    CorruptError,
    DataError,
    Error,
    MismatchError,
    Preempted,
    UnstorableError,
    WorkerError,
)
from .sources.formats.tfrecord import parse_example
from .store.classes import register_type
from .store.generators import GlobalRNG

__version__ = "0.3.0"

__all__ = [
    "Config",
    "CorruptError",
    "DataError",
    "Error",
    "External",
    "Gathered",
    "GlobalRNG",
    "Iterator",
    "Ledger",
    "Loader",
    "MismatchError",
    "Pipeline",
    "Preempted",
    "Ref",
    "Saver",
    "Stage",
    "Switch",
    "UnstorableError",
    "WorkerError",
    "combine",
    "concat",
    "files",
    "from_arrays",
    "from_iterable",
    "from_sequence",
    "lanes",
    "load",
    "merge_states",
    "mix",
    "parse_example",
    "range",
    "read_csv",
    "read_files",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_records",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "register_type",
    "zip",
]
