"""Reading pickles and PyTorch files without running code from them.

A pickle may refer only to ALLOWED_GLOBALS. These are stubs that record their arguments, so the
pickle never has access to a NumPy or PyTorch object.
"""

import io
import pickle
import pickletools
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from common.errors import InputError

MAX_PICKLE_BYTES = 2**28
NUMPY_TYPE_CODES = "?bhilqBHILQefdFDSU"  # booleans, numbers and strings, but no objects
STORAGE_DTYPES = {
    "torch.HalfStorage": "f2",
    "torch.FloatStorage": "f4",
    "torch.DoubleStorage": "f8",
    "torch.BoolStorage": "b1",
    "torch.ByteStorage": "u1",
    "torch.CharStorage": "i1",
    "torch.ShortStorage": "i2",
    "torch.IntStorage": "i4",
    "torch.LongStorage": "i8",
}
LEGACY_HEADER_PICKLE_COUNT = 3  # the magic number, the protocol version and system information
Shape = tuple[int, ...]


class _DtypeStub:
    """Replaces numpy.dtype, for booleans, numbers and strings only."""

    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise pickle.UnpicklingError(f"it contains NumPy values of dtype {code}")
        self.code = code
        self.byte_order = "<"

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.byte_order = ">" if state[1] == ">" else "<"

    def decode_values(self, buffer: bytes | str) -> np.ndarray:
        if isinstance(buffer, str):  # the bytes of a Python 2 pickle
            buffer = buffer.encode("latin-1")
        return np.frombuffer(buffer, self.byte_order + self.code)


class _ArrayStub:
    """Replaces numpy.ndarray."""

    def __setstate__(self, state: tuple[int, Shape, _DtypeStub, bool, bytes | str]) -> None:
        _version, shape, dtype, is_fortran, buffer = state
        self.values = dtype.decode_values(buffer).reshape(shape, order="F" if is_fortran else "C")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype)


class _StorageStub:
    """Replaces a PyTorch storage, whose values follow the pickles in the file."""

    values: np.ndarray

    def __init__(self, code: str) -> None:
        self.dtype = _DtypeStub(code)

    def read_values(self, file: IO[bytes]) -> None:
        count = np.frombuffer(file.read(8), "<i8").item()
        buffer = file.read(count * np.dtype(self.dtype.code).itemsize)
        self.values = self.dtype.decode_values(buffer).reshape(count)


class _TensorStub:
    """Replaces torch.Tensor. The parameters are those of torch._utils._rebuild_tensor_v2."""

    def __init__(
        self,
        storage: _StorageStub,
        offset: int,
        shape: Shape,
        strides: Shape,
        _requires_grad: bool = False,
        _backward_hooks: object = None,
        metadata: object = None,
    ) -> None:
        if metadata:
            raise pickle.UnpicklingError("it contains a negated view of a tensor")
        self.storage = storage
        self.offset = offset
        self.shape = shape
        self.strides = strides

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        import torch  # unlike NumPy's as_strided, PyTorch's checks the bounds of the storage

        view = torch.tensor(self.storage.values).as_strided(self.shape, self.strides, self.offset)
        return np.array(view.numpy(), dtype)


ALLOWED_GLOBALS: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "__builtin__.bytes": lambda: b"",  # protocol 2's empty bytes
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": None,
    "numpy.core.multiarray.scalar": lambda dtype, buffer: dtype.decode_values(buffer).item(),
    "numpy.core.multiarray._reconstruct": lambda *_: _ArrayStub(),
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _TensorStub,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **STORAGE_DTYPES,
}


def _check_opcodes(file: io.BytesIO) -> None:
    """Reject lengths and memo indices that the data cannot justify: Unpickler allocates both."""
    start = file.tell()
    for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > opcode_count:
            raise pickle.UnpicklingError(f"memo index {argument:,} exceeds the number of objects")
    file.seek(start)


class _RestrictedUnpickler(pickle.Unpickler):
    """Reads the one pickle that starts at the current position of `file`."""

    def __init__(self, file: io.BytesIO) -> None:
        _check_opcodes(file)
        super().__init__(file, encoding="latin-1")  # required for Python 2's pickles
        self.storages: dict[str, _StorageStub] = {}

    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{module}.{name}".replace("._core.", ".core.")  # NumPy 2's module
        if qualified_name not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {qualified_name}")
        return ALLOWED_GLOBALS[qualified_name]

    def persistent_load(self, pid: tuple[str, str, str, str, int, object]) -> _StorageStub:
        _kind, code, key, _device, _size, view_metadata = pid
        if view_metadata:
            raise pickle.UnpicklingError("it contains a view of a storage")
        return self.storages.setdefault(key, _StorageStub(code))


def read_pickle(path: Path) -> Any:
    """Read a pickle of plain data, such as a list of words or a dict of image ids."""
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_PICKLE_BYTES:,} bytes; replace it")
    file = io.BytesIO(path.read_bytes())
    try:
        return _RestrictedUnpickler(file).load()
    except Exception as error:  # a corrupt pickle can raise nearly any type
        raise InputError(f"{path} is not a pickle of plain data ({error}); replace it") from None


def _read_legacy_torch_file(file: io.BytesIO) -> Any:
    """The file has pickles of a header, the content and the storage keys, then the storages."""
    for _ in range(LEGACY_HEADER_PICKLE_COUNT):
        _RestrictedUnpickler(file).load()
    unpickler = _RestrictedUnpickler(file)
    content = unpickler.load()
    storage_keys = _RestrictedUnpickler(file).load()
    for key in storage_keys:
        unpickler.storages[key].read_values(file)
    return content


def _list_numpy_globals() -> list[Any]:
    """List what torch.load must allow for NumPy's values, under NumPy 1's and NumPy 2's names."""
    reconstruct_array = np.empty(0).__reduce__()[0]
    reconstruct_scalar = np.int8().__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, bytes]
    allowed += [type(np.dtype(code)) for code in NUMPY_TYPE_CODES]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed.append((reconstruct_array, f"{module}._reconstruct"))
        allowed.append((reconstruct_scalar, f"{module}.scalar"))
    return allowed


def read_torch_file(file: IO[bytes]) -> Any:
    """Read the output of torch.save.

    torch.load cannot safely read the format from before PyTorch 1.6, which the papers' checkpoints
    and features have. The tensors of such a file are returned as stubs that np.asarray converts.
    """
    import torch  # imported late, because the import is slow

    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        return _read_legacy_torch_file(io.BytesIO(file.read()))
    with (
        torch.serialization.safe_globals(_list_numpy_globals()),
        warnings.catch_warnings(action="ignore"),
    ):
        return torch.load(file, map_location="cpu", weights_only=True, encoding="latin-1")
