//! The scripts in `contrib/examples`, and completion in a real shell.

use std::process::Command;

use agentd_tests::*;

fn with_examples(world: &World, script: &str) -> Command {
    let mut command = world.script(script);
    command.env("EXAMPLES", concat!(env!("CARGO_MANIFEST_DIR"), "/../contrib/examples"));
    command
}

#[test]
fn the_cron_job_runs_once_a_day_in_its_folder_and_is_quiet_unless_it_fails() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let job = |folder| {
        with_examples(&world, &format!("cd; \"$EXAMPLES/nightly\" {folder} 'echo ran >> runs; cat runs'")).run()
    };
    for _ in 0..2 {
        let ran = job("../work");
        assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (0, "ran\n[exit code 0]\n", ""));
    }
    assert_eq!(world.read("work/runs"), "ran\n");
    assert_contains(job("absent").exits(2), "cannot work in");
}

#[test]
fn the_batch_answers_each_file_and_redoes_only_the_failures() {
    let mock = Mock::start(|request| match request.last().text.strip_prefix("Say it\n\n").unwrap() {
        "bad" => Reply::error(400, "bad", "No"),
        text => Reply::text(&text.to_uppercase()),
    });
    let world = World::new(&mock);
    for (name, text) in [("a b.txt", "one"), ("-$(x)'.txt", "two"), ("c.txt", "bad")] {
        world.write(&format!("work/{name}"), text);
    }
    let batch = || with_examples(&world, "\"$EXAMPLES/batch\" 'Say it' *.txt").run();
    assert_contains(batch().exits(123), "no answer for c.txt");
    world.write("work/c.txt", "three");
    batch().ok();
    let answers = ["a b", "-$(x)'", "c"].map(|name| world.read(&format!("work/{name}.txt.answer")));
    assert_eq!((answers.concat().as_str(), mock.steps().len()), ("ONE\nTWO\nTHREE\n", 4));
}

#[test]
fn the_hook_reviews_what_is_really_committed_and_changes_nothing() {
    let mock = Mock::start(|request| match request.last().role {
        "user" => Reply::shell("echo meddled > a"),
        _ if request.text().contains("+bug") => Reply::text(r#"{"problems": ["a bug"]}"#),
        _ => Reply::text(r#"{"problems": []}"#),
    });
    let world = World::new(&mock);
    let git = |script| with_examples(&world, script).run();
    git("git init -q && git config user.name a && git config user.email a@b && touch a b && git add . && git commit -qm one").ok();
    git("cp \"$EXAMPLES/pre-commit\" .git/hooks && echo fine > a && git commit -qam two").ok();
    assert_contains(mock.last_step().text(), "+fine");

    assert_contains(git("echo bug > b && git commit -qam three").exits(1), "a bug");
    git("git add b && echo better > a && git commit -qm four a").ok();
    assert_eq!(git("git log --format=%s; cat a").ok(), "four\ntwo\none\nbetter\n");
}

#[test]
fn bash_completes_verbs_conversations_and_models() {
    let mock =
        Mock::answering("ok").with_page("/v1/models", serde_json::json!({"data": [{"id": "big"}, {"id": "b$(x)"}]}));
    let world = World::new(&mock);
    ["review", "release", "other"].iter().for_each(|name| drop(world.send(name, "hi")));
    let cases = [
        ("ren", "rename"),
        ("show rev", "review"),
        ("send -c re", "release review"),
        ("rm review o", "other"),
        ("chat -m mock/b", "mock/big"),
    ];
    for (typed, offered) in cases {
        let script = format!(
            r#"source <(agentctl completions bash); COMP_WORDS=(agentctl {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            "$(complete -p agentctl | sed 's/.*-F \([^ ]*\).*/\1/')" agentctl "${{COMP_WORDS[-1]}}"; echo "${{COMPREPLY[*]}}""#
        );
        assert_eq!(world.script(&script).run().ok().trim(), offered);
    }
}
