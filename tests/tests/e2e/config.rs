//! `config.toml`.

use agentd_tests::*;

#[test]
fn a_mistake_is_named_by_file_line_and_key() {
    let cases = [
        ("modle = \"a/b\"", 1, "modle", "unknown field"),
        ("\n\nmodel = \"gpt\"", 3, "model", "PROVIDER/MODEL"),
        ("model = \"nowhere/m\"", 1, "model", "no provider `nowhere`"),
        ("model = openai/gpt", 1, "model", "quoted"),
        ("[providers.a]\napi = \"soap\"", 2, "providers.a.api", "`responses`"),
        ("# mine\n[providers.a]\napi = \"chat\"", 2, "providers.a", "`base_url` is missing"),
        ("[providers.a]\npreset = \"nope\"", 1, "providers.a", "openai"),
        ("[providers.a]\r\napi = \"chat\"\r\nbase_url = \"localhost:1\"\r\n", 3, "providers.a.base_url", "http://"),
        ("[providers.openai]\ncontext_window = \"32k\"", 2, "providers.openai.context_window", "invalid type"),
        ("[providers.openai]\napi_key = \"sk-fake-secret\"", 2, "providers.openai.api_key", "unknown field"),
        ("[providers.\"../x\"]\npreset = \"openai\"", 1, "providers.../x", "letters"),
        ("[providers.openai]\nauth.kind = \"oauth\"", 1, "providers.openai", "`auth.client_id` is missing"),
        ("[providers.openai]\nauth.kind = \"command\"", 1, "providers.openai", "`auth.command` is missing"),
        ("[providers.openai]\nheaders.x = \"fake-secret\\n\"", 1, "providers.openai", "`headers.x`"),
        ("[compaction]\nthreshold = 60", 2, "compaction.threshold", "0.6"),
        ("[sandbox]\nmode = \"none\"", 2, "sandbox.mode", "`off`"),
    ];
    let world = World::empty();
    for (config, line, key, problem) in cases {
        world.configure(config);
        let stderr = world.ctl(&["list"]).run().exits(2);
        assert_contains(&stderr, format!("{}:{line}: `{key}`: ", world.path("agentd/config.toml").display()));
        assert_contains(&stderr, problem);
        assert_lacks(&stderr, "fake-secret");
    }
}

#[test]
fn a_change_applies_to_the_next_turn_and_a_mistake_stops_only_turns() {
    let (first, second) = (Mock::answering("first"), Mock::answering("second"));
    let world = World::new(&first);
    assert_eq!(world.send("c", "hi"), "first\n");
    let pid = world.daemon_pid();

    world.configure("nonsense");
    assert_contains(world.ctl(&["send", "-c", "c", "hi"]).run().exits(2), "config.toml:1");
    assert_eq!(world.list().len(), 1);

    world.configure(&format!(
        "\u{feff}{}",
        second.provider_table("mock", Api::Chat).replace('\n', "\r\n").replace("/v1", "/v1/")
    ));
    assert_eq!((world.send("c", "hi").as_str(), world.daemon_pid()), ("second\n", pid));
}

#[test]
fn with_no_model_the_error_says_how_to_choose_one() {
    let world = World::empty();
    assert_contains(world.ctl(&["send", "hi"]).run().exits(3), "run `agentctl login`");
    assert_contains(world.ctl(&["send", "hi"]).env("ZAI_API_KEY", "unused").run().exits(3), "-m zai/MODEL");
    assert_eq!(world.list().len(), 0);
}

#[test]
fn the_model_stays_with_the_conversation_and_may_hold_slashes() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.ctl(&["send", "-c", "c", "-m", "mock/vendor/large", "hi"]).run().ok();
    world.send("c", "again");
    assert_eq!(mock.last_step().json()["model"], "vendor/large");
}
