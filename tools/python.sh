# shellcheck shell=bash
# Finds or makes a Python that can build and test the package, for the scripts that source this file and packages.sh.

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
  local own=${XDG_CACHE_HOME:-$HOME/.cache}/weft-python tools=(nanobind scikit-build-core numpy pytest) python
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
    micromamba create -q -y --no-pyc -p "$own" -c conda-forge python=3.12 pip "${tools[@]}" >&2
  else
    install_packages python3-dev python3-venv
    python3 -m venv "$own" && "$own/bin/python" -m pip install --quiet "${tools[@]}" >&2
  fi
  has_python_tools "$own/bin/python" || fail "could not install ${tools[*]}. Set PYTHON to a Python that has them."
  echo "$own/bin/python"
}
