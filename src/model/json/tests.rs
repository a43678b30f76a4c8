use super::{JsonDocument, JsonNode, Payload};
use serde_json::{Value, json};

fn parse_payload(text: &str) -> Payload {
    Payload::parse(text.to_owned().into(), Some("application/json")).unwrap()
}

fn generate_json(random: &mut fastrand::Rng, depth: usize) -> String {
    const SCALARS: [&str; 11] =
        ["null", "true", "false", "0", "-0", "-7", "2.50", "1E+400", "123456789012345678901234", r#""""#, r#""é\n""#];
    let child_count = if random.bool() { random.usize(..4) } else { random.usize(..40) };
    match random.u8(..if depth == 0 { 1 } else { 3 }) {
        0 => SCALARS[random.usize(..SCALARS.len())].into(),
        1 => format!("[{}]", (0..child_count).map(|_| generate_json(random, depth - 1)).collect::<Vec<_>>().join(" ,")),
        _ => {
            let generate_member = |_| {
                let prefix = if random.bool() { "k" } else { r"\u006b" };
                format!(r#""{prefix}{}": {}"#, random.u8(..50), generate_json(random, depth - 1))
            };
            format!("{{{}}}", (0..child_count).map(generate_member).collect::<Vec<_>>().join(","))
        }
    }
}

fn assert_lookups_match(node: JsonNode<'_>, expected: &Value) {
    match expected {
        Value::Array(elements) => {
            assert_eq!(node.child_count(), elements.len());
            assert!(node.get_element(elements.len()).is_none());
            for (index, element) in elements.iter().enumerate() {
                assert_lookups_match(node.get_element(index).unwrap(), element);
            }
        }
        Value::Object(members) => {
            assert_eq!(node.child_count(), members.len());
            assert!(node.get("absent").is_none());
            for (key, value) in members {
                assert_lookups_match(node.get(key).unwrap(), value);
            }
        }
        scalar => assert_eq!(node.to_json_prefix(100), scalar.to_string()),
    }
}

#[test]
fn document_matches_serde_json_on_random_input() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let text = generate_json(&mut random, 3);
        let expected: Value = serde_json::from_str(&text).unwrap();
        let payload = parse_payload(&text);
        assert_eq!(payload.root().to_json_prefix(usize::MAX), expected.to_string());
        assert_lookups_match(payload.root(), &expected);
        assert!(payload.root().equals(JsonDocument::from_value(&expected).root(), |left, right| left == right));
    }
}

#[test]
fn repeated_form_fields_become_arrays_in_order() {
    let form = Payload::parse("b=1&a=2&b=3&=&c&b=4".into(), Some("application/x-www-form-urlencoded")).unwrap();
    assert_eq!(form.root().to_json_prefix(100), r#"{"b":["1","3","4"],"a":"2","":"","c":""}"#);
}

#[test]
fn truncation_keeps_small_members_after_a_large_one() {
    let value = json!({ "list": vec![1; 10_000], "text": "é".repeat(10_000), "sender": { "login": "ann" } });
    let truncated = JsonDocument::from_value(&value).root().to_truncated_value(4000);
    assert_eq!(truncated["sender"], value["sender"]);
    assert!((1..100).contains(&truncated["list"].as_array().unwrap().len()));
    assert!((1..2000).contains(&truncated["text"].as_str().unwrap().len()));
}

#[test]
fn embedded_payload_is_readable_and_written_verbatim() {
    let mut document = JsonDocument::from_value(&json!({ "list": [{ "data": null }], "after": 1 }));
    document.embed_payload(&["list", "0", "data"].map(String::from), parse_payload(r#"{ "a": 2 }"#));
    assert_eq!(document.root().to_json_prefix(100), r#"{"list":[{"data":{"a":2}}],"after":1}"#);
    let mut written = Vec::new();
    document.write_members(&mut written).unwrap();
    assert_eq!(written, br#""list":[{"data":{ "a": 2 }}],"after":1"#);
}
