//! A column's type, from its cells. It has a type only if every cell fits that.

use std::borrow::Cow;

use anyhow::{Result, bail};
use rusqlite::{
    ToSql,
    types::{Assign, ValueRef},
};

use super::{
    excerpt,
    value::{Amount, DateOrder, Decimal, Number, SURE_POINT, is_gap, is_iso_date, lacks_century, parse_date},
};

const DECIMALS: [Decimal; 2] = [Decimal::Point, Decimal::Comma];
const ORDERS: [DateOrder; 2] = [DateOrder::Dmy, DateOrder::Mdy];

const MAX_MISFITS: u64 = 100;

/// How a column's cells are stored.
#[derive(Clone, Copy)]
pub enum Plan {
    /// Nothing has shown its type.
    Empty,
    Text,
    /// Without a mark, it takes only what reads the same with both.
    Number {
        mark: Option<Decimal>,
        is_integer: bool,
        unit: Option<&'static str>,
    },
    Date(Option<DateOrder>),
}

pub enum Cell<'a> {
    Null,
    Number(Amount),
    Text(Cow<'a, str>),
}

/// What decides where the cells do not.
#[derive(Clone, Copy, Default)]
pub struct Habits {
    pub decimal: Option<Decimal>,
    pub order: Option<DateOrder>,
    /// Whether `1.234` is a fraction, unless more is known.
    pub trusts_points: bool,
}

/// What a column's cells have shown so far.
#[derive(Default)]
pub struct Evidence {
    /// For each of `DECIMALS`, and of `ORDERS`.
    is_no_number: [bool; 2],
    has_fraction: [bool; 2],
    is_no_date: [bool; 2],
    unit: Option<&'static str>,
    /// The first cell that has two readings, and the first that has none, each with its row.
    ambiguous: Option<(u64, String)>,
    misfit: Option<(u64, String)>,
    /// The cells that are numbers or dates, and the others. Both stop once it is plainly text.
    fitting: u64,
    unfitting: u64,
    has_gaps: bool,
}

impl Evidence {
    pub fn observe(&mut self, line: u64, cell: &str) {
        if cell.is_empty() || self.unfitting > MAX_MISFITS {
            return;
        }
        if is_gap(cell) {
            self.has_gaps = true;
            return;
        }
        if self.misfit.is_some() {
            let fits = is_iso_date(cell) || DECIMALS.iter().any(|mark| Number::parse(cell, *mark).is_some());
            *if fits { &mut self.fitting } else { &mut self.unfitting } += 1;
            return;
        }
        let numbers = [0, 1].map(|way| {
            let number = (!self.is_no_number[way]).then(|| Number::parse(cell, DECIMALS[way])).flatten();
            let number = number.filter(|number| number.unit.is_none_or(|unit| *self.unit.get_or_insert(unit) == unit));
            self.is_no_number[way] = number.is_none();
            self.has_fraction[way] |= matches!(number, Some(Number { value: Amount::Real(_), .. }));
            number
        });
        let dates = [0, 1].map(|way| {
            let is_open = !self.is_no_date[way] && !is_iso_date(cell);
            is_open
                .then(|| {
                    parse_date(cell, ORDERS[way]).or_else(|| {
                        self.is_no_date[way] = true;
                        None
                    })
                })
                .flatten()
        });
        if matches!(numbers, [Some(a), Some(b)] if a != b) || matches!(&dates, [Some(a), Some(b)] if a != b) {
            self.ambiguous.get_or_insert_with(|| (line, cell.to_owned()));
        }
        if self.is_no_number == [true; 2] && self.is_no_date == [true; 2] {
            (self.misfit, self.unfitting) = (Some((line, cell.to_owned())), 1);
        } else {
            self.fitting += 1;
        }
    }

    /// The decimal mark that its cells prove.
    pub fn decimal(&self) -> Option<Decimal> {
        the_only(DECIMALS, self.is_no_number)
    }

    pub fn order(&self) -> Option<DateOrder> {
        the_only(ORDERS, self.is_no_date)
    }

    /// Whether only more cells could settle its type.
    pub fn is_open(&self) -> bool {
        let has_two_readings = self.ambiguous.is_some() && self.decimal().is_none() && self.order().is_none();
        self.misfit.is_none() && (has_two_readings || (self.fitting == 0 && self.has_gaps))
    }

    /// With anything that its reader should know.
    pub fn plan(&self, name: &str, habits: Habits) -> Result<(Plan, Option<String>)> {
        let quote = |(line, cell): &(u64, String)| format!("{} in row {line}", excerpt(cell));
        if let Some(misfit) = &self.misfit {
            if lacks_century(&misfit.1) {
                return Ok((Plan::Text, Some(format!("{name} is text: {} has no century", quote(misfit)))));
            }
            // Nobody is surprised that a code with a leading zero is text.
            let surprises = self.fitting > self.unfitting && !misfit.1.bytes().all(|byte| byte.is_ascii_digit());
            return Ok((Plan::Text, surprises.then(|| format!("{name} is text because of {}", quote(misfit)))));
        }
        if self.fitting == 0 {
            return Ok((if self.has_gaps { Plan::Text } else { Plan::Empty }, None));
        }
        if self.is_no_date != [true; 2] {
            return Ok(match (self.order(), &self.ambiguous) {
                (None, Some(cell)) if habits.order.is_none() => {
                    (Plan::Text, Some(format!("{name} is text: {} needs --dates dmy or --dates mdy", quote(cell))))
                }
                (None, Some(_)) => (Plan::Date(habits.order), None),
                (order, _) => (Plan::Date(order), None),
            });
        }
        let mark = match (self.decimal(), &self.ambiguous) {
            (None, Some((_, text))) if habits.trusts_points && text.contains('.') => Some(Decimal::Point),
            (None, Some(cell)) if habits.decimal.is_none() => {
                bail!(
                    "{} of {name} may be a fraction or thousands: import it with --decimal comma or --decimal point",
                    quote(cell)
                )
            }
            (None, Some(_)) => habits.decimal,
            (mark, _) => mark,
        };
        let is_integer = !self.has_fraction[usize::from(mark == Some(Decimal::Comma))];
        Ok((Plan::Number { mark, is_integer, unit: self.unit }, self.unit.map(|unit| format!("{name} is in {unit}"))))
    }
}

impl Plan {
    pub fn sql_type(self) -> &'static str {
        match self {
            Self::Empty | Self::Text => "TEXT",
            Self::Number { is_integer: true, .. } => "INTEGER",
            Self::Number { .. } => "REAL",
            Self::Date(_) => "DATE",
        }
    }

    /// `None` for a cell that does not fit.
    pub fn convert(self, text: &str) -> Option<Cell<'_>> {
        let converted = match self {
            _ if text.is_empty() => Some(Cell::Null),
            Self::Empty => return None,
            Self::Text => Some(Cell::Text(text.trim_start_matches(SURE_POINT).into())),
            Self::Date(_) if is_iso_date(text) => Some(Cell::Text(text.into())),
            Self::Date(order) => {
                read(ORDERS, order, |order| parse_date(text, order)).map(|date| Cell::Text(date.into()))
            }
            Self::Number { mark, is_integer, unit } => read(DECIMALS, mark, |mark| Number::parse(text, mark))
                .filter(|number| number.unit.is_none() || number.unit == unit)
                .filter(|number| !is_integer || matches!(number.value, Amount::Integer(_)))
                .map(|number| Cell::Number(number.value)),
        };
        converted.or_else(|| is_gap(text).then_some(Cell::Null))
    }
}

impl ToSql for Cell<'_> {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null => ValueRef::Null,
            Self::Number(Amount::Integer(integer)) => ValueRef::Integer(*integer),
            Self::Number(Amount::Real(real)) => ValueRef::Real(*real),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
        }
        .to_sql(parameter)
    }
}

fn the_only<T: Copy>(ways: [T; 2], is_ruled_out: [bool; 2]) -> Option<T> {
    (is_ruled_out[0] != is_ruled_out[1]).then(|| ways[usize::from(is_ruled_out[0])])
}

/// In the chosen way, or else in both, which must agree.
fn read<W: Copy, T: PartialEq>(ways: [W; 2], chosen: Option<W>, parse: impl Fn(W) -> Option<T>) -> Option<T> {
    let first = parse(chosen.unwrap_or(ways[0]))?;
    (chosen.is_some() || parse(ways[1]).as_ref() == Some(&first)).then_some(first)
}
