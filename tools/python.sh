# shellcheck shell=bash
# Finds or makes a Python that can build and test the package, for the scripts that source this file and packages.sh.

own_python=${XDG_CACHE_HOME:-$HOME/.cache}/weft-python
# Pinned, since weft.nixl is compared with this release.
nixl_version=1.5.2
ray_version=2.61.0
# shellcheck disable=SC2034 # For the scripts that make and test the wheel.
wheel_tools=${XDG_CACHE_HOME:-$HOME/.cache}/weft-wheel wheel_glibc=2.28

has_module() { "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2"; }

cache_tag_of() { "$1" -c 'import sys; print(sys.implementation.cache_tag)'; }

require_own_network() {
  unshare -rn true || fail "the engines run in a network namespace of their own, and this kernel lets users make none."
}

# Other engines listen on all addresses, and some reach out. There they have only loopback.
exec_in_own_network() {
  require_own_network
  PATH=$PATH:/usr/sbin:/sbin exec unshare -rn sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

pip_install() { "$1" -m pip install --quiet --root-user-action=ignore "${@:2}" >&2; }

# Takes a folder and packages.
conda_environment() {
  has_program micromamba || fail "put micromamba on PATH. It installs these from conda-forge: ${*:2}"
  micromamba create -q -y --no-pyc -p "$1" -c conda-forge "${@:2}" >&2
}

# Takes a Python and a model's name on Hugging Face, and prints the model's folder.
download_model() {
  "$1" - "$2" <<'PYTHON'
import sys
from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"))
PYTHON
}

has_python_tools() {
  "$1" - 2>/dev/null <<'CHECK'
import importlib.util, os, sys, sysconfig
modules = "pip", "nanobind", "scikit_build_core", "numpy", "pytest"
has_headers = os.path.exists(sysconfig.get_path("include") + "/Python.h")
sys.exit(not (sys.version_info >= (3, 11) and has_headers and all(map(importlib.util.find_spec, modules))))
CHECK
}

# Prints its path.
python_with_tools() {
  local own=$own_python tools=(nanobind scikit-build-core numpy pytest) python
  for python in "${PYTHON:-python3}" "$own/bin/python"; do
    if has_python_tools "$python"; then
      "$python" -c 'import sys; print(sys.executable)'
      return
    fi
    [[ -z ${PYTHON-} ]] || fail "$PYTHON must be Python 3.11 or newer, with its headers, pip and: ${tools[*]}"
  done
  echo "Making a Python environment in $own" >&2
  rm -rf "$own"
  if has_program micromamba; then
    conda_environment "$own" python=3.12 pip "${tools[@]}"
  else
    install_packages python3-dev python3-venv
    python3 -m venv "$own" && "$own/bin/python" -m pip install --quiet "${tools[@]}" >&2
  fi
  has_python_tools "$own/bin/python" || fail "could not install ${tools[*]}. Set PYTHON to a Python that has them."
  echo "$own/bin/python"
}

# Takes a Python and further arguments for pip. NIXL's dependencies would bring a PyTorch for CUDA, of several GB.
install_nixl() { pip_install "$1" --no-deps "nixl==$nixl_version" "nixl-cu12==$nixl_version" "${@:2}"; }

# A Python of the user's is left as it is, and the tests for what it lacks are skipped.
install_test_peers() {
  [[ $1 == "$own_python"/* ]] || return 0
  if ! has_module "$1" torch && [[ -d $own_python/conda-meta ]] && has_program micromamba; then
    echo "Installing PyTorch for the CPU" >&2
    micromamba install -q -y --no-pyc -p "$own_python" -c conda-forge python=3.12 pytorch-cpu=2.13 >&2
  fi
  compgen -G "$own_python/lib/python*/site-packages/nixl-$nixl_version.dist-info" >/dev/null || install_nixl "$1"
  compgen -G "$own_python/lib/python*/site-packages/ray-$ray_version.dist-info" >/dev/null ||
    pip_install "$1" --no-compile "ray==$ray_version"
  has_module "$1" prometheus_client || pip_install "$1" prometheus-client==0.21.1
}

# Takes a Python, a folder and further arguments for pip, and installs this checkout's package into that folder.
# The wheel stays beside it, in FOLDER-wheel.
install_weft() {
  rm -rf "$2" "$2-wheel"
  "$1" -m pip wheel --quiet --no-deps --wheel-dir "$2-wheel" "${@:3}" . >&2
  pip_install "$1" --no-index --target "$2" "$2-wheel"/*.whl
}

# Takes an engine's Python, a folder, and a build tree or nothing for the release build. The package lands in
# FOLDER/site, so that nothing is added to that Python.
install_weft_for_engine() {
  local folder=$2 tree=${3:-$PWD/build}
  install_build_packages
  if [[ -z $3 ]]; then
    cmake --preset release --log-level=WARNING >/dev/null
    cmake --build --preset release --target weft_installed -- --quiet >&2
  fi
  cmake --install "$tree" --prefix "$folder/weft" >/dev/null
  pip_install "$1" --target "$folder/tools" --upgrade --no-warn-conflicts nanobind scikit-build-core
  PYTHONPATH=$folder/tools install_weft "$1" "$folder/site" --no-build-isolation --no-index \
    "--config-settings=cmake.define.WEFT_PREFIX=$folder/weft" "--config-settings=build-dir=$folder/{wheel_tag}"
}

# Takes a Python and a folder, and prints a folder in that which has NIXL for it.
nixl_folder_for() {
  local nixl
  nixl=$2/nixl-$nixl_version-$(cache_tag_of "$1")
  [[ -d $nixl ]] || install_nixl "$1" --target "$nixl" || return
  echo "$nixl"
}
