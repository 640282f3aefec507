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
    assert_contains(world.ctl(&["send", "--continue", "x"]).run().exits(2), "no conversation yet");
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

#[test]
fn only_generated_names_are_abbreviated_and_never_to_delete_or_to_send() {
    let mock = echoing();
    let world = World::new(&mock);
    world.send("job-10", "named");
    world.ctl(&["send", "generated"]).run().ok();
    let id = names(&world).remove(0);
    let start = &id[..4];
    assert_eq!(world.log(start), world.log(&id));
    assert_eq!(world.ctl(&["attach", start, "--json"]).run().events().pop().unwrap()["conversation"], *id);
    assert_contains(world.ctl(&["show", "job-1"]).run().exits(2), "no conversation `job-1`");
    assert_contains(world.ctl(&["rm", start]).run().exits(2), format!("agentctl rm {id}"));

    world.send(&format!("{start}{}", if id.ends_with("aaaa") { "bbbb" } else { "aaaa" }), "a twin");
    assert_contains(world.ctl(&["show", start]).run().exits(2), "starts several names");
    assert_contains(world.ctl(&["send", "-c", start, "hi"]).run().exits(0), "is a new conversation");
    assert_eq!((names(&world).len(), world.entries(&id, "turn_started").len()), (4, 1));
}

#[test]
fn a_rename_keeps_the_history_and_the_processes_and_frees_the_old_name() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.send("old", "sleep 7002$((1)) >/dev/null 2>&1 & echo kept > /mnt/data/file");
    world.send("taken", "true");
    assert_contains(world.ctl(&["rename", "old", "taken"]).run().exits(2), "exists already");
    assert_contains(world.ctl(&["rename", "old", "~hidden"]).run().exits(2), "starts with a letter");
    let mut follower = world.connect().greeted();
    follower.call("conversation/follow", serde_json::json!({"conversation": "old", "from": 1000}));

    world.ctl(&["rename", "old", "new"]).run().ok();
    assert_eq!(follower.read().unwrap()["params"]["message"], "`old` was renamed to `new`");
    assert_eq!(processes_matching("70021"), 1);
    world.send("old", "true");
    world.stop_daemon();
    assert_contains(world.send("new", "cat /mnt/data/file"), "kept");
    assert_eq!(["old", "new"].map(|name| world.entries(name, "turn_started").len()), [1, 2]);

    world.ctl(&["send", "--detach", "-c", "new", "sleep 60"]).run().ok();
    assert_contains(world.ctl(&["rename", "new", "newer"]).run().exits(2), "is running");
}

#[test]
fn an_export_is_imported_whole_however_it_was_saved() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.send("a", "seq 100000 | sed 's/^50000$/needle/'");
    let exported = world.ctl(&["export", "a"]).run().ok();
    world.write("work/saved.jsonl", format!("\u{feff}{}", exported.replace('\n', "\r\n\r\n")));
    assert_eq!(world.ctl(&["import", "saved.jsonl", "b"]).run().ok(), "b\n");
    world.script("agentctl export b | agentctl import - c").run().ok();
    world.stop_daemon();

    let history = |name| {
        let mut log = world.log(name);
        log.retain(|entry| entry["type"] != "turn_started");
        log.iter_mut().for_each(|entry| drop(entry.as_object_mut().unwrap().remove("issuer")));
        log
    };
    assert_eq!(history("c"), history("a"));
    assert_contains(world.ctl(&["search", "-c", "c", "needle"]).run().ok(), "needle 50001");
    assert_contains(world.ctl(&["send", "--continue", "true"]).run().exits(0), "conversation a");
    world.send("c", "echo more");
    assert_eq!(mock.last_step().texts("user").len(), 2);
    // Of the two calls, only the new one goes back with the provider's own state.
    let request = mock.last_step();
    let calls = request.items().iter().filter(|item| item["type"] == "function_call");
    assert_eq!(calls.map(|call| call["id"].is_string()).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn an_imported_log_brings_no_settings_and_starts_nothing() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let outside = world.write("outside/file", "").parent().unwrap().display().to_string();
    let flags = ["send", "-c", "a", "-C", &outside, "--sandbox", "off", "--git", "write", "echo run >> runs"];
    world.ctl(&flags).run().ok();
    let exported = world.ctl(&["export", "a"]).run().ok();
    let unfinished: String = exported.split_inclusive('\n').take_while(|line| !line.contains("tool_result")).collect();
    world.ctl(&["import", "-", "b"]).run_with_stdin(unfinished).ok();
    world.kill_daemon();

    let requests = mock.requests().len();
    assert_eq!((world.list()[0]["status"].as_str(), mock.requests().len()), (Some("interrupted"), requests));
    world.ctl(&["fork", "b", "early", "--at", "1"]).run().ok();
    for name in ["b", "early"] {
        world.ctl(&["resume", name]).run().ok();
        let turn = world.entries(name, "turn_started").pop().unwrap();
        assert_eq!((turn["sandbox"].as_str(), turn["git"].as_str()), (Some("workspace"), None));
        assert_eq!(turn["workspace"].as_str(), world.path("work").to_str());
    }
    assert_eq!(world.read("outside/runs"), "run\n");
}

#[test]
fn a_faulty_import_names_its_line_and_leaves_nothing() {
    let mock = echoing();
    let world = World::new(&mock);
    world.send("a", "hi");
    let good = world.ctl(&["export", "a"]).run().ok();
    let next = good.lines().count() + 1;
    let compaction = serde_json::json!({
        "seq": next, "turn": 1, "time": 1, "type": "compaction", "before": 0, "summary": "", "author": "model",
        "kept": [], "commands": [], "tokens_before": 1,
    });
    let cases = [
        (String::new(), "no turn".to_owned()),
        (world.ctl(&["export", "a", "--format", "md"]).run().ok(), "line 1: it is not an entry".into()),
        (good[..good.len() - 9].into(), format!("line {}: it is not an entry", next - 1)),
        (good.repeat(2), format!("entry {next} is missing")),
        (format!("{good}{compaction}"), "do not come before it".into()),
    ];
    for (input, complaint) in cases {
        assert_contains(world.ctl(&["import", "-", "b"]).run_with_stdin(input).exits(2), complaint);
    }
    assert_contains(world.ctl(&["import", "-", "a"]).run_with_stdin(good).exits(2), "exists already");
    assert_eq!(names(&world), ["a"]);
}

#[test]
fn in_a_markdown_export_no_text_becomes_markup_of_the_page() {
    let mock = Mock::replying([Reply::text("**Look**").and_shell("echo '```'"), Reply::text("<script>x</script>")]);
    let world = World::new(&mock);
    world.send("a", "```\nnever closed");
    assert_eq!(
        world.ctl(&["export", "a", "--format", "markdown"]).run().ok(),
        "## You\n\n````markdown\n```\nnever closed\n````\n\n## mock/m\n\n**Look**\n\n````console\n$ echo '```'\n````\n\n\
         ````text\n```\n````\n\n```markdown\n<script>x</script>\n```\n\n"
    );
}

#[test]
fn the_list_follows_every_change_since_it_was_last_asked_for() {
    let mock = echoing();
    let world = World::new(&mock);
    let steps = [
        ("send -c a '\"один\"'", "a"),
        ("send -c b two", "b a"),
        ("send -c a again", "a b"),
        ("fork a c", "c a b"),
        ("rename b d", "c a d"),
        ("rm a", "c d"),
        ("prune", "c d"),
        ("export d | agentctl import - e", "e c d"),
    ];
    for (command, listed) in steps {
        world.script(&format!("agentctl {command}")).run().ok();
        assert_eq!(names(&world).join(" "), listed, "after {command}");
    }
    let table = world.ctl(&["list", "--limit", "2"]).run().ok();
    assert!(table.lines().count() == 3 && table.ends_with("work    \"один\"\n"), "{table}");
}
