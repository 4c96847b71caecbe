# shellcheck shell=bash
# What the scripts that install test tools share. They source this file.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$root/.tools

has() { command -v "$1" >/dev/null; }

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

fail() {
  echo "$1" >&2
  exit 1
}

# Usage: install_with_apt PACKAGE... It needs root.
install_with_apt() {
  echo "Installing $* with apt-get" >&2
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >&2
}

# Usage: install_program NAME PREFIX CONDA_PACKAGES DEBIAN_PACKAGES
# Takes conda-forge's build, into PREFIX, or else Debian's, into the system. The lists are split at spaces.
install_program() {
  local conda from_conda from_debian
  read -ra from_conda <<<"$3"
  read -ra from_debian <<<"$4"
  if conda=$(find_conda); then
    echo "Installing $3 from conda-forge into $2" >&2
    rm -rf "$2"
    "$conda" create --yes --quiet --prefix "$2" --override-channels --channel conda-forge "${from_conda[@]}" >&2
  elif has apt-get && ((EUID == 0)); then
    install_with_apt "${from_debian[@]}"
  else
    fail "The tests need $1. Install it (on Debian: $4), or install micromamba, and run this again."
  fi
}

# apt's package lists, kept in .tools so that refreshing them needs no root.
own_lists=(-o "Dir::State::Lists=$tools/apt" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=
  -o "APT::Sandbox::User=$(id -un)")

refresh_package_lists() {
  mkdir -p "$tools/apt/partial"
  apt-get "${own_lists[@]}" update -qq >&2
}

# Usage: unpack_packages FOLDER PACKAGE...
# Nothing is installed and no package's script runs, so no service starts. FOLDER appears whole or not at all.
unpack_packages() {
  local folder=$1 partial=$1.partial package
  shift
  echo "Unpacking $* from apt into $folder" >&2
  rm -rf "$partial"
  mkdir -p "$partial"
  (cd "$partial" && apt-get "${own_lists[@]}" download -qq "$@" >&2)
  for package in "$partial"/*.deb; do
    dpkg-deb --extract "$package" "$partial"
    rm "$package"
  done
  rm -rf "$folder"
  mv "$partial" "$folder"
}
