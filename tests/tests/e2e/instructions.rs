//! AGENTS.md, and the stable prefix that it is part of.

use std::os::unix::fs::symlink;

use agentd_tests::*;

#[test]
fn files_are_joined_from_the_users_own_down_to_the_workspace() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    let files = [
        ("AGENTS.md", "rule above the repository"),
        ("agentd/AGENTS.md", "rule 1"),
        ("work/.git/HEAD", ""),
        ("work/AGENTS.md", "rule 2"),
        ("work/CLAUDE.md", "rule of the fallback"),
        ("work/a/AGENTS.override.md", "rule 3"),
        ("work/a/AGENTS.md", "rule overridden"),
        ("work/a/b/AGENTS.md", " \n"),
        ("work/a/b/CLAUDE.md", "rule 4"),
        ("work/a/b/c/AGENTS.md", "rule below the workspace"),
    ];
    files.iter().for_each(|(path, text)| drop(world.write(path, text)));
    world.ctl(&["send", "-C", "a/b", "hi"]).run().ok();
    let request = mock.last_step();
    let rules: Vec<_> = request.instructions().lines().filter(|line| line.starts_with("rule")).collect();
    assert_eq!(rules, ["rule 1", "rule 2", "rule 3", "rule 4"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    let utf16: Vec<u8> = "\u{feff}Правило\r\nтабы\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (name, content) in [
        ("agents.md", "Правило\nтабы".as_bytes()),
        ("AGENTS.md", "\u{feff}Правило\r\nтабы\r\n".as_bytes()),
        ("AGENTS.md", &utf16),
    ] {
        world.write(&format!("work/{name}"), content);
        world.ctl(&["send", "hi"]).run().ok();
        assert!(mock.last_step().instructions().ends_with(&format!("{name}:\n\nПравило\nтабы")));
    }
}

#[test]
fn a_long_file_is_cut_aloud_and_does_not_crowd_out_a_nearer_one() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.write("work/.git/HEAD", "");
    world.write("work/AGENTS.md", "я rule\n".repeat(20_000));
    world.write("work/a/AGENTS.md", "the near rule");
    assert_contains(world.ctl(&["send", "-C", "a", "hi"]).run().exits(0), "32 KiB");
    let request = mock.last_step();
    assert_contains(request.instructions(), "the near rule");
    assert!(request.instructions().len() < 35_000);
}

#[test]
fn a_link_is_followed_only_to_what_a_command_could_read_itself() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.write("home/token", "fake-secret");
    world.write("work/.env", "fake-secret");
    world.write("work/docs/rules.md", "the linked rule");
    world.script("mkfifo pipe").run().ok();
    for (target, is_read) in [("../home/token", false), (".env", false), ("pipe", false), ("docs/rules.md", true)] {
        let _ = std::fs::remove_file(world.path("work/AGENTS.md"));
        symlink(target, world.path("work/AGENTS.md")).unwrap();
        let stderr = world.ctl(&["send", "hi"]).run().exits(0);
        assert_eq!(stderr.contains("AGENTS.md was not read"), !is_read, "{stderr}");
        assert_eq!(mock.last_step().text().contains("the linked rule"), is_read);
        assert_lacks(mock.last_step().text(), "fake-secret");
    }
}

#[test]
fn the_prefix_stays_byte_identical_through_a_restart_and_a_changed_file() {
    for api in Api::ALL {
        let mock = Mock::replying([Reply::shell("echo hi").reasoning("Hm."), Reply::text("ok").reasoning("So.")]);
        let world = World::with(&mock, api, "");
        world.write("work/AGENTS.md", "old rule");
        world.send("c", "one");
        world.stop_daemon();
        world.send("c", "two");
        world.write("work/AGENTS.md", "new rule");
        world.send("c", "three");

        for pair in mock.steps().windows(2) {
            let earlier = pair[0].body.strip_suffix(b"]}").unwrap();
            assert!(pair[1].body.starts_with(earlier), "{}\n{}", pair[0].json(), pair[1].json());
        }
        let request = mock.last_step();
        let [.., change, last] = request.texts("user")[..] else { panic!() };
        assert!(change.ends_with("new rule") && last == "three");
    }
}
