//! A JSON Schema whose complaints never quote what it was given.

use std::fmt;

use jsonschema::error::ValidationErrorKind;
use serde_json::Value;

pub struct Validator {
    schema: Value,
    compiled: jsonschema::Validator,
}

impl Validator {
    pub(super) fn new(schema: Value) -> Result<Self, String> {
        let compiled = jsonschema::options().should_validate_formats(false).build(&schema);
        let compiled =
            compiled.map_err(|error| error.masked().to_string().replace(char::is_control, " "))?;
        Ok(Self { schema, compiled })
    }

    /// The error names a place in the schema. `whole` is the word for all of the value.
    pub fn validate(&self, json: &[u8], whole: &str) -> Result<(), String> {
        let value = serde_json::from_slice(json)
            .map_err(|_| "a number is out of range, or a string is not Unicode".to_owned())?;
        self.compiled.validate(&value).map_err(|error| {
            let place = error.schema_path().as_str();
            let steps: Vec<_> = place.split('/').collect();
            let field = steps
                .windows(2)
                .rev()
                .find_map(|pair| if let ["properties", name] = pair { Some(name) } else { None });
            let field = field.map_or(whole.into(), |name| format!("`{name}`"));
            let rule = self.schema.pointer(place).map(Value::to_string);
            let keyword = steps.last().unwrap_or(&"");
            match (error.kind(), rule.filter(|rule| rule.len() < 200)) {
                (ValidationErrorKind::Required { property }, _) => {
                    format!("the field {property} is missing")
                }
                (_, Some(rule)) => format!("{field} must satisfy \"{keyword}\": {rule}"),
                (_, None) => format!("{field} must satisfy \"{keyword}\""),
            }
        })
    }
}

impl fmt::Debug for Validator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::Lock::render(&self.schema))
    }
}
