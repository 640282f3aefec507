# shellcheck shell=bash disable=SC2154 # contrib/check and contrib/bench set $cache.

# need_from_pypi FOLDER REQUIREMENT...: in a virtual environment.
need_from_pypi() {
    [ "$(cat "$1/installed" 2>/dev/null)" = "${*:2}" ] && return
    say "installing ${*:2} with pip into $1"
    need_program python3 &&
        python3 -m venv "$1" && "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}" &&
        echo "${*:2}" >"$1/installed"
}

need_sdks() {
    need_from_pypi "$cache/sdk" openai==3.77.0 anthropic==2.25.0 pytest==9.2.0 ruff==0.17.8 mypy==2.5.0 &&
        export AGENTD_TEST_SDK_PYTHON=$cache/sdk/bin/python
}

# Codex's own binary, without the launcher that npm puts before it.
need_codex() {
    [ -d "$cache/codex/node_modules/@openai/codex" ] || {
        need_program npm && say "installing Codex CLI with npm into $cache/codex" &&
            npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts \
                --prefix "$cache/codex" @openai/codex@0.177.4
    } && AGENTD_TEST_CODEX=$(find "$cache/codex" -type f -name codex -path '*/vendor/*' | head -n 1) &&
        export AGENTD_TEST_CODEX
}

need_litellm() {
    need_from_pypi "$cache/litellm" 'litellm[proxy]==1.108.22' && export AGENTD_TEST_LITELLM=$cache/litellm/bin/litellm
}

real_gateway() {
    with_peer ::codex_ "Codex CLI through the gateway (no npm)" need_codex
    with_peer ::sdk_ "the official Python SDKs, and the checks of their suite (no Python)" need_sdks
    [ -n "${AGENTD_TEST_SDK_PYTHON-}" ] || return 0
    "$cache/sdk/bin/ruff" check --no-cache --line-length 120 tests/sdk tests/fixtures
    "$cache/sdk/bin/ruff" format --check --no-cache --line-length 120 tests/sdk tests/fixtures
    "$cache/sdk/bin/mypy" --strict --cache-dir "$cache/sdk/mypy" tests/sdk
}
