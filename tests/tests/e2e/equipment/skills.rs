use std::os::unix::fs::symlink;

use agentd_tests::*;
use serde_json::{Value, json};

use super::obedient;

fn write_skill(world: &World, folder: &str, description: &str, body: &str) {
    let name = folder.rsplit('/').next().unwrap();
    world.write(&format!("{folder}/SKILL.md"), format!("---\nname: {name}\ndescription: {description}\n---\n{body}\n"));
}

fn list(world: &World) -> Value {
    world.ctl(&["skill", "list", "--json"]).run().json()
}

/// Made by hand, since an archiver would refuse some of the names.
fn zip(world: &World, files: &[(&str, &[u8])]) -> Vec<u8> {
    let (mut archive, mut directory) = (Vec::new(), Vec::new());
    for (name, content) in files {
        world.write("raw", content);
        world.script("gzip -1nf ../raw").run().ok();
        let gzip = std::fs::read(world.path("raw.gz")).unwrap();
        let (deflated, trailer) = gzip[10..].split_at(gzip.len() - 18);
        let sizes = [&trailer[..4], &(deflated.len() as u32).to_le_bytes(), &trailer[4..]].concat();
        let common = [&[20, 0, 0, 0, 8, 0, 0, 0, 33, 0], &*sizes, &(name.len() as u32).to_le_bytes()].concat();
        let offset = (archive.len() as u32).to_le_bytes();
        directory.extend([b"PK\x01\x02\x14\0", &*common, &[0; 10], &offset, name.as_bytes()].concat());
        archive.extend([b"PK\x03\x04", &*common, name.as_bytes(), deflated].concat());
    }
    let count = (files.len() as u16).to_le_bytes();
    let [size, offset] = [directory.len(), archive.len()].map(|number| (number as u32).to_le_bytes());
    [&*archive, &directory, b"PK\x05\x06\0\0\0\0", &count, &count, &size, &offset, &[0, 0]].concat()
}

#[test]
fn a_linked_skill_with_a_folded_description_is_listed_whole_and_read_only() {
    let mock = obedient();
    let world = World::new(&mock);
    write_skill(&world, "dotfiles/poems", ">\n  Writes poems.\n  Use for verse.", "RHYME");
    world.write("dotfiles/poems/.env", "TOKEN=fake-token");
    world.write("home/.agents/skills/README", "");
    symlink(world.path("dotfiles/poems"), world.path("home/.agents/skills/poems")).unwrap();
    world.write("home/.claude/.credentials.json", "fake-token");
    world.write(
        "home/.claude/skills/Odd One/SKILL.md",
        "\u{feff}---\r\ndescription: Use when: it's odd\r\nx: [\r\n---\r\n",
    );
    world.write(
        "home/.codex/skills/manual/SKILL.md",
        "---\ndescription: By hand\ndisable-model-invocation: true\n---\n",
    );

    let result = world.send("c", "cd /run/agentd/skills; ls; grep -r -e RHYME -e fake-token . ~; touch poems/new");
    assert!(result.starts_with("odd-one\npoems\n"), "{result}");
    ["SKILL.md:RHYME", "Read-only file system"].iter().for_each(|part| assert_contains(&result, part));
    assert_lacks(&result, "fake-token");
    let first = &mock.steps()[0];
    assert_contains(first.instructions(), "- poems: Writes poems. Use for verse. (/run/agentd/skills/poems/SKILL.md)");
    assert_contains(first.instructions(), "- odd-one: Use when: it's odd (");
    ["RHYME", "By hand"].iter().for_each(|part| assert_lacks(first.instructions(), part));

    world.ctl(&["send", "--skill", "manual", "--sandbox", "off", "true"]).run().ok();
    let path = world.path("home/.codex/skills/manual/SKILL.md");
    assert_contains(mock.last_step().instructions(), format!("- manual: By hand ({})", path.display()));
    assert_contains(mock.last_step().instructions(), "The user asks you to use manual.");
}

#[test]
fn a_skill_that_cannot_be_read_is_named_and_the_others_load() {
    let mock = obedient();
    let world = World::new(&mock);
    write_skill(&world, "work/.agents/skills/group/good", "The project's", "");
    write_skill(&world, "home/.agents/skills/good", "The user's", "");
    world.write("work/.agents/skills/bare/SKILL.md", "# No front matter");
    world.write("work/.agents/skills/mute/SKILL.md", "---\nname: mute\n---");
    write_skill(&world, "home/private", "fake-secret", "");
    symlink(world.path("home/private"), world.path("work/.agents/skills/link")).unwrap();
    write_skill(&world, "home", "The whole home folder", "");
    world.write("home/.ssh/id", "fake-secret");
    symlink(world.path("home"), world.path("home/.agents/skills/home")).unwrap();

    let sent = world.ctl(&["send", "true"]).run().exits(0);
    let listed = world.ctl(&["skill", "list"]).run().exits(0);
    for problem in [
        "bare/SKILL.md was not loaded: it must start with front matter",
        "mute/SKILL.md was not loaded: its front matter has no description",
        "link/SKILL.md was not loaded: it is a link that leads out",
        "home/SKILL.md was not loaded: its folder holds credentials",
        "home/.agents/skills/good is hidden by",
    ] {
        [&sent, &listed].iter().for_each(|said| assert_contains(said, problem));
    }
    let path = world.path("work/.agents/skills/group/good/SKILL.md");
    assert_contains(mock.last_step().instructions(), format!("folder.\n- good: The project's ({})", path.display()));
    assert_eq!(list(&world)["skills"].as_array().unwrap().len(), 1);
}

#[test]
fn added_versions_never_change_and_a_turn_gets_the_default_or_the_one_named() {
    let mock = obedient();
    let world = World::new(&mock);
    let ctl = |arguments: &[&str]| world.ctl(&[&["skill"], arguments].concat()).run();
    write_skill(&world, "report", "Reports", "FIRST");
    assert_eq!(ctl(&["add", "../report"]).ok(), "report@1\n");
    write_skill(&world, "report", "Reports", "EDITED");
    let manifest = b"---\nname: report\ndescription: Reports\n---\nSECOND\n";
    let files: [(_, &[u8]); 3] = [("r\\SKILL.md", manifest), ("r/run", b"#!/bin/sh\necho ran"), ("__MACOSX/._r", b"")];
    world.write("work/r.zip", zip(&world, &files));
    assert_eq!(ctl(&["add", "r.zip"]).ok(), "report@2\n");

    let read = "cd /run/agentd/skills/report; tail -n 1 SKILL.md; ./run";
    assert!(world.send("c", read).starts_with("SECOND\nran\n"));
    assert!(world.ctl(&["send", "-c", "c", "--skill", "report@1", read]).run().ok().starts_with("FIRST\n"));
    ctl(&["default", "report@1"]).ok();
    assert!(world.send("c", read).starts_with("FIRST\n"));
    assert_eq!(ctl(&["show", "report@2", "--json"]).json()["files"], json!(["SKILL.md", "run"]));

    ctl(&["rm", "report@2"]).ok();
    assert_eq!(ctl(&["add", "--keep-default", "../report"]).ok(), "report@3\n");
    let listed = &list(&world)["skills"][0];
    assert_eq!((&listed["version"], &listed["versions"]), (&json!(1), &json!([1, 3])));
    assert_contains(world.ctl(&["send", "--skill", "report@2", "x"]).run().exits(2), "no version 2, only [1, 3]");
    ctl(&["rm", "report"]).ok();
    assert_eq!(list(&world), json!({"skills": [], "problems": []}));
    assert_contains(world.ctl(&["send", "--skill", "report", "x"]).run().exits(2), "there is no skill `report`");
}

#[test]
fn a_zip_that_escapes_or_unpacks_to_too_much_is_refused() {
    let world = World::new(&obedient());
    let manifest: (_, &[u8]) = ("SKILL.md", b"---\nname: a\ndescription: b\n---\n");
    let absolute = world.path("escaped").display().to_string();
    let huge = vec![0; 51 << 20];
    for (file, problem) in [
        (("../../../../../escaped", &b"x"[..]), "leads out"),
        (("a\\..\\..\\escaped", b"x"), "leads out"),
        ((&absolute, b"x"), "leads out"),
        (("zeros", &huge), "more than 50 MiB"),
    ] {
        world.write("work/a.zip", zip(&world, &[manifest, file]));
        assert_contains(world.ctl(&["skill", "add", "a.zip"]).run().exits(2), problem);
    }
    assert!(!world.path("escaped").exists() && !world.state("skills").exists());
}

#[test]
fn many_skills_take_a_small_part_of_the_window() {
    let mock = obedient();
    let world = World::with(&mock, Api::Responses, "context_window = 32000");
    for number in 0..100 {
        write_skill(&world, &format!("home/.agents/skills/s{number:02}"), &"Does many things. ".repeat(50), "");
    }
    assert_contains(world.ctl(&["send", "--skill", "s99", "true"]).run().exits(0), "skills do not fit");
    assert_contains(mock.last_step().instructions(), "- s99: Does many");
    assert!(mock.last_step().instructions().len() < 4500);
}

#[test]
fn a_large_skill_that_is_read_again_after_a_compaction_causes_no_second_one() {
    let mock = Mock::start(|request| match request.last().role {
        _ if request.is_summary() => Reply::text("A summary."),
        "tool" => Reply::text("Read."),
        _ => Reply::shell("cat /run/agentd/skills/large/SKILL.md"),
    })
    .with_window(16_000);
    let world = World::with(&mock, Api::Chat, "context_window = 16000");
    write_skill(&world, "home/.agents/skills/large", "Large", &"Mind this rule, always. ".repeat(4000));
    world.send("c", "first");
    world.ctl(&["compact", "c"]).run().ok();
    let summaries = mock.summaries().len();
    world.send("c", "again");
    assert_contains(mock.last_step().instructions(), "- large: Large");
    assert_contains(&mock.last_step().last().text, "Mind this rule");
    assert_eq!((world.entries("c", "compaction").len(), mock.summaries().len()), (1, summaries));
}
