# shellcheck shell=bash

shellcheck contrib/examples/spreadsheet/run

need_openpyxl() {
    need_program curl && need_from_pypi "${cache:?}/openpyxl" openpyxl==3.1.5 &&
        export AGENTD_TEST_OPENPYXL=$cache/openpyxl/bin/python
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
}
