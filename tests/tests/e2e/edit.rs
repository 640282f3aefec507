//! The `edit` and `plan` tools, sandboxed and not.

use std::{fs, os::unix::fs::PermissionsExt};

use agentd_tests::*;
use serde_json::{Value, json};

use crate::recall::{call, relaying};

fn in_each_mode(test: impl Fn(&World, &dyn Fn(Value) -> String)) {
    for mode in ["workspace", "off"] {
        let mock = relaying();
        let world = World::with(&mock, Api::Chat, &format!("[sandbox]\nmode = {mode:?}"));
        test(&world, &|edits| call(&world, "edit", json!({"edits": edits})));
    }
}

#[test]
fn several_edits_are_made_at_once_and_clients_get_the_diff() {
    in_each_mode(|world, edit| {
        world.write("work/a.txt", "one\ntwo\nthree\n");
        let result = edit(json!([
            {"path": "a.txt", "old": "two", "new": "2"},
            {"path": "new/deep/b.txt", "new": "б\n"},
            {"path": "./a.txt", "old": "e\n", "new": "E\n", "all": true},
        ]));
        assert_eq!(result, "edited a.txt (+3 -3)\ncreated new/deep/b.txt (+1 -0)\n");
        assert_eq!([world.read("work/a.txt"), world.read("work/new/deep/b.txt")], ["onE\n2\nthreE\n", "б\n"]);
        assert_contains(
            world.entries("c", "tool_result")[0]["diff"].as_str().unwrap(),
            "--- /dev/null\n+++ b/new/deep/b.txt\n@@ -0,0 +1 @@\n+б\n",
        );
        assert_eq!(call(world, "edit", json!({"path": "a.txt", "old": "2", "new": "$1"})), "edited a.txt (+1 -1)\n");
    });
}

#[test]
fn one_bad_edit_leaves_every_file_alone_and_a_miss_shows_the_nearest_lines() {
    in_each_mode(|world, edit| {
        let source = "fn main() {\n    let total = add(1, 2);\n    print(total);\n}\n// end\n// end\n";
        world.write("work/main.rs", source);
        world.write("work/latin1", b"caf\xe9");
        world.script("mkfifo pipe").run().ok();
        let cases = [
            (json!({"path": "main.rs", "old": "let total = add(1,2);", "new": ""}), "2:     let total = add(1, 2);"),
            (json!({"path": "main.rs", "old": "// end", "new": ""}), "2 times"),
            (json!({"path": "absent", "old": "x", "new": ""}), "no such file"),
            (json!({"path": "latin1", "old": "caf", "new": ""}), "not UTF-8"),
            (json!({"path": "pipe", "new": ""}), "not a regular file"),
            (json!({"path": "main.rs/child", "new": ""}), "Not a directory"),
        ];
        for (bad, problem) in cases {
            assert_contains(
                edit(json!([{"path": "main.rs", "old": "main", "new": "start"}, {"path": "dir/new", "new": ""}, bad])),
                problem,
            );
            assert_eq!(
                (world.read("work/main.rs").as_str(), fs::read_dir(world.path("work")).unwrap().count()),
                (source, 3)
            );
        }
    });
}

#[test]
fn line_ends_a_byte_order_mark_the_mode_and_a_link_are_kept() {
    in_each_mode(|world, edit| {
        let script = world.write("work/run.bat", "\u{feff}one\r\ntwo\r\nthree");
        fs::set_permissions(&script, fs::Permissions::from_mode(0o751)).unwrap();
        std::os::unix::fs::symlink("run.bat", world.path("work/link")).unwrap();
        edit(
            json!([{"path": "link", "old": "one\ntwo", "new": "1\n2"}, {"path": "run.bat", "old": "three", "new": "3\n4"}]),
        );
        assert_eq!(world.read("work/run.bat"), "\u{feff}1\r\n2\r\n3\r\n4");
        assert_eq!(
            (script.metadata().unwrap().permissions().mode() & 0o777, world.path("work/link").is_symlink()),
            (0o751, true)
        );
    });
}

#[test]
fn an_edit_reaches_only_what_a_command_could() {
    let mock = relaying();
    let world = World::new(&mock);
    let outside = world.write("outside/file", "fake-secret");
    world.write("work/.env", "fake-secret");
    world.write("work/.git/config", "");
    std::os::unix::fs::symlink(&outside, world.path("work/link")).unwrap();
    for path in ["link", ".env", ".git/config", "/etc/hostname", "/proc/self/exe", outside.to_str().unwrap()] {
        let result = call(&world, "edit", json!({"path": path, "old": "fake-secre!", "new": "x"}));
        assert!(result.starts_with("[not run: ") && !result.contains("fake-secret"), "{result}");
    }
    assert_contains(
        call(&world, "edit", json!({"path": ".git/hooks/pre-commit", "new": "x"})),
        "Read-only file system",
    );
    let refused = world.ctl(&["send", "--sandbox", "read-only", r#"edit {"path": "new", "new": ""}"#]).run().ok();
    assert_contains(refused, "Read-only file system");
}

#[test]
fn the_plan_is_shown_to_the_user() {
    let mock = relaying();
    let plan = json!({"steps": [{"text": "Look", "status": "completed"}, {"text": "Leap", "status": "in_progress"}]});
    assert_contains(
        World::new(&mock).ctl(&["send", &format!("plan {plan}")]).run().exits(0),
        "plan\n[x] Look\n[>] Leap\n",
    );
}
