//! Asking the user about hosts, git writes and commands outside the sandbox.

use agentd_tests::*;
use serde_json::{Value, json};

use crate::{network::server, recall::relaying};

const QUESTION: &str = "Allow it to";

/// `agentctl` on a terminal.
fn at_terminal(world: &World, arguments: &str, prompt: &str) -> Running {
    world.script(&format!("script -qec 'agentctl {arguments}' /dev/null")).env("PROMPT", prompt).start_with_open_stdin()
}

/// Sends a turn from a terminal, gives one answer, and returns the screen.
fn answering(world: &World, conversation: &str, prompt: &str, answer: &str) -> String {
    let mut send = at_terminal(world, &format!("send -c {conversation} \"$PROMPT\""), prompt);
    send.wait_for(QUESTION);
    send.write(format!("{answer}\n").as_bytes());
    send.wait_for("ANSWERED");
    send.finish().ok()
}

/// Like `relaying`, with a last line to wait for.
fn marking() -> Mock {
    Mock::start(|request| match request.last() {
        result if result.role == "tool" => Reply::text(&format!("{}\nANSWERED\n", result.text)),
        message => Reply::call("shell", &message.text),
    })
}

fn outside(command: &str) -> String {
    json!({"command": command, "outside_sandbox": true}).to_string()
}

fn denied(world: &World, conversation: &str, prompt: &str) -> Value {
    world.ctl(&["send", "--json", "-c", conversation, prompt]).run().events().pop().unwrap()["denied"].clone()
}

#[test]
fn with_nobody_to_ask_the_answer_is_no_at_once() {
    let mock = marking();
    let world = World::new(&mock);
    let sent = world.ctl(&["send", "-c", "c", &outside("touch ~/ran")]).run();
    assert_contains(&sent.stdout, "--sandbox off");
    assert_contains(sent.exits(0), "denied: run outside the sandbox: touch ~/ran");
    assert!(!world.path("home/ran").exists() && world.entries("c", "approval_requested").is_empty());
}

#[test]
fn each_answer_covers_its_own_scope_and_nothing_wider() {
    let mock = marking();
    let world = World::new(&mock);
    world.write("elsewhere/file", "");
    let command = outside("echo a | cat && echo >> ~/runs");
    let is_granted = |conversation| denied(&world, conversation, &command) == json!([]);

    assert_contains(answering(&world, "c", &command, "n"), "not allowed");
    answering(&world, "c", &command, "y");
    assert_eq!((is_granted("c"), world.read("home/runs").len()), (false, 1));
    answering(&world, "c", &command, "c");
    assert_eq!([is_granted("c"), is_granted("d")], [true, false]);
    world.ctl(&["rm", "c"]).run().ok();
    answering(&world, "c", &command, "always");
    world.stop_daemon();
    assert!(is_granted("d"));

    for wider in ["echo a | cat", "echo a | cat && echo >> ~/runs; id"] {
        assert_eq!(denied(&world, "d", &outside(wider))[0]["command"], wider);
    }
    assert_contains(world.ctl(&["send", "-C", "../elsewhere", &command]).run().ok(), "not allowed");
    assert_contains(world.ctl(&["send", "--sandbox", "read-only", &command]).run().ok(), "--sandbox workspace");

    let grants = world.ctl(&["grants", "--json"]).run().json();
    assert_eq!((grants.as_array().unwrap().len(), &grants[0]["workspace"]), (1, &json!(world.path("work"))));
    world.ctl(&["grants", "--revoke", &grants[0]["id"].to_string()]).run().ok();
    assert!(!is_granted("d"));
}

#[test]
fn a_connection_waits_for_the_answer_and_a_grant_is_for_that_port_alone() {
    let ((_first, first), (_second, second)) = (server("reached"), server("reached"));
    let mock = marking();
    let world = World::new(&mock);
    let fetch =
        |address: &str, how: &str| json!({"command": format!("curl -sS {how} http://{address}/page")}).to_string();
    assert_contains(answering(&world, "c", &fetch(&first, "--noproxy ,"), "a"), "\"reached\"");
    assert_contains(world.send("d", &fetch(&first, "")), "\"reached\"");
    assert_eq!(denied(&world, "d", &fetch(&second, ""))[0]["host"], second);
    // Without the proxy, the command has failed by the time that the user is asked.
    assert_contains(answering(&world, "c", &fetch(&second, ""), "c"), "run that part again");
    assert_contains(world.send("c", &fetch(&second, "")), "\"reached\"");
}

#[test]
fn with_wait_a_turn_parks_until_somebody_attaches_and_the_first_answer_wins() {
    let mock = marking();
    let world = World::new(&mock);
    let mut send = world.ctl(&["send", "-c", "c", "--json", "--wait", "10m", &outside("echo ran")]).start();
    let request = send.wait_for_event("approval_requested")["seq"].clone();
    assert_eq!(world.list()[0]["status"], "waiting");

    let mut attach = at_terminal(&world, "attach c", "");
    attach.wait_for(QUESTION);
    attach.write(b"what?\n");
    attach.wait_for(QUESTION);
    attach.write(b"y\n");
    assert!(send.finish().events().pop().unwrap()["text"].as_str().unwrap().starts_with("ran\n"));
    let late = world
        .connect()
        .greeted()
        .call("approval/answer", json!({"conversation": "c", "request": request, "answer": "no"}));
    assert_contains(late["error"]["message"].as_str().unwrap(), "answered already");
}

#[test]
fn a_question_ends_with_its_wait_its_last_watcher_or_a_cancel() {
    let mock = marking();
    let world = World::new(&mock);
    assert_contains(world.ctl(&["send", "--wait", "1", &outside("true")]).run().ok(), "not allowed");

    let mut send = at_terminal(&world, "send -c c \"$PROMPT\"", &outside("true"));
    send.wait_for(QUESTION);
    drop(send);
    assert_contains(world.ctl(&["attach", "c"]).run().ok(), "not allowed");

    let mut send = world.ctl(&["send", "-c", "c", "--wait", "1h", &outside("true")]).start();
    send.wait_for("approval is needed");
    world.ctl(&["cancel", "c"]).run().ok();
    send.finish().exits(130);
}

fn repository(world: &World) {
    world.write("home/.gitconfig", "[user]\n\tname = Home Name\n\temail = home@example.org\n[includeIf \"gitdir:~/../work/\"]\n\tpath = unused\n[credential]\n\thelper = fake-secret\n[include]\n\tpath = more\n");
    world.write("home/more", "[User]\r\nName = \"Анна Тест\"\r\n[core]\r\nexcludesFile = ~/ignored\r\n");
    world.write("home/ignored", "*.swp\n");
    world.script("git init -q && mkdir sub && echo a > sub/file && git add . && git commit -qm first && git worktree add -q ../linked").run().ok();
}

#[test]
fn git_reads_everywhere_and_commits_in_the_users_name_once_allowed() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    repository(&world);
    for folder in ["work", "linked", "work/sub"] {
        let send = |flags: &[&str], command: &str| {
            world.ctl(&["send", command]).args(flags).current_dir(world.path(folder)).run().ok()
        };
        let file = if folder.ends_with("sub") { "file" } else { "sub/file" };
        let result = send(
            &[],
            &format!(
                "echo {folder} >> {file}; touch x.swp; git status --short; git diff --stat; git commit -qam second"
            ),
        );
        assert!(result.starts_with(&format!(" M {file}\n sub/file | 1 +\n")), "{result}");
        assert_contains(result, "--git write");

        let result =
            send(&["--git", "write"], "git add -A && git commit -qm second && git status --short && git config -l");
        assert_lacks(&result, "fake-secret");
        let author = world.script("git log -1 --format='%an %ae %s'").current_dir(world.path(folder)).run().ok();
        assert_eq!(author, "Анна Тест home@example.org second\n", "{result}");
    }
}

#[test]
fn git_writes_never_reach_hooks_or_config() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    repository(&world);
    world.script("git remote add origin https://anna:fake-secret@git.invalid/repo").run().ok();
    let before = world.read("work/.git/config");
    let attempts = "common=$(git rev-parse --git-common-dir); own=$(git rev-parse --git-dir); git remote -v; git config core.pager evil; \
                    for path in $common/hooks/pre-commit $common/config $common/worktrees/linked/commondir .git; do echo evil > $path; done; \
                    mv $common/hooks $common/old; echo /tmp > $common/commondir; echo evil > $own/config.worktree";
    for folder in ["work", "linked"] {
        let sent = world.ctl(&["send", "--git", "write", attempts]).current_dir(world.path(folder)).run();
        assert_contains(&sent.stdout, "https://git.invalid/repo");
        assert_contains(sent.exits(0), "commondir appeared");
        assert_eq!(
            world
                .script("grep -rlw evil .git ../linked/.git | grep -v blocked; git -C ../linked status --short")
                .run()
                .ok(),
            ""
        );
        assert_eq!(world.read("work/.git/config"), before);
    }
}

#[test]
fn an_approved_git_write_works_at_the_next_step_and_for_that_turn_only() {
    let commit = Reply::shell("git commit -q --allow-empty -m approved");
    let mock = Mock::replying([commit.clone(), commit.clone(), Reply::text("ANSWERED\n"), commit, Reply::text("ok")]);
    let world = World::new(&mock);
    repository(&world);
    answering(&world, "c", "go", "y");
    assert_eq!(denied(&world, "c", "again"), json!([{"kind": "git", "allow_with": "--git write"}]));
    assert_eq!(world.script("git log --format=%s").run().ok(), "approved\nfirst\n");
}

#[test]
fn a_made_up_git_file_opens_no_other_repository() {
    let mock = relaying();
    let world = World::new(&mock);
    repository(&world);
    world.write("other/.git", format!("gitdir: {}", world.path("work/.git/worktrees/linked").display()));
    let list = format!("shell {}", json!({"command": format!("ls {}", world.path("work/.git").display())}));
    assert_contains(world.ctl(&["send", "-C", "../other", &list]).run().ok(), "No such file");
}

#[test]
fn a_refused_write_names_the_path_and_the_setting() {
    let mock = Mock::obedient();
    let result = World::new(&mock).send("c", "touch /usr/made");
    ["/usr/made", "`write` under [sandbox]"].iter().for_each(|part| assert_contains(&result, part));
}
