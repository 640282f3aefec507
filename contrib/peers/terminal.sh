# shellcheck shell=bash

shellcheck contrib/examples/{nightly,batch,pre-commit}

real_terminal() {
    with_peer ::tmux_ "the chat on a real terminal (no tmux)" need_program tmux
}
