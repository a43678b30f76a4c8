//! Golden values for the strings that release 0.1.0 stored or hashed.
//!
//! Existing databases contain these values. A rename may change the identifiers in this file, but no literal: if a
//! test fails, restore the output (for example with `#[serde(rename)]`) or migrate the stored rows.

use crate::{
    fakes::{
        ci::API_TOKEN,
        sender::{WEBHOOK_SECRET, deliver_webhook},
        server::FakeResponse,
        slack::{self, CHANNEL_ID, FakeSlack},
    },
    harness::{TestEnvironment, assert_contains, wait_until},
};
use flowtrig::{
    model::{
        ActivityKind, Caller, CardId, CardState, ChatCommand, ChatThread, CiEventKey, CiTarget, CorrelationKey,
        CorrelationKind, DefinitionKind, DispatchOutcome, DispatchReason, DispatchScope, Duration, EditAction,
        ErrorKind, EventCause, EventMetadata, EventRoute, FailureKind, GateKind, GateOutcome, GateState, GateSummary,
        Hold, InternalEventType, IssueRef, LeavePolicy, MisfirePolicy, Name, Operator, Origin, OutboxPayload,
        OutboxState, OverlapPolicy, OwnChangePolicy, PayloadFormat, QueueDef, Role, RunId, RunStatus, ScheduleDef,
        SecretOwner, SourceDef, SourceKind, StepState, SubjectPolicy, Timestamp, TokenPurpose, TokenScope, TriggerDef,
        TriggerMode, Verdict, VerificationMethod, WaitKind, WorkflowDef,
    },
    outbound::daemon_calls::DaemonCall,
    store::{deduplication_keys::Fingerprint, encoding},
};
use regex::Regex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use std::{collections::BTreeSet, fs, path::Path};

fn parse_name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Asserts that `json` deserializes as `T` and serializes to the same text, apart from line breaks and indentation.
/// A renamed field fails here even if `T` has `#[serde(default)]`, provided that `json` has no default value in it.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) {
    let expected: String = json.lines().map(str::trim_start).collect();
    let value: T = serde_json::from_str(&expected).unwrap();
    assert_eq!(serde_json::to_string(&value).unwrap(), expected);
}

#[track_caller]
fn assert_strings_round_trip<T: Serialize + DeserializeOwned>(serialized_values: &str) {
    for text in serialized_values.split_whitespace() {
        assert_round_trip::<T>(&format!("{text:?}"));
    }
}

#[track_caller]
fn assert_fingerprint(fingerprint: Fingerprint, expected_hex: &str) {
    assert_eq!(hex::encode(fingerprint.hash), expected_hex);
}

#[test]
fn event_fingerprints_are_stable() {
    let source = parse_name("by-body");
    assert_fingerprint(
        encoding::fingerprint_delivery_id(&parse_name("by-id"), "one"),
        "e82f7eeecf02ed823410dac1a0e3b047",
    );
    assert_fingerprint(
        encoding::fingerprint_delivery_body(&source, None, br#"{"count": 2}"#, Duration::FOREVER),
        "bd47301856e1444416b4f9380a56e0df",
    );
    let query = Some(r#"{"query":{"from":"test"}}"#);
    assert_fingerprint(
        encoding::fingerprint_delivery_body(&source, query, br#"{"count": 0}"#, Duration::FOREVER),
        "8b4b405d6ed3f8c3beb8814acf4d3810",
    );
    assert_fingerprint(encoding::fingerprint_sent_event("Test.Sent", "sent-1"), "b6bbbc1b7433a4e7c89b004f27a9d255");
    assert_fingerprint(
        encoding::fingerprint_tick(&parse_name("yearly"), Timestamp(1_577_836_800_000)),
        "c7edfd1d44c212c58cfe0ed985224d28",
    );
}

#[test]
fn start_fingerprints_are_stable() {
    let user = parse_name("admin");
    let workflow = parse_name("noop");
    let scope = encoding::encode_start_scope(&user, &workflow, None);
    assert_eq!(scope, "start admin noop None");
    assert_fingerprint(encoding::fingerprint_start_id(&scope, "start-1"), "a0e384ee499221d0d4d25cd3e89025b0");

    let scope = encoding::encode_start_scope(&user, &workflow, Some(CardId(1)));
    assert_eq!(scope, "start admin noop Some(CardId(1))");
    assert_fingerprint(encoding::fingerprint_start_id(&scope, "start-1"), "cc83f50d56aa6835e7a47554caf14994");

    let scope = encoding::encode_start_scope(&parse_name("alice"), &workflow, None);
    let key = Some(r#"a "quoted" key"#);
    assert_fingerprint(
        encoding::fingerprint_start_input(&scope, &workflow, 2, key, br#"{"count":3}"#, Duration::FOREVER),
        "1335c90282624a13836c8e6e8adecb66",
    );
    assert_fingerprint(encoding::fingerprint_card_run(&user, CardId(1), "press-1"), "df060705850c695ffb0be63e9a6fb85c");
    assert_fingerprint(encoding::fingerprint_retry(RunId(1), "retry-1"), "ad1cdbd3ad467a1c065f4e137ec0b236");
}

#[test]
fn secret_associated_data_is_stable() {
    for (owner, expected_owner, expected_data) in [
        (SecretOwner::User(parse_name("alice")), "user:alice", "user:alice/KEY"),
        (SecretOwner::Shared, "shared", "shared/KEY"),
        (SecretOwner::Source(parse_name("github")), "source:github", "source:github/KEY"),
    ] {
        assert_eq!(owner.to_string(), expected_owner);
        assert_eq!(encoding::encode_secret_associated_data(&owner, "KEY"), expected_data.as_bytes());
    }
}

#[test]
fn idempotency_keys_are_stable() {
    let mut caller = Caller {
        user: parse_name("alice"),
        role: Role::Member,
        origin: Origin::Api,
        scope: TokenScope::Full,
        run_id: None,
    };
    assert_eq!(encoding::encode_caller_idempotency_scope(&caller), "alice");
    caller.run_id = Some(RunId(7));
    assert_eq!(encoding::encode_caller_idempotency_scope(&caller), "run_7");
    assert_eq!(encoding::encode_card_idempotency_scope(&parse_name("admin")), "card of admin");
    assert_eq!(encoding::encode_idempotency_key("alice", "key-1"), "alice key-1");
    assert_eq!(
        hex::encode(encoding::hash_idempotency_key("alice key-1")),
        "eeb5a446ae6c0b91925f6d6ead49d1146902e626e623c1757a49757ddc028609"
    );
    assert_eq!(
        hex::encode(encoding::hash_request("POST", "/cards", b"{}")),
        "ae17235035d0fb9dffabad9010fcbc6d702f971b7c5d6a0cee3048f06bfa513a"
    );
}

#[test]
fn rate_limit_buckets_are_stable() {
    let rule = parse_name("deploy");
    assert_eq!(encoding::encode_cooldown_bucket(&rule, &DispatchScope::from_key("one")), "cooldown deploy =one");
    assert_eq!(encoding::encode_hourly_bucket(&rule, &DispatchScope::from_key("one")), "hourly deploy =one");
    assert_eq!(encoding::encode_own_change_bucket("acme/app#5"), "own acme/app#5");
    assert_eq!(encoding::encode_queue_bucket(&parse_name("limited")), "queue limited");
    assert_eq!(encoding::encode_chat_channel_bucket("chat C100"), "chat chat C100");
    assert_eq!(encoding::encode_skip_notice_bucket("C100/1.5"), "excuses C100/1.5");
}

#[test]
fn timetable_text_is_stable() {
    let encode_timetable = |spec| encoding::encode_timing_spec(&serde_json::from_str(spec).unwrap()).unwrap();
    assert_eq!(
        encode_timetable(r#"{"cron":"0 0 1 1 *","tz":"UTC","missed":"skip"}"#),
        r#"[null,null,null,null,null,null,"0 0 1 1 *","UTC"]"#
    );
    assert_eq!(
        encode_timetable(SCHEDULE_SPEC),
        r#"["2030-01-01 09:00","1h 30m","09:00","10:00","mon 11:00","31 12:00","0 0 * * *","Europe/Berlin"]"#
    );
}

#[test]
fn scopes_routes_and_causes_are_stable() {
    let name = parse_name("deploy");
    assert_eq!(DispatchScope::from_key("one").0, "=one");
    assert_eq!(DispatchScope::from_rule(&name).0, "@deploy");
    assert_eq!(DispatchScope::from_group(&name).0, "#deploy");
    assert_eq!(DispatchScope::from_signal(&name, &parse_name("payment"), "7").0, "?deploy/payment/7");
    for (route, expected) in [
        (EventRoute::Source(name), "source:deploy"),
        (EventRoute::from_column("In Review"), "column:in review"),
        (EventRoute::Sent, "sent"),
        (EventRoute::Direct, "direct"),
    ] {
        assert_eq!(route.to_string(), expected);
        assert_eq!(expected.parse::<EventRoute>().unwrap(), route);
    }
    assert_strings_round_trip::<EventCause>("run_1 evt_2");
}

#[test]
fn correlation_keys_and_ci_event_keys_are_stable() {
    let kind = SourceKind::Github;
    assert_eq!(
        CorrelationKey::new(kind, "Acme/App#5", CorrelationKind::Words, "Sent, comment!").0,
        "github:words:c42ee13cf8cb831771e4"
    );
    assert_eq!(
        CorrelationKey::new(kind, "acme/app#5", CorrelationKind::Comment, "1").0,
        "github:comment:e2a072d1acf70dc3b8aa"
    );
    assert_eq!(CiEventKey::from_commit(kind, "ABCDEF0123456789").0, "github:commit:abcdef0");
    assert_eq!(CiEventKey::from_run(kind, 12).0, "github:run:12");
    assert_eq!(CiEventKey::from_pull_request(kind, 3).0, "github:pr:3");
}

#[test]
fn event_metadata_json_is_stable() {
    let issue = r#"{"id":"acme/app#5","project":"acme/app","item":{"organization":"acme","project":"P1","id":"I1"}}"#;
    let thread = r#"{"channel":"C100","root":"1.5","service_url":"https://chat.example"}"#;
    let command = r#"{"person":"U1","workflow":"deploy","text":"now","dialog":"D1","submitted":true}"#;
    assert_round_trip::<IssueRef>(issue);
    assert_round_trip::<ChatThread>(thread);
    assert_round_trip::<ChatCommand>(command);
    assert_round_trip::<EventMetadata>("{}");
    assert_round_trip::<EventMetadata>(&format!(
        r#"{{"actor":["3","ann"],"stranger":true,"bot":true,"by_us":true,"written":true,"unaddressed":true,
            "channel":"C100","personal":true,"issue":{issue},"marks":["github:words:00"],"thread":{thread},
            "ask":{command},"cues":["github:pr:3"]}}"#
    ));
}

#[test]
fn outbox_payload_json_is_stable() {
    for json in [
        r#"{"write":[{"id":"OPS-1"},{"comment":"text"}]}"#,
        r#"{"write":[{"id":"OPS-1"},{"move":"Done"}]}"#,
        r#"{"write":[{"id":"OPS-1"},{"assign":"ann"}]}"#,
        r#"{"write":[{"id":"","project":"OPS"},{"create":{"title":"a","description":"b","kind":"Bug"}}]}"#,
        r#"{"reply":[{"channel":"C100","root":"1.5"},"text"]}"#,
        r#"{"status":{"channel":"C100","root":"1.5"}}"#,
    ] {
        assert_round_trip::<OutboxPayload>(json);
    }
}

#[test]
fn gate_and_hold_json_is_stable() {
    assert_round_trip::<CiTarget>(r#"{"repo":"acme/app","pr":3,"commit":"abcdef0","run":12,"require":["test"]}"#);
    assert_round_trip::<GateSummary>(
        r#"{"verdict":"failed","failed":["lint"],"reason":"1 check failed","links":["https://ci.example/lint"]}"#,
    );
    assert_round_trip::<Hold>(
        r#"{"reason":"gate","detail":"text","from":"2027-01-01T00:00:00.001Z","until":"2027-01-02T03:04:05.678Z"}"#,
    );
}

#[test]
fn daemon_call_json_is_stable() {
    assert_round_trip::<DaemonCall>(
        r#"{"Thread":{"channel":"C100","root":"1.5","service_url":"https://chat.example"}}"#,
    );
    assert_round_trip::<DaemonCall>(r#"{"Sync":{"name":"github","repo":"acme/app","since":"2h"}}"#);
}

/// The keys that triggers and schedules share. Specs are compared as text, so the order of keys matters too.
const START_KEYS: &str = r#""workflow":"deploy@3","run":["echo","a"],"secrets":["KEY"],"env":{"A":"b"},"dir":"~",
    "timeout":"1h","retries":2,"key":"{{ id }}","cooldown":"5m","debounce":"30s","debounce_max":"10m",
    "overlap":"queue","overlap_group":"group","subject_policy":"create_task","subject_column":"Doing",
    "subject_title":"{{ title }}","owner":"alice","queue":"limited","priority":-1,"attended":true"#;

const SCHEDULE_SPEC: &str = r#"{"at":"2030-01-01 09:00","every":"1h 30m","daily":"09:00","weekdays":"10:00",
    "weekly":"mon 11:00","monthly":"31 12:00","cron":"0 0 * * *","tz":"Europe/Berlin","input":{"b":1,"a":2},
    "jitter":"1m","missed":"all"}"#;

#[test]
fn trigger_and_schedule_specs_are_stable() {
    let trigger_keys = r#""source":["github"],"on":["issue.*"],"column":"Review","mode":"manual","channel":"C100",
        "where":["a eq 1"],"where_any":["b eq 2"],"answer":"payment","cancel":true,"schema":{"type":"object"},
        "max_age":"1d","time":"{{ time }}","max_hops":3,"max_per_hour":4,"own_changes":"always","actors":["ann"],
        "any_comment":true"#;
    assert_round_trip::<TriggerDef>(&format!("{{{trigger_keys},{START_KEYS}}}"));
    assert_round_trip::<TriggerDef>(r#"{"workflow":"deploy@latest","run":"echo a"}"#);
    assert_round_trip::<ScheduleDef>(&format!("{},{START_KEYS}}}", SCHEDULE_SPEC.trim_suffix('}')));
}

#[test]
fn queue_source_and_workflow_specs_are_stable() {
    assert_round_trip::<QueueDef>(r#"{"limit":2,"rate":"10/1h"}"#);
    assert_round_trip::<SourceDef>(r#"{"kind":"webhook"}"#);
    assert_round_trip::<SourceDef>(
        r#"{"kind":"github","verify":"hmac","header":"x-signature","secret":"HOOK","dedup":"{{ id }}",
            "dedup_window":"forever","max_skew":"1m","token":"API","api_url":"https://github.example","me":"bot",
            "shared_account":true,"app_token":"APP","app_id":7,"tenant":"T1","sweep_after":"10m","sweep_every":"5m",
            "settle":"50ms"}"#,
    );
    assert_round_trip::<WorkflowDef>(
        r#"{"description":"text","secrets":["KEY"],"queue":"limited","input_schema":{"type":"object"},
            "needs_card":true,"users":["alice"],"step":[{"name":"first","if":["a eq 1"],"run":"true","env":{"A":"b"},
            "dir":"~","http":"https://service.example","method":"PUT","headers":{"x-a":"b"},"json":{"a":1},
            "sleep":"1h","wait":"{{ id }}","approval":"Deploy?","temporal":{"url":"https://temporal.example",
            "namespace":"default","workflow":"Deploy","task_queue":"main","api_key":"KEY","client_cert":"CERT",
            "ca_cert":"CA"},"timeout":"7d","retries":1,"continue_on_error":true}]}"#,
    );
}

/// An enum may gain values, but must keep these.
#[test]
fn enum_values_are_stable() {
    assert_strings_round_trip::<CardState>("idle running held failed ci_failed ci_stale");
    assert_strings_round_trip::<EditAction>("created updated unchanged removed");
    assert_strings_round_trip::<ErrorKind>(
        "invalid not_found refused unauthorized forbidden too_large unavailable internal",
    );
    assert_strings_round_trip::<FailureKind>("error timeout interrupted rejected setup unreachable");
    assert_strings_round_trip::<PayloadFormat>("json form text");
    assert_strings_round_trip::<GateKind>(
        "manual github-checks github-workflow gitlab-pipeline azure-build azure-policies bitbucket-statuses",
    );
    assert_strings_round_trip::<GateState>("pending resolved stale");
    assert_strings_round_trip::<DefinitionKind>("queue source workflow trigger schedule");
    assert_strings_round_trip::<MisfirePolicy>("latest skip all");
    assert_strings_round_trip::<TriggerMode>("auto manual");
    assert_strings_round_trip::<ActivityKind>("change comment link gate start");
    assert_strings_round_trip::<LeavePolicy>("stop cancel finish");
    assert_strings_round_trip::<Operator>(
        "eq ne contains not_contains starts_with ends_with gt gte lt lte present blank in includes regex",
    );
    assert_strings_round_trip::<Origin>("trigger schedule cli api mcp web chat retry follow_up");
    assert_strings_round_trip::<DispatchOutcome>("started answered cancelled waiting skipped too_old refused");
    assert_strings_round_trip::<OverlapPolicy>("latest queue skip cancel allow");
    assert_strings_round_trip::<OwnChangePolicy>("ignore other_workflows always");
    assert_strings_round_trip::<InternalEventType>(
        "run.failed run.succeeded run.waiting dispatch.refused gate.resolved gate.stale card.entered \
         schedule.tick schedule.skipped run.start run.retry",
    );
    assert_strings_round_trip::<OutboxState>("queued sending done failed unknown");
    assert_strings_round_trip::<DispatchReason>(
        "gate debounce overlap paused no_wait own_write filter duplicate cooldown merged superseded \
         card_moved manual missed no_run no_card no_owner own_change bot stranger hops budget discarded \
         schema template no_time missing_secret no_access needs_person needs_card already_running",
    );
    assert_strings_round_trip::<Role>("member admin");
    assert_strings_round_trip::<RunStatus>("queued running waiting succeeded failed cancelled");
    assert_strings_round_trip::<CorrelationKind>("issue title comment words status assignee");
    assert_strings_round_trip::<SourceKind>("webhook github gitlab bitbucket azure jira linear youtrack slack teams");
    assert_strings_round_trip::<GateOutcome>("none passed stale failed");
    assert_strings_round_trip::<StepState>("pending running waiting succeeded failed skipped cancelled");
    assert_strings_round_trip::<SubjectPolicy>("none create_task find_or_create_task existing_task");
    assert_strings_round_trip::<TokenPurpose>("api link session");
    assert_strings_round_trip::<TokenScope>("full read send");
    assert_strings_round_trip::<Verdict>("passed failed");
    assert_strings_round_trip::<VerificationMethod>("token hmac slack standard stripe basic none");
    assert_strings_round_trip::<WaitKind>("sleep signal approval retry temporal");
}

fn read_rust_sources(directory: &Path) -> String {
    let mut text = String::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            text += &read_rust_sources(&path);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            text += &fs::read_to_string(path).unwrap();
        }
    }
    text
}

/// SQLite resolves an index name only when the statement is prepared.
#[test]
fn every_index_that_a_query_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let find_names = |pattern: &str, text: &str| -> BTreeSet<String> {
        let names: BTreeSet<_> =
            Regex::new(pattern).unwrap().captures_iter(text).map(|captures| captures[1].into()).collect();
        assert!(!names.is_empty(), "nothing matches {pattern}");
        names
    };
    let defined = find_names(r"CREATE (?:UNIQUE )?INDEX (\w+)", &fs::read_to_string(root.join("schema.sql")).unwrap());
    let mut referenced = find_names(r"INDEXED\s+BY\s+(\w+)", &read_rust_sources(&root.join("src")));
    // Paged lists build the clause from tuples of an index's name and its columns.
    referenced.extend(find_names(r#"\(\s*"(\w+)",\s*&\[\s*""#, &read_rust_sources(&root.join("src/store"))));
    assert_eq!(referenced.difference(&defined).collect::<Vec<_>>(), [""; 0]);
}

// The tests below cover behaviour that depends on the wording of a message. The other cases are in `clockwork.rs`
// (a CI status must repeat to settle), `chat.rs` (a lost status is found by its text) and `commands.rs`
// (errors name `$FLOWTRIG_OUTPUT`).

#[test]
fn event_type_mismatch_is_shown_only_by_events_why() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "trigger.other-type = { on = 'other', run = 'true' }
         trigger.filtered = { on = 'order', where = 'total gt 1', run = 'true' }",
    );
    for line in ["events send order", "events replay evt_1"] {
        let output = environment.run_line(line);
        assert_contains(&output, "filtered");
        assert!(!output.contains("other-type"), "flowtrig {line}: {output}");
    }
    assert_contains(environment.run_line("events why evt_1"), "other-type");
}

#[test]
fn gate_event_is_attributed_to_the_run_that_created_the_gate() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "workflow.create-gate.step = [{ name = 'create', run = 'flowtrig gate create' }]
         trigger.resolved = { on = 'gate.resolved', run = 'true' }",
    );
    environment.run_line("card create Title");
    environment.run_line("run start create-gate --card card_1 --wait");
    environment.run_line("gate create --card card_1");
    environment.run_line("gate resolve gate_1 --verdict passed");
    environment.run_line("gate resolve gate_2 --verdict passed");
    assert_eq!(environment.list_field_values("events list --type gate.resolved", "caused_by"), ["run_1", "null"]);
    assert_eq!(environment.list_field_values("events list --type gate.resolved", "hops"), ["1", "0"]);
}

#[test]
fn type_errors_in_definitions_have_hints() {
    let environment = TestEnvironment::new();
    for (definitions, expected_hint) in [
        ("[workflow.a.step]\nrun = 'true'", "[[double.brackets]]"),
        ("workflow.a = { description = true, step = [] }", "put it in quotes"),
        ("source.a.secret = true", "put it in quotes"),
        ("queue.a.limit = '3'", "whole number"),
        ("trigger.a = { run = 'true', priority = '3' }", "whole number"),
        ("source.a.app_id = '3'", "whole number"),
    ] {
        environment.write_file("invalid.toml", definitions);
        environment.assert_line_fails("apply invalid.toml", expected_hint);
    }
}

#[test]
fn restore_error_names_the_backup_and_not_its_temporary_copy() {
    let environment = TestEnvironment::new();
    environment.run_line("backup backup.db");
    rusqlite::Connection::open(environment.resolve_path("backup.db"))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    let stderr = environment.run_args_expecting_failure(&["restore", "backup.db"]);
    assert_contains(&stderr, "backup.db: ");
    assert_contains(&stderr, "format 99");
    assert!(!stderr.contains(environment.resolve_path("home").to_str().unwrap()), "{stderr}");
}

#[test]
fn chat_reply_with_a_lost_response_is_found_by_its_text() {
    let slack = FakeSlack::start();
    let environment = TestEnvironment::new();
    environment.set_secret("HOOK", WEBHOOK_SECRET);
    environment.set_secret("API", API_TOKEN);
    let daemon = environment.serve_definitions(&format!(
        "source.chat = {{ kind = 'slack', secret = 'HOOK', token = 'API', api_url = '{}' }}
         trigger.mention = {{ source = 'chat', on = 'chat.mention', channel = '{CHANNEL_ID}', run = 'true' }}",
        slack.server.url
    ));
    deliver_webhook(
        &format!("{}/hooks/chat", daemon.hooks_url),
        "slack",
        "",
        &slack::build_mention_event("1.5", "deploy"),
    );
    wait_until("the status message", || !slack.list_posted_messages().is_empty());

    // Slack stores the reply, and its gateway responds with an error.
    slack.add_history_message(
        json!({"ts": "4102444800.1", "thread_ts": "1.5", "text": "Done", "user": "UBOT", "bot_id": "B1"}),
    );
    slack.server.set_interceptor(|call| (call.body["text"] == "Done").then(|| FakeResponse::new(504, "")));
    wait_until("the reply to be sent", || {
        environment.run_line_json("chat reply Done --run run_1 --id one")["state"] == "done"
    });
    assert_eq!(
        slack.server.list_requests("chat.postMessage").iter().filter(|call| call.body["text"] == "Done").count(),
        1
    );
}
