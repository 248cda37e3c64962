//! From a parsed expression to one that is checked against a table, and can be run.

use super::calls::{Checked, Typed, call, unify};
use super::node::{Fact, Input, Node};
use super::value::{Type, Val, Why};
use super::{Expression, decimal};
use crate::error::likely_spelling;
use ring::hmac;
use sqlparser::ast::{
    self, BinaryOperator, CastKind, CeilFloorKind, DateTimeField, Expr, Ident, InTarget, TrimWhereField, UnaryOperator,
};
use sqlparser::ast::{FunctionArg, FunctionArgExpr, FunctionArguments};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Kind, Table};

const UNSUPPORTED: &str = "expressions here do not have this form";

/// What names mean.
pub(crate) struct Scope<'a> {
    pub table: &'a Table,
    /// The cluster's name for the source.
    pub source: &'a str,
    pub hash_key: Option<&'a hmac::Key>,
}

pub(crate) struct Compiled {
    node: Node,
    /// `None` for a bare NULL.
    pub kind: Option<Kind>,
    pub uses: Uses,
}

#[derive(Default)]
pub(crate) struct Uses {
    pub columns: Vec<usize>,
    /// The old row or a fact of the change, so that the row alone does not settle the result.
    pub change: bool,
    pub hash_key: bool,
}

impl Compiled {
    pub fn fact(fact: Fact) -> Self {
        let kind = match fact {
            Fact::Operation => Some(Kind::Text { max_chars: Some(8) }),
            _ => type_of(fact).kind(),
        };
        Self { node: Node::Fact(fact), kind, uses: Uses { change: true, ..Uses::default() } }
    }

    /// The column, and whether it is the old row's, if the expression is no more than that.
    pub fn column(&self) -> Option<(usize, bool)> {
        if let Node::Column { index, is_old, .. } = self.node { Some((index, is_old)) } else { None }
    }

    /// The column, if the expression is no more than its `hash`.
    pub fn hashed_column(&self) -> Option<usize> {
        let Node::Hash(inner, _) = &self.node else { return None };
        let inner = if let Node::Cast(column, Type::Text, None) = &**inner { column } else { inner };
        if let Node::Column { index, is_old: false, .. } = **inner { Some(index) } else { None }
    }

    #[inline]
    pub fn holds(&self, input: &Input<'_>) -> Result<bool, Why> {
        self.node.run(input).map(|value| value.is(true))
    }

    #[inline]
    pub fn put(&self, input: &Input<'_>, out: &mut Vec<u8>) -> Result<(), Why> {
        self.node.run(input).map(|value| value.put(out))
    }
}

fn type_of(fact: Fact) -> Type {
    match fact {
        Fact::Operation | Fact::Position => Type::Text,
        Fact::Order => Type::Integer,
        Fact::Time => Type::Instant,
    }
}

/// The innermost part that is at fault, and how.
struct Mistake(String, String);

struct Compiler<'a> {
    scope: &'a Scope<'a>,
    uses: Uses,
    /// Set by the innermost part that fails.
    mistake: Option<Mistake>,
}

impl Expression {
    pub fn compile(&self, scope: &Scope<'_>, is_condition: bool) -> Result<Compiled, Fault> {
        let mut compiler = Compiler { scope, uses: Uses::default(), mistake: None };
        let whole = compiler.part(&self.tree).and_then(|typed| match (typed.of, &typed.node) {
            _ if is_condition => Ok((typed.widen(Type::Boolean)?, Some(Kind::Boolean))),
            (Type::Interval, _) => Err("a column cannot be an interval".into()),
            (_, &Node::Cast(_, _, Some(kind))) => Ok((typed.node, Some(kind))),
            (_, Node::Hash(..)) => Ok((typed.node, Some(Kind::Text { max_chars: Some(64) }))),
            (of, _) => Ok((typed.node, of.kind())),
        });
        match whole {
            Ok((node, kind)) => Ok(Compiled { node, kind, uses: compiler.uses }),
            Err(how) => {
                let Mistake(part, how) = compiler.mistake.unwrap_or_else(|| Mistake(self.to_string(), how));
                Err(self.refuse(&scope.table.name, &part, &how))
            }
        }
    }

    pub fn refuse(&self, table: impl ToString, part: &str, how: &str) -> Fault {
        Fault::definite("an expression does not fit its table")
            .table(table)
            .cause(format!("{}, at `{part}`: {how}", self.place))
            .remedy("correct the cluster file on every host, and restart the nodes")
    }
}

/// Reads a type's name and sizes as SQL prints them.
fn cast_target(data_type: &ast::DataType) -> Checked<(Type, Option<Kind>)> {
    let spelt = data_type.to_string().to_lowercase();
    let (name, sizes) = spelt.split_once('(').unwrap_or((&spelt, ""));
    let sizes: Option<Vec<u16>> =
        sizes.trim_end_matches(')').split_terminator(',').map(|size| size.trim().parse().ok()).collect();
    let kind = match (name, sizes.as_deref().ok_or(UNSUPPORTED)?) {
        ("boolean" | "bool", []) => Kind::Boolean,
        ("smallint" | "int2", []) => Kind::Integer { bits: 16, unsigned: false },
        ("integer" | "int" | "int4", []) => Kind::Integer { bits: 32, unsigned: false },
        ("bigint" | "int8", []) => Kind::Integer { bits: 64, unsigned: false },
        ("numeric" | "decimal", []) => Kind::Decimal { limit: None },
        ("numeric" | "decimal", &[precision @ 1..=1000]) => Kind::Decimal { limit: Some((precision, 0)) },
        ("numeric" | "decimal", &[precision @ 1..=1000, scale]) if scale <= precision => Kind::Decimal { limit: Some((precision, scale as i16)) },
        ("real" | "float4", []) => Kind::Float { bits: 32 },
        ("double precision" | "double" | "float" | "float8", []) => Kind::Float { bits: 64 },
        ("text" | "varchar" | "character varying", []) => Kind::Text { max_chars: None },
        ("varchar" | "character varying", &[length @ (1..)]) => Kind::Text { max_chars: Some(length.into()) },
        ("bytea", []) => Kind::Bytes,
        ("date", []) => Kind::Date,
        ("timestamp" | "timestamp without time zone" | "datetime", []) => Kind::Timestamp { digits: 6 },
        ("timestamptz" | "timestamp with time zone", []) => Kind::Instant { digits: 6 },
        ("interval", []) => return Ok((Type::Interval, None)),
        _ => return Err("cast to boolean, smallint, integer, bigint, numeric(p, s), real, double precision, text, varchar(n), bytea, date, timestamp or timestamptz".into()),
    };
    Ok((Type::of(kind), Some(kind).filter(|kind| Type::of(*kind).kind() != Some(*kind))))
}

fn literal(value: &ast::Value) -> Checked<Typed> {
    Ok(match value {
        ast::Value::Null => Typed::constant(Val::Null, Type::Null),
        ast::Value::Boolean(truth) => Typed::constant(Val::Bool(*truth), Type::Boolean),
        ast::Value::SingleQuotedString(text) | ast::Value::EscapedStringLiteral(text) => {
            Typed::constant(text.clone().into(), Type::Literal)
        }
        ast::Value::Number(digits, _) => match digits.parse() {
            Ok(number) => Typed::constant(Val::Int(number), Type::Integer),
            Err(_) => Typed::constant(decimal::parse(digits).ok_or(Why::RANGE.0)?.into(), Type::Decimal),
        },
        _ => return Err(UNSUPPORTED.into()),
    })
}

impl Compiler<'_> {
    fn part(&mut self, tree: &Expr) -> Checked<Typed> {
        self.compile(tree)
            .inspect_err(|how| _ = self.mistake.get_or_insert_with(|| Mistake(tree.to_string(), how.clone())))
    }

    fn parts<'e>(&mut self, trees: impl IntoIterator<Item = &'e Expr>) -> Checked<Vec<Typed>> {
        trees.into_iter().map(|tree| self.part(tree)).collect()
    }

    fn call<'e>(&mut self, name: &str, trees: impl IntoIterator<Item = &'e Expr>) -> Checked<Typed> {
        self.uses.hash_key |= name == "hash";
        call(name, self.parts(trees)?, self.scope.hash_key)
    }

    /// A test, or its opposite.
    fn test<'e>(&mut self, name: &str, trees: impl IntoIterator<Item = &'e Expr>, is_negated: bool) -> Checked<Typed> {
        negate(self.call(name, trees)?, is_negated)
    }

    fn column(&mut self, name: &Ident, is_old: bool) -> Checked<Typed> {
        let columns = &self.scope.table.columns;
        let index = match name.quote_style {
            Some(_) => columns.iter().position(|column| column.name == name.value),
            None => self.scope.table.column(&name.value),
        };
        let Some(index) = index else {
            let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
            return Err(match (likely_spelling(&name.value, &names), name.quote_style) {
                (Some(likely), _) => format!("the source has no such column; did you mean {likely}?"),
                (None, Some(_)) => "the source has no such column, and text goes in single quotes".into(),
                (None, None) => "the source has no such column".into(),
            });
        };
        self.uses.columns.push(index);
        self.uses.change |= is_old;
        let is_padded = ["character(", "bpchar"].iter().any(|start| columns[index].native_type.starts_with(start));
        let of = Type::of(columns[index].kind);
        Ok(Typed { node: Node::Column { index, is_old, of, is_padded }, of })
    }

    fn qualified(&mut self, of: &str, name: &Ident) -> Checked<Typed> {
        let fact = match (of.to_lowercase().as_str(), name.value.to_lowercase().as_str()) {
            (row @ ("old" | "new"), _) => return self.column(name, row == "old"),
            ("change", "source") => return Ok(Typed::constant(self.scope.source.to_owned().into(), Type::Text)),
            ("change", "operation") => Fact::Operation,
            ("change", "position") => Fact::Position,
            ("change", "time") => Fact::Time,
            _ => {
                return Err(
                    "write COLUMN, old.COLUMN, change.operation, change.source, change.position or change.time".into(),
                );
            }
        };
        self.uses.change = true;
        Ok(Typed { node: Node::Fact(fact), of: type_of(fact) })
    }

    fn function(&mut self, function: &ast::Function) -> Checked<Typed> {
        let given = match &function.args {
            FunctionArguments::None => &[][..],
            FunctionArguments::List(list) if list.clauses.is_empty() && list.duplicate_treatment.is_none() => {
                &list.args
            }
            _ => return Err(UNSUPPORTED.into()),
        };
        let is_plain = function.over.is_none() && function.filter.is_none() && function.within_group.is_empty();
        let trees = given.iter().map(|argument| {
            if let FunctionArg::Unnamed(FunctionArgExpr::Expr(tree)) = argument { Some(tree) } else { None }
        });
        let trees: Vec<&Expr> = trees.collect::<Option<_>>().filter(|_| is_plain).ok_or(UNSUPPORTED)?;
        self.call(&function.name.to_string().to_lowercase(), trees)
    }

    fn case(&mut self, subject: Option<&Expr>, branches: &[ast::CaseWhen], otherwise: Option<&Expr>) -> Checked<Typed> {
        let mut conditions = self.parts(branches.iter().map(|branch| &branch.condition))?;
        conditions.push(subject.map_or(Ok(Typed::constant(Val::Bool(true), Type::Boolean)), |tree| self.part(tree))?);
        let mut results = self.parts(branches.iter().map(|branch| &branch.result))?;
        results.push(otherwise.map_or(Ok(Typed::constant(Val::Null, Type::Null)), |tree| self.part(tree))?);
        let ((mut conditions, _), (mut results, of)) = (unify(conditions)?, unify(results)?);
        let (subject, otherwise) = conditions.pop().zip(results.pop()).ok_or(UNSUPPORTED)?;
        let branches = conditions.into_iter().zip(results).collect();
        Ok(Typed { node: Node::Case { subject: subject.into(), branches, otherwise: otherwise.into() }, of })
    }

    fn compile(&mut self, tree: &Expr) -> Checked<Typed> {
        let truth = |truth: bool| Expr::value(ast::Value::Boolean(truth));
        match tree {
            Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus, expr: inner } => self.part(inner),
            Expr::Value(value) => literal(&value.value),
            Expr::Identifier(name) => self.column(name, false),
            Expr::CompoundIdentifier(names) if names.len() == 2 => self.qualified(&names[0].value, &names[1]),
            Expr::Function(function) => self.function(function),
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Expr::BinaryOp { left, op: op @ (BinaryOperator::And | BinaryOperator::Or), right } => {
                let sides = [self.part(left)?.widen(Type::Boolean)?, self.part(right)?.widen(Type::Boolean)?];
                Ok(Typed { node: Node::Logic(sides.into(), *op == BinaryOperator::Or), of: Type::Boolean })
            }
            Expr::BinaryOp { left, op, right } => self.call(&op.to_string(), [&**left, right]),
            Expr::UnaryOp { op, expr } => self.call(&op.to_string().to_lowercase(), [&**expr]),
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => {
                let Typed { node, of } = self.part(inner)?;
                negate(
                    call("is null", vec![Typed { node: node.unread(), of }], None)?,
                    matches!(tree, Expr::IsNotNull(_)),
                )
            }
            Expr::IsTrue(inner) | Expr::IsNotTrue(inner) => {
                self.test("is same", [&**inner, &truth(true)], matches!(tree, Expr::IsNotTrue(_)))
            }
            Expr::IsFalse(inner) | Expr::IsNotFalse(inner) => {
                self.test("is same", [&**inner, &truth(false)], matches!(tree, Expr::IsNotFalse(_)))
            }
            Expr::IsDistinctFrom(a, b) | Expr::IsNotDistinctFrom(a, b) => {
                self.test("is same", [&**a, b], matches!(tree, Expr::IsDistinctFrom(..)))
            }
            Expr::Between { expr, negated, low, high } => self.test("is between", [&**expr, low, high], *negated),
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                self.test("is in", [&**expr].into_iter().chain(list), *negated)
            }
            Expr::Like { negated, any: false, expr, pattern, escape_char }
            | Expr::ILike { negated, any: false, expr, pattern, escape_char } => {
                let name = if matches!(tree, Expr::Like { .. }) { "like" } else { "ilike" };
                self.test(name, [&**expr, pattern].into_iter().chain(escape_char.as_deref()), *negated)
            }
            Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type, format: None } => {
                let (to, limit) = cast_target(data_type)?;
                self.part(expr)?.cast(to, limit)
            }
            Expr::TypedString(typed) => {
                cast_target(&typed.data_type).and_then(|(to, limit)| literal(&typed.value.value)?.cast(to, limit))
            }
            Expr::Interval(ast::Interval { value, leading_field, last_field: None, .. }) => {
                let text = format!(
                    "{} {}",
                    value.to_string().trim_matches('\''),
                    leading_field.as_ref().map(ToString::to_string).unwrap_or_default()
                );
                Typed::constant(text.trim().to_owned().into(), Type::Literal).cast(Type::Interval, None)
            }
            Expr::Extract { field, expr, .. } => {
                call("extract", vec![Typed::constant(field.to_string().into(), Type::Text), self.part(expr)?], None)
            }
            Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call("ceil", [&**expr])
            }
            Expr::Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call("floor", [&**expr])
            }
            Expr::Position { expr, r#in } => self.call("strpos", [&**r#in, expr]),
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let start = Expr::value(ast::Value::Number("1".into(), false));
                self.call(
                    "substring",
                    [&**expr, substring_from.as_deref().unwrap_or(&start)].into_iter().chain(substring_for.as_deref()),
                )
            }
            Expr::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    _ => "trim",
                };
                self.call(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()),
                )
            }
            _ => Err(UNSUPPORTED.into()),
        }
    }
}

fn negate(test: Typed, is_negated: bool) -> Checked<Typed> {
    if is_negated { call("not", vec![test], None) } else { Ok(test) }
}
