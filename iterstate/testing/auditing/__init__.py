"""The audit of a stream. Begin with `audit` in run.py.

A record is an integer (numbering.py), which its source gives it (identity.py, sources.py). The
integers move beside the elements (following.py, followers.py, stepwise.py), and each stage notes
what it has seen at its place in the pipeline (places.py). Those that come out are counted
(tally.py, epoch.py) and sampled (order.py, shares.py). The figures (findings.py) become
sentences (diagnosis.py, overlaps.py), a report (report.py) and a picture (plot.py). Some checks
look only at the stages (foresight.py) or at the files (copies.py, unlisted.py).
"""
