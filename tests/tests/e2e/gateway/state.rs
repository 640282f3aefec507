//! Stored responses, and compaction.

use agentd_tests::{gateway::*, *};
use serde_json::{Value, json};

fn path_of(response: &Value) -> String {
    format!("responses/{}", response["id"].as_str().unwrap())
}

fn after(client: &Client, previous: &Value, text: &str) -> Answer {
    client.post("responses", &json!({"input": text, "previous_response_id": previous["id"]}))
}

/// A rule, and then about 500 tokens a step.
fn long_history(steps: usize) -> Vec<Value> {
    let step = |number| {
        let id = format!("c{number}");
        [
            json!({"type": "function_call", "call_id": id, "name": "read", "arguments": "{}"}),
            json!({"type": "function_call_output", "call_id": id, "output": format!("page {number}: {}", "word ".repeat(500))}),
        ]
    };
    let start =
        [json!({"role": "developer", "content": "The rule."}), json!({"role": "user", "content": "The request."})];
    start.into_iter().chain((0..steps).flat_map(step)).collect()
}

#[test]
fn a_response_continues_any_earlier_one_on_any_model() {
    for upstream in Api::EVERY {
        let mock = Mock::start(|request| Reply::text(&format!("Answer {}", request.step)).reasoning("Hm."));
        let world = World::with(&mock, upstream, "");
        let client = world.key(&["k"]);
        let first = client.post("responses", &json!({"input": "One", "instructions": "Only now."})).ok();
        let second = after(&client, &first, "Two").ok();
        world.kill_daemon();
        assert_eq!(world.list(), [Value::Null; 0]);
        assert_eq!(client.get(&path_of(&second)).ok(), second);

        after(&client, &second, "Three").ok();
        assert_eq!(mock.last_step().text(), "One\nAnswer 0\nTwo\nAnswer 1\nThree");
        after(&client, &first, "Other").ok();
        assert_eq!(mock.last_step().text(), "One\nAnswer 0\nOther");
        let input = json!([{"role": "user", "content": "A"}, {"type": "item_reference", "id": first["output"][1]["id"]}, {"role": "user", "content": "B"}]);
        let input = if upstream == Api::Responses {
            json!([input[0], {"id": first["output"][0]["id"]}, input[1], input[2]])
        } else {
            input
        };
        client.post("responses", &json!({"input": input})).ok();
        assert_eq!(mock.last_step().text(), "A\nAnswer 0\nB");
    }
}

#[test]
fn a_short_request_cannot_call_up_more_than_a_long_one_may_hold() {
    let mock = Mock::answering(&"word ".repeat(1 << 20)).lax();
    let world = World::with(&mock, Api::Chat, "");
    let client = world.key(&["k"]);
    let first = client.post("responses", &json!({"input": "One"})).ok();
    let input = vec![json!({"type": "item_reference", "id": first["output"][0]["id"]}); 100_000];
    assert_contains(client.post("responses", &json!({"input": input})).fails(413), "64 MiB");
}

#[test]
fn reasoning_that_a_provider_would_refuse_does_not_end_a_history_that_is_passed_through() {
    let mocks = [(); 2].map(|()| Mock::replying([Reply::text("Hello.").reasoning("Hm.")]));
    let world = World::with(&mocks[0], Api::Responses, "");
    let client = world.key(&["k"]);
    let first = client.post("responses", &json!({"input": "One"})).ok();
    let second = after(&client, &first, "Two").ok();
    assert_contains(mocks[0].last_step().json().to_string(), "sealed-by");

    let mut items = first["output"].as_array().unwrap().clone();
    items[0]["encrypted_content"].take();
    items.push(json!({"role": "user", "content": "Two"}));
    client.post("responses", &json!({"input": items})).ok();

    world.use_mock(&mocks[1], Api::Responses, "");
    after(&client, &second, "Three").ok();
    assert_eq!(mocks[1].last_step().text(), "One\nHello.\nTwo\nHello.\nThree");
    assert_eq!(mocks[1].take_refusals().len(), 1);

    let thought = json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "cut"});
    let cut =
        json!({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "output": [thought]});
    let mock = Mock::replying([
        Reply::events([json!({"type": "response.incomplete", "response": cut})]),
        Reply::text("Done."),
    ]);
    world.use_mock(&mock, Api::Responses, "");
    after(&client, &client.post("responses", &json!({"input": "Think"})).ok(), "Go on").ok();
    assert_eq!(mock.requests().len(), 2);
}

#[test]
fn what_a_key_stores_is_its_own_and_goes_when_it_is_deleted() {
    let mock = Mock::answering("Hello.");
    let world = World::with(&mock, Api::Chat, "");
    let (client, other) = (world.key(&["k"]), world.key(&["other"]));
    let unstored = client.ask(Api::Responses, "Never kept", json!({})).ok();
    client.get(&path_of(&unstored)).fails(404);
    assert_eq!(world.state_files_holding("Never kept"), "");

    let first = client.post("responses", &json!({"input": "The first words"})).ok();
    let second = after(&client, &first, "The second words").ok();
    let file = client.upload("files", &[("a.txt", b"The file's words")]).ok();
    let with_file = json!({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": file["id"]}]}]});
    let refused = [
        other.get(&path_of(&first)),
        other.delete(&path_of(&first)),
        after(&other, &first, "hi"),
        other.post("responses", &json!({"input": [{"id": first["output"][0]["id"]}]})),
        other.get(&format!("files/{}/content", file["id"].as_str().unwrap())),
        other.post("responses", &with_file),
    ];
    assert_eq!((refused.map(|answer| answer.status), &other.get("files").ok()["data"]), ([404; 6], &json!([])));
    client.ask(Api::Responses, "", with_file).ok();
    assert_contains(mock.last_step().text(), "The file's words");

    assert_eq!(client.delete(&path_of(&first)).ok()["deleted"], true);
    client.get(&path_of(&first)).fails(404);
    let third = after(&client, &second, "More").ok();
    assert_contains(mock.last_step().text(), "The first words");
    [second, third].iter().for_each(|response| drop(client.delete(&path_of(response)).ok()));
    assert_eq!(world.state_files_holding("first words"), "");

    client.post("responses", &json!({"input": "The last words. ".repeat(100_000)})).ok();
    world.ctl(&["gateway", "revoke", "k"]).run().ok();
    assert_eq!(world.state_files_holding(" words"), "");
    assert!(world.state("gateway/objects.sqlite").metadata().unwrap().len() < 100_000);
}

#[test]
fn an_object_expires() {
    let mock = Mock::answering("Hello.");
    let world = World::new(&mock);
    let client = world.key(&["k"]);
    let form = "--cut\r\ncontent-disposition: form-data; name=\"expires_after[seconds]\"\r\n\r\n1\r\n\
        --cut\r\ncontent-disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\nShort-lived\r\n--cut--\r\n";
    let file =
        client.send("POST", "files", &[("content-type", "multipart/form-data; boundary=cut")], form.as_bytes()).ok();
    eventually("it has expired", || client.get(&format!("files/{}", file["id"].as_str().unwrap())).status == 404);
    client.delete(&path_of(&client.post("responses", &json!({"input": "hi"})).ok())).ok();
    assert_eq!(world.state_files_holding("Short-lived"), "");
}

#[test]
fn a_response_in_the_background_ends_is_cancelled_or_is_known_to_have_died() {
    let gate = Gate::default();
    let held = Reply::text("Hello.").paused_by(&gate);
    let mock = Mock::replying([held]);
    let world = World::with(&mock, Api::Chat, "");
    let client = world.key(&["k"]);
    let start = || client.post("responses", &json!({"input": "hi", "background": true})).ok();
    let (cancelled, died) = (start(), start());
    assert_eq!(client.get(&path_of(&cancelled)).ok()["status"], "in_progress");
    assert_eq!(client.post(&format!("{}/cancel", path_of(&cancelled)), &json!({})).ok()["status"], "cancelled");
    world.kill_daemon();
    world.ctl(&["daemon", "start"]).run().ok();
    assert_eq!(client.get(&path_of(&died)).ok()["status"], "failed");

    let request = json!({"input": "hi", "background": true, "stream": true});
    let left = client.post("responses", &request).wait_for("response.created")["response"].clone();
    gate.open();
    eventually("it has ended", || client.get(&path_of(&left)).ok()["status"] == "completed");
    after(&client, &cancelled, "Go on").ok();
}

#[test]
fn a_compaction_item_stands_for_the_history_with_no_state() {
    for upstream in [Api::Responses, Api::Gigachat] {
        let mock = Mock::answering("Hello.").with_window(8000);
        let world = World::with(&mock, upstream, "context_window = 8000");
        let client = world.key(&["k"]);
        let history = json!({"input": long_history(40)});
        let count =
            |request: &Value| client.post("responses/input_tokens", request).ok()["input_tokens"].as_u64().unwrap();
        assert!((20_000..22_000).contains(&count(&history)), "{}", count(&history));

        let mut items = client.post("responses/compact", &history).ok()["output"].as_array().unwrap().clone();
        items.push(json!({"role": "user", "content": "Next."}));
        assert!(count(&json!({"input": items})) < 4000);
        world.key(&["other"]).post("responses", &json!({"input": items, "store": false})).ok();
        let sent = mock.last_step();
        assert_eq!(sent.messages()[0].text, "The rule.");
        ["The request.", "A summary.", "Next."].iter().for_each(|part| assert_contains(sent.text(), part));
        assert_lacks(sent.text(), "page 3:");

        let too_high = json!([{"type": "compaction", "compact_threshold": 200_000}]);
        client.post("responses", &json!({"input": history["input"], "context_management": too_high})).ok();

        items[0]["encrypted_content"] = json!("agentd-compaction-1:???");
        assert_contains(client.post("responses", &json!({"input": items})).fails(400), "damaged");
    }
}

#[test]
fn past_the_threshold_the_history_is_compacted_once_and_the_reply_follows() {
    for upstream in [Api::Responses, Api::Messages] {
        let mock = Mock::answering("Hello.");
        let world = World::with(&mock, upstream, "");
        let client = world.key(&["k"]);
        let management = json!([{"type": "compaction", "compact_threshold": 6000}]);
        let kinds = |response: &Value| {
            Vec::from_iter(response["output"].as_array().unwrap().iter().map(|item| item["type"].clone()))
        };
        let short = client.post("responses", &json!({"input": long_history(4), "context_management": management})).ok();
        assert_eq!((kinds(&short), mock.summaries().len()), (vec![json!("message")], 0));

        let events: Vec<_> = client
            .post("responses", &json!({"input": long_history(20), "context_management": management, "stream": true}))
            .collect();
        let long = &events[events.len() - 2]["response"];
        assert_eq!(kinds(long), ["compaction", "message"]);
        assert_eq!(
            events.iter().find(|event| event["type"] == "response.output_text.delta").unwrap()["output_index"],
            1
        );
        assert!(mock.last_step().count_tokens() < 6000);

        let next = json!({"input": "More", "previous_response_id": long["id"], "context_management": management});
        assert_eq!((kinds(&client.post("responses", &next).ok()), mock.summaries().len()), (vec![json!("message")], 1));
        assert_eq!(mock.last_step().text().matches("The rule.").count(), 1);

        let triggered = [long_history(20), vec![json!({"type": "compaction_trigger"})]].concat();
        assert_eq!(kinds(&client.post("responses", &json!({"input": triggered})).ok()), ["compaction"]);
    }
}
