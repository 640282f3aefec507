//! The chat, and the view that `send` and `attach` share with it.

mod tmux;

use agentd_tests::*;
use serde_json::json;

use self::tmux::Tmux;

const MARKDOWN: &str = "\
## Итог 🎉

Это **довольно длинное** предложение на русском языке, которому придётся перенестись на новую строку.
这是一个很长的中文句子，里面没有任何空格，所以只能在两个汉字之间换行，而且不能把字切开。

1. A `first` item with [a link](https://example.org/page), long enough to need a second row at eighty
   - nested

```rust
fn main() { println!(\"**plain**\"); } // done
```

| Name | Count |
|---|--:|
| 名前 | 7 |
| имя | 1200 |
";

const AT_80_COLUMNS: &str = "\
› привет 你好 🎉

Итог 🎉

Это довольно длинное предложение на русском языке, которому придётся перенестись
на новую строку.
这是一个很长的中文句子，里面没有任何空格，所以只能在两个汉字之间换行，而且不能把
字切开。

1. A first item with a link (https://example.org/page), long enough to need a
   second row at eighty
   • nested

╭─ rust
fn main() { println!(\"**plain**\"); } // done
╰─

Name  Count
────  ─────
名前      7
имя    1200

› Ask anything
";

/// Answers with the number of its step, so that each answer can be waited for.
fn counting() -> Mock {
    Mock::start(|request| Reply::text(&format!("answer {}", request.step + 1)))
}

/// A command on a terminal that is only a pipe to the test.
fn on_pty(world: &World, command: &str) -> Running {
    world.script(&format!("TERM=xterm script -qec '{command}' /dev/null")).start_with_open_stdin()
}

fn without_escapes(output: &str) -> String {
    let mut pieces = output.split("\x1b[");
    let first = pieces.next().into_iter();
    first.chain(pieces.map(|piece| piece.split_once(char::is_alphabetic).unwrap().1)).collect()
}

#[test]
fn a_bare_agentctl_chats_on_a_terminal_and_nowhere_else() {
    let mock = counting();
    let world = World::new(&mock);
    assert_contains(world.ctl(&[]).run().exits(2), "Usage");
    assert_contains(world.ctl(&["chat"]).run().exits(2), "agentctl send");

    let mut chat = on_pty(&world, "agentctl");
    chat.wait_for("Ask anything");
    // Shift-Enter, and then Ctrl-W in a Cyrillic layout, as kitty's protocol sends them.
    chat.write("один\x1b[13;2uдва три\x1b[1094::119;5u👩‍💻\x7f!\r".as_bytes());
    chat.wait_for("answer 1");
    chat.write(b"\x04");
    assert_contains(chat.finish().ok(), "To come back: agentctl chat -c");
    assert_eq!(mock.last_step().last().text, "один\nдва !");
}

#[test]
fn any_text_reaches_a_terminal_whole_and_is_never_obeyed() {
    let mut random = fastrand::Rng::with_seed(1);
    let marks = [
        "\n",
        "\n\n",
        "\n```\n",
        "\n> ",
        "\n- ",
        "\n# ",
        "\n| ",
        "**",
        "`",
        "\t",
        "中",
        "👩‍💻",
        "\x1b]0;x\x07",
        "\u{9b}2J",
        "\u{202e}",
    ];
    let mut text: String = (0..3000).map(|word| format!(" w{word}. {}", marks[random.usize(..marks.len())])).collect();
    text.insert_str(0, "| a |\n|---|\n|\n| spared |\n\n| a |\n|---|\n| `x|kept` |\n");
    text += "\n~~~\n~~~\n\n";
    text.extend((3000..9000).map(|word| format!("w{word}. ")));
    let pieces: Vec<_> = text.chars().collect::<Vec<_>>().chunks(7).map(String::from_iter).collect();
    let mock = Mock::replying([Reply::shell(r"printf '\033]52;c;eA==\007'"), Reply::deltas(pieces)]);
    let world = World::new(&mock);

    let shown = without_escapes(&on_pty(&world, "agentctl send hi").finish().ok());
    assert_contains(&shown, r"│ \u{1b}]52;c;eA==\u{7}");
    assert!(!shown.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']));
    ["spared", "kept"].iter().for_each(|cell| assert_contains(&shown, cell));
    let mut rest = shown.as_str();
    for word in 0..9000 {
        rest = rest.split_once(&format!("w{word}.")).unwrap_or_else(|| panic!("word {word} is missing")).1;
    }
}

#[test]
fn json_on_a_terminal_is_still_json_and_is_never_obeyed() {
    let text = "\u{9b}2J\u{202e}";
    let mock = Mock::answering(text);
    let world = World::new(&mock);
    world.send("a", text);
    for verb in ["attach a --json", "show a --json", "show a --context --json", "list --json", "export a"] {
        let shown = on_pty(&world, &format!("agentctl {verb}")).finish();
        assert!(!shown.stdout.contains(['\u{9b}', '\u{202e}']), "{verb}");
        assert_contains(json!(shown.events()).to_string(), text);
    }
}

#[test]
fn at_a_question_of_send_stray_bytes_ask_again_and_ctrl_d_is_a_no() {
    let asking = Reply::call("shell", json!({"command": "true", "outside_sandbox": true}));
    let mock = Mock::replying([asking, Reply::text("Over.")]);
    let world = World::new(&mock);
    let mut send = on_pty(&world, "stty -echo; agentctl send -c a hi");
    for keys in [&b"\xd0\n"[..], b"\x04"] {
        send.wait_for("Allow it to");
        send.write(keys);
    }
    send.wait_for("Over.");
    assert_eq!(world.entries("a", "approval_answered")[0]["answer"], "no");
}

#[test]
fn new_takes_no_name_that_is_in_use_and_a_bad_one_is_named() {
    let mock = counting();
    let world = World::new(&mock);
    world.send("taken", "hi");
    let mut chat = on_pty(&world, "agentctl");
    chat.wait_for("Ask anything");
    chat.write(b"/new taken\r");
    chat.wait_for("/attach taken opens it");
    chat.write(b"/new two words\rhi\r");
    chat.wait_for("cannot start `two words`");
    chat.write(b"\x03\x04");
    chat.finish().ok();
}

#[test]
fn no_color_leaves_no_colour() {
    let mock = Mock::answering(MARKDOWN);
    let world = World::new(&mock);
    let has_colour = |command| {
        let output = on_pty(&world, command).finish().ok();
        (31..=36).chain([94]).any(|code| output.contains(&format!("\x1b[{code}m")))
    };
    assert_eq!(["agentctl send hi", "NO_COLOR=1 agentctl send hi"].map(has_colour), [true, false]);
}

#[test]
#[ignore = "needs tmux"]
fn tmux_lays_out_markdown_in_any_script_at_80_and_200_columns() {
    let mock = Mock::start(|_| Reply::deltas(MARKDOWN.chars().map(String::from)).in_chunks_of(50).usage(Some(8000)));
    for columns in [80, 200] {
        let world = World::with(&mock, Api::Chat, "context_window = 32000");
        let tmux = Tmux::chat(&world, columns, "agentctl chat -c talk");
        tmux.write("привет 你好 🎉");
        tmux.wait_for("› привет 你好 🎉");
        assert_eq!(tmux.cursor_column(), 16);
        tmux.press("Enter");

        let mut expected = format!("{AT_80_COLUMNS}  mock/m · context ━━━─────── 26% · talk");
        if columns == 200 {
            expected =
                expected.replace("\nна новую", " на новую").replace("\n字", "字").replace("\n   second", " second");
        }
        tmux.wait_for(&expected);
        assert_contains(tmux.styled(), "\x1b[94mmain");
    }
}

#[test]
#[ignore = "needs tmux"]
fn tmux_resizes_in_the_middle_of_an_answer_and_a_draft_without_a_trace() {
    let gate = Gate::default();
    let words: String = (0..30).map(|word| format!("слово{word} ")).collect();
    let mock = Mock::replying([Reply::text(&format!("first line\n{words}")).paused_by(&gate)]);
    let world = World::new(&mock);
    let tmux = Tmux::start(&world, 200, "seq 30; agentctl chat hi");
    tmux.wait_for("слово29");
    tmux.write(&format!("draft {}末", "字".repeat(60)));
    for (columns, last_row) in [(200, "слово16"), (80, "\nслово21"), (40, "\nслово25"), (200, "\nслово16")]
    {
        tmux.resize(columns);
        tmux.wait_until("one of each, laid out anew", |screen| {
            screen.contains(last_row)
                && ["first line", "слово0", "слово29", "draft", "末", "mock/m"]
                    .iter()
                    .all(|part| screen.matches(part).count() == 1)
        });
    }
    gate.open();
    let screen = tmux.wait_until("the end", |screen| !screen.contains("Esc cancels"));
    assert_contains(screen, "› hi\n\nfirst line\nслово0 ");
}

#[test]
#[ignore = "needs tmux"]
fn tmux_shows_live_output_that_folds_and_the_plan_and_a_diff_and_steers() {
    let plan = json!({"steps": [{"text": "Look", "status": "completed"}, {"text": "Mend", "status": "in_progress"}]});
    let mock = Mock::replying([
        Reply::call("plan", plan),
        Reply::shell("seq -f row%g 20; until [ -e go ]; do sleep 0.05; done"),
        Reply::call("edit", json!({"path": "a.sql", "old": "-- old", "new": "-- new"})),
        Reply::text("Mended."),
    ]);
    let world = World::new(&mock);
    world.write("work/a.sql", "select 1;\n-- old\n");
    let tmux = Tmux::start(&world, 80, "agentctl chat fix it");
    let screen = tmux.wait_for("│ row20");
    ["● plan\n  ✓ Look\n  ▸ Mend", "│ row15", "Mend (2/2)"].iter().for_each(|part| assert_contains(&screen, part));
    tmux.say("and be brief");
    tmux.wait_for("› and be brief  at the next step");
    world.write("work/go", "");

    let screen = tmux.wait_for_rest_after("Mended.");
    assert_contains(&screen, "  │ … 17 more lines\n  │ row18\n  │ row19\n  │ row20\n\n› and be brief\n");
    assert_contains(&screen, "● edit a.sql\n    1   select 1;\n    2 - -- old\n    2 + -- new\n");
    assert_lacks(&screen, "row15");
    assert_contains(tmux.styled(), "\x1b[32m-- new");
    assert_eq!(mock.steps()[2].last().text, "and be brief");
    tmux.say("/undo");
    tmux.wait_for_rest_after("were undone");
    assert_eq!(world.read("work/a.sql"), "select 1;\n-- old\n");
}

#[test]
#[ignore = "needs tmux"]
fn tmux_edits_pastes_completes_and_recalls() {
    let mock = counting();
    let world = World::new(&mock);
    world.write("work/src/отчёт.rs", "");
    world.write("work/ignored/отчёт.log", "");
    world.write("work/.gitignore", "ignored");
    world.send("earlier", "from a script");
    let tmux = Tmux::chat(&world, 80, "EDITOR='sed -i s/rough/polished/' agentctl");
    let sent = |keys| {
        let step = mock.steps().len() + 1;
        tmux.press(keys);
        tmux.wait_for_rest_after(&format!("answer {step}"));
        mock.last_step().last().text.clone()
    };

    assert_eq!(sent("Up Enter"), "from a script");
    assert_eq!(sent(r"one M-Enter two \ Enter three Up Home X C-e Y Enter"), "one\nXtwoY\nthree");
    let pasted = "\tline\n".repeat(20_000) + "end";
    tmux.paste(&pasted);
    tmux.wait_for("› [paste 1: 20001 lines]");
    assert!(sent("! Enter") == pasted + "!");
    tmux.write("see @отч");
    assert_lacks(tmux.wait_for("▸ src/отчёт.rs"), "отчёт.log");
    assert_eq!(sent("Tab Enter"), "see @src/отчёт.rs");
    assert_eq!(sent("C-r Xtwo Enter Enter"), "one\nXtwoY\nthree");
    tmux.press("rough C-g");
    tmux.wait_for("› polished");
    assert_eq!(sent("Enter"), "polished");
    world.write("work/notes.txt", "a remark on otters");
    tmux.say("/file notes.txt");
    tmux.wait_for("goes with the next turn");
    sent("read Enter");
    assert_contains(mock.last_step().text(), "a remark on otters");
    assert_eq!(sent("dropped C-c /etc/hosts Enter"), "/etc/hosts");
}

#[test]
#[ignore = "needs tmux"]
fn tmux_takes_no_word_for_an_answer_that_was_typed_before_the_question() {
    let gate = Gate::default();
    let outside = |file| Reply::call("shell", json!({"command": format!("touch ~/{file}"), "outside_sandbox": true}));
    let mock = Mock::replying([outside("first").paused_by(&gate), outside("second"), Reply::text("Over.")]);
    let world = World::new(&mock);
    let tmux = Tmux::start(&world, 80, "agentctl chat -c a go");
    tmux.wait_for("Type to steer");
    tmux.write("yes");
    tmux.wait_for("› yes");
    gate.open();
    tmux.wait_for("? Allow it to run outside the sandbox: touch ~/first?");
    tmux.press("Enter");
    tmux.wait_for("▸ n  no");
    tmux.press("Enter");
    tmux.wait_for("touch ~/second?");
    tmux.say("c");
    tmux.wait_for_rest_after("Over.");
    let answers: Vec<_> = world.entries("a", "approval_answered").iter().map(|entry| entry["answer"].clone()).collect();
    assert_eq!(
        (answers, &world.entries("a", "steered")[0]["text"]),
        (vec![json!("no"), json!("conversation")], &json!("yes"))
    );

    tmux.say("/rename b");
    tmux.wait_for("this is now `b`");
    assert_eq!(world.ctl(&["grants", "--json"]).run().json()[0]["conversation"], "b");
}

#[test]
#[ignore = "needs tmux"]
fn tmux_detaches_comes_back_and_outlives_the_daemon() {
    let mock = Mock::start(|request| match request.step {
        0 | 1 => Reply::text(&format!("attempt {}", request.step + 1)).paused_by(&Gate::default()),
        _ => Reply::text(&format!("heard {}", request.last().text)),
    });
    let world = World::new(&mock);
    let tmux = Tmux::start(&world, 80, "agentctl chat -c long begin");
    tmux.wait_for("attempt 1");
    tmux.press("C-d");
    tmux.wait_for("The turn goes on. To come back: agentctl chat -c long\n$");
    assert_eq!(world.list()[0]["status"], "running");

    tmux.say("stty -a | grep -o ' icanon'; agentctl chat --continue");
    tmux.wait_for(" icanon\nlong\n\n› begin\n\nattempt 1");
    world.kill_daemon();
    tmux.wait_for("attempt 2");
    tmux.press("Escape");
    tmux.wait_for_rest_after("cancelled");
    world.stop_daemon();
    world.send("long", "a script");
    tmux.wait_for_rest_after("› a script\n\nheard a script");
    world.stop_daemon();
    tmux.say("me");
    assert_eq!(tmux.wait_for_rest_after("heard me").matches("heard a script").count(), 1);
    world.ctl(&["rm", "long"]).run().ok();
    tmux.wait_for("`long` was removed");
}

#[test]
#[ignore = "needs tmux"]
fn tmux_runs_slash_commands_and_shows_a_running_compaction() {
    let gate = Gate::default();
    let paused = gate.clone();
    let mock = Mock::start(move |request| match request.is_summary() {
        true => Reply::text("## Goal\nCount upwards, as the user has asked for several times.").paused_by(&paused),
        false => Reply::text(&format!("{}answer {}", "filler ".repeat(200), request.step + 1)),
    });
    let world = World::new(&mock);
    world.send("other", "about pelicans");
    let tmux = Tmux::chat(&world, 80, "agentctl");
    for (command, shown) in [("/model mock/big", "  mock/big"), ("/effort high", "· high"), ("/nonsense", "no command")]
    {
        tmux.say(command);
        tmux.wait_for(shown);
    }
    tmux.say("hi");
    tmux.wait_for_rest_after("answer 2");
    assert_eq!([&mock.last_step().json()["model"], &mock.last_step().json()["reasoning"]["effort"]], ["big", "high"]);

    tmux.write("/attach pelic");
    tmux.wait_for("▸ other");
    tmux.press("Enter");
    tmux.wait_for_rest_after("› about pelicans");
    for (command, shown) in [
        ("/pin don't push", "pinned: don't push"),
        ("/fork copy", "now `copy`"),
        ("/export c.md", "saved"),
        ("more", "answer 3"),
    ] {
        tmux.say(command);
        tmux.wait_for_rest_after(shown);
    }
    assert_contains(world.read("work/c.md"), "## You\n\nabout pelicans");
    tmux.say("/compact");
    tmux.wait_for("compacting… · copy");
    gate.open();
    tmux.wait_until("its end", |screen| screen.contains("compacted") && !screen.contains("compacting…"));
}

#[test]
#[ignore = "needs tmux"]
fn tmux_gives_send_and_attach_the_same_view() {
    let asking = Reply::call("shell", json!({"command": "echo outside", "outside_sandbox": true}));
    let mock = Mock::replying([asking, Reply::text("- **Done**")]);
    let world = World::new(&mock);
    let tmux = Tmux::start(&world, 80, "agentctl send -c a hi; agentctl attach a; echo exit $?");
    tmux.wait_for("Allow it to run outside the sandbox: echo outside?\n[y]es");
    tmux.say("y");
    let screen = tmux.wait_for("• Done\nexit 0");
    assert_eq!(screen.matches("  │ outside\n\n• Done\n").count(), 2, "{screen}");
    assert_contains(&screen, "conversation a\n\n› hi\n");
}
