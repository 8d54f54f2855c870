"""Atomic files, digests, safe unpickling and format migrations."""
