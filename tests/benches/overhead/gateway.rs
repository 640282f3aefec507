//! What the gateway adds to a direct connection, beside LiteLLM's proxy where `AGENTD_TEST_LITELLM` names it.

use std::{
    env,
    net::{TcpListener, TcpStream},
    process::Stdio,
    time::{Duration, Instant},
};

use agentd_tests::{gateway::*, *};
use serde_json::{Value, json};

use crate::{median, report, report_times, world};

const STREAMS: usize = 500;
/// Requests in a row, of which the first finds the caches cold.
const RUN: usize = 10;
const DIRECT_WAYS: usize = 2;
const GATEWAY_WAYS: usize = 4;

/// One way to the provider: a server, the dialect that it is asked in, and the model's name there.
struct Way<'a>(&'a str, &'a Client, Api, &'a str);

pub fn run() {
    added_time();
    deltas();
    streams();
}

fn gateway_world(mock: &Mock) -> (World, Client, Client) {
    let world = world(mock, &mock.provider_table("chat", Api::Chat));
    let direct = Client { address: mock.origin().replace("http://", ""), key: "none".into() };
    let gateway = world.key(&["bench"]);
    (world, direct, gateway)
}

fn added_time() {
    let mock = Mock::answering("Hello there.").lax();
    let (world, direct, gateway) = gateway_world(&mock);
    let litellm = start_litellm(&world, &mock);
    let mut ways = vec![
        Way("Direct, Chat", &direct, Api::Chat, "m"),
        Way("Direct, Responses", &direct, Api::Responses, "m"),
        Way("Gateway, Chat to Chat", &gateway, Api::Chat, "chat/m"),
        Way("Gateway, Responses to Responses", &gateway, Api::Responses, "mock/m"),
        Way("Gateway, Responses to Chat", &gateway, Api::Responses, "chat/m"),
        Way("Gateway, Messages to Chat", &gateway, Api::Messages, "chat/m"),
    ];
    match &litellm {
        Some((_, litellm)) => ways.extend([
            Way("LiteLLM, Chat to Chat", litellm, Api::Chat, "chat"),
            Way("LiteLLM, Responses to Responses", litellm, Api::Responses, "responses"),
            Way("LiteLLM, Responses to Chat", litellm, Api::Responses, "chat"),
            Way("LiteLLM, Messages to Chat", litellm, Api::Messages, "chat"),
        ]),
        None => report("LiteLLM", "not measured: AGENTD_TEST_LITELLM is not set"),
    }
    for (size, text, rounds) in [("short", "hi".into(), 30), ("100 KB", "some words of context ".repeat(4600), 10)] {
        println!("  A streamed reply to a {size} request, on an open connection; and only the first of each run");
        let samples = measure(&ways, &text, rounds, RUN, "there");
        let added = |index: usize, step: usize| {
            let [way, direct] = [index, usize::from(!ways[index].3.starts_with("chat"))].map(|index| {
                median(&Vec::from_iter(samples[index].iter().copied().step_by(step))).as_secs_f64() * 1000.0
            });
            way - direct
        };
        for (index, Way(name, ..)) in ways.iter().enumerate() {
            let mut figure = format!("{:.3} ms", median(&samples[index]).as_secs_f64() * 1000.0);
            figure.extend(
                (index >= DIRECT_WAYS)
                    .then(|| format!(", adds {:.3} (first {:.3})", added(index, 1), added(index, RUN))),
            );
            let ours = index.checked_sub(GATEWAY_WAYS).filter(|ours| *ours >= DIRECT_WAYS);
            figure.extend(ours.map(|ours| format!(", {:.0} times the gateway's", added(index, 1) / added(ours, 1))));
            report(name, figure);
        }
    }
    let stored = |_| {
        let start = Instant::now();
        gateway.ask(Api::Responses, "hi", json!({"store": true})).ok();
        start.elapsed()
    };
    report_times("A stored response, on a new connection", &(0..200).map(stored).collect::<Vec<_>>());
}

/// The ways take turns, so that a busy moment costs them alike. The first rounds warm them up.
fn measure(ways: &[Way<'_>], text: &str, rounds: usize, run: usize, expected: &str) -> Vec<Vec<Duration>> {
    let mut connections: Vec<_> = ways.iter().map(|way| Some(way.1.connect())).collect();
    let mut samples = vec![Vec::new(); ways.len()];
    for round in 0..rounds + rounds / 10 {
        let mut order: Vec<_> = (0..ways.len()).collect();
        fastrand::Rng::with_seed(round as u64).shuffle(&mut order);
        for index in order.into_iter().flat_map(|index| std::iter::repeat_n(index, run)) {
            let Way(name, client, api, model) = ways[index];
            let (path, body) = request(api, text, &json!({"model": model, "stream": true}));
            let bytes = client.encode("POST", path, &[], body.to_string().as_bytes());
            let start = Instant::now();
            let (events, connection) = Answer::to(connections[index].take().unwrap(), &bytes).finish();
            samples[index].extend((round >= rounds / 10).then(|| start.elapsed()));
            assert_contains(format!("{name}: {}", String::from_utf8_lossy(&events)), expected);
            connections[index] = Some(connection);
        }
    }
    samples
}

fn deltas() {
    let mock = Mock::replying([Reply::deltas((0..50_000).map(|word| format!("w{word} ")))]).lax();
    let (_world, direct, gateway) = gateway_world(&mock);
    let ways = [
        Way("50,000 deltas, direct", &direct, Api::Chat, "m"),
        Way("50,000 deltas, Chat to Chat", &gateway, Api::Chat, "chat/m"),
        Way("50,000 deltas, Responses to Chat", &gateway, Api::Responses, "chat/m"),
    ];
    ways.iter().zip(measure(&ways, "hi", 5, 1, "w49999")).for_each(|(way, times)| report_times(way.0, &times));
}

fn streams() {
    let gate = Gate::default();
    let mock = Mock::replying([Reply::text("Hello there.").paused_by(&gate)]).lax();
    let (world, _, gateway) = gateway_world(&mock);
    let text = "some words of context ".repeat(1000);
    let open = |api| {
        let mut events = gateway.ask(api, &text, json!({"model": "chat/m", "stream": true}));
        events.wait_for("there");
        events
    };
    let streams: Vec<_> = INBOUND.into_iter().cycle().take(STREAMS).map(open).collect();
    report(
        "Daemon with 500 open streams of 22 KB requests (peak RSS)",
        format!("{:.1} MiB", world.daemon_memory_mib("VmHWM")),
    );
    gate.open();
    assert!(
        streams
            .into_iter()
            .all(|events| events.last().is_some_and(|last| last == "[DONE]" || last["type"] == "message_stop"))
    );
}

/// With its lists local, and no telemetry.
fn start_litellm(world: &World, mock: &Mock) -> Option<(Stopped, Client)> {
    let program = env::var("AGENTD_TEST_LITELLM").ok()?;
    let model = |name: &str, model: &str| -> Value {
        json!({"model_name": name, "litellm_params": {"model": model, "api_base": mock.url(), "api_key": "none"}})
    };
    let (key, port) = ("sk-benchmark-key", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
    let models = [model("chat", "custom_openai/m"), model("responses", "openai/gpt-5.5")];
    let config = json!({"model_list": models, "general_settings": {"master_key": key}, "litellm_settings": {"telemetry": false, "drop_params": true}});
    let mut command = world.command(program);
    command.args(["--host", "127.0.0.1", "--port", &port.to_string(), "--telemetry", "False", "--config"]);
    command.arg(world.write("litellm.yaml", config.to_string())).env("LITELLM_LOG", "ERROR");
    let lists = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "AUTOROUTER_PRESETS", "POLICY_TEMPLATES"];
    command.envs(lists.map(|list| (format!("LITELLM_LOCAL_{list}"), "True")));
    let server = Stopped(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let client = Client { address: format!("127.0.0.1:{port}"), key: key.into() };
    eventually("LiteLLM listens", || TcpStream::connect(&client.address).is_ok());
    Some((server, client))
}

struct Stopped(std::process::Child);

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}
