"""The methods that the two papers compare with, each run as `python -m baselines.NAME`."""
