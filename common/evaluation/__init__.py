"""Scoring of checkpoints and results files, statistics and reports."""
