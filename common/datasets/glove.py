"""Reads GloVe word vectors from their text format."""

import numpy as np

from common.datasets.input_files import InputFile
from common.errors import InputError

WordVectors = dict[str, np.ndarray]


def read_glove(file: InputFile, vocabulary: list[str]) -> WordVectors:
    """Return the vectors of the words in `vocabulary` that `file` contains, in that order."""
    required_words = set(vocabulary)
    vectors: WordVectors = {}
    vector_dim = 0
    with file.open() as stream:
        for line_number, line in enumerate(stream, 1):
            encoded_word, _, numbers = line.partition(b" ")
            word = encoded_word.decode("utf-8-sig", "replace")
            is_required = word in required_words and word not in vectors
            may_be_truncated = numbers and not line.endswith(b"\n")
            if not (is_required or may_be_truncated):
                continue
            try:
                vector = np.array(numbers.split(), np.float32)
                vector_dim = vector_dim or len(vector)
                if len(vector) != vector_dim or not np.isfinite(vector).all():
                    raise ValueError(f"expected {vector_dim} finite numbers")
            except ValueError as error:
                message = f"{file}, line {line_number:,}: {error}; download the file again"
                raise InputError(message) from None
            vectors[word] = vector
    return {word: vectors[word] for word in vocabulary if word in vectors}
