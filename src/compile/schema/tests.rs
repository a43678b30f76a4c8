//! Tests of schema validation and of its size and stack limits.

use super::{MAX_DIAGNOSED_ENTRY_COUNT, PayloadSchema};
use crate::model::{JsonDocument, Object};
use serde_json::{Value, json};

fn validate(schema: &Value, data: &Value) -> Option<String> {
    PayloadSchema::new(schema).unwrap().find_validation_error(JsonDocument::from_value(data).root())
}

fn build_reference_chain(length: usize, final_schema: Value) -> Value {
    let build_link = |index| (format!("d{index}"), json!({ "allOf": [{ "$ref": format!("#/$defs/d{}", index + 1) }] }));
    let mut definitions: Object = (0..length).map(build_link).collect();
    definitions.insert(format!("d{length}"), final_schema);
    json!({ "$ref": "#/$defs/d0", "$defs": definitions })
}

fn build_nested_array(depth: usize) -> Value {
    (0..depth).fold(json!(1), |inner, _| json!([inner]))
}

#[test]
fn document_validation_matches_serde_value_validation() {
    let schemas = json!([
        { "uniqueItems": true }, { "const": { "a": [1, 2] } }, { "enum": [1, "a", null, [1.0]] }, { "type": "integer" },
        { "propertyNames": { "maxLength": 1 } }, { "required": ["a"], "additionalProperties": false },
        { "items": { "minimum": 2 } }, { "properties": { "a": { "minItems": 3 } } }, { "unevaluatedProperties": false },
        { "properties": { "0": false } }, { "anyOf": [{ "type": "string" }, { "items": { "$ref": "#" }, "type": "array" }] },
    ]);
    let instances = json!([
        1, 1.0, 2.5, "a", null, true, [1], [1, 1.0], [0, -0.0], [1, "1", [1]], [["a"]], { "a": [1.0, 2] }, { "ab": 1 },
        [{ "a": 1, "b": 2 }, { "b": 2, "a": 1 }], [9007199254740992_u64, 9007199254740993_u64],
    ]);
    for schema in schemas.as_array().unwrap() {
        for data in instances.as_array().unwrap() {
            assert_eq!(validate(schema, data).is_none(), jsonschema::is_valid(schema, data), "{schema} {data}");
        }
    }
}

#[test]
fn reference_cycles_terminate() {
    for schema in [json!({ "$ref": "#" }), build_reference_chain(500, json!({ "$ref": "#/$defs/d0" }))] {
        assert_eq!(validate(&schema, &json!({ "a": 1 })), None);
    }
}

#[test]
fn long_reference_chain_is_rejected_on_save_but_loads() {
    let schema = build_reference_chain(5000, json!({ "type": "string" }));
    let error = PayloadSchema::new(&schema).unwrap().check_limits().unwrap_err();
    assert_eq!(error.message, "the schema has 5001 distinct references, and the limit is 1000");
    assert_eq!(validate(&schema, &json!("a")), None);
    assert!(validate(&schema, &json!(1)).unwrap().contains("not of type"));
    assert!(validate(&build_reference_chain(20_000, json!(true)), &json!(1)).unwrap().contains("the limit is 1000"));
}

#[test]
fn deep_schema_is_rejected_on_save_but_loads() {
    let schema = (0..120).fold(json!({ "type": "string" }), |inner, _| json!({ "not": inner }));
    assert!(PayloadSchema::new(&schema).unwrap().check_limits().unwrap_err().message.contains("the limit is 64"));
    assert_eq!(validate(&schema, &json!("a")), None);
}

#[test]
fn recursive_schema_on_deep_data_does_not_overflow_the_stack() {
    let recursive = json!({ "type": "array", "items": { "$ref": "#" } });
    for length in [5, 100] {
        let error = validate(&build_reference_chain(length, recursive.clone()), &build_nested_array(99)).unwrap();
        assert!(error.ends_with(r#"1 is not of type "array""#), "{error}");
    }
    let error = validate(&build_reference_chain(9000, recursive), &build_nested_array(99)).unwrap();
    assert!(error.contains("stack limit of 32 MiB"), "{error}");
}

#[test]
fn large_instance_is_validated_without_a_location() {
    let schema = json!({ "items": { "type": "integer" } });
    let mut elements = vec![json!(1); MAX_DIAGNOSED_ENTRY_COUNT];
    assert_eq!(validate(&schema, &elements.clone().into()), None);
    elements.push(json!("a"));
    assert!(validate(&schema, &elements.into()).unwrap().contains("up to 100000 keys and values"));
}
