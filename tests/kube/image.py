"""The one image of the tests' cluster, made without a registry or a builder.

It holds only a `sleep`, to serve as each pod's sandbox. containerd is told to mount this machine's
Python and Monarch into every container, so to a pod it is an image that has them.
"""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import monarch

IMAGE = "localhost/monarch:test"
PACKAGE = Path(monarch.__file__).parent
MOUNTS = sorted({"/usr", sys.base_prefix, sys.prefix, str(PACKAGE)})


def archive():
    """As `docker save` would write it."""
    sleep = shutil.which("sleep")
    linked = subprocess.run(["ldd", sleep], capture_output=True, text=True, check=True).stdout
    files = [Path(path) for path in (sleep, *re.findall(r"(/\S+) \(0x", linked))]
    loader = next(file.name for file in files if file.name.startswith("ld-"))
    layer = _tar(
        {"sandbox": None, "tmp": None, "root": None, "etc": None}
        | {f"sandbox/{file.name}": file.read_bytes() for file in files}
        | {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
        | {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n"}
    )
    sleeping = [f"/sandbox/{loader}", "--library-path", "/sandbox", "/sandbox/sleep", "infinity"]
    env = [f"PATH={Path(sys.executable).parent}:/usr/bin", f"PYTHONPATH={PACKAGE.parent}"]
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": sleeping, "Env": env},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": [IMAGE], "Layers": ["layer"]}]
    texts = {"config": json.dumps(config), "manifest.json": json.dumps(manifest)}
    return _tar({"layer": layer} | {name: text.encode() for name, text in texts.items()})


def _tar(entries):
    """Bytes make a file, text a link, and None a folder."""
    with io.BytesIO() as output:
        with tarfile.open(fileobj=output, mode="w") as tar:
            for name, content in entries.items():
                entry = tarfile.TarInfo(name)
                entry.mode = 0o755
                if isinstance(content, bytes):
                    entry.size = len(content)
                elif content is None:
                    entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
                else:
                    entry.type, entry.linkname = tarfile.SYMTYPE, content
                tar.addfile(entry, io.BytesIO(content) if entry.size else None)
        return output.getvalue()
