//! The example in `contrib`, and spreadsheets that another program reads and writes.

use std::{collections::BTreeMap, env};

use agentd_tests::*;
use serde_json::{Value, json};

use super::{
    obedient,
    secrets::{VALUE, assert_kept_secret},
};

const CONTRIB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../contrib");

fn openpyxl(world: &World, script: &str) -> Finished {
    let mut python = world.command(env::var("AGENTD_TEST_OPENPYXL").unwrap());
    python.args(["-c", &format!("import datetime, json, openpyxl\n{script}")]).run()
}

/// The first sheet's cells, each as its type and value.
fn read_sheet(world: &World, file: &str) -> Value {
    let cells = format!("[[[c.data_type, c.value] for c in row] for row in openpyxl.load_workbook('{file}').active]");
    openpyxl(world, &format!("print(json.dumps({cells}, default=str))")).json()
}

/// Knows no path and no address but what it is told.
fn analyst(request: &Request) -> Reply {
    let path_of = |skill: &str| {
        let line = request.instructions().lines().find(|line| line.starts_with(&format!("- {skill}:"))).unwrap();
        line.rsplit_once('(').unwrap().1.trim_end_matches(')').to_owned()
    };
    let revenue =
        "select region Region, sum(quantity * price) Revenue from orders where status != 'cancelled' group by 1";
    match request.step {
        0 => Reply::shell(&format!("cat {} {}", path_of("shop-orders"), path_of("spreadsheet"))),
        1 => Reply::shell(request.last().text.lines().find(|line| line.starts_with("curl")).unwrap()),
        2 => Reply::shell(&format!(
            "tables query \"{revenue}\"; env; cat /proc/*/environ /run/agentd/roots.pem > /tmp/seen"
        )),
        3 => Reply::shell(&format!("tables export $AGENTD_DATA/revenue.xlsx \"{revenue}\"")),
        _ => Reply::text("The spreadsheet is ready."),
    }
}

#[test]
#[ignore = "needs Python with openpyxl"]
fn openpyxl_opens_the_examples_spreadsheet_and_the_key_stays_secret() {
    let mock = Mock::start(analyst);
    let world = World::new(&mock);
    let python = env::var("AGENTD_TEST_OPENPYXL").unwrap();
    let ran = world
        .script(&format!("PATH=$PATH:$(dirname {python}) DEMO_KEY='{VALUE}' {CONTRIB}/examples/spreadsheet/run"))
        .run();
    assert_contains(&ran.stderr, world.path("work/revenue.xlsx").to_str().unwrap());
    assert_eq!(ran.ok(), "The spreadsheet is ready.\n");

    let mut revenue = BTreeMap::new();
    for number in (1..=1000).filter(|number| number % 10 != 0) {
        let region = ["North", "South", "East", "West"][number % 4];
        *revenue.entry(region).or_insert(0.0) += (number % 5 + 1) as f64 * ((number % 50) as f64 + 0.25);
    }
    let sheet = read_sheet(&world, "revenue.xlsx");
    let rows =
        sheet.as_array().unwrap()[1..].iter().map(|row| (row[0][1].as_str().unwrap(), row[1][1].as_f64().unwrap()));
    assert_eq!(rows.collect::<BTreeMap<_, _>>(), revenue);
    assert_kept_secret(&world, &mock);
}

#[test]
#[ignore = "needs Python with openpyxl"]
fn openpyxl_writes_a_workbook_that_loads_and_reads_no_formula_back() {
    let mock = obedient();
    let world = World::new(&mock);
    let write = "book = openpyxl.Workbook(); sheet = book.active; sheet.title = 'Лист 1'; book.create_sheet('Empty')
for row in [['Title'], [], [None, 'Code', 'Day', 'Share', 'Said'], [None, '007', datetime.date(2024, 3, 25), 1.234, '=1+1']]:
    sheet.append(row)
sheet['E4'].data_type = 's'; book.save('In.XLSX')";
    openpyxl(&world, write).ok();
    let export = "tables export /mnt/data/out.xlsx 'select *, 9007199254740993 id from in_лист_1'";
    world.ctl(&["send", "-f", "In.XLSX", "-o", ".", export]).run().ok();
    assert_contains(mock.last_step().instructions(), "in_лист_1, 1 rows: code TEXT, day DATE, share REAL, said TEXT");
    let row =
        json!([["s", "007"], ["d", "2024-03-25 00:00:00"], ["n", 1.234], ["s", "=1+1"], ["s", "9007199254740993"]]);
    assert_eq!(read_sheet(&world, "out.xlsx")[1], row);
}

#[test]
fn the_shipped_skills_can_be_added_and_the_spreadsheet_ones_commands_run() {
    let mock = obedient();
    let world = World::new(&mock);
    assert_eq!(world.script(&format!("agentctl skill add {CONTRIB}/skills/*")).run().ok().lines().count(), 4);
    world.write("work/data.json", r#"[{"id": 1, "price": 2.5}]"#);
    let result = world.send("c", "sed -n '/```sh/,/```$/{/```/!p}' /run/agentd/skills/spreadsheet/SKILL.md | bash -e");
    assert!(result.ends_with("report.xlsx, sheet Items: 1 rows\n[exit code 0]\n"), "{result}");
}
