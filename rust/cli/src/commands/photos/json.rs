//! The JSON that `classify` and `detect` print.

use serde_json::Value;

/// A string as JSON.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// A number as JSON, with the digits of an f32 and not those of the nearest f64.
pub fn number(value: f32) -> String {
    if value.is_finite() { value.to_string() } else { Value::Null.to_string() }
}

/// A JSON object of values that are JSON already. Unlike a [`Value`], it keeps the order in which people read them.
pub fn object(fields: &[(&str, String)]) -> String {
    let fields: Vec<String> = fields.iter().map(|(name, value)| format!("\"{name}\": {value}")).collect();
    format!("{{{}}}", fields.join(", "))
}

/// A JSON array of results, each on a line of its own.
pub fn results(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.map(|item| format!("\n    {item}")).collect::<Vec<_>>().join(","))
}

/// The fields that every result starts with.
pub fn class_fields(class: usize, label: &str, score: f32) -> [(&'static str, String); 3] {
    [("index", class.to_string()), ("label", quoted(label)), ("score", number(score))]
}
