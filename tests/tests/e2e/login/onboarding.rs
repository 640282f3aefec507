//! The picker, and the first `send`.

use agentd_tests::*;
use serde_json::json;

use super::support::*;

/// The picker's number for the first of its additions.
fn first_addition(world: &World) -> usize {
    world.ctl(&["status", "--json"]).run().json()["providers"].as_array().unwrap().len() + 1
}

#[test]
fn a_first_send_on_a_terminal_adds_an_endpoint_signs_in_and_carries_on() {
    let listed = json!({"data": [{"id": "small"}, {"id": "large\u{1b}[2J"}, {"id": "best", "context_length": 64000}]});
    let mock = Mock::answering("The answer.").with_page("/v1/models", listed);
    let world = World::empty();
    world.write("dotfiles/agentd.toml", "# Mine.\nmax_steps = 9 # few\n\n[sandbox]\nmode = \"read-only\"\n");
    std::os::unix::fs::symlink(world.path("dotfiles/agentd.toml"), world.path("agentd/config.toml")).unwrap();

    let typed = format!("99\n{}\nlab\n{}\n\ny\nsk-typed\n3\n", first_addition(&world), mock.url());
    let shown = on_terminal(&world, "agentctl send 'My question'", &typed, "The answer.");
    ["Continue with ChatGPT", "Type a number", "best (64000 tokens)"]
        .iter()
        .for_each(|part| assert_contains(&shown, part));
    assert_lacks(&shown, "\x1b[2J");
    let steps = mock.steps();
    assert_eq!((steps.len(), steps[1].bearer(), steps[1].last().text.as_str()), (2, "sk-typed", "My question"));
    let table = format!(
        "[providers.lab]\nbase_url = \"{}\"\napi = \"chat\"\n\n[providers.lab.auth]\nkind = \"api-key\"\n",
        mock.url()
    );
    assert_eq!(
        world.read("dotfiles/agentd.toml"),
        format!("# Mine.\nmax_steps = 9 # few\nmodel = \"lab/best\"\n\n[sandbox]\nmode = \"read-only\"\n\n{table}")
    );
}

#[test]
fn the_picker_adds_an_oauth_client_by_its_issuer() {
    let mut idp = Idp::start(3600);
    let origin = idp.mock.origin();
    let settings = json!({"issuer": origin, "token_endpoint": format!("{origin}/token"), "device_authorization_endpoint": format!("{origin}/device")});
    idp.mock = idp.mock.with_page("/.well-known/oauth-authorization-server", settings);
    let world = World::empty();
    let typed = format!("{}\ncorp\n{origin}/v1\n\n{origin}\nagentd\n\nsome-model\n", first_addition(&world) + 1);
    on_terminal(&world, "agentctl login", &typed, "The default model is corp/some-model");
    assert_eq!(world.send("c", "hi"), "ok\n");
}

#[test]
fn two_accounts_of_one_vendor_live_side_by_side() {
    let mock = Mock::answering("ok");
    let world = World::empty();
    world.ctl(&["login", "home", "--preset", "openai", "--with-key", "--no-test"]).run_with_stdin("sk-home").ok();
    assert_contains(world.ctl(&["login", "home", "--preset", "zai"]).run().exits(2), "already");
    let added = world.read("agentd/config.toml");
    world.configure(&format!("{added}base_url = {0:?}\n[providers.openai]\nbase_url = {0:?}", mock.url()));
    world.ctl(&["login", "openai", "--with-key"]).run_with_stdin("sk-work").ok();
    for (model, key) in [("home/m", "sk-home"), ("openai/m", "sk-work")] {
        world.ctl(&["send", "-m", model, "hi"]).run().ok();
        assert_eq!(mock.last_step().bearer(), key);
    }
}

#[test]
fn an_existing_key_gets_a_default_model_and_is_not_stored() {
    let mock = Mock::answering("ok");
    let world = World::empty();
    world.configure(&format!("[providers.openai]\nbase_url = {:?}", mock.url()));
    assert_contains(world.ctl(&["login", "--existing"]).run().exits(3), "agentctl login local");
    assert_contains(world.ctl(&["login"]).run().exits(2), "name the provider");
    world.ctl(&["login", "--existing"]).env("OPENAI_API_KEY", "sk-exported").run().ok();
    assert_contains(world.read("agentd/config.toml"), "model = \"openai/");
    assert_eq!((mock.last_step().bearer(), world.state_files_holding("sk-exported").as_str()), ("sk-exported", ""));
}
