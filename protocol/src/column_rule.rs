//! What a cluster file says about one column of a target.

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ColumnRule {
    /// In any letter case.
    pub column: String,
    /// The type to create it with, as the target's engine spells it.
    pub native_type: Option<String>,
    pub on_invalid: OnInvalid,
}

/// What is stored in place of a value that does not fit.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum OnInvalid {
    #[default]
    Stop,
    Null,
    /// See [`crate::value::Value::cut`].
    Cut,
    Value(String),
}
