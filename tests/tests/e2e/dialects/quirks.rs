//! Servers that refuse what others take, and the settings that satisfy them.

use agentd_tests::*;
use serde_json::{Value, json};

use super::PNG;

fn working() -> Mock {
    Mock::start(|request| if request.last().role == "tool" { Reply::text("ok") } else { Reply::shell("true") })
}

#[test]
fn each_quirk_satisfies_the_server_that_needs_it_also_with_another_models_history() {
    type Rule = fn(&[Value]) -> bool;
    fn calls(messages: &[Value]) -> impl Iterator<Item = &Value> {
        messages.iter().filter_map(|message| message["tool_calls"].get(0))
    }
    let cases: [(&str, Rule); 4] = [
        ("preset = \"deepseek\"", |all| {
            all.iter().all(|message| message["role"] != "assistant" || message["reasoning_content"].is_string())
        }),
        ("preset = \"gemini\"", |all| {
            calls(all).all(|call| call["extra_content"]["google"]["thought_signature"].is_string())
        }),
        ("quirks.short_call_ids = true", |all| {
            calls(all).all(|call| call["id"].as_str().unwrap().len() == 9 && !call["id"].to_string().contains('_'))
        }),
        ("quirks.alternate_roles = true", |all| all.windows(2).all(|pair| pair[0]["role"] != pair[1]["role"])),
    ];
    let mock = working();
    let world = World::empty();
    for (number, (setting, holds)) in cases.into_iter().enumerate() {
        let picky = mock.provider_table("picky", Api::Chat) + "auth.kind = \"none\"\n" + setting;
        world.use_mock(&mock, Api::Chat, &picky);
        let name = number.to_string();
        world.send(&name, "one");
        world.ctl(&["pin", &name, "A rule."]).run().ok();
        world.send(&name, "two");
        assert!(!holds(mock.last_step().items()), "{setting}");
        world.ctl(&["send", "-c", &name, "-m", "picky/m", "three"]).run().ok();
        assert!(holds(mock.last_step().items()), "{setting}");
    }
}

#[test]
fn the_users_quirks_win_over_a_presets_and_a_mistake_is_named() {
    let mock = working();
    let is_serial = |more: &str, model: &str| {
        let world = World::with(&mock, Api::Chat, &format!("preset = \"openrouter\"\nauth.kind = \"none\"\n{more}"));
        world.ctl(&["send", "-m", model, "hi"]).run().ok();
        mock.last_step().json()["parallel_tool_calls"] == false
    };
    assert!(!is_serial("", "mock/openai/x"));
    assert!(is_serial("quirks.parallel_calls = false", "mock/openai/x"));
    assert!(is_serial(
        "models.\"*\".quirks.parallel_calls = true\nmodels.\"a*z*\".quirks.parallel_calls = false",
        "mock/abzc"
    ));

    let world = World::with(&mock, Api::Chat, "quirks.text_calls = \"fence\"");
    assert_contains(
        world.ctl(&["send", "hi"]).run().exits(2),
        "text_calls: unknown variant `fence`, expected one of `off`, `marked`, `fenced`",
    );
}

#[test]
fn a_model_without_tool_support_gets_its_tools_through_the_prompt() {
    let mock = Mock::start(|request| match request.last().text.strip_prefix("The tool's result:\n") {
        Some(result) => Reply::text(result.lines().next().unwrap()),
        None => Reply::text("<tool_call>{\"name\": \"shell\", \"arguments\": {\"command\": \"echo hi\"}}</tool_call>"),
    })
    .with_page("/props", json!({"chat_template_caps": {"supports_tools": false}}));
    let world = World::with(&mock, Api::Chat, "preset = \"llama-cpp\"");
    assert_eq!([world.send("c", "one"), world.send("c", "two")], ["hi\n"; 2]);
    let request = mock.last_step();
    assert!(request.tools().is_null() && request.texts("call").is_empty());
    assert_contains(request.instructions(), "- recall: ");
    assert_contains(request.texts("assistant")[0], "echo hi");
}

#[test]
fn an_image_or_a_schema_that_is_refused_costs_one_request() {
    let mock = Mock::start(|request| match (request.texts("image").len(), request.json().get("response_format")) {
        (1.., _) => Reply::error(400, "invalid_request_error", "This model does not support image input"),
        (_, Some(_)) => Reply::error(400, "invalid_request_error", "This response_format type is unavailable"),
        _ => Reply::text("{}"),
    });
    let world = World::with(&mock, Api::Chat, "");
    world.write("dot.png", PNG);
    world.write("schema.json", "{\"type\": \"object\"}");
    world.ctl(&["send", "-c", "c", "-f", "../dot.png", "look"]).run().ok();
    world.ctl(&["send", "-c", "c", "--no-tools", "--schema", "../schema.json", "again"]).run().ok();
    assert_eq!(mock.steps().len(), 4);
    assert_contains(mock.last_step().text(), "The provider refused the image");
}

#[test]
fn gigachat_gets_a_schema_of_bounded_size_however_its_parts_refer_to_each_other() {
    let mock = Mock::answering("{}");
    let world = World::with(&mock, Api::Gigachat, "");
    let each =
        |part: &dyn Fn(u8) -> Value| Value::from_iter((0..12).map(|number| (format!("n{number}"), part(number))));
    let node = json!({"type": "object", "properties": each(&|number| json!({"$ref": format!("#/$defs/n{number}")}))});
    let schema = json!({"type": "object", "properties": node["properties"], "$defs": each(&|_| node.clone())});
    world.write("schema.json", schema.to_string());
    world.ctl(&["send", "--no-tools", "--schema", "../schema.json", "go"]).run().ok();
    let sent = mock.last_step().json()["response_format"]["schema"].to_string();
    assert!((1000..200_000).contains(&sent.len()), "{} bytes", sent.len());
}

#[test]
fn the_users_window_wins_over_that_of_a_presets_model() {
    let mock = Mock::answering("ok").with_page("/v1/models", json!({"data": [{"id": "aliceai-llm"}]}));
    let world = World::with(&mock, Api::Chat, "preset = \"yandex\"\nauth.kind = \"none\"\ncontext_window = 65536");
    assert_eq!(world.ctl(&["models", "mock", "--json"]).run().json()[0]["context_window"], 65536);
}
