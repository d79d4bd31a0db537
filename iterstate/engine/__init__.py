"""Runs any stage, and saves and restores it. It knows no particular stage."""
