"""The files that Spark, Dask and similar writers leave beside a table's data.

They stay in a listing, so that they change neither a seed's order nor a saved state. A reader takes
them for empty.
"""

import fnmatch
import re

_KNOWN = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|delta_log|(started|committed)_(vacuum)?\d+)"
)
_SPELLED = re.compile(r"(?<![^/{,])(_[^/{},:]*)([{},]?)")  # A name in a pattern, or its start.


def find_bookkeeping(paths: list[str], patterns: list[str]) -> tuple[set[str], set[str]]:
    """Return the paths that no reader reads, and those that are no part of a Parquet table.

    Only a name that a wildcard matched counts. Photos and videos often have names that start with
    an underscore, so pyarrow's rule holds only where a pattern takes all the files of a folder.
    """
    known, outside_table = set[str](), set[str]()
    if not (suspects := {path for path in paths if "/_" in f"/{path}"}.difference(patterns)):
        return known, outside_table
    parts = {part for pattern in patterns for part in _SPELLED.findall(pattern)}
    asked_for = [part + "*" * bool(brace) for part, brace in parts]
    wildcards = [pattern.partition("::")[0] for pattern in patterns if "*" in pattern]
    takes_all = bool(wildcards) and all(pattern.endswith("*") for pattern in wildcards)
    for path in suspects:
        for name in path.partition("::")[0].split("/"):
            if name.startswith("_") and not any(_fits(name, part) for part in asked_for):
                if _KNOWN.fullmatch(name):
                    known.add(path)
                if _KNOWN.fullmatch(name) or (takes_all and "=" not in name):
                    outside_table.add(path)
    return known, outside_table


def _fits(name: str, part: str) -> bool:
    return name == part or fnmatch.fnmatchcase(name, part)
