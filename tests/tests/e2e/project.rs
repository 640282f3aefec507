//! The docs against the code: the order of modules, the references, the links and the README's examples.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use agentd_tests::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

fn pages() -> Vec<PathBuf> {
    let pages = files_under(root().join("docs")).into_iter().filter(|path| path.extension().unwrap() == "md");
    pages.chain(["README.md", "ARCHITECTURE.md", "CHANGELOG.md"].map(|page| root().join(page))).collect()
}

fn manual() -> String {
    pages().iter().map(read).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !(c.is_alphanumeric() || "_-".contains(c))).filter(|word| !word.is_empty())
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn code_blocks<'a>(text: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    text.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The modules that `crate::a` and `crate::{a, b::c}` name.
fn imports(source: &str) -> Vec<&str> {
    let mut modules = Vec::new();
    for path in source.split("crate::").skip(1) {
        let mut depth = 0;
        modules.extend(words(path).next());
        for (index, c) in path.char_indices().take_while(|_| path.starts_with('{')) {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, ',') if !path[index + 1..].trim_start().starts_with('}') => {
                    modules.extend(words(&path[index..]).next())
                }
                _ => {}
            }
        }
    }
    modules
}

#[test]
fn a_module_uses_only_those_that_the_architecture_lists_below_it() {
    let architecture = read("ARCHITECTURE.md");
    let rows = architecture.split_once("| Module |").unwrap().1.lines().take_while(|row| !row.is_empty());
    let order: Vec<_> = rows.filter_map(|row| row.split('|').nth(1)).flat_map(quoted).collect();
    let rank = |module: &str| {
        order.iter().position(|listed| *listed == module).unwrap_or_else(|| panic!("`{module}` is not listed"))
    };
    let source = root().join("daemon/src");
    let mut upward = Vec::new();
    for file in files_under(source.clone())
        .iter()
        .filter(|file| file.extension().unwrap() == "rs" && !file.ends_with("main.rs"))
    {
        let (text, name) = (read(file), file.strip_prefix(&source).unwrap().to_str().unwrap());
        let module = words(name).next().unwrap();
        upward.extend(
            imports(&text).iter().filter(|used| rank(used) < rank(module)).map(|used| format!("{name} uses {used}")),
        );
        assert!(module == "store" || !text.contains("sled::"), "{name} names sled");
    }
    assert_eq!(upward, [""; 0]);
}

/// Each verb, as its words, with the spellings of each of its options.
fn verbs(world: &World, verb: Vec<String>) -> Vec<(Vec<String>, Vec<Vec<String>>)> {
    let help = world.ctl(&[]).args(&verb).arg("-h").run().ok();
    let section = |title| help.split_once(title).map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
    let spellings = |line| words(line).take(2).take_while(|word| word.starts_with('-')).map(String::from).collect();
    let options = help.lines().filter(|line| line.trim_start().starts_with('-')).map(spellings);
    let mut all = vec![(verb.clone(), options.collect())];
    let children =
        section("Commands:\n").lines().filter(|line| !line.starts_with("   ")).filter_map(|line| words(line).next());
    for child in children.filter(|child| *child != "help") {
        all.extend(verbs(world, [verb.clone(), vec![child.to_owned()]].concat()));
    }
    all
}

#[test]
fn the_manual_names_every_verb_and_option_and_no_other() {
    let (manual, verbs) = (manual(), verbs(&World::empty(), Vec::new()));
    let known: BTreeSet<_> = words(&manual).collect();
    for (verb, options) in &verbs {
        let is_known = |name: &String| known.contains(name.as_str()) || ["-h", "-V"].contains(&name.as_str());
        let missing: Vec<_> = options.iter().filter(|spellings| !spellings.iter().any(is_known)).collect();
        assert!(verb.iter().all(is_known) && missing.is_empty(), "{verb:?} {missing:?}");
    }

    let lines =
        code_blocks(&manual, "sh").flat_map(str::lines).chain(quoted(&manual).filter(|span| !span.contains('\n')));
    for command in lines.flat_map(|line| line.split(" #").next().unwrap().split("agentctl ").skip(1)) {
        let command = command.split(['|', '&', ';', '"']).next().unwrap().split(" -- ").next().unwrap();
        let given: Vec<_> = words(command).map(String::from).collect();
        let (verb, options) = verbs.iter().rfind(|(verb, _)| given.starts_with(verb)).unwrap();
        assert!(
            !verb.is_empty()
                || given.first().is_none_or(|word| !word.starts_with(char::is_lowercase) || word == "help"),
            "agentctl {command}"
        );
        assert!(
            given.iter().all(|word| !word.starts_with("--") || options.concat().contains(word)),
            "agentctl {command}"
        );
    }
}

#[test]
fn the_manual_names_every_config_key_and_its_examples_are_valid() {
    let (world, manual) = (World::empty(), manual());
    let known: BTreeSet<_> = words(&manual).collect();
    let tables = [
        "",
        "[compaction]",
        "[sandbox]",
        "[gateway]",
        "[mcp.x]",
        "[providers.x]",
        "[providers.x.auth]",
        "[providers.x.quirks]",
        "[providers.x.models.m]",
    ];
    for table in tables {
        world.configure(&format!("{table}\nunheard_of = 1"));
        let complaint = world.ctl(&["status"]).run().exits(2);
        let keys: Vec<_> = quoted(complaint.split_once("expected").unwrap().1).collect();
        assert!(!keys.is_empty() && keys.iter().all(|key| known.contains(key)), "{table}: {keys:?}");
    }
    for example in code_blocks(&manual, "toml").filter(|example| !example.contains("model_provider")) {
        let has_work = example.contains("[providers.work]");
        world.configure(&format!("{example}\n{}", if has_work { "" } else { "[providers.work]\npreset = \"vllm\"" }));
        let status = world.ctl(&["status"]).run();
        assert_eq!(status.code, 0, "{example}{}", status.stderr);
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages() {
        let text = read(&page);
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let names = |heading: &str| {
                words(&heading.replace(['.', '\''], "").to_lowercase()).collect::<Vec<_>>().join("-") == anchor
            };
            let is_there = target.exists()
                && (anchor.is_empty() || read(&target).lines().filter(|line| line.starts_with('#')).any(names));
            assert!(is_there, "{}: {link}", page.display());
        }
    }
}

#[test]
fn the_readmes_tour_runs() {
    let mock = Mock::start(|request| match request.last() {
        last if last.role == "tool" || last.text.starts_with("Review this") => Reply::text("Done."),
        _ if request.text().contains("sales.csv") => {
            Reply::shell("tables export /mnt/data/total.csv 'select sum(amount) as total from sales'")
        }
        _ => Reply::shell("echo fixed > test"),
    })
    .with_page("/v1/models", serde_json::json!({"data": [{"id": "m"}]}));
    let world = World::new(&mock);
    world.write("work/sales.csv", "region,amount\nnorth,2\nsouth,3\n");
    world.script("git init -q; echo broken > test; git add .").run().ok();
    let readme = read("README.md");
    let tour = code_blocks(readme.split_once("## A tour").unwrap().1, "sh").collect::<String>();
    let shown = world.script(&format!("set -e\n{tour}")).run().ok();
    ["+fixed", "http://127.0.0.1:", "mock/m"].iter().for_each(|part| assert_contains(&shown, part));
    assert_contains(world.read("work/out/total.csv"), "5");
    assert!(mock.steps().iter().any(|request| request.last().text.starts_with("Review this\n\ndiff --git")));
}
