"""Stand-ins for the libraries that write files out of the sight of `files`, as from C or Rust.

Each lets its library make the bytes, and then writes them from Python in the library's own way. A
write that fails raises what the library would.
"""

import builtins
import functools
import io
import os
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from monarch.faults.files import Disk, FindDisk, StandIn, absolute


class _Aside(threading.local):
    is_on = False  # while a stand-in uses files for its own ends


_aside = _Aside()


def except_aside(find_disk: FindDisk) -> FindDisk:
    return lambda: None if _aside.is_on else find_disk()


def _is_watched(disk: Disk | None, file: Any) -> bool:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return disk is not None and disk.covers(absolute(name))


def _put(file: Any, data: Any) -> None:
    if isinstance(file, str | os.PathLike):
        with builtins.open(file, "wb") as opened:
            opened.write(data)
    else:
        file.flush()
        getattr(file, "buffer", file).write(data)
        file.flush()


def _torch_save(torch: Any, find_disk: FindDisk) -> StandIn:
    original = torch.serialization.save

    @functools.wraps(original)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_watched(find_disk(), f):
            original(obj, f, *args, **kwargs)
            return
        whole = io.BytesIO()
        original(obj, whole, *args, **kwargs)
        try:
            _put(f, whole.getvalue())
        except OSError as error:
            if error.filename is not None and not isinstance(f, io.IOBase):
                raise RuntimeError(f"File {f} cannot be opened: {error}") from error
            raise RuntimeError(f"torch.save could not write its file: {error}") from error

    return torch, "save", original, save


def _numpy_tofile(numpy: Any, find_disk: FindDisk) -> StandIn:
    """`numpy.save` uses it too."""
    original = vars(numpy.ndarray)["tofile"]

    @functools.wraps(original)
    def tofile(array: Any, /, *args: Any, **kwargs: Any) -> None:
        is_binary = len(args) == 1 and not kwargs.get("sep") and not array.dtype.hasobject
        if is_binary and _is_watched(find_disk(), args[0]):
            _put(args[0], array.tobytes())
        else:
            original(array, *args, **kwargs)

    return numpy.ndarray, "tofile", original, tofile


def _safetensors_file(module: Any, find_disk: FindDisk) -> StandIn:
    """Some of its versions write in place, and others rename a draft."""
    original = module.serialize_file

    @functools.wraps(original)
    def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_watched(find_disk(), filename):
            original(tensors, filename, *args, **kwargs)
            return
        data, renames = _try_out(lambda path: original(tensors, path, *args, **kwargs))
        path = Path(filename)
        unique = zlib.crc32(os.fsencode(f"{os.getpid()} {path.name}"))
        draft = path.with_name(f".tmp{unique:08x}") if renames else path
        try:
            _put(draft, data)
            if renames:
                os.replace(draft, path)
        except OSError as error:
            if renames:
                draft.unlink(missing_ok=True)
            kind = sys.modules["safetensors"].SafetensorError
            raise kind(f"Error while serializing: I/O error: {error}") from error

    return module, "serialize_file", original, serialize_file


def _kept_open(name: str, module: Any, find_disk: FindDisk) -> StandIn:
    """The module took `open` under that name as it was imported, perhaps before our stand-in."""
    return (
        module,
        name,
        getattr(module, name),
        lambda *args, **kwargs: builtins.open(*args, **kwargs),
    )


def _numpy_open(module: Any, find_disk: FindDisk) -> StandIn:
    """It is how `numpy.savetxt` opens its file."""
    original = module.open

    def open(path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_plain = "w" in mode and not os.fspath(path).endswith((".gz", ".bz2", ".xz", ".lzma"))
        if is_plain and not args and kwargs.keys() <= {"encoding", "newline"}:
            return builtins.open(path, mode, **kwargs)
        return original(path, mode, *args, **kwargs)

    return module, "open", original, open


def _try_out(write: Callable[[str], None]) -> tuple[bytes, bool]:
    """What that writes to a path, and whether it puts a new file in place of the old one."""
    _aside.is_on = True
    try:
        with tempfile.TemporaryDirectory() as folder, open(Path(folder, "file"), "wb") as old:
            write(old.name)
            return Path(old.name).read_bytes(), not os.fstat(old.fileno()).st_nlink
    finally:
        _aside.is_on = False


# By the module whose import brings each into use.
STAND_INS: Final[dict[str, Callable[[Any, FindDisk], StandIn]]] = {
    "torch": _torch_save,
    "numpy": _numpy_tofile,
    "numpy.lib._datasource": _numpy_open,
    "tarfile": functools.partial(_kept_open, "bltn_open"),
    "bz2": functools.partial(_kept_open, "_builtin_open"),
    "safetensors.torch": _safetensors_file,
    "safetensors.numpy": _safetensors_file,
}
