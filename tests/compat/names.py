"""Lists the public names and signatures of whichever Monarch this Python has, as JSON.

It only imports and introspects. Usage: `python names.py FILE`.
"""

import importlib
import inspect
import json
import sys

MODULES = [
    *("monarch", "monarch.actor", "monarch.config", "monarch.rdma", "monarch.spmd"),
    *("monarch.job", "monarch.job.spmd", "monarch.job.kubernetes"),
]
# No public module exports these, but programs are handed them or import them from here.
PRIVATE = {
    "monarch._rust_bindings.monarch_hyperactor.shape": "Region",
    "monarch._rust_bindings.monarch_hyperactor.supervision": "SupervisionError",
    "monarch._src.actor.actor_mesh": "ActorMesh",
    "monarch._src.actor.mock": "patch_actor",
    "monarch._src.actor.telemetry": "TracingForwarder",
    "monarch._src.job.job": "SSHJob",
    "monarch.common.device_mesh": "DeviceMesh",
    "monarch.tools.config": "Config Workspace",
    "monarch.tools.network": "AddrType",
}


def exports():
    """Each module, name and value. A name that fails to load there has the value None."""
    names = {path: importlib.import_module(path).__all__ for path in MODULES}
    for path, its_names in (names | {path: it.split() for path, it in PRIVATE.items()}).items():
        for name in its_names:
            try:
                yield path, name, getattr(importlib.import_module(path), name)
            except Exception:  # such as one that is built for another release of torch
                yield path, name, None


def parameters(function):
    """Each one's name, kind and whether it is required; or None if they cannot be seen."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [(it.name, it.kind.name, it.default is it.empty) for it in found]


def member_parameters(cls, name):
    """As a caller gives them, so without `self`."""
    member = inspect.getattr_static(cls, name, None)
    if not inspect.isroutine(getattr(cls, name, None)):
        return None
    found = parameters(getattr(cls, name))
    is_bound = isinstance(member, staticmethod | classmethod) or inspect.isbuiltin(member)
    return found if is_bound or not found or found[0][1] == "VAR_POSITIONAL" else found[1:]


def members(cls, public_classes):
    """Its own, without those of other libraries' bases. Each names the class that introduces it."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("monarch")]
    lineage = [base for base in cls.__mro__ if base in public_classes]
    return {
        name: {
            "owner": public_classes[[base for base in lineage if name in dir(base)][-1]],
            "parameters": member_parameters(cls, name),
        }
        for name in dir(cls)
        if not name.startswith("_") and not any(name in vars(base) for base in foreign)
    }


def describe():
    found = list(exports())
    classes = {value: name for _, name, value in found if inspect.isclass(value)}
    return [
        {
            "module": path,
            "name": name,
            "home": getattr(value, "__module__", None) if callable(value) else None,
            "parameters": parameters(value) if callable(value) else None,
            "members": members(value, classes) if inspect.isclass(value) else {},
        }
        for path, name, value in found
    ]


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        json.dump(describe(), file)
