"""The description of a GPU: the built-in ones, and the file in which a user gives another."""

import dataclasses
import difflib
import math
import os
import tomllib
from pathlib import Path
from typing import Any, Final, TypeAlias

from monarch._public import public

_VERSION: Final = 1
# A file's figure beyond these is in some other unit, such as GB or microseconds.
_AMOUNT_MIN: Final = 1e6
_LATENCY_MAX_S: Final = 0.1


@public("monarch.simulator")
@dataclasses.dataclass(frozen=True)
class Device:
    """One kind of GPU, as the cost model knows it. Its rates are those that large ops attain, which
    are below the maker's peak figures.

    Args:
        name: What to call it.
        flops: Operations per second, in matrix products of 16 bits or fewer.
        flops_32: Operations per second, in wider ones.
        memory_bandwidth: Bytes per second, to and from its own memory.
        memory: The bytes that torch can reserve on it.
        link_bandwidth: Bytes per second, each way, between the devices of a host.
        network_bandwidth: Bytes per second, each way and for each device, between hosts.
        op_latency: The seconds that the device adds to each op.
        link_latency: The seconds for each hop within a host.
        network_latency: The seconds for each hop between hosts.
        attention_flops: Operations per second, in fused attention. None means `flops`.
        host_bandwidth: Bytes per second, in copies to and from the host's memory.
        host_latency: The seconds that the host takes to issue each op.

    Raises:
        ValueError: A figure is not a number above 0. A latency may be 0.
    """

    name: str
    flops: float
    flops_32: float
    memory_bandwidth: float
    memory: float
    link_bandwidth: float
    network_bandwidth: float
    op_latency: float = 3e-6
    link_latency: float = 3e-6
    network_latency: float = 10e-6
    attention_flops: float | None = None
    host_bandwidth: float = 25e9
    host_latency: float = 10e-6

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            value, may_be_zero = getattr(self, field.name), field.name.endswith("latency")
            if value is None and field.default is None:
                continue
            if not isinstance(value, int | float) or not (
                value > 0 or (may_be_zero and value == 0)
            ):
                raise ValueError(f"Device {field.name} must be a number above 0, not {value!r}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Device":
        """Reads a device from a TOML file, whose form is in docs/estimates.md.

        Args:
            path: The file.

        Raises:
            ValueError: The file does not describe a device. The message says why.
            OSError: It cannot be read.
        """
        try:
            fields = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as that") from None
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not TOML: {error}") from None
        try:
            return _from_fields({"name": Path(path).stem} | fields)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


AnyDevice: TypeAlias = Device | str | os.PathLike[str]

# docs/estimates.md says where each figure comes from.
_A100: Final = Device("A100", 220e12, 17e12, 1.6e12, 80e9, 230e9, 22e9, attention_flops=165e12)
_H100: Final = Device(
    "H100", 650e12, 52e12, 2.7e12, 80e9, 360e9, 44e9, attention_flops=400e12, host_bandwidth=50e9
)
DEVICES: Final = {
    device.name: device
    for device in (
        _A100,
        _H100,
        dataclasses.replace(_H100, name="H200", memory_bandwidth=3.8e12, memory=141e9),
        dataclasses.replace(
            _H100,
            name="H100-96GB",
            flops=480e12,
            flops_32=38e12,
            attention_flops=295e12,
            memory_bandwidth=1.9e12,
            memory=96e9,
        ),
    )
}


def find(device: AnyDevice) -> Device:
    """A `Device` itself, one of `DEVICES` by its name, or the one in a file."""
    if isinstance(device, Device):
        return device
    if (built_in := _named(getattr(device, "name", device))) and not isinstance(device, Path):
        return built_in
    if isinstance(device, str | os.PathLike) and os.path.isfile(device):
        return Device.load(device)
    names = ", ".join(sorted(DEVICES))
    raise ValueError(f"device must be a device file that exists, or one of {names}; got {device!r}")


def _named(name: object) -> Device | None:
    return next((it for key, it in DEVICES.items() if key.lower() == str(name).lower()), None)


def _from_fields(fields: dict[str, Any]) -> Device:
    if (version := fields.pop("version", None)) is None:
        raise ValueError(f"it must start with the line `version = {_VERSION}`")
    if type(version) is not int or version != _VERSION:
        raise ValueError(f"this Monarch reads device files of version {_VERSION}, not {version!r}")
    known = {field.name: field for field in dataclasses.fields(Device)}
    base = fields.pop("base", None)
    for name, value in fields.items():
        if name not in known:
            likes = difflib.get_close_matches(name.lower(), [*known, "base"], 1)
            advice = f"did you mean {likes[0]}?" if likes else f"it has {', '.join(known)}"
            raise ValueError(f"a device has no {name!r}; {advice}")
        _check_unit(name, value)
    if base is not None:
        if (built_in := _named(base)) is None:
            raise ValueError(f"base must be one of {', '.join(sorted(DEVICES))}, not {base!r}")
        if "flops" in fields and built_in.attention_flops:  # or it would stay the base's
            share = built_in.attention_flops / built_in.flops
            fields.setdefault("attention_flops", share * fields["flops"])
        return dataclasses.replace(built_in, **fields)
    needed = [name for name, field in known.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in needed if name not in fields]:
        raise ValueError(f'it lacks {", ".join(missing)}. Give those, or a line like base = "H100"')
    return Device(**fields)


def _check_unit(name: str, value: Any) -> None:
    if name == "name":
        if not isinstance(value, str):
            raise ValueError(f"name must be text in quotes, not {value!r}")
    elif type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a plain number, such as 80e9, not {value!r}")
    elif name.endswith("latency"):
        if value > _LATENCY_MAX_S:
            raise ValueError(f"{name} is in seconds, so {value!r} cannot be meant; 3 µs is 3e-6")
    elif value < _AMOUNT_MIN:
        unit = "operations" if "flops" in name else "bytes"
        rate = "" if name == "memory" else " per second"
        raise ValueError(f"{name} is in {unit}{rate}, so {value!r} cannot be meant; 80 G is 80e9")
