# shellcheck shell=bash disable=SC2154 # contrib/check and contrib/bench set $cache.

need_sdks() {
    need_from_pypi "$cache/sdk" openai==3.77.0 anthropic==2.25.0 pytest==9.2.0 &&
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
    with_peer ::sdk_ "the official Python SDKs (no Python)" need_sdks
}
