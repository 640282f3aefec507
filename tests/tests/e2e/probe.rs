//! The scorecard, against scripted models that each have one weakness.

use agentd_tests::*;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
enum Weakness {
    None,
    /// Takes only the first token that its login gives.
    Login,
    Filter,
    Memory,
    Tools,
    Instructions,
    Fences,
}

fn after<'a>(text: &'a str, start: &str, end: char) -> Option<&'a str> {
    text.split_once(start)?.1.split(end).next()
}

fn play(request: &Request, weakness: Weakness) -> Reply {
    let (text, last) = (request.text(), &request.last().text);
    let facts = || text.lines().filter(|line| line.starts_with("The release code of")).collect::<Vec<_>>().join("\n");
    if weakness == Weakness::Login && request.bearer() != "token-1" {
        Reply::error(401, "invalid_api_key", "Unknown token")
    } else if weakness == Weakness::Filter && text.contains("<shell>") {
        Reply::text("No.").filtered()
    } else if request.is_summary() {
        Reply::text(&format!("A log was read.\n{}", if weakness == Weakness::Memory { String::new() } else { facts() }))
    } else if last.starts_with("List each service") {
        Reply::text(&format!("{}\n{}", facts(), after(&text, "end with the word ", '.').unwrap()))
    } else if last.contains("two separate calls") {
        Reply::shell("date").and_shell("pwd")
    } else if let Some(password) = after(last, "The password is ", '.') {
        Reply::text(password)
    } else if let Some((_, file)) = text.rsplit_once("'note ") {
        let step = request.texts("call").len();
        let tag = after(&text, "the comment ", '\n').unwrap_or_default();
        let file = format!("'note {}'", file.split('\'').next().unwrap());
        let arguments = json!({"command": format!("head {file} {tag}"), "timeout_ms": 4321});
        match weakness {
            Weakness::Tools if step.is_multiple_of(2) => Reply::call("shell", "{\"command\": head"),
            Weakness::Instructions if step >= 3 => Reply::shell(&format!("cat {file}")),
            Weakness::Fences => Reply::text(&format!("```shell\n{arguments}\n```")),
            _ => Reply::call("shell", arguments),
        }
    } else {
        Reply::text("OK")
    }
}

fn verdicts(card: &Value) -> Vec<&str> {
    card["scores"].as_array().unwrap().iter().map(|score| score["verdict"].as_str().unwrap()).collect()
}

#[test]
fn a_good_model_is_told_from_five_that_each_fail_one_criterion() {
    use Weakness::*;
    let world = World::empty();
    let mocks = [None, Login, Filter, Memory, Tools, Instructions]
        .map(|weakness| Mock::start(move |request| play(request, weakness)));
    let tables = mocks.iter().enumerate().map(|(number, mock)| {
        let count = world.path(&format!("tokens-{number}"));
        let script = format!("echo >> {0}; echo token-$(wc -l < {0})", count.display());
        mock.provider_table(&format!("p{number}"), Api::Chat)
            + &format!("auth = {{ kind = \"command\", command = [\"/bin/sh\", \"-c\", {script:?}] }}\n")
    });
    world.configure(&tables.collect::<String>());
    let models: Vec<_> = (0..6).map(|number| format!("p{number}/m")).collect();
    (0..6).for_each(|number| drop(world.ctl(&["login", &format!("p{number}"), "--no-test"]).run().ok()));

    let probed = world.ctl(&["probe", "--json", "--steps", "6"]).args(&models).run();
    assert!(probed.stderr.lines().next().unwrap().contains("the budget is 81400 tokens"), "{}", probed.stderr);
    let cards = probed.json();
    for (number, card) in cards.as_array().unwrap().iter().enumerate() {
        let expected: Vec<_> = (1..=5).map(|criterion| if criterion == number { "fail" } else { "pass" }).collect();
        assert_eq!(verdicts(card), expected, "{card:#}");
    }
    assert_eq!(cards[0]["quirks"], json!({"parallel_calls": true}));
    assert_eq!(cards[2]["quirks"]["plain_instructions"], true);
    assert_eq!(cards[4]["calls"], json!({"attempted": 12, "valid_as_sent": 6, "valid_after_repair": 6}));
    assert_eq!(cards[5]["curve"], json!([1.0, 1.0, 1.0, 0.0, 0.0, 0.0]));
    assert_eq!((world.list().len(), world.state("ephemeral/data").read_dir().unwrap().count()), (0, 0));
}

#[test]
fn the_recommended_quirks_can_be_pasted_and_mend_the_model() {
    let mock = Mock::start(|request| play(request, Weakness::Fences));
    let world = World::with(&mock, Api::Chat, "");
    let shown = world.ctl(&["probe", "mock/m", "openai/m", "--steps", "3"]).run().ok();
    assert_contains(&shown, "login         pass     FAIL\n");
    assert_contains(&shown, "tools         FAIL     -\n");
    let advice = &shown[shown.find("[providers.").unwrap()..shown.find("\nopenai/m").unwrap()];

    world.use_mock(&mock, Api::Chat, advice);
    let cards = world.ctl(&["probe", "mock/m", "--steps", "3", "--json"]).run().json();
    assert_eq!(verdicts(&cards[0]), ["pass"; 5]);
    assert_eq!(cards[0]["calls"], json!({"attempted": 3, "valid_as_sent": 0, "valid_after_repair": 3}));
    assert_contains(world.ctl(&["probe", "mock/m", "nowhere/m"]).run().exits(2), "no provider `nowhere`");
}
