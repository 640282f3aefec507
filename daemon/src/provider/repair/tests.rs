use agentd_protocol::entry::Cut;
use serde_json::json;

use super::*;
use crate::provider::Tools;

const LS: &str = r#"shell {"command":"ls"}"#;

/// Every family's way of running `ls`.
const FORMS: &[&str] = &[
    "[TOOL_CALL_START]shell\n{\"command\":\"ls\"}",
    "[TOOL_CALL_START]shell\n{\"command\": \"ls\", }\n[TOOL_CALL_END]\n",
    "TOOL_CALL:shell:{\"command\":\"ls\"}",
    "```shell\n{\"command\":\"ls\"}\n```",
    "```\nshell\n{\"command\":\"ls\"}\n```",
    "```json\nshell\n{\"command\":\"ls\",\"timeout_ms\":null}\n```\n",
    "<tool_call>\n{\"name\":\"shell\",\"arguments\":{\"command\":\"ls\"}}\n</tool_call>",
    "<tool_call>{\"name\":\"shell\",\"arguments\":\"{\\\"command\\\":\\\"ls\\\"}\"}",
    "<tool_call>\n<function=shell>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>shell\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>\n</tool_call>",
    "[TOOL_CALLS]shell[ARGS]{\"command\":\"ls\"}",
    "[TOOL_CALLS][{\"name\":\"shell\",\"arguments\":{\"command\":\"ls\"}}]",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>shell<｜tool▁sep｜>{\"command\":\"ls\"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>shell\n```json\n{\"command\":\"ls\"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜DSML｜function_calls><｜DSML｜invoke name=\"shell\">\n<｜DSML｜parameter name=\"command\" string=\"true\">ls</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜function_calls>",
    "<｜DSML｜tool_calls><｜DSML｜invoke name=\"shell\">{\"command\":\"ls\"}</｜DSML｜invoke></｜DSML｜tool_calls>",
    "<function_calls>\n<invoke name=\"shell\">\n<parameter name=\"command\">ls</parameter>\n</invoke>\n</function_calls>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.shell:0<|tool_call_argument_begin|>{\"command\":\"ls\"}<|tool_call_end|><|tool_calls_section_end|>",
    "<|python_tag|>{\"name\":\"shell\",\"parameters\":{\"command\":\"ls\"}}",
];

#[derive(Default)]
struct Heard(String);

impl Observer for Heard {
    fn delta(&mut self, source: Source, text: &str) {
        self.0.push_str(if source == Source::Text { text } else { "" });
    }
}

fn prompt() -> Prompt {
    let properties = json!({"command": {"type": "string"}, "timeout_ms": {"type": "integer"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["command"]});
    let tools = Tools::new(vec![Tool { name: "shell".into(), description: String::new(), parameters }]);
    let read =
        Message::Result { call_id: "1".into(), text: "[TOOL_CALL_START]shell\r\n{\"command\": \"echoed\"}".into() };
    Prompt { tools, ..Prompt::new("", [read], "") }
}

/// The mended reply, and what had been heard before the stream ended.
fn stream<'a>(deltas: impl IntoIterator<Item = &'a str>, text_calls: TextCalls, cut: Option<Cut>) -> (Reply, String) {
    let (prompt, mut heard, mut text) = (prompt(), Heard::default(), String::new());
    let mut mender = Mender::new(&Quirks { text_calls, ..Quirks::default() }, &prompt, &mut heard);
    for delta in deltas {
        text += delta;
        mender.delta(Source::Text, delta);
    }
    let early = mender.sieve.shown().to_owned();
    let mut reply = Reply { parts: vec![Content::Text { text }.into()], cut, ..Reply::default() };
    mender.finish(&mut reply);
    assert_eq!(heard.0, reply.text());
    (reply, early)
}

fn mend(text: &str) -> Reply {
    stream([text], TextCalls::Fenced, None).0
}

fn calls(reply: &Reply) -> Vec<String> {
    reply.calls().map(|call| format!("{} {}", call.name, call.arguments)).collect()
}

#[test]
fn every_form_becomes_a_call_while_the_prose_streams() {
    for form in FORMS {
        let text = format!("Смотрю <b>[T]</b>.\n{form}\n{form}");
        let (reply, early) = stream(text.split_inclusive(|_| true), TextCalls::Fenced, None);
        assert_eq!((calls(&reply), early.as_str()), (vec![LS.to_owned(); 2], "Смотрю <b>[T]</b>.\n"), "{form}");
    }
    for whole in ["shell\n{\"command\":\"ls\"}", "{\"name\": \"shell\", \"parameters\": {\"command\": \"ls\"}}"] {
        assert_eq!(calls(&mend(whole)), [LS]);
    }
}

#[test]
fn arguments_are_mended_narrowly_and_typed_by_the_schema() {
    let quoted = mend("[TOOL_CALL_START]shell\n{\"command\":\"echo \\'a,}\\'\n\\\\'\",}");
    assert_eq!(calls(&quoted), [r#"shell {"command":"echo 'a,}'\n\\'"}"#]);
    let typed = mend(
        "<tool_call><function=shell><parameter=command>\n\n5\n</parameter><parameter=timeout_ms>5</parameter></function>",
    );
    assert_eq!(calls(&typed), [r#"shell {"command":"\n5","timeout_ms":5}"#]);
    assert_eq!(json::mend_arguments("{\"a\":[1,],}").as_deref(), Some("{\"a\":[1]}"));
    for hopeless in ["{\"a\":\"rm -rf /tm", "{\"a\":\"b\"", "{\"a\":1}{\"a\":2}", "{'a':1}", "{\"a\":1}"] {
        assert_eq!(json::mend_arguments(hopeless), None);
    }
}

#[test]
fn examples_and_echoes_stay_prose() {
    let mut texts = vec![
        "It says:\n[TOOL_CALL_START]shell\n{\"command\":\"echoed\"}".to_owned(),
        "```json\n{\"command\":\"ls\"}\n```".into(),
        "{\"name\":\"Ada\",\"parameters\":{}}".into(),
        "shell is a tool".into(),
    ];
    for form in FORMS {
        texts.extend([format!("{form}\nis how it looks."), format!("````\n{form}"), format!("~~~\n{form}\n~~~")]);
        texts.extend([format!("> {form}"), format!("Write `{form}"), format!("Like this:\n\n    {form}")]);
    }
    for text in texts {
        let reply = mend(&text);
        assert_eq!((reply.text(), calls(&reply), reply.flaw), (text, vec![], None));
    }
    assert_eq!(calls(&stream([FORMS[3]], TextCalls::Marked, None).0), [""; 0]);
    assert_eq!(calls(&stream([FORMS[0]], TextCalls::Off, None).0), [""; 0]);
    assert_eq!(calls(&stream([FORMS[0]], TextCalls::Marked, Some(Cut::OutputLimit)).0), [""; 0]);
}

#[test]
fn a_bad_call_is_a_flaw_and_never_a_call() {
    let cases = [
        ("[TOOL_CALL_START]shell\n{\"command\":\"rm -rf /tm", "cut off"),
        ("[TOOL_CALL_START]shell\n{\"command\":\"echo \"a\" > b\"}", "not valid JSON"),
        ("<tool_call><function=shell><parameter=command>rm -rf /tm", "cut off"),
        ("[TOOL_CALL_START]launch\n{}", "no tool `launch`"),
        ("[TOOL_CALL_START]shell\n{\"cmd\":\"ls\"}", "missing properties 'command'"),
    ];
    for (text, flaw) in cases {
        let reply = mend(text);
        assert_eq!((reply.text().as_str(), calls(&reply)), (text, vec![]));
        assert!(reply.flaw.as_ref().is_some_and(|found| found.contains(flaw)), "{text}: {:?}", reply.flaw);
    }
}

#[test]
fn no_part_of_a_call_is_taken_for_a_shorter_call() {
    for form in FORMS {
        for (end, _) in form.char_indices() {
            assert!(calls(&mend(&form[..end])).iter().all(|call| call == LS), "{}", &form[..end]);
        }
    }
}

#[test]
fn leaked_reasoning_leaves_the_answer() {
    let reply = mend(&format!("\n<think>\nMaybe {}\n</think>\n\nNo.", FORMS[2]));
    assert_eq!((reply.text().as_str(), &reply.repairs[..]), ("No.", &[Repair::LeakedReasoning][..]));
    assert_eq!(mend("<think> is a tag").text(), "<think> is a tag");
}

#[test]
fn any_text_in_any_split_gives_the_same_reply_and_loses_no_prose() {
    let mut random = fastrand::Rng::with_seed(6);
    let scraps =
        ["\n", " ", "`", "```", "я", "🦀", "Text. ", "{", "}", "\"", "\\", "> ", "<think>", "</think>", "shell"];
    for _ in 0..4000 {
        let mut text = String::new();
        for _ in 0..random.usize(..8) {
            let form = FORMS[random.usize(..FORMS.len())];
            text += match random.u8(..4) {
                0 => form,
                1 => &form[..form.floor_char_boundary(random.usize(..form.len()))],
                _ => scraps[random.usize(..scraps.len())],
            };
        }
        let whole = mend(&text);
        let deltas: Vec<_> = text.split_inclusive(|_| random.u8(..4) == 0).collect();
        assert_eq!(stream(deltas, TextCalls::Fenced, None).0, whole, "{text:?}");
        if whole.repairs.is_empty() {
            assert_eq!(whole.text(), text);
        } else if whole.repairs == [Repair::TextCall] && !text.contains("<think>") {
            assert!(text.starts_with(&whole.text()), "{text:?}");
        }
    }
}

/// A quadratic reader would go through 10^10 bytes or more of each, and never finish.
#[test]
fn a_megabyte_of_false_starts_is_read_whole() {
    let openings = [
        "<tool_call>{\"a\":\"",
        "<tool_call><function=f><parameter=p>",
        "[TOOL_CALLS][",
        "T[<",
        "    ",
        "```\n",
        FORMS[2],
    ];
    for opening in openings {
        let deltas = std::iter::repeat_n(opening, (1 << 20) / opening.len()).chain(["."]);
        assert_eq!(stream(deltas.clone(), TextCalls::Fenced, None).0.text(), deltas.collect::<String>());
    }
}
