"""Loading a saved state into new stages, and deciding which differences are acceptable.

Begin at load.py, which walks both pipelines. `RestoreRules` go upstream with what may differ, and
an `Outcome` comes back downstream with what did.
"""
