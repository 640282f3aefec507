use std::fs;

use agentd_tests::{chance::*, *};

const NAMES: [&str; 3] = ["a", "b", "fork"];

/// The logs as `export` prints them, or else the error.
fn read_all(world: &World) -> Result<Vec<String>, String> {
    let export = |name| {
        let exported = world.ctl(&["export", name]).run();
        if exported.code == 0 { Ok(exported.stdout) } else { Err(exported.stderr) }
    };
    NAMES.into_iter().map(export).collect()
}

#[test]
fn a_damaged_file_is_never_passed_over_and_repair_keeps_what_can_be_read() {
    let mock =
        Mock::start(|request| if request.last().text == "work" { Reply::shell("seq 9000") } else { Reply::text("ok") })
            .forgetful();
    let (world, mut random) = (World::new(&mock), seeded());
    for command in [
        &["send", "-c", "a", "work"][..],
        &["send", "-c", "b", "work"],
        &["fork", "a", "fork"],
        &["send", "-c", "fork", "work"],
    ] {
        world.ctl(command).run().ok();
    }
    let sound = read_all(&world).unwrap();
    world.stop_daemon();
    world.script("cp -a $AGENTD_HOME/state/store ../sound").run().ok();

    let mut repairs = 0;
    for round in 0..rounds(8, 500) {
        world.script("rm -r $AGENTD_HOME/state/store*; cp -a ../sound $AGENTD_HOME/state/store").run().ok();
        let bodies: Vec<_> =
            fs::read_dir(world.state("store/bodies")).unwrap().map(|file| file.unwrap().path()).collect();
        let file = if round % 2 == 0 { world.state("store/db") } else { random.choice(bodies).unwrap() };
        let mut bytes = fs::read(&file).unwrap();
        let place = random.usize(..bytes.iter().rposition(|byte| *byte != 0).unwrap());
        match round / 2 % 4 {
            0 => bytes.truncate(place),
            1 => bytes.clear(),
            _ => bytes[place] ^= 1 << random.u8(..8),
        }
        if bytes.is_empty() { fs::remove_file(&file) } else { fs::write(&file, &bytes) }.unwrap();

        match read_all(&world) {
            Ok(logs) => assert!(logs == sound, "round {round} was read differently"),
            Err(error) => {
                assert_contains(error, "agentctl doctor --repair");
                assert!(
                    bytes.is_empty() || fs::read(&file).unwrap() == bytes,
                    "round {round} changed the damaged file"
                );
                world.ctl(&["doctor", "--repair"]).run().ok();
                let names: Vec<_> =
                    world.list().iter().map(|listed| listed["name"].as_str().unwrap().to_owned()).collect();
                assert!(round % 2 == 0 || names.len() == NAMES.len());
                for name in names {
                    assert_eq!(world.send(&name, "more"), "ok\n");
                    world.ctl(&["export", &name]).run().ok();
                }
                repairs += 1;
            }
        }
        world.stop_daemon();
    }
    println!("{repairs} repairs; the other damage touched nothing that is in use");
    assert!(repairs > 0);
}
