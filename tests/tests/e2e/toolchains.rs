//! Real cargo, npm, pip, git and curl in the sandbox. The packages are made by the test and served by
//! it, except pytest, which pip fetches in the usual way.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use agentd_tests::*;

const NOBODY: u32 = 65534;

/// Serves the world's `site` folder.
struct Site(Child, String);

impl Site {
    fn start(world: &World) -> Self {
        let mut server = world.command(tool("python3"));
        server.args(["-u", "-m", "http.server", "--bind", "127.0.0.1", "0", "--directory"]).arg(world.path("site"));
        let mut server = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let address = line.split("//").nth(1).unwrap().split('/').next().unwrap().to_owned();
        Self(server, address)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The real program behind any shim.
fn tool(name: &str) -> PathBuf {
    let ask = match name {
        "python3" => "python3 -c 'import sys; print(sys.executable)'".to_owned(),
        "cargo" => "echo $(rustc --print sysroot)/bin/cargo".to_owned(),
        _ => format!("command -v {name}"),
    };
    String::from_utf8(Command::new("bash").args(["-c", &ask]).output().unwrap().stdout).unwrap().trim().into()
}

fn path_with(first: &[PathBuf]) -> String {
    let tools = ["python3", "npm", "cargo"].map(|name| tool(name).parent().unwrap().to_owned());
    env::join_paths(first.iter().cloned().chain(tools).chain(["/usr/bin".into(), "/bin".into()]))
        .unwrap()
        .into_string()
        .unwrap()
}

/// A crate, an npm package, a wheel and a git repository, all called `dep`, and projects that use them.
const PUBLISH: &str = r#"set -e; cd ..; mkdir -p make site/{3/d,dep,simple/dep}; cd make
mkdir -p dep-1.0.0/src package dep-1.0.dist-info
printf '[package]\nname = "dep"\nversion = "1.0.0"\nedition = "2021"\n' > dep-1.0.0/Cargo.toml
echo 'pub const N: u8 = 7;' > dep-1.0.0/src/lib.rs
tar -czf ../site/dep.crate dep-1.0.0
echo "{\"dl\": \"http://$SITE/{crate}.crate\"}" > ../site/config.json
echo "{\"name\": \"dep\", \"vers\": \"1.0.0\", \"deps\": [], \"features\": {}, \"cksum\": \"$(sha256sum < ../site/dep.crate | cut -c-64)\"}" > ../site/3/d/dep
echo '{"name": "dep", "version": "1.0.0"}' > package/package.json; echo 'module.exports = 7' > package/index.js
tar -czf ../site/dep.tgz package
echo 'N = 7' > dep.py; : > dep-1.0.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n' > dep-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > dep-1.0.dist-info/WHEEL
python3 -m zipfile -c ../site/simple/dep/dep-1.0-py3-none-any.whl dep.py dep-1.0.dist-info
git init -q . && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m first
git clone -q --bare . ../site/dep.git && git -C ../site/dep.git update-server-info

cd ../work; mkdir -p src ~/.cargo ~/.config/pip
printf '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\ndep = { version = "1", registry = "mine" }\n' > Cargo.toml
echo '#[test] fn seven() { assert_eq!(dep::N, 7); }' > src/lib.rs
echo "{\"dependencies\": {\"dep\": \"http://$SITE/dep.tgz\"}, \"scripts\": {\"test\": \"node -p 'require(\\\"dep\\\") + \\\" from npm\\\"'\"}}" > package.json
printf 'import dep\ndef test_seven():\n    assert dep.N == 7\n' > test_app.py
printf "[registries.mine]\nindex = \"sparse+http://$SITE/\"\ntoken = \"fake-secret\"\n[net]\nretry = 0\n" > ~/.cargo/config.toml
printf "registry=http://$SITE/\n//$SITE/:_authToken=fake-secret\n" > ~/.npmrc
printf "[global]\nindex-url = http://anna@work:fake-secret@$SITE/simple\n" > ~/.config/pip/pip.conf
"#;

const NPM: &str = "npm --no-audit --no-fund --no-update-notifier --fetch-retries 0";

fn publish(world: &World) -> Site {
    fs::create_dir(world.path("site")).unwrap();
    let site = Site::start(world);
    world.script(PUBLISH).env("SITE", &site.1).env("PATH", path_with(&[])).run().ok();
    site
}

#[test]
#[ignore = "needs cargo, npm and Python"]
fn toolchain_clients_reach_an_allowed_server_through_the_proxy_and_not_another() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let site = publish(&world);
    // Without no_proxy, loopback goes through the proxy as any other host would.
    let clients = format!(
        "unset no_proxy NO_PROXY; rm -rf node_modules package-lock.json Cargo.lock; for client in 'curl -f {0}/config.json' 'git clone {0}/dep.git /tmp/git' \
         'python3 -m pip install --disable-pip-version-check --retries 0 --no-cache-dir -t /tmp/pip dep' '{NPM} install --cache /tmp/npm' 'cargo fetch'; do \
         $client > /tmp/log 2>&1 && echo -n + || echo -n -; done; cat ~/.npmrc ~/.cargo/config.toml ~/.config/pip/pip.conf",
        format_args!("http://{}", site.1)
    );
    for (name, allowed, expected) in
        [("other", "127.0.0.1:9", "-----"), ("allowed", &site.1, "+++++"), ("packages", "@packages", "+++++")]
    {
        let result =
            world.ctl(&["send", "-c", name, "--allow-host", allowed, &clients]).env("PATH", path_with(&[])).run().ok();
        assert!(result.starts_with(expected), "{name}: {result}");
        assert_lacks(result, "fake-secret");
        assert!(world.entries(name, "network").len() >= 4);
    }
    // What the commands downloaded stayed with the workspace.
    assert!(!world.path("home/.cargo/registry").exists());
}

#[test]
#[ignore = "needs cargo, npm and Python"]
fn toolchain_tests_run_offline_from_the_hosts_caches_and_are_not_rebuilt() {
    let users = if rustix::process::geteuid().is_root() { vec![None, Some(NOBODY)] } else { vec![None] };
    for (user, has_overlays) in users.into_iter().flat_map(|user| [(user, true), (user, false)]) {
        let mock = Mock::obedient();
        let world = World::new(&mock);
        let site = publish(&world);
        // As a user has them: toolchains in the home folder, and dependencies fetched once.
        let [rust, python] =
            ["cargo", "python3"].map(|name| tool(name).canonicalize().unwrap().ancestors().nth(2).unwrap().to_owned());
        let install = format!(
            "set -e; cp -al {rust:?} ~/rust || cp -a {rust:?} ~/rust; python=python3; if [ {python:?} != /usr ]; then mkdir -p ~/.pyenv/versions; \
             cp -al {python:?} ~/.pyenv/versions/3 || cp -a {python:?} ~/.pyenv/versions/3; python=~/.pyenv/versions/3/bin/python3; fi; \
             $python -m venv --without-pip .venv; python3 -m pip --disable-pip-version-check --python .venv/bin/python install -q dep; \
             cargo fetch; {NPM} install; mkdir ../bin; cp {:?} {:?} ../bin",
            program("agentd"),
            program("agentctl")
        );
        world.script(&install).env("PATH", path_with(&[])).run().ok();
        let mut pip = Command::new(tool("python3"));
        pip.args(["-m", "pip", "--disable-pip-version-check", "--python"])
            .arg(world.path("work/.venv/bin/python"))
            .args(["install", "-q", "pytest"])
            .run()
            .ok();
        drop(site);

        if !has_overlays {
            world.write(
                "bin/old-bwrap",
                "#!/bin/sh\ncase \"$*\" in *--overlay*) echo 'Unknown option' >&2; exit 1;; esac\nexec bwrap \"$@\"\n",
            );
            world.use_mock(&mock, Api::Chat, &format!("[sandbox]\nbubblewrap = {:?}", world.path("bin/old-bwrap")));
        }
        // The toolchains are links to the machine's own files, so those keep their owner.
        let hand_over = format!(
            "chmod -R a+x ../bin; find .. -path ../home/rust -prune -o -path ../home/.pyenv -prune -o -exec chown -h {} {{}} +",
            user.unwrap_or(0)
        );
        world.script(if user.is_some() { &hand_over } else { "chmod -R a+x ../bin" }).run().ok();
        let ctl = |arguments: &[&str]| {
            let mut command = world.command(world.path("bin/agentctl"));
            command
                .args(arguments)
                .env("PATH", path_with(&[world.path("work/.venv/bin"), world.path("home/rust/bin")]));
            user.inspect(|user| _ = command.uid(*user).gid(*user));
            command.run().ok()
        };

        let reinstall = if has_overlays { format!("{NPM} ci --offline &&") } else { String::new() };
        let first = ctl(&[
            "send",
            &format!("cargo test --lib && {reinstall} {NPM} test && pytest -q && touch ~/.cargo/registry/private"),
        ]);
        ["Compiling dep", "1 passed; 0 failed", "7 from npm", "1 passed in", "[exit code 0]"]
            .iter()
            .for_each(|part| assert_contains(&first, part));
        let second = ctl(&["send", "cargo test --lib"]);
        assert!(second.contains("1 passed") && !second.contains("Compiling"), "{second}");
        assert!(!world.path("home/.cargo/registry/private").exists());
        ctl(&["daemon", "stop"]);
    }
}
