"""Discovery, reading, storage and loading of data sets."""
