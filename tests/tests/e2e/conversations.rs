//! Queues, `--continue`, forks, removal and ephemeral conversations.

use std::fs;

use agentd_tests::*;
use serde_json::json;

fn echoing() -> Mock {
    Mock::start(|request| Reply::text(&request.texts("user").join(" ")))
}

fn names(world: &World) -> Vec<String> {
    world.list().iter().map(|info| info["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_second_turn_is_queued_while_other_conversations_go_on() {
    let gate = Gate::default();
    let held = gate.clone();
    let mock = Mock::start(move |request| {
        let reply = Reply::text(&request.texts("user").join(" "));
        if request.last().text == "one" { reply.paused_by(&held) } else { reply }
    });
    let world = World::new(&mock);
    let first = world.ctl(&["send", "-c", "c", "one"]).start();
    mock.wait_for(|_| true);
    let [second, withdrawn, third] = ["two", "never", "three"].map(|prompt| {
        let mut send = world.ctl(&["send", "-c", "c", prompt]).start();
        send.wait_for("queued");
        send
    });
    assert_eq!(world.send("other", "free"), "free\n");
    withdrawn.signal(rustix::process::Signal::INT);
    withdrawn.finish().exits(130);

    gate.open();
    assert_eq!([first, second, third].map(|send| send.finish().ok()), ["one\n", "one two\n", "one two three\n"]);
}

#[test]
fn sends_that_race_to_create_one_conversation_all_land_in_it() {
    let mock = echoing();
    let world = World::new(&mock);
    let sends: Vec<_> = (0..12).map(|number| world.ctl(&["send", "-c", "c", &number.to_string()]).start()).collect();
    let mut lengths: Vec<_> = sends.into_iter().map(|send| send.finish().ok().split(' ').count()).collect();
    lengths.sort_unstable();
    assert_eq!((lengths, names(&world)), ((1..=12).collect(), vec!["c".to_owned()]));
}

#[test]
fn continue_picks_this_folders_latest_conversation() {
    let mock = echoing();
    let world = World::new(&mock);
    world.write("elsewhere/file", "");
    assert_contains(world.ctl(&["send", "--continue", "x"]).run().exits(2), "no conversation to continue");
    world.send("old", "old");
    world.send("new", "new");
    world.ctl(&["send", "-C", "../elsewhere", "script"]).run().ok();
    assert_eq!(world.ctl(&["send", "--continue", "more"]).run().ok(), "new more\n");
    world.ctl(&["rm", "new"]).run().ok();
    assert_eq!(world.ctl(&["send", "--continue", "more"]).run().ok(), "old more\n");
}

#[test]
fn the_workspace_stays_with_the_conversation_and_follows_a_rename() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let pwd = |folder: &str, target: &[&str]| {
        let answer = world.ctl(&["send", "pwd"]).args(target).current_dir(world.path(folder)).run().ok();
        answer.lines().next().unwrap().rsplit('/').next().unwrap().to_owned()
    };
    world.write("first/file", "");
    assert_eq!(pwd("first", &["-c", "c"]), "first");
    assert_eq!(pwd("work", &["-c", "c"]), "first");
    fs::rename(world.path("first"), world.path("second")).unwrap();
    assert_eq!(pwd("second", &["--continue"]), "second");
    fs::rename(world.path("second"), world.path("third")).unwrap();
    assert_eq!(pwd("third", &["-c", "c"]), "third");
    assert_eq!(pwd("third", &["-c", "c", "-C", "../work"]), "work");
    assert_eq!(names(&world), ["c"]);
}

#[test]
fn a_fork_shares_the_past_and_outlives_its_parent() {
    let mock = echoing();
    let world = World::new(&mock);
    let [kept, dropped] = ["kept", "dropped"].map(|word| word.repeat(1000));
    world.send("parent", &kept);
    let at = world.log("parent").len().to_string();
    world.send("parent", &dropped);
    assert_eq!(world.ctl(&["fork", "parent", "child", "--at", &at]).run().ok(), "child\n");
    assert_eq!(world.send("child", "b"), format!("{kept} b\n"));
    let grandchild = world.ctl(&["fork", "child"]).run().ok();

    world.ctl(&["rm", "parent", "child"]).run().ok();
    world.stop_daemon();
    assert_eq!(world.send(grandchild.trim(), "c"), format!("{kept} b c\n"));
    assert_eq!(world.state_files_holding(&dropped), "");
    assert_eq!(world.send("parent", "anew"), "anew\n");

    world.ctl(&["rm", grandchild.trim()]).run().ok();
    assert_eq!((world.state_files_holding(&kept).as_str(), names(&world)), ("", vec!["parent".to_owned()]));
}

#[test]
fn a_fork_at_any_entry_can_go_on() {
    let mock = Mock::replying([Reply::shell("echo a").and_shell("echo b").reasoning("Hm."), Reply::text("ok")]);
    let world = World::new(&mock);
    world.send("c", "go");
    let length = world.log("c").len();
    for at in 1..=length {
        let fork = world.ctl(&["fork", "c", "--at", &at.to_string(), "--json"]).run().json();
        assert_eq!(fork["status"], if at == length { "completed" } else { "interrupted" });
        assert_eq!(world.send(fork["name"].as_str().unwrap(), "more"), "ok\n");
    }
    assert_contains(world.ctl(&["fork", "c", "--at", "99"]).run().exits(2), "no entry 99");
    assert_contains(world.ctl(&["fork", "c", "c"]).run().exits(2), "exists already");
}

#[test]
fn removal_ends_the_turn_and_takes_the_output_and_files_along() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.send("c", "seq 100000 | tee /mnt/data/numbers; mkdir -p ~/cache/sealed; chmod -R a-w ~/cache");
    assert_ne!(world.state_files_holding("54321"), "");
    let mut send = world.ctl(&["send", "-c", "c", "--key", "k", "echo st''arted; sleep 7006$((1))"]).start();
    send.wait_for("started");

    assert_contains(world.ctl(&["rm", "absent", "c"]).run().exits(2), "no conversation `absent`");
    assert_ne!(send.finish().code, 0);
    assert_eq!((names(&world).len(), processes_matching("70061")), (0, 0));
    for folder in ["store/bodies", "data", "scratch", "checkpoints"] {
        assert_eq!(fs::read_dir(world.state(folder)).unwrap().count(), 0, "{folder}");
    }
    world.ctl(&["show", "c"]).run().exits(2);
    world.ctl(&["send", "--key", "k", "true"]).run().ok();
}

#[test]
fn an_ephemeral_conversation_leaves_nothing() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let answer = world.ctl(&["send", "--ephemeral", "echo fleeting | tee /mnt/data/f; sleep 7007$((1)) &"]).run().ok();
    assert_contains(answer, "fleeting");
    assert_eq!(names(&world).len(), 0);
    eventually("its files are gone", || world.state_files_holding("fleeting").is_empty());
    assert_eq!(processes_matching("70071"), 0);
}

#[test]
fn names_and_titles_take_any_script_but_no_control_characters() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.send("отчёт/2027", &format!("\x1b[31m\n{}", "🦀".repeat(100)));
    assert_eq!(world.list()[0]["title"], json!(format!("\x1b[31m {}…", "🦀".repeat(53))));
    assert_lacks(world.ctl(&["list"]).run().ok() + &world.ctl(&["show", "отчёт/2027"]).run().ok(), "\x1b");
    for name in ["", "two words", "../up", "a\nb", &"x".repeat(101)] {
        assert_contains(world.ctl(&["send", "-c", name, "hi"]).run().exits(2), "a conversation's name");
    }
}
