"""Input pipelines that resume exactly, and a saver that checkpoints them with the model."""

from .checkpoint.items import External
from .checkpoint.ref import Ref
from .checkpoint.saver import Saver
from .constructors import (
    concat,
    files,
    from_arrays,
    from_iterable,
    from_sequence,
    lanes,
    mix,
    range,
    read_csv,
    read_jsonl,
    read_lines,
    read_parquet,
    read_records,
    read_tfrecord,
    read_webdataset,
    zip,
)
from .core.codec import register_type
from .core.errors import (
    CorruptError,
    DataError,
    Error,
    MismatchError,
    Preempted,
    UnstorableError,
    WorkerError,
)
from .core.generators import GlobalRNG
from .core.stage import Stage
from .core.state import Gathered, merge_states
from .iterator import Iterator
from .loader import Loader
from .pipeline import Pipeline
from .sources.tfrecord import parse_example
from .switch import Switch

__version__ = "0.1.0"

__all__ = [
    "CorruptError",
    "DataError",
    "Error",
    "External",
    "Gathered",
    "GlobalRNG",
    "Iterator",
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
    "concat",
    "files",
    "from_arrays",
    "from_iterable",
    "from_sequence",
    "lanes",
    "merge_states",
    "mix",
    "parse_example",
    "range",
    "read_csv",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_records",
    "read_tfrecord",
    "read_webdataset",
    "register_type",
    "zip",
]
