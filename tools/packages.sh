# shellcheck shell=bash
# Installs what is missing from the system's packages, for the scripts that source this file.
# It looks for the programs and headers themselves, so a copy that came from elsewhere counts, and apt is left alone.

# Pinned, since releases format differently. clang-tidy 22 also skips system headers, which saves most of its time.
llvm_version=22

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

has_program() { command -v "$1" >/dev/null; }

preprocesses() { printf '%s\n' "$@" | "${CXX:-c++}" -std=c++20 -x c++ -E - >/dev/null 2>&1; }

has_header() { preprocesses "#if !__has_include(<$1>)" '#error' '#endif'; }

has_boost() { preprocesses '#include <boost/version.hpp>' '#if BOOST_VERSION < 108100' '#error' '#endif'; }

# The drivers that libibverbs loads, one for each kind of device.
has_verbs_providers() { compgen -G '/etc/libibverbs.d/*.driver' >/dev/null; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# One broken source fails the whole update, and the packages may well come from another.
update_package_lists() { as_root apt-get update -qq >&2 || echo "Going on with the package lists that are here." >&2; }

# Prints the default Boost if it is new enough (Ubuntu 24.04), or else the one that has a name of its own (Debian 12).
boost_package() {
  local version
  version=$(LC_ALL=C apt-cache policy libboost-dev | sed -n 's/^ *Candidate: \([0-9]\)/\1/p')
  if dpkg --compare-versions "${version:-0}" ge 1.81; then echo libboost-dev; else echo libboost1.81-dev; fi
}

# Takes the names of Debian packages. "boost" stands for whichever holds Boost 1.81 or newer.
install_packages() {
  (($# > 0)) || return 0
  has_program apt-get || fail "this system has no apt-get. Install these and try again: $*"
  ((EUID == 0)) || has_program sudo || fail "there is no sudo. Run this once as root, or have these installed: $*"

  echo "Installing $*" >&2
  update_package_lists
  local packages=() name
  for name in "$@"; do
    [[ $name != boost ]] || name=$(boost_package)
    packages+=("$name")
  done
  # --no-remove: Boost's packages conflict with older ones, and giving those up is the user's decision.
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-remove \
    -o DPkg::Lock::Timeout=120 "${packages[@]}" >&2 ||
    fail "the packages were not installed. To see why, or to replace older ones: sudo apt-get install ${packages[*]}"
}

# Takes programs whose packages have the same names.
install_programs() {
  local missing=() program
  for program in "$@"; do has_program "$program" || missing+=("$program"); done
  install_packages "${missing[@]}"
}

# Installs what the build lacks, and the packages that it is given.
install_compiler_packages() {
  local missing=("$@")
  has_program "${CXX:-c++}" || missing+=(g++)
  has_program cmake || missing+=(cmake)
  has_program ninja || missing+=(ninja-build)
  has_boost || missing+=(boost)
  has_header openssl/ssl.h || missing+=(libssl-dev)
  has_header CLI/CLI.hpp || missing+=(libcli11-dev)
  has_header gtest/gtest.h || missing+=(libgtest-dev)
  has_header gmock/gmock.h || missing+=(libgmock-dev)
  has_header benchmark/benchmark.h || missing+=(libbenchmark-dev)
  install_packages "${missing[@]}"
}

# Sanitizer runtimes can fail to start where the kernel randomises addresses widely. Some containers forbid turning
# that off.
with_fixed_addresses() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

install_clang_with_sanitizers() {
  local missing=()
  has_program "clang++-$llvm_version" || missing+=("clang-$llvm_version")
  CXX=clang++-$llvm_version has_header sanitizer/tsan_interface.h || missing+=("libclang-rt-$llvm_version-dev")
  # Without it a report shows addresses instead of names and lines.
  has_program "llvm-symbolizer-$llvm_version" || missing+=("llvm-$llvm_version")
  install_packages "${missing[@]}"
}

# What CPack needs to work out a package's dependencies.
install_deb_tools() {
  local missing=()
  has_program dpkg-shlibdeps || missing+=(dpkg-dev)
  has_program file || missing+=(file)
  install_packages "${missing[@]}"
}

# Prints a Python that has it. Debian's package serves only the system's own, which may not be the one on PATH.
python_with_matplotlib() {
  local python
  for python in python3 /usr/bin/python3; do
    "$python" -c 'import matplotlib' 2>/dev/null || continue
    echo "$python"
    return
  done
  install_packages python3-matplotlib
  echo /usr/bin/python3
}

# Some of the host's tests also need `ip`.
install_build_packages() {
  local missing=()
  PATH=$PATH:/usr/sbin:/sbin has_program ip || missing+=(iproute2)
  has_program pkg-config || missing+=(pkg-config)
  has_header infiniband/verbs.h || missing+=(libibverbs-dev ibverbs-providers)
  has_header rdma/fabric.h || missing+=(libfabric-dev)
  install_compiler_packages "${missing[@]}"
}

# Takes a checkout, and makes a repository of its files as they stand, committed or not, in a second folder.
commit_working_tree() {
  local git=(git --git-dir="$2" --work-tree="$1" -c user.name=test -c user.email=test@localhost)
  git init -q --bare --initial-branch=main "$2"
  "${git[@]}" add --all
  "${git[@]}" commit -q --no-gpg-sign -m "The working tree"
}
