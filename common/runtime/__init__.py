"""Devices, processes, run directories, fingerprints and metric logging."""
