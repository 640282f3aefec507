# shellcheck shell=bash
# Getting what is missing, for the scripts beside this file. Each step says what it installs.

# Where programs go that the system's package manager does not install.
tools_dir=${XDG_DATA_HOME:-$HOME/.local/share}/agentd-tools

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

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

# need_from_conda FOLDER PROGRAM SPEC...: from conda-forge, as FOLDER/bin/PROGRAM.
need_from_conda() {
    local conda
    [ -x "$1/bin/$2" ] && return
    conda=$(find_conda) || { say "cannot install $2: that needs micromamba or conda" && return 1; }
    say "installing $2 from conda-forge into $1"
    # What an interrupted run has left would stop this one.
    rm -rf "$1"
    "$conda" create -q -y -p "$1" --override-channels -c conda-forge "${@:3}" >&2
}

# need_from_pypi FOLDER REQUIREMENT...: in a virtual environment.
need_from_pypi() {
    [ "$(cat "$1/installed" 2>/dev/null)" = "${*:2}" ] && return
    say "installing ${*:2} with pip into $1"
    need_program python3 &&
        python3 -m venv "$1" && "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}" &&
        echo "${*:2}" >"$1/installed"
}

# need_pi FOLDER: the peer pi in FOLDER/pi, and its Node in FOLDER/node.
need_pi() {
    need_from_conda "$1/node" node nodejs=22 || return
    [ -d "$1/pi/node_modules/.bin" ] ||
        PATH=$1/node/bin:$PATH npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts \
            --prefix "$1/pi" @earendil-works/pi-coding-agent@1.11.0
}

rust_version() { sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "${BASH_SOURCE[0]}")/../Cargo.toml"; }

# Puts a toolchain that is new enough on PATH, if one is installed.
find_rust() {
    local path version
    for path in "$PATH" "${CARGO_HOME:-$HOME/.cargo}/bin:$PATH" "$tools_dir/rust/bin:$PATH"; do
        version=$(PATH=$path RUSTUP_AUTO_INSTALL=0 cargo --version 2>/dev/null | cut -d ' ' -f 2) || continue
        printf '%s\n' "$(rust_version)" "$version" | sort -C -V && PATH=$path && return
    done
    return 1
}

# A Rust toolchain, and the C compiler that links for it. The user's own default toolchain stays.
need_rust() {
    need_program cc "$(if has apt-get; then echo build-essential; else echo gcc; fi)" || return
    find_rust && return
    find_conda >/dev/null && rm -rf "$tools_dir/rust" &&
        need_from_conda "$tools_dir/rust" cargo "rust>=$(rust_version)" && find_rust && return
    say "installing Rust with rustup"
    if has rustup; then
        rustup toolchain install --profile minimal "$(rust_version)" >&2 && RUSTUP_TOOLCHAIN=$(rust_version) && export RUSTUP_TOOLCHAIN
    else
        need_program curl && curl --proto =https -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
    fi && find_rust
}
