# shellcheck shell=bash disable=SC2154 # contrib/check sets $cache.

# code-server brings the Node 22 that acpx needs.
with_node() { PATH=$cache/code-server/bin:$PATH "$@"; }

npm_install() { with_node npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts "$@"; }

need_acpx() {
    need_from_conda "$cache/code-server" code-server code-server &&
        npm_install --save-exact --prefix "$cache/editors" \
            acpx@0.19.1 @agentclientprotocol/sdk@2.14.0 ajv@8.21.0 playwright-core@1.66.1 &&
        export AGENTD_TEST_NODE=$cache/code-server/bin/node AGENTD_TEST_NODE_MODULES=$cache/editors/node_modules
}

need_neovim() {
    need_from_conda "$cache/nvim" nvim 'nvim>=0.11' && export AGENTD_TEST_NVIM=$cache/nvim/bin/nvim
}

need_code_server() {
    [ -n "${AGENTD_TEST_NODE-}" ] && need_program chromium &&
        export AGENTD_TEST_CODE_SERVER=$cache/code-server/bin/code-server &&
        AGENTD_TEST_CHROMIUM=$(command -v chromium) && export AGENTD_TEST_CHROMIUM
}

check_typescript() (
    cd contrib/vscode || exit
    npm_install
    with_node npm run --silent check
    with_node npx biome ci --error-on-warnings --config-path . ../../tests/tests/e2e/editors
    with_node npm run --silent package
)

check_lua() (
    cd contrib/nvim || exit
    luacheck --quiet . ../../tests/tests/e2e/editors
    "$cache/stylua/bin/stylua" --check --config-path .stylua.toml . ../../tests/tests/e2e/editors
    VIMRUNTIME=$cache/nvim/share/nvim/runtime \
        "$cache/lua-language-server/bin/lua-language-server" --check . --logpath "$cache/lua-language-server/log"
)

real_editors() {
    with_peer ::acpx_ "a real ACP client (no Node 22 or no acpx)" need_acpx
    with_peer ::ajv_ "the protocol's schema (no ajv)" [ -n "${AGENTD_TEST_NODE-}" ]
    with_peer ::nvim_ "the Neovim plugin (no Neovim)" need_neovim
    with_peer ::vscode_ "the VS Code extension (no code-server or no Chromium)" need_code_server

    if [ -n "${AGENTD_TEST_NODE-}" ]; then
        check_typescript
        # Once more, now that each message can be held to the ACP schema.
        cargo test --workspace --locked --test e2e -- editors::acp::
    else
        skipped+=("the checks of the TypeScript (no Node 22)")
    fi
    if need_neovim && need_program luacheck lua-check && need_from_conda "$cache/stylua" stylua stylua &&
        need_from_conda "$cache/lua-language-server" lua-language-server lua-language-server; then
        check_lua
    else
        skipped+=("the checks of the Lua (no luacheck, StyLua or lua-language-server)")
    fi
}
