//! `agentctl doctor`.

use agentd_tests::*;
use serde_json::Value;

use crate::login::support::*;

/// The details of the checks that fail, each after its name.
fn failures(world: &World) -> Vec<String> {
    let doctor = world.ctl(&["doctor", "--json"]).run();
    let findings: Vec<Value> = serde_json::from_str(&doctor.stdout).unwrap();
    let failed = findings.iter().filter(|finding| finding["ok"] == false);
    let failures: Vec<_> =
        failed.map(|finding| format!("{}: {}", finding["check"].as_str().unwrap(), finding["detail"])).collect();
    assert_eq!(doctor.code, i32::from(!failures.is_empty()));
    failures
}

#[test]
fn each_failure_is_found_alone_and_comes_with_its_fix() {
    let mut idp = Idp::start(3600);
    idp.mock = idp.mock.with_page("/v1/models", serde_json::json!({"data": [{"id": "m"}]}));
    let world = idp.signed_in();
    let report = world.ctl(&["doctor"]).run().ok();
    ["socket", "config", "store", "a command ran in it", "OAuth; it lists 1 models"]
        .iter()
        .for_each(|part| assert_contains(&report, part));

    let config = world.read("agentd/config.toml");
    let only_failure = |check: &str, fix: &str| {
        let failures = failures(&world);
        assert!(failures.len() == 1 && failures[0].starts_with(check) && failures[0].contains(fix), "{failures:?}");
    };
    world.configure(&format!("{config}\n[sandbox]\nbubblewrap = \"/nowhere/bwrap\""));
    only_failure("sandbox", "`bubblewrap` package");
    world.configure("nonsense");
    only_failure("config", "config.toml:1");
    world.stop_daemon();
    only_failure("config", "config.toml:1");
    world.configure("");
    only_failure("model", "agentctl login");
    world.configure(&config);
    idp.state().accepts_nothing = true;
    only_failure("login work", "agentctl login work");
}

/// A mount namespace stands in for Ubuntu: it has the kernel's switch, and a scratch `/etc`.
#[test]
#[ignore = "needs root"]
fn root_where_apparmor_restricts_namespaces_one_sudo_step_installs_the_profile() {
    let world = World::empty();
    world.write("etc/apparmor.d/.keep", "");
    install_script(&world, "sudo", "exec \"$@\"");
    install_script(&world, "apparmor_parser", "cat > ~/loaded");
    let refusal = "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1";
    install_script(
        &world,
        "bwrap",
        &format!("[ -e {} ] || {{ {refusal}; }}\nexec /usr/bin/bwrap \"$@\"", world.path("home/loaded").display()),
    );
    world.configure(&format!("[sandbox]\nbubblewrap = {:?}", world.path("tools/bwrap")));
    world.ctl(&["daemon", "start"]).run().ok();
    let on_ubuntu =
        "mount -t tmpfs none /proc/sys/kernel && echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns";
    let doctor = format!(
        "unshare -m sh -c '{on_ubuntu} && mount --bind ../etc /etc && PATH=$PWD/../tools:$PATH agentctl doctor --sandbox'"
    );

    assert_contains(world.script(&doctor).run().stdout, "agentctl doctor --apparmor-profile | sudo sh -c");
    assert!(!world.path("home/loaded").exists());
    on_terminal(&world, &doctor, "y\n", "a command ran in it");
    let profile = world.ctl(&["doctor", "--apparmor-profile"]).run().ok();
    assert_eq!([world.read("home/loaded"), world.read("etc/apparmor.d/agentd-bwrap")], [profile.clone(), profile]);
}

#[test]
#[ignore = "needs apparmor_parser 4"]
fn apparmor_parser_takes_the_profile() {
    let world = World::empty();
    let parse =
        "agentctl doctor --apparmor-profile | PATH=/usr/sbin:/sbin apparmor_parser --skip-kernel-load --skip-cache";
    world.script(parse).run().ok();
}
