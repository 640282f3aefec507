//! The systemd service, by systemd's own tools. No manager runs, so `systemctl` only changes files.

use std::process::Command;

use agentd_tests::*;

fn offline(world: &World, arguments: &[&str]) -> Command {
    let mut command = world.ctl(arguments);
    command.env("SYSTEMD_OFFLINE", "1");
    command
}

#[test]
#[ignore = "needs systemd's tools"]
fn systemd_units_are_valid_and_either_socket_starts_the_daemon() {
    let mock = Mock::obedient();
    let mut world = World::empty();
    world.agentd_home = world.path("a \"b\" 100%");
    world.use_mock(&mock, Api::Chat, "");
    let key = world.ctl(&["gateway", "add", "tool", "--json"]).run().json();
    let (url, key) = (key["url"].as_str().unwrap(), key["key"].as_str().unwrap());
    assert_contains(world.ctl(&["daemon", "install"]).run().exits(1), "systemd runs no services for this user");

    world.script("mkfifo pipe").run().ok();
    let mut send = world.ctl(&["send", "-c", "c", "echo st''arted; cat pipe"]).start();
    send.wait_for("started");
    let install = offline(&world, &["daemon", "install"]).start();
    eventually("the socket is enabled", || world.path("home/.config/systemd/user/sockets.target.wants").exists());
    world.write("work/pipe", "through\n");
    assert_contains(install.finish().exits(0), "loginctl enable-linger");
    assert_contains(send.finish().ok(), "through");
    assert_contains(world.ctl(&["doctor"]).run().stdout, "loginctl enable-linger");

    let units = "$HOME/.config/systemd/user";
    let verified = world
        .script(&format!("XDG_RUNTIME_DIR=$PWD systemd-analyze --user --recursive-errors=no verify {units}/agentd*"))
        .run();
    assert_eq!((verified.code, verified.stderr.as_str()), (0, ""));
    let listed = world.script(&format!("sed -n 's/^ListenStream=//p' {units}/*.socket")).run().ok().replace("%%", "%");
    for by_gateway in [false, true] {
        world.stop_daemon();
        let mut activator = world.command("systemd-socket-activate");
        activator.args(["-E", "AGENTD_HOME"]).args(listed.lines().flat_map(|address| ["-l", address]));
        let mut activator = activator.arg(program("agentd")).start();
        activator.wait_for(&format!("Listening on {}", url.strip_prefix("http://").unwrap()));
        assert_eq!(world.daemon_pid(), None);
        if by_gateway {
            assert_eq!(visit(&format!("{url}/v1/models"), Some(key)), 200);
        }
        assert_eq!(world.send("c", "ls /proc/self/fd | wc -l"), "4\n[exit code 0]\n");
        assert_eq!(world.daemon_pid(), Some(activator.id() as i32));
        world.stop_daemon();
        activator.finish().exits(0);
    }

    offline(&world, &["daemon", "uninstall"]).run().ok();
    assert_eq!(world.script(&format!("find {units} -name 'agentd*'")).run().ok(), "");
}
