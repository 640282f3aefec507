//! Stored data: old formats, damage and a full disk.

use std::{fs, path::Path};

use agentd_tests::*;
use serde_json::{Value, json};

fn flip_byte_in(file: &Path, text: &str) {
    let mut bytes = fs::read(file).unwrap();
    let position = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    bytes[position] ^= 1;
    fs::write(file, bytes).unwrap();
}

/// Each folder holds a store as some release wrote it, and what that release printed for it.
#[test]
fn every_released_format_opens_whole_and_goes_on() {
    let fresh = World::empty();
    fresh.list();
    for format in 1..=fresh.read("agentd/state/store/format").trim().parse::<u8>().unwrap() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/stores/{format}"));
        let mock = Mock::answering("ok");
        let world = World::new(&mock);
        fs::create_dir(world.state("")).unwrap();
        world.command("tar").arg("-xzf").arg(fixture.join("store.tar.gz")).arg("-C").arg(world.state("")).run().ok();

        for name in ["main", "fork"] {
            let printed = fs::read_to_string(fixture.join(format!("{name}.jsonl"))).unwrap();
            let expected: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            assert_eq!(world.log(name), expected);
        }
        let listed: Vec<_> =
            world.list().iter().map(|info| json!([info["name"], info["status"], info["model"]])).collect();
        assert_eq!(listed, [json!(["fork", "completed", "mock/m"]), json!(["main", "completed", "mock/m"])]);
        assert_eq!(
            world.ctl(&["send", "-c", "main", "--key", "golden", "The first message."]).run().ok(),
            "The first answer.\n"
        );
        for name in ["main", "fork"] {
            world.send(name, "One more.");
            assert_contains(mock.last_step().text(), "The first message.");
        }
        assert_contains(mock.steps()[0].text(), "A summary.");
    }
}

/// Writes the fixture for the current format. Run it once for each new format, and never again.
#[test]
#[ignore = "writes a fixture"]
fn write_the_current_format() {
    let steps = (0..8).map(|_| Reply::text("Looking.").and_shell("seq 100000 101000").reasoning("Hm."));
    let start = [Reply::error(500, "oops", "Oops").header("retry-after", "0"), Reply::text("The first answer.")];
    let mock = Mock::replying(start.into_iter().chain(steps).chain([Reply::text("Done.")]));
    let world = World::with(&mock, Api::Responses, "context_window = 8000");
    // From the home folder, so that no path of this machine is in the store.
    let ctl = |arguments: &[&str]| world.ctl(arguments).current_dir("/").run().ok();
    ctl(&["send", "-c", "main", "--key", "golden", "The first message."]);
    ctl(&["fork", "main", "removed"]);
    ctl(&["send", "-c", "main", "Второе сообщение."]);
    ctl(&["send", "-c", "removed", "In a removed parent."]);
    ctl(&["fork", "removed", "fork"]);
    ctl(&["rm", "removed"]);
    world.stop_daemon();

    let format = fs::read_to_string(world.state("store/format")).unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/stores").join(format.trim());
    fs::create_dir(&fixture).unwrap();
    world
        .command("tar")
        .args(["--owner=0", "--group=0", "-czf"])
        .arg(fixture.join("store.tar.gz"))
        .arg("-C")
        .arg(world.state(""))
        .arg("store")
        .run()
        .ok();
    for name in ["main", "fork"] {
        fs::write(fixture.join(format!("{name}.jsonl")), ctl(&["show", name, "--json"])).unwrap();
    }
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let world = World::empty();
    world.write("agentd/state/store/format", "99\n");
    assert_contains(world.ctl(&["list"]).run().exits(1), "has format \"99\"");
    assert_eq!(fs::read_dir(world.state("store")).unwrap().count(), 1);
}

#[test]
fn a_damaged_entry_costs_only_its_conversation_and_the_way_out_works() {
    let mock = Mock::start(|request| Reply::text(&format!("{} messages", request.texts("user").len())));
    let world = World::new(&mock);
    world.send("other", "fine");
    world.send("c", "early");
    let at = world.log("c").len();
    world.send("c", &"large ".repeat(1000));
    world.stop_daemon();
    flip_byte_in(&fs::read_dir(world.state("store/bodies")).unwrap().next().unwrap().unwrap().path(), "large");

    let way_out = format!("`agentctl fork c --at {at}`");
    assert_contains(world.ctl(&["send", "-c", "c", "more"]).run().exits(1), &way_out);
    let shown = world.ctl(&["show", "c"]).run();
    assert_contains(&shown.stdout, "early");
    assert_contains(shown.exits(1), &way_out);
    assert_eq!(world.send("other", "still fine"), "2 messages\n");
    world.ctl(&["fork", "c", "saved", "--at", &at.to_string()]).run().ok();
    world.ctl(&["rm", "c"]).run().ok();
    assert_eq!(world.send("saved", "more"), "2 messages\n");
}

#[test]
fn a_damaged_store_is_never_taken_for_an_empty_one_and_its_files_are_kept() {
    type Damage = fn(&Path);
    let damages: [Damage; 5] = [
        |store| fs::write(store.join("db"), vec![0x5a; 600_000]).unwrap(),
        |store| fs::write(store.join("db"), "").unwrap(),
        |store| fs::write(store.join("conf"), "x".repeat(100)).unwrap(),
        |store| flip_byte_in(&store.join("db"), "the first prompt"),
        |store| flip_byte_in(&store.join("db"), "the second prompt"),
    ];
    for (number, damage) in damages.into_iter().enumerate() {
        let mock = Mock::answering("ok");
        let world = World::new(&mock);
        world.send("a", "the first prompt");
        world.send("b", "the second prompt");
        world.stop_daemon();
        damage(&world.state("store"));
        let damaged = fs::read(world.state("store/db")).unwrap();

        for _ in 0..2 {
            let listed = world.ctl(&["list"]).run();
            assert_eq!(listed.code, 1, "damage {number}: {listed:?}");
            assert_contains(listed.stderr, "agentctl doctor --repair");
        }
        assert!(fs::read(world.state("store/db")).unwrap() == damaged, "damage {number} was overwritten");
        assert_contains(world.ctl(&["doctor", "--repair"]).run().ok(), "The old database is in");
        assert_eq!(world.list().len(), [0, 0, 2, 0, 1][number], "damage {number}");
        if number == 4 {
            assert_eq!(world.send("a", "more"), "ok\n");
            assert_eq!(mock.last_step().texts("user"), ["the first prompt", "more"]);
        }
    }
}

#[test]
fn a_full_disk_fails_the_send_and_loses_nothing() {
    let mock = Mock::start(|request| Reply::text(&format!("first was {}", request.texts("user")[0])));
    // The first goes to sled and the second to a file.
    for size in [1500, 100_000] {
        let world = World::new(&mock);
        let script = format!(
            "agentctl send -c c early; dd if=/dev/zero of=$AGENTD_HOME/state/filler 2> /dev/null
             for attempt in $(seq 20); do agentctl send -c c $(printf 'x%.0s' $(seq {size})) > /dev/null || {{ echo failed $?; break; }}; done
             agentctl daemon stop; rm $AGENTD_HOME/state/filler; agentctl send -c c late; agentctl daemon stop"
        );
        fs::create_dir(world.state("")).unwrap();
        let mut small_disk =
            world.script("bwrap --dev-bind / / --size 4000000 --tmpfs $AGENTD_HOME/state bash -c \"$SCRIPT\"");
        let run = small_disk.env("SCRIPT", script).run();
        assert_eq!(run.stdout, "first was early\nfailed 1\nfirst was early\n", "{}", run.stderr);
        assert_contains(run.stderr, "No space left on device");
    }
}

#[test]
fn prune_erases_deleted_text_and_shrinks_the_store_while_turns_go_on() {
    let gate = Gate::default();
    let paused = gate.clone();
    let mock = Mock::start(move |request| match &*request.last().text {
        "wait" => Reply::text("waited").paused_by(&paused),
        _ => Reply::text(&"ok ".repeat(550)),
    });
    let world = World::new(&mock);
    world.script("seq 200 | xargs -P 4 -I {} agentctl send -n -c old{} confidential").run().ok();
    world.ctl(&["search", "confidential"]).run().ok();
    world.stop_daemon();
    world.ctl(&["send", "--detach", "-c", "running", "wait"]).run().ok();
    let size = || std::fs::metadata(world.state("store/db")).unwrap().len();
    let before = size();

    assert_eq!(world.ctl(&["prune", "--older-than", "1h"]).run().ok(), "");
    assert_eq!(world.ctl(&["prune", "--older-than", "0s", "--dry-run"]).run().ok().lines().count(), 200);
    assert_ne!(world.state_files_holding("confidential"), "");
    let sends = world.script("seq 20 | xargs -I {} agentctl send --detach -n -c running next").start();
    assert_eq!(world.ctl(&["prune", "--older-than", "0s"]).run().ok().lines().count(), 200);
    assert_eq!(world.state_files_holding("confidential"), "");
    assert!(size() < before / 2, "{} of {before}", size());

    sends.finish().ok();
    gate.open();
    world.send("running", "last");
    let log = world.log("running");
    world.kill_daemon();
    assert_eq!((world.log("running"), world.list()[0]["turns"].as_u64()), (log, Some(22)));
    assert_contains(world.ctl(&["search", "waited"]).run().ok(), "running");
}

#[test]
fn a_prune_that_was_cut_short_is_finished_at_the_next_start() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.send("kept", "hi");
    world.send("gone", "confidential");
    world.ctl(&["rm", "gone"]).run().ok();
    world.stop_daemon();
    world.list();
    world.script("cd $AGENTD_HOME/state && cp -a store before && agentctl prune").run().ok();
    world.stop_daemon();
    // The new file has its name, beside the old one and that one's snapshot.
    let crash = "cd $AGENTD_HOME/state && mv store/db before/db.rewritten && rm -r store && mv before store";
    world.script(crash).run().ok();
    assert_eq!(world.send("kept", "again"), "ok\n");
    assert_eq!((world.list()[0]["turns"].as_u64(), &*world.state_files_holding("confidential")), (Some(2), ""));
}
