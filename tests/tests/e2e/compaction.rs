//! Keeping a conversation inside its window. The mock refuses any request that is too large or that
//! breaks a call from its result, which fails the test.

use std::sync::{Arc, Mutex};

use agentd_tests::*;
use serde_json::{Value, json};

/// About 1,000 tokens.
const OUTPUT: &str = "seq 100000 100330";

/// Runs `OUTPUT` for each of `steps` steps in a turn, and gives `summary` when asked for one.
fn working(steps: usize, summary: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Mock {
    Mock::start(move |request| match request.step % (steps + 1) {
        _ if request.is_summary() => summary(request),
        step if step < steps => Reply::shell(&format!("{OUTPUT} # step {}", request.step)),
        _ => Reply::text("Done."),
    })
}

fn window(tokens: usize) -> String {
    format!("context_window = {tokens}\nmax_retries = 0\n")
}

fn report(world: &World) -> Value {
    world.ctl(&["context", "c", "--json"]).run().json()
}

#[test]
fn the_summary_is_the_last_request_plus_one_message_and_the_turn_does_not_wait_for_it() {
    for api in Api::ALL {
        let (summary_gate, step_gate) = (Gate::default(), Gate::default());
        let gates = (summary_gate.clone(), step_gate.clone());
        let mock = Mock::start(move |request| match request.step {
            _ if request.is_summary() => Reply::text("THE SUMMARY").paused_by(&gates.0),
            _ if request.text().contains("THE SUMMARY") => Reply::text("Done."),
            step @ 0..25 => Reply::shell(&format!("{OUTPUT} # step {step}")),
            step => Reply::shell(&format!("true # step {step}")).paused_by(&gates.1),
        })
        .with_window(16_000);
        let world = World::with(&mock, api, &window(16_000));
        let send = world.ctl(&["send", "-c", "c", "go"]).start();
        let blind = mock.wait_for(|request| request.step == 25 && !request.is_summary());
        let results = blind.texts("tool");
        assert!(results[0].starts_with("[output removed to save room: recall seq "), "{}", results[0]);
        assert!(results[22..].iter().all(|result| result.contains("100000\n100001") && result.contains("100330")));
        summary_gate.open();
        step_gate.open();
        send.finish().ok();

        let summary = &mock.summaries()[0];
        let is_its_prefix = |step: &&Arc<Request>| {
            step.items().len() + 1 == summary.items().len()
                && summary.body.starts_with(step.body.strip_suffix(b"]}").unwrap())
        };
        assert!(mock.steps().iter().any(|step| is_its_prefix(&step)));
        // The steps that the summary never saw are still there.
        let after = mock.last_step();
        let newer = summary.texts("call").len();
        assert_contains(after.texts("call").concat(), format!("# step {newer}\""));
        assert_lacks(after.texts("call").concat(), "# step 0\"");
    }
}

#[test]
fn a_one_shot_send_pays_for_no_summary_and_a_later_turn_is_compacted_while_the_user_reads() {
    let mock = Mock::start(|request| {
        Reply::text(&if request.is_summary() { "THE SUMMARY".into() } else { "word ".repeat(4500) })
    })
    .with_window(16_000);
    let world = World::with(&mock, Api::Chat, &window(16_000));
    world.ctl(&["send", "-c", "once"]).run_with_stdin("long ".repeat(5000)).ok();
    world.send("c", "first");
    world.send("c", "second");
    eventually("it is compacted", || !world.entries("c", "compaction").is_empty());
    assert_eq!(mock.summaries().len(), 1);

    world.send("c", "third");
    let request = mock.last_step();
    assert_eq!(request.last().text, "third");
    // Answered messages come as a record, never as new ones.
    assert!(
        request.texts("user")[0].starts_with("[From agentd, not the user]")
            && !request.texts("user").contains(&"first")
    );
    let shown = world.ctl(&["show", "c"]).run().ok();
    ["first", "word word", "THE SUMMARY"].iter().for_each(|part| assert_contains(&shown, part));
}

#[test]
fn a_bad_summary_gives_way_to_a_digest_after_a_few_tries() {
    let never = Gate::default();
    let bad = [
        Reply::text(""),
        Reply::text("Half").cut_at_the_output_limit(),
        Reply::text("No").filtered(),
        Reply::shell("touch ran"),
        Reply::text(&"longer than it all ".repeat(3000)),
        Reply::text(&"on and on ".repeat(3000)).paused_by(&never),
        Reply::text("Dropped").broken_off(),
        Reply::error(500, "server_error", "Oops"),
        Reply::raw("").paused_by(&never),
    ];
    let world = World::empty();
    for (number, reply) in bad.into_iter().enumerate() {
        let mock = working(9, move |_| reply.clone()).with_window(8000);
        world.use_mock(&mock, Api::Chat, &(window(8000) + "idle_timeout_secs = 2\nmax_concurrent_requests = 1"));
        let name = number.to_string();
        assert_contains(world.ctl(&["send", "-c", &name, "go"]).run().exits(0), "a digest stands in");
        let compactions = world.entries(&name, "compaction");
        assert!(number != 5 || world.entries(&name, "notice")[0]["text"].to_string().contains("ran far past"));
        assert!(compactions.iter().all(|compaction| compaction["author"] == "digest"));
        assert!(mock.summaries().len() <= 2 * compactions.len() + 2 && !world.path("work/ran").exists());
    }
}

#[test]
fn the_ledger_names_commands_and_the_files_that_they_changed_and_the_plan_stays() {
    let plan = json!({"steps": [{"text": "Count the sheep", "status": "in_progress"}, {"text": "Sleep"}]});
    let mock = Mock::start(move |request| match request.step {
        _ if request.is_summary() => Reply::text("Nothing of use."),
        0 => Reply::call("plan", &plan).and_shell("echo x > made-by-$((1)); rm gone-*; exit 7"),
        _ if request.text().contains("Nothing of use.") => Reply::text("Done."),
        _ => Reply::shell(OUTPUT).and_shell(OUTPUT),
    })
    .with_window(32_000);
    let world = World::with(&mock, Api::Responses, &window(32_000));
    world.write("work/gone-2", "");
    world.send("c", "go");
    let record = mock.last_step().texts("user")[0].to_owned();
    for part in [
        "[>] Count the sheep\n[ ] Sleep",
        "# The last files changed\ngone-2\nmade-by-1\n",
        "rm gone-*; exit 7 [exit code 7]",
    ] {
        assert_contains(&record, part);
    }
}

#[test]
fn the_context_is_the_same_after_a_restart() {
    let mock = working(12, |_| Reply::text("A summary.")).with_window(8000);
    let world = World::with(&mock, Api::Responses, &window(8000));
    world.write("work/AGENTS.md", "A rule.");
    world.send("c", "first");
    world.ctl(&["pin", "c", "A pin."]).run().ok();
    world.ctl(&["send", "-c", "c", "--max-steps", "12", "second"]).run().exits(5);
    world.stop_daemon();

    // The last request of the live context, against the same point read anew from the log.
    let last_reply = world.entries("c", "reply").pop().unwrap()["seq"].as_u64().unwrap();
    world.ctl(&["fork", "c", "f", "--at", &(last_reply - 1).to_string()]).run().ok();
    let shown = world.ctl(&["show", "f", "--context", "--json"]).run().events();
    let shown: Vec<_> = shown
        .iter()
        .filter(|message| message["role"] != "tools")
        .map(|message| message["text"].as_str().unwrap().trim_start_matches("shell "))
        .collect();
    assert_eq!(shown.join("\n"), mock.last_step().text());
    assert_contains(mock.last_step().instructions(), "A pin.");
}

#[test]
fn a_history_over_the_window_is_summarised_in_pieces() {
    let large = Mock::answering(&"reply ".repeat(3000));
    let small =
        Mock::start(|request| Reply::text(if request.is_summary() { "THE SUMMARY" } else { "ok" })).with_window(4000);
    let world = World::with(&large, Api::Responses, &(small.provider_table("small", Api::Chat) + &window(4000)));
    (0..5).for_each(|turn| drop(world.send("c", &format!("question {turn}"))));
    world.ctl(&["send", "-c", "c", "-m", "small/m", "the last question"]).run().ok();
    assert!(small.summaries().len() > 4);
    assert_contains(small.summaries()[1].text(), "THE SUMMARY");
    ["question 0", "THE SUMMARY", "the last question"]
        .iter()
        .for_each(|part| assert_contains(small.last_step().text(), part));

    // A message that is itself far too large keeps its two ends, and a way to the rest.
    world.ctl(&["send", "-c", "c"]).run_with_stdin(format!("START {}END", "filler ".repeat(200_000))).ok();
    ["START filler", "filler END\n[recall seq "]
        .iter()
        .for_each(|part| assert_contains(small.last_step().text(), part));
    assert!(small.summaries().len() < 50);
}

#[test]
fn size_is_checked_before_sending_whatever_usage_was_reported() {
    for usage in [None, Some(1)] {
        let mock = Mock::start(move |request| match request.step {
            _ if request.is_summary() => Reply::text("A summary."),
            0..12 => Reply::shell(OUTPUT).and_shell(OUTPUT).and_shell(OUTPUT).usage(usage),
            _ => Reply::text("Done."),
        })
        .with_window(8000);
        let world = World::with(&mock, Api::Chat, &window(8000));
        assert_eq!(world.send("c", "go"), "Done.\n");
    }
}

#[test]
fn a_provider_that_counts_more_tokens_than_we_do_is_believed() {
    let mock = Mock::start(|request| {
        assert!(request.tokens * 2 <= 16_000, "{} tokens", request.tokens * 2);
        match request.step {
            _ if request.is_summary() => Reply::text("A summary."),
            0..20 => Reply::shell(OUTPUT).usage(Some(request.tokens * 2)),
            _ => Reply::text("Done."),
        }
    })
    .with_window(16_000);
    assert_eq!(World::with(&mock, Api::Chat, &window(16_000)).send("c", "go"), "Done.\n");
}

#[test]
fn an_overflow_teaches_the_window_for_good_and_the_user_sees_one_answer() {
    let mock = working(12, |_| Reply::text("A summary.")).with_window(6000);
    let world = World::new(&mock);
    assert_eq!(world.send("c", "go"), "Done.\n");
    assert_eq!(mock.take_refusals().len(), 1);
    world.stop_daemon();
    assert_eq!((world.send("other", "go").as_str(), &report(&world)["window"]), ("Done.\n", &json!(6000)));
}

#[test]
fn an_overflow_that_names_no_size_is_compacted_away_too() {
    let mock = Mock::start(|request| match request.texts("call").last() {
        _ if request.count_tokens() > 6000 => {
            Reply::error(400, "context_length_exceeded", "Your input exceeds the context window")
        }
        _ if request.is_summary() => Reply::text("A summary."),
        _ if request.step < 20 => Reply::shell(OUTPUT),
        _ => Reply::text("Done."),
    });
    let world = World::new(&mock);
    assert_eq!(world.send("c", "go"), "Done.\n");
    assert!(world.entries("c", "retry").len() <= 2);
}

#[test]
fn the_window_comes_from_the_config_then_the_provider_then_the_table() {
    let listing =
        |field: &str| ("/v1/models", json!({"data": [{"id": "other", field: 1111}, {"id": "m", field: 5000}]}));
    let cases = [
        ("mock/m", listing("context_length"), "context_window = 9000\nmodels.m.context_window = 7000", 7000),
        ("mock/m", listing("context_length"), "", 5000),
        ("mock/m", listing("max_model_len"), "", 5000),
        ("mock/m", ("/props", json!({"default_generation_settings": {"n_ctx": 4096}})), "", 4096),
        ("mock/m", ("/api/ps", json!({"models": [{"name": "m:latest", "context_length": 8192}]})), "", 8192),
        ("mock/vendor/gpt-5.4-mini", listing("context_length"), "", 272_000),
        ("mock/unheard-of", listing("context_length"), "", 128_000),
    ];
    for (model, (path, page), config, window) in cases {
        let mock = Mock::answering("ok").with_page(path, page);
        let world = World::with(&mock, Api::Chat, config);
        world.ctl(&["send", "-c", "c", "-m", model, "hi"]).run().ok();
        assert_eq!(report(&world)["window"], window, "{model} {path}");
    }
}

#[test]
fn instructions_that_fill_the_window_become_an_outline_and_never_a_loop() {
    let mock = working(8, |_| Reply::text("A summary.")).with_window(4000);
    let world = World::with(&mock, Api::Chat, &window(4000));
    world.write("work/AGENTS.md", format!("# Style\n{}\n## Testing\nAlways hum.\n", "Mind the gap. ".repeat(1500)));
    assert_contains(world.ctl(&["send", "-c", "c", "go"]).run().exits(0), "AGENTS.md would take over half");
    assert_contains(mock.last_step().instructions(), "work/AGENTS.md\n# Style\n## Testing");
    assert!(mock.summaries().len() <= 8);
    assert_contains(world.ctl(&["search", "hum"]).run().ok(), "Always hum.");

    // A pin cannot give way, so it is refused, or else the turn says what is in the way.
    assert_contains(world.ctl(&["pin", "c", &"Never. ".repeat(1000)]).run().exits(2), "shorten it");
    world.use_mock(&mock, Api::Chat, &window(100_000));
    world.ctl(&["pin", "c", &"Never. ".repeat(2000)]).run().ok();
    world.use_mock(&mock, Api::Chat, &window(4000));
    assert_contains(world.ctl(&["send", "-c", "c", "go"]).run().exits(5), "Remove a pin");
}

#[test]
fn pins_are_added_listed_and_removed() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.send("c", "hi");
    world.ctl(&["pin", "c", "Use", "tabs."]).run().ok();
    let pins = world.ctl(&["pin", "c", "Пиши по-русски.", "--json"]).run().json();
    world.send("c", "again");
    assert!(mock.steps()[1].body.starts_with(mock.steps()[0].body.strip_suffix(b"]}").unwrap()));
    assert_contains(mock.last_step().text(), "Use tabs.");

    world.ctl(&["pin", "c", "--remove", &pins[0]["seq"].to_string()]).run().ok();
    assert_eq!(world.ctl(&["pin", "c", "--json"]).run().json(), json!([pins[1]]));
    world.send("c", "once more");
    assert_lacks(mock.last_step().text(), "Use tabs.");
    assert_contains(mock.last_step().instructions(), "Пиши по-русски.");
    assert_contains(world.ctl(&["pin", "c", "--remove", "1"]).run().exits(2), "no pin 1");
}

#[test]
fn compact_takes_a_focus_and_changes_nothing_if_it_fails() {
    let mock = working(5, |request| {
        Reply::text(if request.last().text.ends_with("the numbers") { "About numbers." } else { "" })
    });
    let world = World::with(&mock, Api::Chat, "max_retries = 0");
    world.send("c", "go");
    let before = report(&world);
    assert_contains(world.ctl(&["compact", "c"]).run().exits(1), "unchanged");
    assert_eq!(report(&world), before);

    let after = world.ctl(&["compact", "c", "the", "numbers", "--json"]).run().json();
    assert!(after["tokens"].as_u64() < before["tokens"].as_u64() && after["compactions"][0]["author"] == "model");
    let picture = world.ctl(&["context", "c"]).run().ok();
    ["of 128000 tokens", "summary", "tool output", "T threshold", "cache hits", "(model)"]
        .iter()
        .for_each(|part| assert_contains(&picture, part));
}

#[test]
fn a_cheaper_model_writes_the_summaries_within_its_own_window() {
    let cheap = Mock::answering("unused").with_window(4000);
    let mock = working(20, |_| Reply::text("By the main model.")).with_window(16_000);
    let config = |summariser: &str| {
        format!("{}max_concurrent_requests = 1\n{summariser}[compaction]\nmodel = \"cheap/m\"", window(16_000))
    };
    let table = cheap.provider_table("cheap", Api::Chat) + &window(4000);
    let world = World::with(&mock, Api::Responses, &config(&table));
    world.send("c", "go");
    assert!(mock.summaries().is_empty() && cheap.summaries().len() > 1);

    world.use_mock(&mock, Api::Responses, &config(&(table + "auth.kind = \"api-key\"\n")));
    assert_contains(world.ctl(&["send", "go"]).run().exits(0), "compaction.model failed");
    assert_contains(mock.last_step().text(), "By the main model.");
}

#[test]
fn a_provider_that_takes_one_request_at_a_time_never_gets_two() {
    let in_flight = Arc::new(Mutex::new(()));
    let mock = Mock::start(move |request| {
        let _alone = in_flight.try_lock().expect("two requests at once");
        // Long enough for a step to come meanwhile.
        (0..if request.is_summary() { 30 } else { 0 }).for_each(|_| _ = request.count_tokens());
        match request.step {
            _ if request.is_summary() => Reply::text("A summary."),
            0..15 => Reply::shell(OUTPUT),
            _ => Reply::text("Done."),
        }
    });
    let world = World::with(&mock, Api::Chat, &(window(8000) + "max_concurrent_requests = 1"));
    world.send("c", "go");
    assert!(world.entries("c", "compaction").len() > 1 && world.entries("c", "stubs").is_empty());
    assert!(world.entries("c", "compaction").iter().all(|compaction| compaction["author"] == "model"));
}

fn sealed_item(request: &Request) -> Value {
    let port = request.headers["host"].rsplit(':').next().unwrap();
    json!({"type": "compaction", "id": "cmp_1", "encrypted_content": format!("sealed-by-{port}")})
}

fn has_sealed_item(request: &Request) -> bool {
    request.items().iter().any(|item| item["type"] == "compaction")
}

#[test]
fn a_providers_own_compaction_carries_the_pinned_parts_and_is_rebuilt_for_another() {
    for strategy in ["endpoint", "inline"] {
        let mock = Mock::start(|request| match request.json()["context_management"][0]["compact_threshold"].as_u64() {
            _ if request.path.ends_with("/compact") => Reply::json(200, &json!({"output": [sealed_item(request)]})),
            _ if request.last().text == "refuse" && has_sealed_item(request) => Reply::error(400, "invalid_encrypted_content", "No."),
            _ if request.last().text == "refuse" || has_sealed_item(request) => Reply::text("Done."),
            Some(threshold) if request.tokens as u64 > threshold => {
                let call = json!({"type": "function_call", "call_id": "inline", "name": "shell", "arguments": "{\"command\":\"true\"}"});
                Reply::events([json!({"type": "response.completed", "response": {"output": [sealed_item(request), call]}})])
            }
            _ => Reply::shell(&format!("{OUTPUT} # step {}", request.step)),
        })
        .with_window(32_000);
        let other = Mock::answering("ok");
        let config = format!(
            "{}max_concurrent_requests = 1\ncompaction = {strategy:?}\n{}",
            window(32_000),
            other.provider_table("other", Api::Responses)
        );
        let world = World::with(&mock, Api::Responses, &config);
        world.write("work/AGENTS.md", "A rule.");
        world.send("c", "The request.");
        let request = mock.last_step();
        assert!(request.items()[0]["type"] == "compaction" && request.tokens < 4000, "{strategy}");
        ["A rule.", "The request."].iter().for_each(|part| assert_contains(request.text(), part));

        world.ctl(&["fork", "c", "f"]).run().ok();
        world.ctl(&["send", "-c", "f", "-m", "other/m", "more"]).run().ok();
        world.send("c", "refuse");
        for request in [other.last_step(), mock.last_step()] {
            assert!(!has_sealed_item(&request) && request.texts("call")[0].contains("# step 0"));
        }
    }
}

/// The mock's own checks are the property: no request exceeds the window or parts a call from its result.
#[test]
fn any_history_in_any_window_with_any_faults_gets_its_answer() {
    let world = World::empty();
    for seed in 0..16 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, api) = (random.usize(4000..20_000), Api::ALL[random.usize(..2)]);
        let text = move |random: &mut fastrand::Rng, words: usize| -> String {
            (0..1 + random.usize(..words))
                .map(|_| ["word ", "слово ", "語", "0x1f9a; ", "\n"][random.usize(..5)])
                .chain(["."])
                .collect()
        };
        let mock = Mock::start(move |request| {
            let mut random = fastrand::Rng::with_seed(seed << 32 | (request.step as u64) << 1 | u64::from(request.is_summary()));
            let usage = [None, Some(request.tokens)][random.usize(..2)];
            let reply = match (request.is_summary(), random.usize(..8)) {
                (true, 0) => Reply::error(500, "server_error", "Oops"),
                (true, 1) => Reply::text("Cut").cut_at_the_output_limit(),
                (true, 2) => Reply::shell("true"),
                (true, _) => Reply::text(&text(&mut random, size)),
                (false, 0) => Reply::text(&text(&mut random, size / 4)),
                (false, calls) => (0..calls.div_ceil(2)).fold(Reply::text(&text(&mut random, 200)).reasoning("Hm."), |reply, _| {
                    reply.and_call("shell", json!({"command": format!("seq {}", random.usize(..4000)), "max_output_length": random.usize(..40_000)}))
                }),
            };
            reply.usage(usage)
        })
        .with_window(size);
        world.use_mock(&mock, api, &window(size));
        for _ in 0..3 {
            let words = [20, 20, size / 2, size * 3][random.usize(..4)];
            let sent = world.ctl(&["send", "-c", &format!("seed-{seed}")]).run_with_stdin(text(&mut random, words));
            assert_eq!(
                (sent.code, mock.take_refusals()),
                (0, vec![]),
                "seed {seed}: {}",
                sent.stderr.lines().last().unwrap()
            );
        }
    }
}
