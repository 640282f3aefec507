//! Starting, finding, stopping and talking to the daemon.

use std::{fs, os::unix::fs::PermissionsExt, os::unix::process::CommandExt};

use agentd_tests::*;
use serde_json::json;

#[test]
fn thirty_clients_at_once_share_one_daemon() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    let clients: Vec<_> = (0..30).map(|_| world.ctl(&["send", "hi"]).start()).collect();
    clients.into_iter().for_each(|client| assert_eq!(client.finish().ok(), "ok\n"));
    assert_eq!(world.ctl(&["daemon", "logs"]).run().ok().matches("listening on").count(), 1);
    assert_contains(world.ctl(&["daemon", "start"]).run().exits(0), "running already");
    assert_contains(world.command(program("agentd")).run().exits(1), "running already");
    assert_eq!(world.list().len(), 30);
}

#[test]
fn status_starts_nothing_and_stop_then_start_always_works() {
    let world = World::empty();
    world.ctl(&["daemon", "status"]).run().exits(1);
    world.stop_daemon();
    assert!(!world.state("").exists());
    for _ in 0..10 {
        assert_lacks(world.ctl(&["daemon", "start"]).run().exits(0), "already");
        world.stop_daemon();
        fs::File::open(world.state("agentd.lock")).unwrap().try_lock().unwrap();
    }
}

#[test]
fn a_stale_socket_and_pid_are_no_obstacle_and_nobody_is_signalled() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.send("c", "hi");
    world.kill_daemon();
    let mut bystander = world.command("cat").start_with_open_stdin();
    fs::write(world.state("agentd.lock"), format!("{} host\n", bystander.id())).unwrap();
    assert!(world.state("run/agentd.sock").exists());
    world.stop_daemon();
    assert_eq!(world.send("c", "hi"), "ok\n");
    bystander.write(b"alive");
    assert_eq!(bystander.finish().ok(), "alive");
}

#[test]
fn the_daemon_keeps_nothing_of_the_shell_that_started_it() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    // Each of these would hang if the daemon held on to the pipe or the lock.
    let script = "exec 9> lock; flock 9; x=$(SOME_TOKEN=1 agentctl send hi 2>&1 3>&1); echo \"${x##*$'\\n'}\"; exec 9>&-; flock lock true";
    assert_eq!(world.script(script).run().ok(), "ok\n");
    let pid = world.daemon_pid().unwrap();
    assert_eq!(fs::read_link(format!("/proc/{pid}/cwd")).unwrap().to_str(), Some("/"));
    assert_lacks(fs::read_to_string(format!("/proc/{pid}/environ")).unwrap(), "SOME_TOKEN");

    world.stop_daemon();
    world.script("script -qec 'agentctl send hi' /dev/null").run().ok();
    assert!(world.daemon_pid().is_some(), "it ended with its terminal");
}

#[test]
fn cron_ssh_and_the_desktop_reach_the_same_daemon() {
    let world = World::empty();
    let script = "unset AGENTD_HOME; agentctl daemon start; for set in XDG_RUNTIME_DIR=$PWD XDG_RUNTIME_DIR= TMPDIR=$PWD AGENTD_HOME=; do \
                  env $set agentctl daemon status | grep pid; done | uniq -c; agentctl daemon stop";
    assert_eq!(world.script(script).run().ok().split_whitespace().next(), Some("4"));
    assert_eq!(world.path("home/.local/state/agentd").metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_deleted_socket_comes_back_and_a_deleted_state_folder_ends_the_daemon() {
    let world = World::empty();
    world.ctl(&["daemon", "start"]).run().ok();
    let pid = world.daemon_pid();
    fs::remove_file(world.state("run/agentd.sock")).unwrap();
    world.list();
    fs::remove_dir_all(world.state("run")).unwrap();
    eventually("the socket is back", || world.daemon_pid() == pid);

    fs::remove_dir_all(world.state("")).unwrap();
    eventually("the daemon has ended", || fs::read_link(format!("/proc/{}/exe", pid.unwrap())).is_err());
}

#[test]
fn a_deep_state_folder_works() {
    let mock = Mock::obedient();
    let mut world = World::empty();
    world.agentd_home = world.path(&"deep folder/".repeat(15));
    world.use_mock(&mock, Api::Chat, "");
    assert_eq!(world.send("c", "echo hi"), "hi\n[exit code 0]\n");
    assert!(world.daemon_pid().is_some());
}

#[test]
fn replaced_binaries_are_noticed_and_a_restart_loses_no_turn() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let install = format!(
        "mkdir -p ../bin; rm -f ../bin/*; cp {} {} ../bin",
        program("agentd").display(),
        program("agentctl").display()
    );
    let ctl = |arguments: &[&str]| {
        let mut command = world.command(world.path("bin/agentctl"));
        command.args(arguments);
        command
    };
    world.script(&format!("{install}; mkfifo pipe; ../bin/agentctl daemon start")).run().ok();
    let old = world.daemon_pid();

    let mut send = ctl(&["send", "-c", "c", "echo st''arted; cat pipe; echo ran >> runs"]).start();
    send.wait_for("started");
    world.script(&install).run().ok();
    assert_contains(ctl(&["send", "true"]).run().exits(0), "replaced on disk");
    assert_eq!(world.daemon_pid(), old);
    let mut stopper = world.connect();
    stopper.call("daemon/stop", json!({"restart": true}));
    world.write("work/pipe", "through\n");
    assert_eq!(send.finish().ok(), "started\nthrough\n[exit code 0]\n");
    assert_eq!((world.read("work/runs").as_str(), world.entries("c", "turn_suspended").len()), ("ran\n", 1));

    // An idle one hands over by itself, and its client notices nothing.
    ctl(&["daemon", "restart"]).run().ok();
    let idle = world.daemon_pid();
    world.script(&install).run().ok();
    assert_lacks(ctl(&["send", "--ephemeral", "true"]).run().exits(0), "replaced");
    assert!(old != idle && idle != world.daemon_pid());
}

#[test]
fn another_protocol_version_is_told_so_and_can_still_stop_the_daemon() {
    let world = World::empty();
    world.ctl(&["daemon", "start"]).run().ok();
    let mut socket = world.connect();
    assert_contains(
        socket.call("hello", json!({"protocol": 999}))["error"]["message"].as_str().unwrap(),
        "agentctl daemon restart",
    );
    assert_eq!(socket.call("conversation/list", json!({}))["error"]["code"], -32600);
    assert!(socket.call("daemon/stop", json!({}))["result"]["pid"].is_number());
    eventually("the daemon has stopped", || world.daemon_pid().is_none());
}

#[test]
fn a_malformed_or_oversized_message_costs_only_its_connection() {
    let world = World::empty();
    world.ctl(&["daemon", "start"]).run().ok();
    let mut bystander = world.connect().greeted();
    let nested = format!("{{\"id\":{},\"method\":\"x\"}}\n", "[".repeat(100_000));
    for bytes in [
        b"not json\n".to_vec(),
        b"\xff\xfe\n".to_vec(),
        b"{\"id\":1}\n".to_vec(),
        nested.into_bytes(),
        vec![b'x'; 65 << 20],
    ] {
        let mut socket = world.connect();
        socket.write(&bytes);
        assert!(socket.read().unwrap()["error"]["code"].as_i64().unwrap() <= -32600);
        assert_eq!(socket.read(), None);
    }
    assert_eq!(bystander.call("no/such", json!({}))["error"]["code"], -32601);
    assert_eq!(bystander.call("turn/submit", json!({"text": 5}))["error"]["code"], -32602);
    assert_eq!(bystander.call("conversation/list", json!({}))["result"], json!([]));
}

#[test]
fn a_client_that_stops_reading_slows_nobody_and_misses_no_entry() {
    let mock = Mock::start(|request| match request.step {
        0..40 => Reply::call("shell", json!({"command": "yes | head -c 2000000", "max_output_length": 100})),
        _ => Reply::deltas((0..20_000).map(|word| format!("{word} "))),
    });
    let world = World::new(&mock);
    world.ctl(&["daemon", "start"]).run().ok();
    let mut stuck = world.connect().greeted();
    stuck.call(
        "turn/submit",
        json!({"key": "k", "target": {"named": "c"}, "text": "go", "cwd": world.path("work"), "follow": true}),
    );
    assert!(world.ctl(&["attach", "c"]).run().ok().ends_with("19999 \n"));
    assert!(world.daemon_memory_mib("VmHWM") < 80.0);

    let entries = std::iter::from_fn(|| stuck.read()).filter_map(|message| message["params"]["seq"].as_u64());
    let count = world.log("c").len();
    assert!(entries.take(count).eq(1..=count as u64));
}

#[test]
fn stopping_ends_running_and_queued_turns_for_good() {
    let mock = Mock::replying([Reply::shell("echo st''arted; sleep 7005$((1))"), Reply::text("Resumed.")]);
    let world = World::new(&mock);
    let mut running = world.ctl(&["send", "-c", "c", "first"]).start();
    running.wait_for("started");
    let mut queued = world.ctl(&["send", "-c", "c", "second"]).start();
    queued.wait_for("queued");
    world.stop_daemon();
    [running, queued].into_iter().for_each(|client| assert_contains(client.finish().exits(1), "agentctl resume c"));
    assert_eq!((world.daemon_pid(), processes_matching("70051")), (None, 0));

    assert_eq!((&world.list()[0]["status"], mock.steps().len()), (&json!("interrupted"), 1));
    assert_eq!(world.ctl(&["resume", "c"]).run().ok(), "Resumed.\n");
    assert_eq!(mock.last_step().texts("user"), ["first", "second"]);
}

#[test]
fn a_state_folder_that_another_host_holds_is_refused_and_left_alone() {
    let world = World::empty();
    let socket = world.write("agentd/state/run/agentd.sock", "");
    let lock = fs::File::open(world.write("agentd/state/agentd.lock", "4242 far-away\n")).unwrap();
    lock.lock().unwrap();
    assert_contains(world.ctl(&["list"]).run().exits(1), "on the host far-away: give each host its own AGENTD_HOME");
    assert!(socket.exists());
}

#[test]
fn a_state_folder_of_another_user_is_refused() {
    let world = World::empty();
    if rustix::process::geteuid().is_root() {
        fs::create_dir(world.state("")).unwrap();
        std::os::unix::fs::chown(world.state(""), Some(65534), None).unwrap();
    } else {
        std::os::unix::fs::symlink("/usr", world.agentd_home.join("state")).unwrap();
    }
    assert_contains(world.ctl(&["list"]).run().exits(1), "belongs to another user");
}

#[test]
#[ignore = "needs root"]
fn root_another_user_is_refused_even_with_the_folders_open() {
    let world = World::empty();
    world.ctl(&["daemon", "start"]).run().ok();
    world.script(&format!("cp {} ..; chmod -R a+rwX ..", program("agentctl").display())).run().ok();
    let stderr = world.command(world.path("agentctl")).arg("list").uid(65534).gid(65534).run().exits(1);
    assert_contains(stderr, "belongs to another user");
    eventually("the daemon has refused it too", || {
        world.ctl(&["daemon", "logs"]).run().ok().contains("refused a connection from another user")
    });
}

#[test]
fn the_log_is_bounded_and_holds_no_conversation_text() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("agentd/state/logs/agentd.log", "old line\n".repeat(300_000));
    world.send("c", "echo private words");
    let log = world.read("agentd/state/logs/agentd.log");
    assert!(log.len() < 1000 && log.contains("turn completed") && !log.contains("private"), "{log}");
    assert_eq!(fs::read_dir(world.state("logs")).unwrap().count(), 2);
}
