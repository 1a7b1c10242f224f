//! The fields that commands have printed, and the types of their values.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

/// By command and path, such as `ctl node list: [].labels`. A field that was only ever null has no type.
#[derive(Default)]
pub struct Shapes(BTreeMap<String, BTreeSet<&'static str>>);

impl Shapes {
    pub fn record(&mut self, command: &str, output: &Value) {
        self.record_at(format!("{command}: "), output);
    }

    fn record_at(&mut self, path: String, value: &Value) {
        let kind = match value {
            Value::Null => None,
            Value::Bool(_) => Some("boolean"),
            Value::Number(_) => Some("number"),
            Value::String(_) => Some("string"),
            Value::Array(items) => {
                items.iter().for_each(|item| self.record_at(format!("{path}[]"), item));
                Some("array")
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.record_at(format!("{path}.{name}"), field);
                }
                Some("object")
            }
        };
        self.0.entry(path).or_default().extend(kind);
    }

    /// Notes a name that must stay, such as a path in the supervision tree.
    pub fn record_name(&mut self, name: String) {
        self.0.entry(name).or_default();
    }

    pub fn has_command(&self, command: &str) -> bool {
        self.0.contains_key(&format!("{command}: "))
    }

    /// What a reader of these shapes would miss in `new`.
    pub fn breaks(&self, new: &Self) -> Vec<String> {
        let judge = |(path, old): (&String, &BTreeSet<_>)| match new.0.get(path) {
            None => Some(format!("{path} has gone")),
            Some(new) if !old.is_empty() && !new.is_subset(old) => {
                Some(format!("{path} was {old:?}, and is {new:?}"))
            }
            Some(_) => None,
        };
        self.0.iter().filter_map(judge).collect()
    }
}

#[test]
fn a_lost_field_and_a_new_type_are_found_and_an_addition_is_not() {
    let shapes = |output: Value| {
        let mut shapes = Shapes::default();
        shapes.record("list", &output);
        shapes
    };
    let old = shapes(json!([{"id": 1, "reason": null}]));
    assert_eq!(old.breaks(&shapes(json!([{"id": 2, "reason": "late", "more": true}]))), [""; 0]);
    assert_eq!(
        old.breaks(&shapes(json!([{"id": "1"}]))),
        [r#"list: [].id was {"number"}, and is {"string"}"#, "list: [].reason has gone"]
    );
}
