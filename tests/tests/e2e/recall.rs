//! Getting back what has left the context: `recall` for the model, `search` for the user.

use std::fs;

use agentd_tests::*;
use serde_json::{Value, json};

/// Takes the user's message as a tool's name and arguments, and answers with the result.
pub fn relaying() -> Mock {
    Mock::start(|request| match request.last() {
        result if result.role == "tool" => Reply::text(&result.text),
        message => {
            message.text.split_once(' ').map_or_else(Reply::default, |(tool, arguments)| Reply::call(tool, arguments))
        }
    })
}

pub fn call(world: &World, tool: &str, arguments: Value) -> String {
    world.send("c", &format!("{tool} {arguments}"))
}

#[test]
fn after_fifty_useless_summaries_the_rules_stand_and_every_fact_comes_back() {
    const REQUEST: &str = "First, count. Second, count again. Third, look it all up.";
    let name = |fact: usize| {
        format!(
            "{}{}",
            ["amber", "birch", "coral", "dune", "ember", "fjord", "grove", "heath", "inlet", "jade"][fact / 10],
            ["fox", "owl", "elk", "cod", "ant", "bee", "yak", "emu", "ram", "eel"][fact % 10]
        )
    };
    let mock = Mock::start(move |request| match request.step {
        _ if request.is_summary() => Reply::text("Things happened."),
        0 => Reply::text("Noted."),
        step @ 1..=10 => Reply::shell(&format!("cat facts-{}", step - 1)),
        11..=160 => Reply::shell("seq -f 'the port of service %g is unknown' 200"),
        step @ 161..=260 => {
            Reply::call("recall", json!({"query": format!("what is the port of the {} service", name(step - 161))}))
        }
        _ => Reply::text("Done."),
    })
    .with_window(6000);
    let world = World::with(&mock, Api::Chat, "context_window = 6000\nmax_concurrent_requests = 1");
    for file in 0..10 {
        let noise = "the service is up and its port is open\n".repeat(150);
        let facts: String = (file * 10..file * 10 + 10)
            .map(|fact| format!("{noise}service {} listens on port {}\n", name(fact), 41_000 + fact))
            .collect();
        world.write(&format!("work/facts-{file}"), facts + &noise);
    }
    world.write("work/AGENTS.md", "Never touch prod.");
    world.send("c", "My first message.");
    world.ctl(&["pin", "c", "Answer in haiku."]).run().ok();
    world.ctl(&["send", "-c", "c", "--max-steps", "300", REQUEST]).run().ok();

    let log = world.log("c");
    let first_recall = log.iter().position(|entry| entry["name"] == "recall").unwrap();
    assert!(log[..first_recall].iter().filter(|entry| entry["type"] == "compaction").count() >= 50);
    for request in &mock.steps()[1..] {
        ["Never touch prod.", "Answer in haiku.", "My first message.", REQUEST]
            .iter()
            .for_each(|part| assert_contains(request.text(), part));
    }
    let results: Vec<_> = log.iter().filter(|entry| entry["name"] == "recall").collect();
    assert_eq!(results.len(), 100);
    for (fact, result) in results.iter().enumerate() {
        let first_three: String = result["output"].as_str().unwrap().lines().take(3).collect();
        assert_contains(first_three, format!("{} listens on port {}", name(fact), 41_000 + fact));
    }

    // No copy of the history for each compaction.
    let stored = fs::read_dir(world.state("store/bodies"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum::<u64>();
    assert!(stored < 3_000_000, "{stored}");
}

#[test]
fn words_match_in_any_script_and_form_and_a_query_is_only_text() {
    let mock = relaying();
    let world = World::new(&mock);
    let lines = [
        "Пароли от серверов лежат в зелёной папке",
        "The migrations were failing",
        "数据库连接超时",
        "ERR_SOCKET_TIMEOUT in über/größe.rs",
    ];
    for (number, line) in lines.iter().enumerate() {
        world.write(&format!("work/{number}"), line);
        call(&world, "shell", json!({"command": format!("cat {number}")}));
    }
    for (query, line) in [
        ("пароль сервера", 0),
        ("ЗЕЛЕНАЯ папка", 0),
        ("failed migration", 1),
        ("连接", 2),
        ("socket timeout", 3),
        ("\"größe* OR (NEAR -", 3),
    ] {
        let hits = world.ctl(&["search", "--json", "--", query]).run().json();
        assert_eq!(hits[0]["excerpt"].as_str().unwrap().trim_end_matches(" [exit code 0]"), lines[line], "{query}");
    }
    assert_contains(call(&world, "recall", json!({"query": "паролями", "seq": 0})), lines[0]);
    assert_contains(call(&world, "recall", json!({"query": "?!"})), "Nothing matches");
}

#[test]
fn an_entry_is_read_whole_in_bounded_pages() {
    let mock = relaying();
    let world = World::new(&mock);
    let result = call(&world, "shell", json!({"command": "seq -f 'строка %g' 3000", "max_output_length": 100}));
    let seq: u64 = result.split("recall seq ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    let (mut whole, mut offset) = (String::new(), Some(0));
    while offset.is_some() {
        call(&world, "recall", json!({"seq": seq, "offset": offset}));
        let page = world.entries("c", "tool_result").pop().unwrap();
        assert!(page["output"].as_str().unwrap().chars().count() <= 20_000);
        whole += page["output"].as_str().unwrap();
        offset = page["note"]
            .as_str()
            .unwrap()
            .split("offset ")
            .nth(1)
            .map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap());
    }
    assert!(whole == (1..=3000).map(|line| format!("строка {line}\n")).collect::<String>());
    assert_contains(call(&world, "recall", json!({"seq": 9999})), "the log ends at entry");
    assert_contains(call(&world, "recall", json!({})), "give a query or a seq");
}

#[test]
fn recall_stays_within_its_conversation_and_what_that_inherited() {
    let mock = relaying();
    let world = World::new(&mock);
    let plant =
        |name: &str, word: &str| world.send(name, &format!("shell {}", json!({"command": format!("echo {word}")})));
    plant("parent", "inherited");
    world.ctl(&["fork", "parent", "c"]).run().ok();
    plant("parent", "later");
    plant("stranger", "foreign");
    let is_found = |word: &str| call(&world, "recall", json!({"query": word})).contains(&format!("$ echo {word}"));
    assert_eq!(["inherited", "later", "foreign"].map(is_found), [true, false, false]);

    let holders = |word: &str| {
        let hits = world.ctl(&["search", &format!("echo {word}"), "--json"]).run().json();
        let exact = hits.as_array().unwrap().iter().filter(|hit| hit["excerpt"] == format!("$ echo {word}"));
        exact.map(|hit| hit["conversation"].as_str().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(["inherited", "later", "foreign"].map(holders), ["parent", "parent", "stranger"]);
    world.ctl(&["rm", "parent", "stranger"]).run().ok();
    assert_eq!(["inherited", "later", "foreign"].map(holders), ["c", "", ""]);
    assert_lacks(world.state_files_holding("foreign"), "/index/");

    // No turn tells the index of an import.
    world
        .script("agentctl fork c deeper && agentctl export c | sed s/inherited/imported/g | agentctl import - new")
        .run()
        .ok();
    world.ctl(&["rm", "c"]).run().ok();
    assert_eq!(["inherited", "imported"].map(holders), ["deeper", "new"]);
}

#[test]
fn the_index_is_built_anew_when_it_is_missing_or_damaged() {
    let mock = Mock::answering("The answer is marzipan.");
    let world = World::new(&mock);
    world.send("c", "hi");
    for damage in ["true", "rm -r index", "rm index/*; yes | head -c 100000 > index/index.sqlite"] {
        world.stop_daemon();
        world.script(damage).current_dir(world.state("")).run().ok();
        assert_contains(world.ctl(&["search", "marzipan"]).run().ok(), "The answer is marzipan.");
    }
}

#[test]
fn an_ephemeral_conversation_recalls_without_leaving_an_index() {
    let mock = Mock::replying([
        Reply::shell("echo quince"),
        Reply::call("recall", json!({"query": "quinces"})),
        Reply::text("ok"),
    ]);
    let world = World::new(&mock);
    world.ctl(&["send", "--ephemeral", "go"]).run().ok();
    assert_contains(&mock.last_step().last().text, ": quince");
    assert!(!world.state("index").exists());
}
