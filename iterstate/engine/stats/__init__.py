"""What `Iterator.stats` reports: the elements and time of each stage, and the counts of a mix.

Each node has a `Meter`, which charges its `Row` of the table with the time that a `Clock` takes.
"""
