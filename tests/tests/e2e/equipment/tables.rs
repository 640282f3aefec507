//! The helper, on files as people save them.

use std::os::unix::fs::symlink;

use agentd_tests::*;

/// With `tables` on the `PATH` of its scripts.
struct Bench(World);

impl Bench {
    fn new() -> Self {
        let world = World::empty();
        symlink(program("agentd"), world.path("home/tables")).unwrap();
        Self(world)
    }

    fn run(&self, script: &str) -> Finished {
        self.0.script(&format!("PATH=~:$PATH; set -e; {script}")).run()
    }

    /// The report of an import, and then the rows with text in quotes.
    #[track_caller]
    fn load(&self, content: impl AsRef<[u8]>, options: &str) -> (String, String) {
        self.0.write("work/t.csv", content);
        let report = self.run(&format!("tables import t.csv {options}")).ok();
        let columns = report.lines().next().unwrap().split_once(": ").unwrap().1.split(", ");
        let quoted: Vec<_> = columns.map(|column| format!("quote([{}])", column.split(' ').next().unwrap())).collect();
        let rows = self
            .run(&format!("tables query \"select concat_ws(' ', {}) from t\" | tail -n +2", quoted.join(", ")))
            .ok();
        (report, rows.trim_end().replace('\n', " | "))
    }

    #[track_caller]
    fn refuse(&self, content: impl AsRef<[u8]>) -> String {
        self.0.write("work/t.csv", content);
        self.run("tables import t.csv").exits(1)
    }
}

#[test]
fn a_table_loads_alike_however_it_was_saved() {
    let bench = Bench::new();
    let clean = "City,Zip,Sales,Day\nУфа,01234,1234.5,2024-03-25\nOslo,90210,-2,2024-04-01\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let russian = b"City;Zip;Sales;Day\r\n\xd3\xf4\xe0;01234;1\xa0234,50;25.03.2024\r\nOslo;90210;-2;01.04.2024\r\n";
    let texts = [
        clean.to_owned(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n").trim_end()),
        clean.replace('\n', "\r"),
        clean.replace('\n', ",\n,,,,\n\n"),
        clean.replace(',', " | ").replace("City", "CITY"),
        format!("sep=;\n{}", clean.replace(',', ";").replace("1234.5", "1.234,5")),
        format!("Sales report\nPrinted,2024-05-01\n\n{clean}Total,,1232.5,\n,,,\nSource: the shop,,,\n"),
        clean.replace("1234.5", "\"$1,234.50\"").replace("-2,", "($2.00),"),
        clean.replace("2024-03-25", "3/25/2024").replace("2024-04-01", "4/1/2024"),
        clean.replace("2024-03-25", "25.03.2024").replace(',', ", ").replace("01234", "\"01234\""),
        clean.replace("Oslo", "City,Zip,Sales,Day\nOslo"),
        clean.lines().map(|line| format!(",{line}\n")).collect(),
    ];
    let saved = texts.iter().map(|text| (text.as_bytes(), ""));
    for (content, options) in saved.chain([(&utf16[..], ""), (russian, "--encoding windows-1251")]) {
        let (report, rows) = bench.load(content, options);
        let shown = String::from_utf8_lossy(content);
        assert!(report.starts_with("table t, 2 rows: city TEXT, zip TEXT, sales REAL, day DATE\n"), "{shown}{report}");
        assert_eq!(rows, "'Уфа' '01234' 1234.5 '2024-03-25' | 'Oslo' '90210' -2.0 '2024-04-01'", "{shown}");
    }
}

#[test]
fn a_column_has_a_type_only_if_every_cell_fits() {
    let bench = Bench::new();
    for (cells, options, rows, note) in [
        ("1 N/A 3", "", "1 | NULL | 3", ""),
        ("1 2 x", "", "'1' | '2' | 'x'", "v is text because of `x` in row 4"),
        ("kg 1 2", "", "'kg' | '1' | '2'", "v is text because of `kg` in row 2"),
        ("kg 1 2", "--skip 2", "1 | 2", ""),
        ("1 2,5-", "", "1.0 | -2.5", ""),
        ("25-Mar-2024", "", "'2024-03-25'", ""),
        ("1,234 5,6", "", "1.234 | 5.6", ""),
        ("1,234 5,678.9", "", "1234.0 | 5678.9", ""),
        ("1,234", "--decimal point", "1234", ""),
        ("0,123 1,234", "", "0.123 | 1.234", ""),
        ("12% 1,5%", "", "12.0 | 1.5", "v is in %"),
        ("$1 €1", "", "'$1' | '€1'", ""),
        ("1.5E+3 2e-1", "", "1500.0 | 0.2", ""),
        ("12E3", "", "'12E3'", ""),
        ("+79001234567", "", "'+79001234567'", ""),
        ("12345678901234567890", "", "'12345678901234567890'", ""),
        ("9007199254740993", "", "9007199254740993", ""),
        ("192.168.100.200", "", "'192.168.100.200'", ""),
        ("1.10", "--text V", "'1.10'", ""),
        ("NA -", "", "'NA' | '-'", ""),
        ("01/02/2024", "", "'01/02/2024'", "needs --dates dmy or --dates mdy"),
        ("01/02/2024", "--dates mdy", "'2024-01-02'", ""),
        ("3/25/24", "", "'3/25/24'", "`3/25/24` in row 2 has no century"),
    ] {
        let content: String = cells.split(' ').map(|cell| format!("{cell};\n")).collect();
        let loaded = bench.load(format!("v;\n{content}"), options);
        assert_eq!(loaded.1, rows, "{cells}");
        assert_contains(loaded.0, note);
    }
}

#[test]
fn cells_are_read_as_they_were_typed() {
    let bench = Bench::new();
    for (content, rows) in [
        ("a, b, c\n1, \"x, \"\"y\"\", z\", \"2\"\n", "1 'x, \"y\", z' 2"),
        ("price\n1,5\n2,25\n3\n", "1.5 | 2.25 | 3.0"),
        ("at\n3/25/2024 12:05 AM\n3/25/2024 2:30:10 PM\n", "'2024-03-25 00:05' | '2024-03-25 14:30:10'"),
    ] {
        assert_eq!(bench.load(content, "").1.replace("\"\"", "\"").trim_matches('"'), rows);
    }
}

#[test]
fn a_sheets_own_numbers_are_told_from_those_typed_as_text() {
    let bench = Bench::new();
    for (rows, table) in [
        ("select '1.200' a, '2,5' b", "a,b\n1200,2.5\n"),
        ("select 1.234 a, '2,5' b", "a,b\n1.234,2.5\n"),
        ("select 1.234 a union all select '1,5' union all select '1.200'", "a\n1.234\n1.5\n1200\n"),
        ("select 1.234 a union all select 'many'", "a\n1.234\nmany\n"),
    ] {
        let export = format!("rm -f t.xlsx; tables export t.xlsx \"{rows}\"");
        assert_contains(
            bench.run(&format!("{export}; tables import t.xlsx; tables query 'select * from t'")).ok(),
            table,
        );
    }
}

#[test]
fn rows_have_the_numbers_that_a_spreadsheet_shows() {
    let bench = Bench::new();
    for ending in ["\n", "\r\n"] {
        let content = "\n\"Two lines\"\n\nk,v\na,1\n\nb,2\nc,3".replace('\n', ending).replace(' ', "\n");
        assert_contains(bench.load(&content, "").0, "starts at row 4");
        assert_eq!(bench.load(&content, "--header 4 --skip 7").1, "'a' 1 | 'c' 3");
        assert_contains(bench.refuse(format!("{content},4")), "row 8 has `4`");
        assert_contains(bench.refuse(format!("{content}{ending}{ending}\"d")), "row 10 opens");
    }
}

#[test]
fn a_late_cell_changes_the_type_of_its_whole_column() {
    let bench = Bench::new();
    bench.0.write("work/t.csv", format!("a;b;c;d\n{}007;2,5;8;4,5\n", "7;1;;1.000\n".repeat(30_000)));
    let loaded =
        bench.run("tables import t.csv; tables query 'select max(a), min(a), sum(b), sum(c), sum(d) from t'").ok();
    assert_contains(&loaded, "30001 rows: a TEXT, b REAL, c INTEGER, d REAL");
    assert_contains(&loaded, "\n7,007,30002.5,8,30000004.5\n");
}

#[test]
fn headings_become_names_and_what_is_left_out_is_said() {
    let bench = Bench::new();
    assert_contains(
        bench.load(",Price ($),price,2024,Order\n0,1,2,3,4\n", "").0,
        ": column_1 INTEGER, price INTEGER, price_2 INTEGER, _2024 INTEGER, order ",
    );
    assert_eq!(bench.load("a,15\nb,2\n", "").1, "'a' 15 | 'b' 2");
    assert_eq!(bench.load("a,15\nb,2\n", "--header 1").1, "'b' 2");
    let totalled = "k,v\na,1\nTotal,1\nb,2\nИтого:,3\n";
    let (report, rows) = bench.load(totalled, "");
    assert_eq!(rows, "'a' 1 | 'Total' 1 | 'b' 2");
    assert_contains(&report, "row 3, `Total`, is loaded as data");
    assert_contains(report, "the footer from row 5 on, `Итого:`, is left out");
    assert_contains(bench.load(totalled, "--keep-footer").0, "4 rows");
}

#[test]
fn a_file_that_could_be_misread_is_refused_and_the_old_table_stays() {
    let bench = Bench::new();
    bench.load("a,b\n1,2\n", "");
    for (content, problem) in [
        ("a;b\nx;1,234\n", "`1,234` in row 2 of b may be a fraction or thousands"),
        ("a,b\nx,1\nSmith, John,2\ny,3\n", "row 3 has `2` outside the table's 2 columns"),
        ("a,b\nx,1\n\"y,2\nz,3\n", "row 3 opens a quote that is never closed"),
        ("a\0,\0b\0", "UTF-16"),
        ("\n\n", "it is empty"),
    ] {
        assert_contains(bench.refuse(content), problem);
    }
    assert_contains(bench.refuse(format!("a,b\n\"{}", "x\n".repeat(10 << 20))), "longer than 16 MiB");
    assert_eq!(bench.run("tables query 'select * from t'").ok(), "a,b\n1,2\n");
    // Nor does another file of that name replace it.
    assert_contains(bench.run("echo c > t.tsv; tables import t.tsv").ok(), "table t_2, 0 rows");
}

#[test]
fn results_are_written_with_text_that_is_never_a_formula() {
    let bench = Bench::new();
    bench.0.write("work/in.json", r#"[{"a": "=1+1", "n": -0.5, "d": "2024-03-25"}, {"a": "007", "n": 2}]"#);
    let written = bench.run(
        "tables query --input in.json \"create table t as select value->>'a' a, value->>'n' n, value->>'d' d from json_each(:input)\"
         tables export out.csv 'select a \"@a\", n from t'; cat out.csv
         tables export out.xlsx --sheet All --sheet Sum 'select * from t' 'select sum(n) n from t'
         tables import out.xlsx; tables query 'select * from out_all; select * from out_sum'",
    );
    let written = written.ok();
    assert_contains(&written, "'@a,n\n'=1+1,-0.5\n007,2\n");
    assert_contains(&written, "table out_all, 2 rows: a TEXT, n REAL, d DATE\n");
    assert!(written.ends_with("a,n,d\n=1+1,-0.5,2024-03-25\n007,2,\nn\n1.5\n"), "{written}");
    assert_contains(bench.run("tables export out.csv 'select nothing from t'").exits(1), "nothing");
    assert_contains(bench.0.read("work/out.csv"), "007");
}
