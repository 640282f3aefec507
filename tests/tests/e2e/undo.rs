//! `diff` and `undo`.

use std::fs;

use agentd_tests::*;
use serde_json::json;

/// Every name, type, mode, link and content in the workspace, `.git` included.
fn state(world: &World) -> String {
    world
        .script("find . -printf '%p %y %m %l\\n' | sort | cat -v; find . -type f -exec md5sum {} + | sort | cat -v")
        .run()
        .ok()
}

const SETUP: &str = "mkdir -p dir/deep empty becomes-file; for file in edited deleted run.sh dir/deep/a becomes-dir becomes-file/x $'odd\\n\\xff'; \
                     do echo old > \"$file\"; done; ln -s edited link; chmod 640 edited; chmod 750 dir; printf '\\0\\1' > binary";

const CHANGES: &str = "echo new >> edited; rm -r deleted dir empty odd* becomes-*; chmod +x run.sh; ln -sf run.sh link; printf '\\0\\2' > binary; \
                       mkdir -p added/sealed becomes-dir; echo new | tee added/sealed/file becomes-dir/x becomes-file; chmod 500 added/sealed";

#[test]
fn undo_restores_everything_exactly_with_or_without_git() {
    let dirty_repository = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first && echo mine >> edited && echo mine > untracked";
    for (repository, mode) in [(dirty_repository, "workspace"), ("true", "workspace"), ("true", "off")] {
        let mock = Mock::obedient();
        let world = World::new(&mock);
        world.script(&format!("{SETUP}; {repository}")).run().ok();
        let before = state(&world);
        assert_contains(world.ctl(&["send", "--sandbox", mode, CHANGES]).run().exits(0), "`agentctl diff` shows how");
        assert_ne!(state(&world), before);

        world.stop_daemon();
        assert_contains(world.ctl(&["undo"]).run().ok(), "restored dir/deep/a\n");
        assert_eq!(state(&world), before);
        assert_contains(world.ctl(&["undo"]).run().exits(1), "nothing to undo");
    }
}

#[test]
fn the_diff_is_one_that_git_applies() {
    let edit = Reply::call("edit", json!({"path": "by-edit", "new": "no line end"}));
    let mock = Mock::replying([
        edit.and_shell("echo new >> edited; rm deleted; chmod 755 run.sh; echo > $'tab\\there'"),
        Reply::text("ok"),
    ]);
    let world = World::new(&mock);
    world.script(&format!("umask 022; {SETUP}; chmod 644 edited; cp -a . ../copy; agentctl send -c c go")).run().ok();
    let files = world.ctl(&["diff", "c", "--json"]).run().json()["files"].clone();
    let listed: Vec<_> = files
        .as_array()
        .unwrap()
        .iter()
        .map(|file| format!("{} {}", file["status"].as_str().unwrap(), file["path"].as_str().unwrap()))
        .collect();
    assert_eq!(listed, ["added by-edit", "deleted deleted", "modified edited", "modified run.sh", "added tab\there"]);
    world.script("agentctl diff | (cd ../copy && git apply) && diff -r . ../copy && test -x ../copy/run.sh").run().ok();
}

#[test]
fn a_file_changed_since_is_refused_by_name() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.send("c", "echo model > a; echo model > b");
    world.write("work/a", "the user's");
    assert_contains(world.ctl(&["undo", "c"]).run().exits(1), "a (changed since)");
    assert!(world.path("work/b").exists());
    assert_eq!(world.ctl(&["undo", "c", "--partial"]).run().ok(), "restored b\nskipped a\n");
    assert_eq!((world.read("work/a").as_str(), world.path("work/b").exists()), ("the user's", false));

    world.send("c", "true");
    assert_contains(mock.last_step().text(), "The user has undone your changes to b.");
}

#[test]
fn turns_are_undone_one_after_another_and_only_the_last_twenty_are_kept() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    (1..=22).for_each(|turn| drop(world.send("c", &format!("echo {turn} > file"))));
    world.send("c", "cat file");
    assert_contains(world.ctl(&["diff", "--turn", "5"]).run().ok(), "-4\n+5\n");
    for turn in (3..=22).rev() {
        world.ctl(&["undo"]).run().ok();
        assert_eq!(world.read("work/file"), format!("{}\n", turn - 1));
    }
    world.ctl(&["undo"]).run().exits(1);
}

#[test]
fn ignored_files_are_left_alone_even_if_the_turn_changes_the_rules() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    for (path, content) in [
        (".gitignore", "notes/\r\n*.log\r\n"),
        ("notes/mine", "mine"),
        ("kept", "old"),
        ("node_modules/x", ""),
        (".env", "fake-secret"),
    ] {
        world.write(&format!("work/{path}"), content);
    }
    world.send("c", "echo kept > .gitignore; echo new > kept; echo new > node_modules/y");
    assert_eq!(world.ctl(&["undo"]).run().ok(), "restored .gitignore\nrestored kept\n");
    assert_eq!([world.read("work/notes/mine"), world.read("work/kept")], ["mine", "old"]);
    assert_eq!(world.state_files_holding("fake-secret"), "");
}

#[test]
fn no_link_leads_a_snapshot_or_an_undo_out_of_the_workspace() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("outside/file", "fake-secret");
    world.write("work/dir/file", "old");
    world.send("c", "rm dir/file; ln -s ../outside/file leak; mkfifo .gitignore");
    assert_lacks(world.ctl(&["diff"]).run().ok() + &world.state_files_holding("fake-secret"), "fake-secret");

    world.script("mv ../outside/file ../outside/other; rmdir dir; ln -s ../outside dir").run().ok();
    world.ctl(&["undo"]).run().exits(1);
    assert_eq!(fs::read_dir(world.path("outside")).unwrap().count(), 1);
}

#[test]
fn a_file_too_large_to_keep_is_named_and_a_running_turn_is_refused() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.script("truncate -s 17M large").run().ok();
    world.send("c", "rm large");
    assert_contains(world.ctl(&["undo"]).run().exits(1), "large (too large to have been kept)");
    world.ctl(&["send", "-c", "c", "--detach", "sleep 600"]).run().ok();
    assert_contains(world.ctl(&["undo"]).run().exits(2), "is running");
}

#[test]
fn a_turn_that_survives_a_crash_is_undone_whole() {
    let mock = Mock::replying([
        Reply::shell("echo new > first; sleep 600"),
        Reply::shell("echo new > second"),
        Reply::text("ok"),
    ]);
    let world = World::new(&mock);
    world.write("work/first", "old");
    let send = world.ctl(&["send", "-c", "c", "go"]).start();
    eventually("the first snapshot is saved", || {
        world.read("work/first") == "new\n" && world.state_files_holding("first").contains("manifest")
    });
    world.kill_daemon();
    send.finish().ok();
    assert_eq!(world.ctl(&["undo"]).run().ok(), "restored first\nrestored second\n");
    assert_eq!(world.read("work/first"), "old");
}
