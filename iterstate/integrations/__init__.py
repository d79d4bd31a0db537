"""Exact resume inside other libraries' training loops. Each module imports its library."""
