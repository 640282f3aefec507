//! What a command can and cannot reach. Every secret here is made up by the test.

use std::{fs, os::unix::fs::symlink, os::unix::net::UnixListener};

use agentd_tests::*;

const SECRET: &str = "fake-secret-5f1e9a";

#[test]
fn only_the_workspace_and_the_private_folders_are_writable() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("work/.git/config", "");
    world.write("work/nested/.git/config", "");
    let probe = "for path in made /tmp/made ~/made $AGENTD_DATA/made .git/config nested/.git/config /usr/made /etc/made /made; do \
                 (echo > $path) 2>/dev/null && echo -n w || echo -n -; done";
    assert_contains(world.send("c", probe), "wwww-----");
    assert!(world.path("work/made").exists() && !world.path("home/made").exists());
    assert_contains(world.ctl(&["send", "--sandbox", "read-only", probe]).run().ok(), "-www-----");
}

#[test]
fn private_folders_last_across_turns_and_belong_to_one_conversation() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.send("a", "echo 1 > /tmp/f; echo 2 > ~/f; echo 3 > /mnt/data/f");
    world.stop_daemon();
    assert_eq!(world.send("a", "cat /tmp/f ~/f /mnt/data/f"), "1\n2\n3\n[exit code 0]\n");
    assert_eq!(world.send("b", "cat /tmp/f ~/f /mnt/data/f 2>/dev/null"), "[exit code 1]\n");

    world.stop_daemon();
    world.script("touch -d '8 days ago' $AGENTD_HOME/state/scratch/*; agentctl daemon start").run().ok();
    eventually("idle scratch folders are deleted", || fs::read_dir(world.state("scratch")).unwrap().count() == 0);
    assert_eq!(world.send("a", "cat /tmp/f ~/f /mnt/data/f 2>/dev/null"), "3\n[exit code 1]\n");
}

#[test]
fn no_secret_reaches_a_command_the_provider_or_the_log() {
    let mock = Mock::obedient();
    let world = World::with(&mock, Api::Chat, "auth.kind = \"api-key\"");
    world.ctl(&["login", "mock", "--with-key"]).run_with_stdin(SECRET).ok();
    for file in [
        "work/.env",
        "work/api/.env.local",
        "home/.ssh/id_ed25519",
        "home/.aws/credentials",
        "home/.cargo/credentials.toml",
    ] {
        world.write(file, SECRET);
    }
    world.write("work/.env.example", "fake-secret-example");
    let root = world.path("");
    let search = format!("umount .env; env; cat /proc/*/environ; grep -rs -D skip fake-secre[t] {}", root.display());

    // The last two workspaces hold the home folder and the daemon's own.
    for workspace in ["work", "home", ""].map(|folder| world.path(folder)) {
        let mut send = world.ctl(&["send", "-C", workspace.to_str().unwrap(), &search]);
        let result = send.env("MOCK_API_KEY", SECRET).env("AWS_SECRET_ACCESS_KEY", SECRET).run().ok();
        assert_lacks(&result, SECRET);
        assert_eq!(result.contains("fake-secret-example"), !workspace.ends_with("home"));
    }
    assert_eq!(world.state_files_holding(SECRET), format!("{}\n", world.state("logins/mock.json").display()));
}

#[test]
fn a_command_has_no_network_no_capabilities_and_no_way_to_a_socket() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let _editor = UnixListener::bind(world.path("work/editor.sock")).unwrap();
    let port = mock.url().split([':', '/']).nth(4).unwrap().to_owned();
    let probe = format!(
        "(: > /dev/tcp/127.0.0.1/{port}) 2>/dev/null && echo connected; test -S editor.sock && echo editor; test -S {} && echo daemon; \
         readlink /proc/1/exe 2>/dev/null; grep -c 'CapEff:.0*$' /proc/self/status",
        world.state("run/agentd.sock").display()
    );
    assert_eq!(world.send("c", &probe), "1\n[exit code 0]\n");
    assert_contains(world.ctl(&["send", "--sandbox", "off", &probe]).run().ok(), "connected\neditor\ndaemon\n");
}

#[test]
fn a_command_cannot_rewrite_the_config_even_from_the_home_folder() {
    let mock = Mock::obedient();
    let mut world = World::empty();
    world.agentd_home = world.path("home/.config/agentd");
    world.use_mock(&mock, Api::Chat, "");
    let config = world.read("home/.config/agentd/config.toml");
    let attempts =
        "mv .config moved; mv .config/agentd .config/moved; echo x > .config/agentd/config.toml; touch allowed";
    world.ctl(&["send", "-C", "../home", attempts]).run().ok();
    assert!(world.path("home/allowed").exists());
    assert_eq!(world.read("home/.config/agentd/config.toml"), config);
    assert_contains(world.ctl(&["send", "-C", "../home/.config/agentd", "ls"]).run().exits(2), "agentd's own files");
}

#[test]
fn the_home_folder_is_a_workspace_only_when_named() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("home/diary", "");
    for folder in [world.path("home"), world.path(""), "/".into()] {
        let sent = world.ctl(&["send", "pwd; ls ~"]).current_dir(folder).run();
        assert_eq!(sent.stdout, "/mnt/data\n[exit code 0]\n");
        assert_contains(sent.stderr, "only when named with -C");
    }
    assert_contains(world.ctl(&["send", "-C", "../home", "ls"]).run().ok(), "diary");
}

#[test]
fn a_toolchain_is_mounted_without_the_folders_around_it() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    for file in [
        ".local/bin/tool",
        ".local/lib/part",
        ".local/share/private",
        "project/bin/tool",
        "project/private",
        "private",
        ".ssh/private",
    ] {
        world.write(&format!("home/{file}"), "");
    }
    symlink(world.path("home/project"), world.path("work/planted")).unwrap();
    let path = ["home/.local/bin", "home/project/bin", "home", "home/.local", "home/.ssh", "work/planted"]
        .map(|folder| world.path(folder).display().to_string());
    let found = world
        .ctl(&["send", "cd; find . -type f | sort; touch .local/bin/tool"])
        .env("PATH", format!("{}:/usr/bin:/bin", path.join(":")))
        .run()
        .ok();
    assert!(found.starts_with("./.local/bin/tool\n./.local/lib/part\n./project/bin/tool\ntouch: "), "{found}");
}

#[test]
fn a_cache_inside_a_toolchain_takes_writes_and_keeps_them_from_the_host() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("home/go/bin/tool", "");
    world.write("home/go/pkg/mod/cached", "cached\n");
    let path = format!("{}:/usr/bin:/bin", world.path("home/go/bin").display());
    let send = |command| world.ctl(&["send", command]).env("PATH", &path).run().ok();
    assert_eq!(send("echo new > ~/go/pkg/mod/new; cat ~/go/pkg/mod/*"), "cached\nnew\n[exit code 0]\n");
    assert!(!world.path("home/go/pkg/mod/new").exists());
}

#[test]
fn a_link_left_in_the_private_home_does_not_steer_the_next_container() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("home/tools/bin/tool", "");
    fs::create_dir(world.path("victim")).unwrap();
    world.send("c", &format!("ln -s /oldroot{} ~/tools", world.path("victim").display()));
    let path = format!("{}:/usr/bin:/bin", world.path("home/tools/bin").display());
    assert_contains(world.ctl(&["send", "-c", "c", "ls ~/tools/bin"]).env("PATH", path).run().ok(), "tool\n");
    assert_eq!(fs::read_dir(world.path("victim")).unwrap().count(), 0);
}

#[test]
fn a_project_table_widens_only_its_own_workspace() {
    let mock = Mock::obedient();
    let world = World::empty();
    world.write("sibling/file", "readable");
    world.write("other/file", "");
    let table =
        format!("[projects.{:?}.sandbox]\nread = [\"../sibling\"]\nenv = [\"DATABASE_URL\"]", world.path("work"));
    world.use_mock(&mock, Api::Chat, &table);
    let run = |folder| {
        world
            .ctl(&["send", "-C", folder, "cat ../sibling/file; echo \" ${#DATABASE_URL}\""])
            .env("DATABASE_URL", SECRET)
            .run()
            .ok()
    };
    assert_contains(run("."), "readable 18");
    assert_contains(run("../other"), "No such file or directory\n 0");
    assert_eq!(world.state_files_holding(SECRET), "");
}

#[test]
fn sandbox_off_lasts_one_turn_and_read_only_survives_a_resume() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("home/outside", "");
    assert_contains(world.ctl(&["send", "-c", "c", "--sandbox", "off", "ls ~"]).run().ok(), "outside");
    assert_lacks(world.send("c", "ls ~"), "outside");

    for (mode, resumed) in [("off", "workspace"), ("read-only", "read-only")] {
        world.ctl(&["send", "-c", "c", "--sandbox", mode, "--max-steps", "1", "true"]).run().exits(5);
        assert_eq!(world.ctl(&["resume", "c", "--json"]).run().events()[0]["sandbox"], resumed);
    }
}

#[test]
fn where_no_sandbox_can_start_nothing_runs_and_the_fix_is_named() {
    let mock = Mock::obedient();
    let world = World::with(&mock, Api::Chat, "[sandbox]\nbubblewrap = \"/nonexistent/bwrap\"");
    let stderr = world.ctl(&["send", "touch ran"]).run().exits(1);
    ["/nonexistent/bwrap", "--sandbox off"].iter().for_each(|part| assert_contains(&stderr, part));
    world.stop_daemon();

    // The real bubblewrap, on a system that allows no further user namespace.
    world.use_mock(&mock, Api::Chat, "");
    let restricted = "bwrap --dev-bind / / --unshare-user --disable-userns agentctl send 'touch ran'";
    let stderr = world.script(restricted).run().exits(1);
    ["restricts user namespaces", "--sandbox off"].iter().for_each(|part| assert_contains(&stderr, part));
    assert!(!world.path("work/ran").exists());
}

#[test]
fn the_sandbox_leaves_nothing_in_the_workspace() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    assert_eq!(world.send("c", "mktemp > /dev/null; ls -A"), "[exit code 0]\n");
    world.ctl(&["send", "--detach", "git status; sleep 7009$((1))"]).run().ok();
    eventually("the command runs", || processes_matching("70091") > 0);
    world.kill_daemon();
    assert_eq!(
        fs::read_dir(world.path("work")).unwrap().count() + fs::read_dir(world.path("home")).unwrap().count(),
        0
    );
}

#[test]
fn a_server_in_the_container_is_out_of_reach_of_the_host() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    // The port is the test's own on the host, so a shared network would make the bind fail.
    let host = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listen = format!(
        r#"perl -MIO::Socket -e '$t = IO::Socket::INET->new(Listen => 1, LocalAddr => "{}") or die;
           $u = IO::Socket::UNIX->new(Listen => 1, Local => "$ENV{{HOME}}/build.sock") or die; exit if fork; sleep 600'"#,
        host.local_addr().unwrap()
    );
    assert!(world.send("c", &listen).starts_with("[exit code 0]\n[still running in the background"));
    assert_eq!(world.send("c", "ls ~"), "build.sock\n[exit code 0]\n");
    assert!(!world.path("home/build.sock").exists());
}
