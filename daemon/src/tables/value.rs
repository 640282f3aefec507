//! Numbers and dates as people write them.

use clap::ValueEnum;

/// Precedes a fraction that a sheet holds as a number, and whose point is thus no separator of thousands.
/// Unicode keeps this character out of text.
pub const SURE_POINT: char = '\u{ffff}';

const UNITS: &[&str] = &["%", "$", "€", "£", "¥", "₽", "₹", "руб.", "р."];
const GROUP_MARKS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// What stands for a missing number or date.
const GAPS: &[&str] =
    &["na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "–", "—", "#div/0!", "#value!", "#ref!"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Decimal {
    Point,
    Comma,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DateOrder {
    Dmy,
    Mdy,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Number {
    pub value: Amount,
    pub unit: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Amount {
    Integer(i64),
    Real(f64),
}

impl Amount {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Real(real) => real,
        }
    }
}

impl Number {
    /// Codes are not numbers: those with leading zeros, with too many digits, or like a phone's.
    pub fn parse(text: &str, mark: Decimal) -> Option<Self> {
        if let Some(fraction) = text.strip_prefix(SURE_POINT) {
            return Some(Self { value: Amount::Real(fraction.parse().ok()?), unit: None });
        }
        let is_plain = |byte: u8| byte.is_ascii_digit() || byte == b'-' || (byte == b'.' && mark == Decimal::Point);
        if text.bytes().all(is_plain) && !text.ends_with('-') {
            return Some(Self { value: plain(text)?, unit: None });
        }
        // Accounts show a loss in brackets, or with the minus last.
        let bracketed = text.strip_prefix('(').and_then(|text| text.strip_suffix(')')).or(text.strip_suffix('-'));
        let (is_negative, rest) = split_sign(bracketed.unwrap_or(text));
        let without =
            |unit: &&'static str| Some((Some(*unit), rest.strip_prefix(unit).or(rest.strip_suffix(unit))?.trim()));
        let (unit, rest) = UNITS.iter().find_map(without).unwrap_or((None, rest));
        let (is_negative_too, rest) = split_sign(rest);
        let minuses = [bracketed.is_some(), is_negative, is_negative_too].iter().filter(|minus| **minus).count();

        let (decimal, group) = if mark == Decimal::Point { ('.', ',') } else { (',', '.') };
        let (whole, fraction) = rest.split_at(rest.find([decimal, 'e', 'E']).unwrap_or(rest.len()));
        let groups: Vec<_> = whole.split(|c| c == group || GROUP_MARKS.contains(&c)).collect();
        let is_grouped_well = match &groups[..] {
            [first, middle @ .., last] => {
                (1..=3).contains(&first.len())
                    && middle.iter().all(|group| (2..=3).contains(&group.len()))
                    && last.len() == 3
            }
            _ => true,
        };
        let is_phone = text.starts_with('+') && fraction.is_empty() && whole.len() >= 10;
        let is_address = fraction.is_empty() && whole.matches('.').count() == 3;
        // `12E3` is more often a part's number.
        let is_code = fraction.starts_with(['e', 'E']) && !fraction.contains(['+', '-']);
        if minuses > 1 || !is_grouped_well || is_phone || is_address || is_code || fraction.contains(group) {
            return None;
        }
        let value =
            plain(&[if minuses > 0 { "-" } else { "" }, &groups.concat(), &fraction.replace(',', ".")].concat())?;
        Some(Self { value, unit })
    }
}

/// As a program would write it.
fn plain(text: &str) -> Option<Amount> {
    let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
    match digits {
        [b'0', b'0'..=b'9', ..] | [.., b'.'] => None,
        _ if digits.iter().all(u8::is_ascii_digit) => text.parse().ok().map(Amount::Integer),
        _ => text.parse().ok().filter(|real: &f64| real.is_finite()).map(Amount::Real),
    }
}

fn split_sign(text: &str) -> (bool, &str) {
    (text.starts_with(['-', '−']), text.strip_prefix(['-', '−', '+']).unwrap_or(text))
}

/// As `YYYY-MM-DD`, with any time after it, which SQL can sort and take apart.
pub fn parse_date(text: &str, order: DateOrder) -> Option<String> {
    parse_numeric_date(text, order).or_else(|| parse_numeric_date(&with_month_as_number(text)?, order))
}

/// From `25 Mar 2024`, `25-Mar-2024` or `March 25, 2024`.
fn with_month_as_number(text: &str) -> Option<String> {
    let words: Vec<_> = text.split([' ', '-', ',']).filter(|word| !word.is_empty()).collect();
    let [first, second, year] = words[..] else { return None };
    let (name, day) = if first.starts_with(char::is_alphabetic) { (first, second) } else { (second, first) };
    let name = name.trim_end_matches('.').to_lowercase();
    let month = MONTHS.iter().position(|month| name.len() >= 3 && month.starts_with(&name))? + 1;
    (year.len() == 4).then(|| format!("{year}-{month}-{day}"))
}

fn parse_numeric_date(text: &str, order: DateOrder) -> Option<String> {
    let (date, time) = text.split_once(' ').unwrap_or((text, ""));
    let separator = date.chars().find(|c| ['.', '/', '-'].contains(c))?;
    let mut parts = date.split(separator).map(|part| Some((part.len(), part.parse::<u16>().ok()?)));
    let (year, month, day) = match [parts.next()??, parts.next()??, parts.next()??] {
        [(4, year), (_, month), (_, day)] => (year, month, day),
        [(_, day), (_, month), (4, year)] if order == DateOrder::Dmy => (year, month, day),
        // Nobody puts the month first with dots.
        [(_, month), (_, day), (4, year)] if separator != '.' => (year, month, day),
        _ => return None,
    };
    if parts.next().is_some() || !(1..=12).contains(&month) || !(1..=31).contains(&day) {
        return None;
    }
    let date = format!("{year:04}-{month:02}-{day:02}");
    match time.split_once(':') {
        None => time.is_empty().then_some(date),
        Some((hour, rest)) => {
            let (rest, half) =
                rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && !":.".contains(c)).unwrap_or(rest.len()));
            let hour = match (hour.parse::<u8>().ok()?, half.trim_start()) {
                (hour, "") => hour,
                (hour @ 1..=12, "AM" | "am") => hour % 12,
                (hour @ 1..=12, "PM" | "pm") => hour % 12 + 12,
                _ => return None,
            };
            Some(format!("{date} {hour:02}:{rest}"))
        }
    }
}

/// Such as `3/25/24` or `25.03.24`, but not a version's `1.2.10`.
pub fn lacks_century(text: &str) -> bool {
    let date = text.split(' ').next().unwrap_or_default();
    let Some((start, year)) = date.split_at_checked(date.len().saturating_sub(2)) else { return false };
    let is_date = |order| parse_date(&format!("{start}20{year}"), order).is_some();
    (!date.contains('.') || date.len() == 8) && (is_date(DateOrder::Dmy) || is_date(DateOrder::Mdy))
}

/// Whether it starts with `YYYY-MM-DD`, and needs no change.
pub fn is_iso_date(text: &str) -> bool {
    match text.as_bytes() {
        [a, b, c, d, b'-', e, f, b'-', g, h, time @ ..] => {
            [a, b, c, d, e, f, g, h].iter().all(|digit| digit.is_ascii_digit())
                && matches!(time, [] | [b' ' | b'T', _, _, b':', ..])
        }
        _ => false,
    }
}

pub fn is_gap(text: &str) -> bool {
    GAPS.iter().any(|gap| text.eq_ignore_ascii_case(gap))
}
