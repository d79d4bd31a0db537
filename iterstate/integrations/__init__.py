"""Exact resume inside other libraries' training loops. Each module imports its library.

There is a folder or a module for each library. `common.py` has what the trainers' ones share.
"""
