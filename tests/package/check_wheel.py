"""Installs the Python package into fresh virtual environments, and runs the manual's examples in a bare root.

That root holds Python, NumPy and their libraries. It has no compiler, OpenSSL, verbs, libfabric or CUDA.
"""

import argparse
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GLIBC = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"}
FOR_NUMPY = {"libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"}
ABSENT = re.compile(r"lib(ssl|crypto|ibverbs|fabric|cuda|boost)")

DESCRIBE = """
import json, sys, sysconfig
paths = sysconfig.get_paths()
print(json.dumps([sys.base_prefix, paths["stdlib"], paths["platlib"]]))
"""
NOTHING_LOADS = """
import ctypes
for name in "libssl.so.3", "libcrypto.so.3", "libibverbs.so.1", "libfabric.so.1", "libcuda.so.1":
    try:
        ctypes.CDLL(name)
    except OSError:
        continue
    raise SystemExit(f"the bare root has {name}")
"""
ENCRYPTED = {"WEFT_TRANSPORTS": "tcp", "WEFT_SECRET": "a secret for this test, and for nothing else"}
ENTER = """
set -e
root=$1; shift
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
while [ "$1" != -- ]; do mkdir -p "$root$1"; mount --rbind "$1" "$root$1"; shift; done
shift
chroot=$(command -v chroot)
PATH= LD_LIBRARY_PATH=/libraries exec "$chroot" "$root" "$@"
"""


def output_of(*command: str | Path, **environment: str) -> str:
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "WEFT_"))}
    patience = 1800 if "install" in command else 300
    ended = subprocess.run(
        command, env=own | environment, cwd="/", capture_output=True, text=True, check=False, timeout=patience
    )
    if ended.returncode != 0:
        sys.exit(f"This failed with {ended.returncode}: {' '.join(map(str, command))}\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def require(is_right: object, fault: str) -> None:
    if not is_right:
        sys.exit(f"check_wheel: {fault}")


def examples_in(page: str) -> list[str]:
    """Those that need neither a GPU nor a framework."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    needs_more = re.compile(r"\A# On a GPU|^\s*(import|from) .*\b(torch|ray|vllm|sglang)\b", re.M)
    return [example for example in examples if not needs_more.search(example)]


def architectures_in(module: bytes) -> set[int]:
    """Walks the entries of the fat binary with the kernels."""
    start = module.index(struct.pack("<IHH", 0xBA55ED50, 1, 16))
    (size,) = struct.unpack_from("<Q", module, start + 8)
    found, at = set(), start + 16
    while at < start + 16 + size:
        header_size, code_size, architecture = struct.unpack_from("<4xIQ12xI", module, at)
        found.add(architecture)
        at += header_size + code_size
    return found


def audit_module(module: Path, is_complete: bool) -> None:
    dynamic = output_of("objdump", "-p", module)
    needed = {name for name in re.findall(r"NEEDED +(\S+)", dynamic) if not name.startswith("ld-linux")}
    further = needed - GLIBC - {"libgcc_s.so.1"} - (set() if is_complete else {"libstdc++.so.6"})
    require(not further, f"{module.name} needs {further}.")
    exported = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", module).split()
    require(exported == ["PyInit__native"], f"{module.name} exports {exported[:10]}.")
    if not is_complete:
        return
    require("PATH" not in dynamic, f"{module.name} searches a folder of the machine that built it.")
    content = module.read_bytes()
    for mark in b"libibverbs.so.1", b"libfabric.so.1", b"NVTX_INJECTION64_PATH", b"/etc/weft/ssl":
        require(mark in content, f"{module.name} was built without {mark.decode()}.")
    gpus = architectures_in(content)
    require(gpus >= {75, 80, 86, 89, 90, 100, 120}, f"{module.name} has kernels only for {gpus}.")


def audit_wheel(wheel: Path, is_complete: bool) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    require(not re.search(r"^Requires-Dist: (?!.*extra ==)", metadata, re.M), "the package depends on another.")
    require({"weft/py.typed", "weft/_native.pyi"} <= set(names), "the wheel has no stubs.")
    strays = [name for name in names if not re.match(r"weft/|weft_transfer-[^/]*\.dist-info/", name)]
    require(not strays, f"the wheel also installs {strays}.")
    if is_complete or sys.version_info >= (3, 12):
        require("-abi3-" in wheel.name and "weft/_native.abi3.so" in names, "the wheel is not for the stable ABI.")
    if is_complete:
        require(any("/licenses/libopenssl" in name for name in names), "the wheel lacks OpenSSL's licence.")


def make_bare_root(root: Path, python: Path, prefix: Path, stdlib: Path, libc: Path | None) -> None:
    """Gives it the interpreter and the libraries. Python's folders are mounted later."""
    program = python.resolve()
    listing = output_of("ldd", program, *(stdlib / "lib-dynload").glob("*.so"))
    found = dict(re.findall(r"^\t(\S+) => (/\S+)", listing, re.M))
    loader = Path(re.findall(r"^\t(/\S+) \(", listing, re.M)[0])
    folders = [folder for folder in (libc, prefix / "lib", Path(found["libc.so.6"]).parent) if folder]
    for name in GLIBC | FOR_NUMPY:
        found[name] = next(folder / name for folder in folders if (folder / name).exists())
    files = {Path("/libraries", name): path for name, path in found.items() if not ABSENT.match(name)}
    files |= {program: program, loader: libc / loader.name if libc else loader}
    for place, file in files.items():
        (root / place.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / place.relative_to("/"))
    (root / "tmp").mkdir(exist_ok=True)


def try_on(base: str, scratch: Path, options: argparse.Namespace) -> None:
    real = output_of(base, "-c", "import os, sys; print(os.path.realpath(sys.executable))").strip()
    environment, root = scratch / "environment", scratch / "root"
    python = environment / "bin/python"
    output_of(real, "-m", "venv", "--without-pip", environment)
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
    if options.package.endswith(".whl"):
        output_of(*install, "--no-index", Path(options.package).resolve(), PATH="")
    else:
        output_of(*install, options.package)
    output_of(*install, "--only-binary=:all:", "numpy")

    prefix, stdlib, site = map(Path, json.loads(output_of(python, "-c", DESCRIBE)))
    for module in (site / "weft").glob("*.so"):
        audit_module(module, options.complete)
    first = examples_in("README.md")[0]
    beside_ssl = f"import ssl\nssl.create_default_context()\n{first}\nssl.create_default_context()"
    output_of(python, "-c", beside_ssl, **ENCRYPTED)

    make_bare_root(root, python, prefix, stdlib, options.libc)
    mounts = ("/proc", "/sys", "/dev", stdlib, environment)
    bare = ("unshare", "-rmn", "sh", "-c", ENTER, "sh", root, *mounts, "--", python, "-c")
    output_of(*bare, NOTHING_LOADS + first)
    output_of(*bare, first, **ENCRYPTED)
    output_of(*bare, "\n".join(examples_in("docs/python.md")))
    output_of(*bare, examples_in("apps/python/README.md")[0])
    print(f"   {output_of(python, '--version').strip()} runs the examples")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="a wheel, or anything else that pip installs")
    parser.add_argument("--python", nargs="+", default=[sys.executable])
    parser.add_argument("--libc", type=Path, help="a folder with the glibc to run on, in place of this machine's")
    parser.add_argument("--complete", action="store_true", help="it has to hold all that `./run wheel` puts in")
    options = parser.parse_args()
    if options.package.endswith(".whl"):
        audit_wheel(Path(options.package), options.complete)
    for python in options.python:
        with tempfile.TemporaryDirectory() as scratch:
            try_on(python, Path(scratch), options)


if __name__ == "__main__":
    main()
