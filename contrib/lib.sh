# shellcheck shell=bash
# Getting what is missing, for the scripts beside this file. Each step says what it installs.

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

has() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif [ -t 2 ]; then
        sudo "$@"
    else
        sudo -n "$@"
    fi
}

# need_program PROGRAM [PACKAGE]: from the system's package manager.
need_program() {
    local package=${2:-$1}
    has "$1" && return
    say "installing $package with the system's package manager"
    if has apt-get; then
        as_root apt-get update -qq && as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$package"
    elif has dnf; then
        as_root dnf install -y "$package"
    elif has pacman; then
        as_root pacman -S --noconfirm --needed "$package"
    elif has brew; then
        brew install "$package"
    fi >&2 || true
    has "$1" || { say "cannot install $package: install it, and run this again" && return 1; }
}

# need_from_conda FOLDER PROGRAM SPEC: from conda-forge, as FOLDER/bin/PROGRAM.
need_from_conda() {
    local conda
    [ -x "$1/bin/$2" ] && return
    for conda in micromamba mamba conda; do
        has $conda || continue
        say "installing $2 from conda-forge into $1"
        $conda create -q -y -p "$1" --override-channels -c conda-forge "$3" >&2
        return
    done
    say "cannot install $2: that needs micromamba or conda"
    return 1
}

# A Rust toolchain, and the C compiler that links for it.
need_rust() {
    need_program cc gcc
    has cargo || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    has cargo && return
    need_program curl
    say "installing Rust with rustup"
    curl --proto =https -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
}
