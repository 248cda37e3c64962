//! A compiled expression, and how it is run.

use super::value::{Outcome, Type, Val};
use ring::hmac;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::Kind;

/// Where and when a change was committed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Stamp<'a> {
    pub position: &'a str,
    pub unix_micros: i64,
    /// Rises among the changes at one position.
    pub order: i64,
}

#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub row: &'a [Cell<'a>],
    pub old: Option<&'a [Cell<'a>]>,
    pub operation: &'static str,
    pub stamp: Stamp<'a>,
}

/// What is known of a change besides its rows.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Fact {
    Operation,
    Position,
    Order,
    Time,
}

pub(super) type Run = for<'a> fn(&[Val<'a>]) -> Outcome<'a>;

pub(super) enum Node {
    Constant(Val<'static>),
    /// Read as `Type::Null`, it shows only whether it has a value.
    Column {
        index: usize,
        is_old: bool,
        of: Type,
        is_padded: bool,
    },
    Fact(Fact),
    Cast(Box<Node>, Type, Option<Kind>),
    /// The truth that settles it: false for AND, and true for OR.
    Logic(Box<[Node; 2]>, bool),
    /// With no subject of its own, that is TRUE.
    Case {
        subject: Box<Node>,
        branches: Vec<(Node, Node)>,
        otherwise: Box<Node>,
    },
    Coalesce(Vec<Node>),
    /// If it is strict, a NULL argument makes it NULL.
    Call {
        run: Run,
        is_strict: bool,
        arguments: Vec<Node>,
    },
    Hash(Box<Node>, Box<hmac::Key>),
}

impl Node {
    /// For a test against NULL, which need not be able to read the value.
    pub fn unread(self) -> Self {
        match self {
            Node::Column { index, is_old, .. } => Node::Column { index, is_old, of: Type::Null, is_padded: false },
            other => other,
        }
    }

    pub fn run<'a>(&'a self, input: &Input<'a>) -> Outcome<'a> {
        match self {
            Node::Constant(value) => Ok(value.borrowed()),
            &Node::Column { index, is_old, of, is_padded } => {
                match if is_old { input.old.map_or(Cell::Null, |old| old[index]) } else { input.row[index] } {
                    Cell::Text(text) if is_padded => Val::read(
                        Cell::Text(&text[..text.iter().rposition(|byte| *byte != b' ').map_or(0, |at| at + 1)]),
                        of,
                    ),
                    cell => Val::read(cell, of),
                }
            }
            Node::Fact(Fact::Operation) => Ok(Val::Text(input.operation.into())),
            Node::Fact(Fact::Position) => Ok(Val::Text(input.stamp.position.into())),
            Node::Fact(Fact::Order) => Ok(Val::Int(input.stamp.order)),
            Node::Fact(Fact::Time) => Ok(Val::Moment(input.stamp.unix_micros, Type::Instant)),
            Node::Cast(inner, to, limit) => {
                limit.iter().try_fold(inner.run(input)?.cast(*to)?, |value, kind| value.limit(*kind))
            }
            Node::Logic(sides, settles) => match sides[0].run(input)? {
                first if first.is(*settles) => Ok(first),
                first => sides[1]
                    .run(input)
                    .map(|second| if first.is_null() && !second.is(*settles) { first } else { second }),
            },
            Node::Case { subject, branches, otherwise } => {
                let subject = subject.run(input)?;
                for (condition, result) in branches {
                    if condition.run(input)?.compare(&subject).is_some_and(|order| order.is_eq()) {
                        return result.run(input);
                    }
                }
                otherwise.run(input)
            }
            Node::Coalesce(choices) => choices
                .iter()
                .map(|choice| choice.run(input))
                .find(|value| !matches!(value, Ok(Val::Null)))
                .unwrap_or(Ok(Val::Null)),
            Node::Call { run, is_strict, arguments } => {
                let call = |values: &[Val<'a>]| {
                    if *is_strict && values.iter().any(Val::is_null) { Ok(Val::Null) } else { run(values) }
                };
                match &arguments[..] {
                    [only] => call(&[only.run(input)?]),
                    [first, second] => call(&[first.run(input)?, second.run(input)?]),
                    many => call(&many.iter().map(|argument| argument.run(input)).collect::<Result<Vec<_>, _>>()?),
                }
            }
            Node::Hash(inner, key) => Ok(match inner.run(input)? {
                Val::Null => Val::Null,
                value => hex::encode(hmac::sign(key, value.text().as_bytes())).into(),
            }),
        }
    }
}
