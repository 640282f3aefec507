use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use agentd_tests::*;
use serde_json::{Value, json};

use super::obedient;

fn send(world: &World, arguments: &[&str]) -> Value {
    let sent = world.ctl(&[&["send", "-c", "c", "--json"], arguments].concat()).run();
    let finished = sent.events().pop().unwrap();
    assert_eq!(sent.code, 0, "{finished}");
    finished
}

fn produced(finished: &Value) -> Vec<&str> {
    finished["files"].as_array().into_iter().flatten().map(|file| file["path"].as_str().unwrap()).collect()
}

#[test]
fn the_model_gets_a_map_with_tables_and_small_text_but_no_rows() {
    let mock = obedient();
    let world = World::new(&mock);
    let rows: String = (1..=3000).map(|number| format!("north,{number}\n")).collect();
    world.write("work/it's Q1.csv", format!("Region,Units sold\n{rows}"));
    world.write("work/notes.md", "Mind the ``` gap");
    world.write("work/a/notes.md", "a long log\n".repeat(5000));
    world.write("work/dot.png", b"\x89PNG\r\n\x1a\n");
    let files = ["it's Q1.csv", "notes.md", "a/notes.md", "dot.png"].map(|file| ["-f", file]).concat();
    let query = "tables query 'select sum(units_sold) n from it_s_q1'; wc -l < /mnt/data/notes-2.md";
    let sent = world.ctl(&[&["send", "-c", "c", "--json", query], &*files].concat()).run();
    let finished = sent.events().pop().unwrap();
    assert_eq!((&finished["text"], produced(&finished)), (&json!("n\n4501500\n5000\n[exit code 0]"), vec![]));

    let first = &mock.steps()[0];
    let map = "- it's Q1.csv: CSV, 31.9 kB\n  table it_s_q1, 3000 rows: region TEXT, units_sold INTEGER\n\
               - notes.md: text, 16 B\n- notes-2.md: text, 55.0 kB\n- dot.png: image, 8 B\n";
    assert_contains(first.instructions(), map);
    assert_contains(first.text(), "file notes.md:\n````\nMind the ``` gap\n````");
    assert_contains(first.json().to_string(), "data:image/png;base64,iVBORw0KGgo=");
    ["north", "a long log"].iter().for_each(|part| assert_lacks(first.text(), part));

    // The map outlasts a restart unchanged, and nothing is attached twice.
    world.stop_daemon();
    world.send("c", "true");
    assert_eq!((world.entries("c", "attached").len(), mock.last_step().instructions()), (1, first.instructions()));
    assert_eq!(fs::read_dir(world.state("inbox")).unwrap().count(), 0);
}

#[test]
fn a_sqlite_file_is_described_and_a_table_that_fails_is_explained() {
    let mock = obedient();
    let world = World::new(&mock);
    world.send("c", "tables --db shop.db query 'create table stock (item TEXT, n); insert into stock values (1, 2)'");
    world.write("work/ru.csv", b"\xe3\xee\xf0\xee\xe4;n\n\xd3\xf4\xe0;1\n");
    let retry = "tables import --encoding windows-1251 $AGENTD_DATA/ru.csv; tables query 'select * from ru'";
    let sent = world.ctl(&["send", "--sandbox", "off", "-f", "shop.db", "-f", "ru.csv", retry]).run();
    assert_contains(&sent.stderr, "row 1 is not UTF-8. Import it with --encoding: windows-1251");
    assert_contains(sent.ok(), "город,n\nУфа,1\n");
    assert_contains(mock.last_step().instructions(), "table stock, 1 rows: item TEXT, n\n");
    assert_contains(mock.last_step().instructions(), "row 1 is not UTF-8");
}

#[test]
fn piped_input_is_included_if_it_fits_the_window_and_is_a_file_either_way() {
    let mock = obedient();
    let world = World::with(&mock, Api::Chat, "context_window = 100000");
    let send = |command, input: &str| world.ctl(&["send", command]).run_with_stdin(input).ok();
    assert!(send("wc -l < /mnt/data/stdin", &"a line\n".repeat(10_000)).starts_with("10000\n"));
    assert_eq!(mock.last_step().text().matches("a line").count(), 10_000);
    assert!(send("wc -l < /mnt/data/stdin", &"a line\n".repeat(100_000)).starts_with("100000\n"));
    assert_lacks(mock.last_step().text(), "a line");
    assert!(
        send("tables query 'select sum(b) from stdin'", &format!("a,b\n{}", "x,2\n".repeat(10_000))).contains("20000")
    );
    assert!(send("od -c /mnt/data/stdin", "a\0b").contains("a  \\0   b"));
    assert_contains(world.script("agentctl send -f <(echo piped) 'cat /mnt/data/*'").run().ok(), "piped");
    assert_eq!(fs::read_dir(world.state("spool")).unwrap().count(), 0);
}

#[test]
fn a_turn_without_tools_gets_the_text_itself() {
    let mock = Mock::answering("Fine.");
    let world = World::new(&mock);
    world.write("work/a.csv", "a,b\n1,2\n");
    world.ctl(&["send", "--no-tools", "-f", "a.csv", "Look"]).run().ok();
    assert_contains(mock.last_step().text(), "a,b\n1,2");
    assert_lacks(mock.last_step().text(), "/mnt/data");
}

#[test]
fn a_turn_names_what_it_made_and_copies_overwrite_nothing() {
    let mock = obedient();
    let world = World::new(&mock);
    world.write("work/given.txt", "given");
    world.write("home/private", "fake-secret");
    let private = world.path("home/private");
    let make = format!(
        "cd /mnt/data; mkdir d; echo 1 > d/a.txt; echo > .hidden; ln -s {} link; mkfifo pipe",
        private.display()
    );
    let first = send(&world, &["-f", "given.txt", &make]);
    assert_eq!(produced(&first).into_iter().map(|path| fs::read_to_string(path).unwrap()).collect::<Vec<_>>(), ["1\n"]);
    assert_eq!(produced(&send(&world, &["true"])), [""; 0]);

    world.write("work/out/given.txt", "mine");
    let script = "umask 022; agentctl send -c c --json -o out 'cd /mnt/data; echo 2 >> given.txt; echo 2 > d/a.txt'";
    let second = world.script(script).run().events().pop().unwrap();
    assert_eq!(
        produced(&second),
        ["work/out/d/a.txt", "work/out/given-2.txt"].map(|path| world.path(path).display().to_string())
    );
    assert_eq!([world.read("work/out/given.txt"), world.read("work/out/given-2.txt")], ["mine", "given2\n"]);
    let mode = |path| world.path(path).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode("work/out/d"), mode("work/out/d/a.txt")], [0o755, 0o644]);

    // A command cannot lead the copy elsewhere.
    let redirect = format!("ln -s {} new; echo > /mnt/data/planted", world.path("home").display());
    assert_contains(world.ctl(&["send", "-o", "new", &redirect]).run().exits(1), "cannot copy");
    assert!(!world.path("home/planted").exists());
    assert_contains(world.ctl(&["send", "--ephemeral", "echo > /mnt/data/a"]).run().exits(0), "-o DIR keeps them");
}

#[test]
fn files_are_put_listed_and_got() {
    let mock = obedient();
    let world = World::new(&mock);
    let files = |arguments: &[&str]| world.ctl(&[&["files"], arguments].concat()).run();
    world.send("c", "true");
    for number in [1, 2] {
        world.write("work/t.csv", format!("n\n{number}\n"));
        files(&["put", "c", "t.csv"]).ok();
        assert!(world.send("c", "tables query 'select n from t'").starts_with(&format!("n\n{number}\n[")));
    }
    assert_eq!(files(&["list", "c", "--json"]).json()["files"][0], json!({"path": "t.csv", "bytes": 4}));
    assert_eq!(files(&["get", "c", "t.csv"]).ok().trim(), world.path("work/t-2.csv").to_str().unwrap());
    assert_contains(files(&["get", "c", "../../config.toml"]).exits(2), "there is no file");

    // A fork has copies of its own, and does not take them for its work.
    world.ctl(&["fork", "c", "f"]).run().ok();
    world.ctl(&["rm", "c"]).run().ok();
    let finished =
        world.ctl(&["send", "-c", "f", "--json", "tables query 'select n from t'"]).run().events().pop().unwrap();
    assert_eq!((&finished["text"], produced(&finished)), (&json!("n\n2\n[exit code 0]"), vec![]));
    world.ctl(&["rm", "f"]).run().ok();
    assert!(["data", "records"].iter().all(|kind| fs::read_dir(world.state(kind)).unwrap().count() == 0));
}

#[test]
fn a_file_that_cannot_be_staged_is_refused_before_the_turn() {
    let world = World::new(&obedient());
    symlink(world.write("home/.ssh/id", "fake-secret"), world.path("work/report.csv")).unwrap();
    ["work/live.db", "work/live.db-wal"].iter().for_each(|file| drop(world.write(file, "x")));
    for (file, problem) in [
        ("live.db", "in its -wal file"),
        ("missing", "No such file"),
        (".", "name it with -C"),
        ("report.csv", "it is a link to"),
    ] {
        assert_contains(world.ctl(&["send", "-f", file, "true"]).run().exits(2), problem);
    }
    world.ctl(&["send", "-m", "unknown/m", "-f", "live.db-wal", "true"]).run().exits(2);
    assert_eq!((world.list().len(), fs::read_dir(world.state("inbox")).unwrap().count()), (0, 0));
}

#[test]
fn a_queued_turn_keeps_its_file_through_a_crash_and_the_loss_of_the_original() {
    let mock = obedient();
    let world = World::new(&mock);
    world.ctl(&["send", "-c", "c", "--detach", "touch started; sleep 600"]).run().ok();
    let original = world.write("work/t.csv", "n\n7\n");
    world.ctl(&["send", "-c", "c", "--detach", "-f", "t.csv", "tables query 'select n from t'"]).run().ok();
    fs::remove_file(original).unwrap();
    eventually("the first command runs", || world.path("work/started").exists());
    world.kill_daemon();
    assert_contains(world.ctl(&["attach", "c"]).run().ok(), "n\n7\n");
}
