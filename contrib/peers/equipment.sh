# shellcheck shell=bash

shellcheck contrib/examples/spreadsheet/run

need_openpyxl() {
    local venv=${cache:?}/openpyxl
    export AGENTD_TEST_OPENPYXL=$venv/bin/python
    need_program curl && need_program python3 || return
    [ -x "$venv/bin/mypy" ] && return
    say "installing openpyxl, ruff and mypy with pip into $venv"
    python3 -m venv "$venv" && "$venv/bin/pip" install -q --disable-pip-version-check openpyxl==3.1.5 ruff==0.17.8 mypy==2.5.0
}

need_mcp_server() {
    export AGENTD_TEST_MCP_SERVER=$cache/mcp/node_modules/.bin/mcp-server-everything
    [ -x "$AGENTD_TEST_MCP_SERVER" ] && return
    need_program npm && say "installing the MCP reference server with npm into $cache/mcp" &&
        npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts --prefix "$cache/mcp" \
            @modelcontextprotocol/server-everything@2026.8.31
}

need_clients() { need_program node nodejs && need_program python3; }

real_equipment() {
    with_peer ::clients_ "secrets from git, Node and Python (no Node or Python)" need_clients
    with_peer ::everything_ "the MCP reference server (no npm)" need_mcp_server
    with_peer ::openpyxl_ "the spreadsheet example (no openpyxl)" need_openpyxl
    if [ -x "$cache/openpyxl/bin/mypy" ]; then
        "$cache/openpyxl/bin/ruff" check -q --no-cache contrib/examples/spreadsheet
        "$cache/openpyxl/bin/mypy" --strict --cache-dir /dev/null contrib/examples/spreadsheet
    fi
}
