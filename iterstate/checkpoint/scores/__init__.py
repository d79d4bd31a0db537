"""Scores, and keeping the best checkpoints. Start with `scoring.py`, which listens to the saver."""
