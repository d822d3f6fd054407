#!/usr/bin/env bash
# Build NaMaster from its sdist against the system's chealpix, and install it with pip.
#
#     scripts/install_namaster.sh [PYTHON [PIP_INSTALL_OPTION...]]
#
# pymaster has no wheel, and its build downloads chealpix unless _deps/lib/libchealpix.a exists.
# That path is linked to the shared library, because Debian's static one is not position-independent.
set -euo pipefail
python=${1:-python3}
version=3.0.1

chealpix=$(gcc -print-file-name=libchealpix.so)
if [[ ! -e $chealpix ]]; then
    echo "libchealpix.so was not found. On Debian or Ubuntu, run: apt-get install gcc autoconf" \
        "automake libtool libchealpix-dev libcfitsio-dev libfftw3-dev libgsl-dev" >&2
    exit 2
fi

build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT
source_directory=$build_directory/pymaster-$version
"$python" -m pip download --no-deps --no-binary pymaster --dest "$build_directory" "pymaster==$version"
tar -xzf "$source_directory.tar.gz" -C "$build_directory"
mkdir -p "$source_directory/_deps/lib"
ln -s "$chealpix" "$source_directory/_deps/lib/libchealpix.a"
"$python" -m pip install "${@:2}" "$source_directory"
