//! Fits arguments to operators and functions.

use super::functions::{FORMS, Form, on_any_type};
use super::node::{Node, Run};
use super::value::{Type, Val};
use crate::error::likely_spelling;
use ring::hmac;
use trailgate_protocol::schema::Kind;

const OTHER_FUNCTIONS: [&str; 6] = ["coalesce", "concat", "greatest", "hash", "least", "nullif"];
const CLOCKS: [&str; 5] = ["now", "current_timestamp", "current_date", "localtimestamp", "random"];

/// What is wrong, in words that follow the faulty part.
pub(super) type Checked<T> = Result<T, String>;

pub(super) struct Typed {
    pub node: Node,
    pub of: Type,
}

impl Typed {
    pub fn constant(value: Val<'static>, of: Type) -> Self {
        Self { node: Node::Constant(value), of }
    }

    /// MySQL and SQLite write truth as 1 and 0.
    fn widens_to(&self, to: Type) -> bool {
        self.of.widens_to(to) || (to == Type::Boolean && matches!(self.node, Node::Constant(Val::Int(0 | 1))))
    }

    pub fn cast(self, to: Type, limit: Option<Kind>) -> Checked<Typed> {
        let node = match self.node {
            _ if !self.of.casts_to(to) => return Err(format!("{} cannot be cast to {}", self.of.name(), to.name())),
            node if self.of == to && limit.is_none() => node,
            Node::Constant(value) => {
                let unfit = format!("'{}' is not {}", value.text(), to.name());
                let value = value.cast(to).map_err(|_| unfit)?;
                Node::Constant(limit.iter().try_fold(value, |value, kind| value.limit(*kind)).map_err(|why| why.0)?)
            }
            node => Node::Cast(node.into(), to, limit),
        };
        Ok(Typed { node, of: to })
    }

    pub fn widen(self, to: Type) -> Checked<Node> {
        match self.widens_to(to) {
            true => self.cast(to, None).map(|typed| typed.node),
            false => Err(format!("this is {}, and must be {}", self.of.name(), to.name())),
        }
    }
}

/// Gives them all the narrowest type that holds each.
pub(super) fn unify(all: Vec<Typed>) -> Checked<(Vec<Node>, Type)> {
    let holds_all = |to: &Type| *to > Type::Literal && all.iter().all(|typed| typed.widens_to(*to));
    let Some(common) = all.iter().map(|typed| typed.of).chain([Type::Text]).find(holds_all) else {
        let mut names: Vec<&str> =
            all.iter().filter(|typed| typed.of > Type::Literal).map(|typed| typed.of.name()).collect();
        names.dedup();
        return Err(format!("this mixes {}; add a CAST", names.join(" with ")));
    };
    Ok((all.into_iter().map(|typed| typed.widen(common)).collect::<Checked<_>>()?, common))
}

fn apply(form: &Form, arguments: Vec<Typed>) -> Checked<Typed> {
    let arguments: Vec<Node> =
        arguments.into_iter().zip(form.takes).map(|(typed, to)| typed.widen(*to)).collect::<Checked<_>>()?;
    // A unit that is misspelt shows at once, and not at the first row.
    if let ([Node::Constant(unit), _], ["extract" | "date_trunc"]) = (&arguments[..], form.names) {
        (form.run)(&[unit.borrowed(), Val::Moment(0, Type::Instant)]).map_err(|why| why.0)?;
    }
    Ok(Typed { node: Node::Call { run: form.run, is_strict: true, arguments }, of: form.gives })
}

fn unknown(name: &str) -> String {
    let named = FORMS.iter().flat_map(|form| form.names).chain(&OTHER_FUNCTIONS).map(|name| name.to_string());
    match likely_spelling(name, &named.collect::<Vec<_>>()) {
        _ if CLOCKS.contains(&name) => {
            "a row must give the same result whenever it is read; change.time is when it was committed".into()
        }
        Some(likely) if likely == name => "it cannot take that many arguments".into(),
        Some(likely) => format!("there is no such function; did you mean {likely}?"),
        None => "there is no such function or operator".into(),
    }
}

pub(super) fn call(name: &str, mut arguments: Vec<Typed>, hash_key: Option<&hmac::Key>) -> Checked<Typed> {
    let as_text = match name {
        "||" if arguments.iter().any(|typed| typed.widens_to(Type::Text)) => 2,
        "concat" => usize::MAX,
        "hash" | "hash_range" | "mask" => 1,
        _ => 0,
    };
    let cast = |(nth, typed): (usize, Typed)| if nth < as_text { typed.cast(Type::Text, None) } else { Ok(typed) };
    arguments = arguments.into_iter().enumerate().map(cast).collect::<Checked<_>>()?;
    // Or a row with a NULL would be in no range.
    if let ("hash_range", [value, _]) = (name, &mut arguments[..]) {
        let node = std::mem::replace(&mut value.node, Node::Constant(Val::Null));
        value.node = Node::Coalesce(vec![node, Node::Constant(String::new().into())]);
    }
    let lenient =
        |run: Run, arguments: Vec<Node>, of: Type| Typed { node: Node::Call { run, is_strict: false, arguments }, of };
    match (name, arguments.len(), on_any_type(name, arguments.len())) {
        (_, _, Some((run, keeps_type))) => match unify(arguments)? {
            (_, Type::Interval) => Err("an interval can only be added to a timestamp, or taken from one".into()),
            (nodes, of) => Ok(lenient(run, nodes, if keeps_type { of } else { Type::Boolean })),
        },
        ("coalesce", 1.., _) => unify(arguments).map(|(nodes, of)| Typed { node: Node::Coalesce(nodes), of }),
        ("concat", 1.., _) => {
            Ok(lenient(|v| Ok(v.iter().map(Val::text).collect::<String>().into()), unify(arguments)?.0, Type::Text))
        }
        ("hash", 1, _) => {
            let key = hash_key.ok_or("the flow has no `hash_key`")?.clone();
            Ok(Typed { node: Node::Hash(arguments.remove(0).node.into(), key.into()), of: Type::Text })
        }
        _ => {
            let mut forms = FORMS.iter().filter(|form| form.names.contains(&name)).peekable();
            forms.peek().ok_or_else(|| unknown(name))?;
            let takes_them = |form: &&Form| {
                (form.takes.len() - form.optional..=form.takes.len()).contains(&arguments.len())
                    && arguments.iter().zip(form.takes).all(|(typed, to)| typed.widens_to(*to))
            };
            let given = || arguments.iter().map(|typed| typed.of.name()).collect::<Vec<_>>().join(" and ");
            let form = forms.find(takes_them).ok_or_else(|| format!("`{name}` cannot take {}", given()))?;
            apply(form, arguments)
        }
    }
}
