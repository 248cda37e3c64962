//! The SQL expressions of `where` and `set`: parsed with the file, compiled once for a table, and run for each row.
//!
//! They mean what they mean in PostgreSQL, with text compared byte by byte and every time in UTC.

mod calls;
mod compile;
mod decimal;
mod functions;
mod moment;
mod node;
mod text;
mod value;

pub(crate) use compile::{Compiled, Scope};
pub use moment::parse_instant;
pub use node::Stamp;
pub(crate) use node::{Fact, Input};
pub(crate) use value::Why;

use crate::error::{ConfigError, Located, Source};
use sqlparser::ast::{BinaryOperator, Expr};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};
use std::fmt;

/// Of names, operators and brackets. This bounds the depth of the tree, and so the stack.
const MAX_PARTS: usize = 300;

#[derive(Debug, Clone)]
pub(crate) struct Expression {
    tree: Expr,
    /// The file and the line.
    place: String,
}

impl Expression {
    pub fn parse(source: &Source, text: &Located<String>) -> Result<Self, ConfigError> {
        let unreadable = |why: &dyn fmt::Display| {
            let why = why.to_string().replace("sql parser error: ", "").replace("Line: 1, Column:", "character");
            source.error(
                &text.span,
                format!("cannot read this expression: {why}"),
                "write SQL, with text in single quotes",
            )
        };
        let dialect = PostgreSqlDialect {};
        let tokens =
            Tokenizer::new(&dialect, &text.value).tokenize_with_location().map_err(|error| unreadable(&error))?;
        let is_listed = |token: &Token| {
            matches!(token, Token::Whitespace(_) | Token::Comma | Token::Number(..) | Token::SingleQuotedString(_))
        };
        if tokens.iter().filter(|token| !is_listed(&token.token)).count() > MAX_PARTS {
            let message = format!("an expression has at most {MAX_PARTS} names, operators and brackets");
            return Err(source.error(&text.span, message, "list values with IN, which takes any number"));
        }
        let mut parser = Parser::new(&dialect).with_tokens_with_locations(tokens);
        let tree = parser.parse_expr().and_then(|tree| parser.expect_token(&Token::EOF).map(|_| tree));
        Ok(Self { tree: tree.map_err(|error| unreadable(&error))?, place: source.place(&text.span) })
    }

    /// The parts that AND joins, or else the whole.
    pub fn conditions(&self) -> Vec<Expression> {
        let (mut rest, mut found) = (vec![&self.tree], Vec::new());
        while let Some(tree) = rest.pop() {
            match tree {
                Expr::Nested(inner) => rest.push(inner),
                Expr::BinaryOp { left, op: BinaryOperator::And, right } => rest.extend([&**right, left]),
                _ => found.push(Self { tree: tree.clone(), place: self.place.clone() }),
            }
        }
        found
    }

    /// The call and the number, if this is `hash_range(...) = NUMBER`.
    pub fn range(&self) -> Option<(String, u64)> {
        let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = &self.tree else { return None };
        let call = Some(left.to_string())
            .filter(|call| matches!(**left, Expr::Function(_)) && call.to_lowercase().starts_with("hash_range("));
        call.zip(right.to_string().parse().ok())
    }
}

/// The same however it was spaced.
impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tree.fmt(f)
    }
}
