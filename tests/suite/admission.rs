//! Admission policies (overlap, debounce, cooldown, queues, pause and replay), and signals and approvals for waiting
//! runs.

use crate::harness::{TestEnvironment, assert_contains, simulate_scenario, wait_until};
use serde_json::{Value, json};

const WORKFLOW_DEFINITION: &str = "workflow.w.step = [{ name = 'a', run = 'true' }]\n";

#[test]
fn each_overlap_policy_decides_three_events_with_one_key() {
    for (policy, expectations) in [
        ("allow", "{ workflow = 'w', at = '2s' }, { state = 'succeeded', count = 3 }"),
        ("queue", "{ workflow = 'w', event = 2, at = '1m' }, { workflow = 'w', event = 3, at = '2m' }"),
        (
            "latest",
            "{ event = 2, reason = 'superseded' }, { workflow = 'w', event = 3, at = '1m' }, { workflow = 'w', count = 2 }",
        ),
        ("skip", "{ outcome = 'skipped', reason = 'overlap', count = 2 }, { workflow = 'w', count = 1 }"),
        ("cancel", "{ state = 'cancelled', count = 2 }, { state = 'succeeded', event = 3, at = '2s' }"),
    ] {
        simulate_scenario(
            &format!("{WORKFLOW_DEFINITION}trigger.t = {{ on = 'e', workflow = 'w', overlap = '{policy}' }}"),
            &format!(
                "step = [{{ workflow = 'w', takes = '1m' }}]\nexpect = [{expectations}]
                 event = [{{ at = '0s', type = 'e', key = 'k' }}, {{ at = '1s', type = 'e', key = 'k' }}, {{ at = '2s', type = 'e', key = 'k' }}]"
            ),
        );
    }
}

#[test]
fn overlap_group_spans_workflows_and_is_scoped_by_key() {
    simulate_scenario(
        "trigger.a = { on = 'a', run = 'true', overlap_group = 'prod' }\ntrigger.b = { on = 'b', run = 'true', overlap_group = 'prod' }",
        "step = [{ workflow = 'a', takes = '1m' }]
         event = [{ at = '0s', type = 'a', key = 'x' }, { at = '1s', type = 'b', key = 'x' }, { at = '2s', type = 'b', key = 'y' }]
         expect = [{ workflow = 'b', key = 'x', at = '1m' }, { workflow = 'b', key = 'y', at = '2s' }]",
    );
}

#[test]
fn filtered_event_cancels_no_run_and_missing_key_is_refused() {
    let filtered_events = "{ at = '1s', type = 'e', data = { pr = 1 } },".repeat(4);
    simulate_scenario(
        &format!("{WORKFLOW_DEFINITION}trigger.t = {{ on = 'e', where = 'go eq true', workflow = 'w', key = '{{{{ pr }}}}', overlap = 'cancel' }}"),
        &format!(
            "step = [{{ workflow = 'w', takes = '1m' }}]
             event = [{{ at = '0s', type = 'e', data = {{ pr = 1, go = true }} }}, {filtered_events} {{ at = '2s', type = 'e', data = {{ go = true }} }}]
             expect = [{{ state = 'succeeded', count = 1 }}, {{ reason = 'filter', count = 4 }}, {{ outcome = 'refused', reason = 'template' }}]"
        ),
    );
}

#[test]
fn debounce_merges_until_debounce_max_and_cooldown_counts_from_start() {
    let events = ["0s", "4s", "8s", "9500ms"].map(|offset| format!("{{ at = '{offset}', type = 'e' }}")).join(", ");
    simulate_scenario(
        "trigger.d = { on = 'e', run = 'true', debounce = '5s', debounce_max = '10s' }\ntrigger.c = { on = 'e', run = 'true', cooldown = '5s' }",
        &format!(
            "event = [{events}]
             expect = [{{ workflow = 'd', count = 1 }}, {{ workflow = 'd', at = '10s', event = 4 }}, {{ reason = 'merged', count = 3 }},
                       {{ workflow = 'c', at = '8s' }}, {{ reason = 'cooldown', count = 2 }}]"
        ),
    );
}

#[test]
fn debounced_run_receives_newest_payload_and_all_merged_events() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        r#"trigger.t = { on = "e", debounce = "1h", time = "{{ at }}", run = 'cp "$FLOWTRIG_CONTEXT" context' }"#,
    );
    for minute in [1, 3, 2] {
        environment.run_line(&format!(r#"events send e --data '{{"at":"2027-01-01T00:0{minute}:00Z","n":{minute}}}'"#));
    }
    assert_eq!(environment.list_dispatch_outcomes(""), ["skipped merged", "waiting debounce", "skipped merged"]);
    assert_contains(environment.run_line("events why 2"), "when the key has been quiet for 1h");
    environment.open_database().execute("UPDATE dispatches SET due_at = 0 WHERE due_at IS NOT NULL", []).unwrap();
    environment.run_line("serve --once");
    let context: Value = serde_json::from_str(&environment.read_file("context")).unwrap();
    let merged_values: Vec<_> =
        context["event"]["merged"].as_array().unwrap().iter().map(|event| &event["data"]["n"]).collect();
    assert_eq!(context["data"]["n"], json!(3));
    assert_eq!(json!(merged_values), json!([1, 3, 2]));
}

#[test]
fn queue_enforces_limit_rate_and_priority() {
    let timeline = simulate_scenario(
        "queue.one.limit = 1\nqueue.slow.rate = '2/1h'
         trigger.low = { on = 'low', run = 'true', queue = 'one' }
         trigger.high = { on = 'high', run = 'true', queue = 'one', priority = 5 }
         trigger.rated = { on = ['low', 'high'], run = 'true', queue = 'slow' }",
        "duration = '61m'
         step = [{ workflow = 'low', takes = '1m' }, { workflow = 'high', takes = '1m' }]
         event = [{ at = '0s', type = 'low' }, { at = '1s', type = 'low' }, { at = '2s', type = 'high' }]
         expect = [{ workflow = 'high', at = '1m' }, { workflow = 'low', at = '2m' }, { workflow = 'rated', event = 3, at = '1h' }]",
    );
    assert_contains(timeline, "launched, after 58s in queue one");
}

#[test]
fn cancellation_frees_one_slot_and_emits_no_failure_event() {
    simulate_scenario(
        "queue.two.limit = 2
         trigger.t = { on = 'e', run = 'true', queue = 'two' }
         trigger.flaky = { on = 'f', run = 'false', retries = 5 }
         trigger.tell = { on = 'run.failed', run = 'true' }",
        "duration = '30m'
         step = [{ workflow = 't', takes = '1h' }, { workflow = 'flaky', fail = 'no' }]
         event = [{ at = '0s', type = 'e' }, { at = '0s', type = 'e' }, { at = '0s', type = 'e' }, { at = '0s', type = 'e' }, { at = '0s', type = 'e' },
                  { at = '1s', cancel = 3 }, { at = '2s', cancel = 1 }, { at = '3s', cancel = 1 }, { at = '1m', type = 'f' }, { at = '62s', cancel = 6 }]
         expect = [{ workflow = 't', state = 'running', count = 2 }, { state = 'queued', count = 1 }, { state = 'cancelled', count = 3 },
                   { workflow = 'tell', count = 0 }]",
    );
}

#[test]
fn schema_and_max_age_violations_are_recorded() {
    let timeline = simulate_scenario(
        "trigger.t = { on = 'e', run = 'true', max_age = '1h', schema = { properties = { total = { type = 'number' } } } }
         trigger.tell = { on = 'dispatch.refused', run = 'true' }",
        "event = [{ at = '2h', type = 'e', time = 2027-03-01T00:00:00Z }, { at = '2h', type = 'e', time = 2027-03-01T01:30:00Z },
                  { at = '2h', type = 'e' }, { at = '2h', type = 'e', data = { total = 'many' } }]
         expect = [{ outcome = 'too_old', count = 1 }, { workflow = 't', count = 1 }, { reason = 'no_time' }, { reason = 'schema' },
                   { workflow = 'tell', count = 2 }]",
    );
    assert_contains(timeline, "the payload does not fit the schema: data.total");
}

#[test]
fn hop_limit_stops_loops_of_sent_and_internal_events() {
    simulate_scenario(
        "trigger.echo = { on = 'ping', run = 'true' }\ntrigger.tell = { on = 'run.failed', run = 'false' }\ntrigger.bad = { on = 'bad', run = 'false' }",
        "step = [{ workflow = 'echo', then = { type = 'ping' } }, { workflow = 'tell', fail = 'no' }, { workflow = 'bad', fail = 'no' }]
         event = [{ at = '0s', type = 'ping' }, { at = '1m', type = 'bad' }]
         expect = [{ workflow = 'echo', count = 6 }, { workflow = 'tell', count = 5 }, { reason = 'hops', count = 2 }]",
    );
}

const ORDER_DEFINITIONS: &str = r#"
workflow.order.step = [{ name = "pack", run = "true" }, { name = "paid", wait = "{{ event.key }}", timeout = "2d" }, { name = "rest", sleep = "1h" }]
trigger.placed = { on = "placed", workflow = "order", overlap = "allow" }
trigger.paid = { on = "paid", workflow = "order", answer = "paid" }
trigger.void = { on = "void", workflow = "order", cancel = true }
"#;

#[test]
fn signal_resumes_one_wait_even_if_it_arrives_early() {
    let timeline = simulate_scenario(
        ORDER_DEFINITIONS,
        "duration = '3d'
         step = [{ workflow = 'order', takes = '10s' }]
         event = [{ at = '0s', type = 'paid', key = 'a' }, { at = '1s', type = 'placed', key = 'a' },
                  { at = '1s', type = 'placed', key = 'b' }, { at = '2s', type = 'placed', key = 'b' }, { at = '10s', type = 'paid', key = 'b' },
                  { at = '1m', type = 'placed', key = 'c' }, { at = '2m', type = 'void', key = 'c' }, { at = '3m', type = 'void', key = 'c' }]
         expect = [{ event = 1, outcome = 'skipped', reason = 'no_wait', at = '1d' }, { key = 'a', state = 'failed' },
                   { outcome = 'answered', at = '11s', count = 1 }, { key = 'b', state = 'succeeded', count = 1 }, { key = 'b', state = 'failed', count = 1 },
                   { outcome = 'cancelled' }, { key = 'c', state = 'cancelled' }, { reason = 'no_run' }]",
    );
    assert_contains(timeline, "timed out: no signal was received for key \"a\"");
}

#[test]
fn waiting_run_holds_no_slot_and_reads_signal_and_approval_outputs() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(
        r#"queue.default.limit = 1
           trigger.paid = { on = "paid", workflow = "ship", answer = "paid" }
           [workflow.ship]
           step = [
             { name = "paid", wait = "{{ order }}" }, { name = "nap", sleep = "50ms" }, { name = "ask", approval = "Ship {{ order }}?" },
             { name = "skipped", if = "order eq 0", run = "false" },
             { name = "say", run = ["echo", "{{ steps.paid.output.sum }} {{ steps.ask.output.comment }}"] },
           ]"#,
    );
    environment.assert_line_fails("trigger create t --on a --workflow ship", "has an approval step");
    environment.assert_line_fails("run start ship --unattended", "needs_person");
    for order in [1, 2] {
        environment.run_line(&format!(r#"run start ship --input '{{"order":{order}}}'"#));
        environment.wait_for_run_state(&format!("run_{order}"), "waiting");
    }
    assert_contains(environment.run_line("events why run_2"), "it waits for a signal with the key \"2\"");
    environment.assert_line_fails("run approve 1", "not waiting for approval");
    for order in [1, 2] {
        environment.run_line(&format!(r#"events send paid --key {order} --data '{{"sum":9}}'"#));
        wait_until("the run to wait for approval", || {
            environment.run_line_json(&format!("run show {order}"))["waiting_for"] == "approval"
        });
    }
    environment.run_line("run approve 1 --comment fine");
    environment.run_line("run reject 2 --comment 'out of stock'");
    assert_eq!(environment.run_line("run logs 1 --follow"), "9 fine\n");
    assert_eq!(environment.wait_for_run_state("run_1", "succeeded")["steps"][3]["state"], "skipped");
    assert_contains(environment.wait_for_run_state("run_2", "failed")["error"].as_str().unwrap(), "out of stock");
}

#[test]
fn why_reports_release_condition_of_each_hold() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(&format!(
        "queue.default.limit = 1\n{}",
        ORDER_DEFINITIONS.replace("\"allow\"", "\"queue\"")
    ));
    for arguments in ["placed --key a", "placed --key a", "paid --key z"] {
        environment.run_line(&format!("events send {arguments}"));
    }
    assert_contains(environment.run_line("events why 2"), "waiting (overlap): the run starts when run_1 has ended");
    assert_contains(
        environment.run_line("events why 3"),
        "the event answers when a run of order waits at paid for \"z\", or is skipped at",
    );
    assert_contains(environment.run_line("events why run_1"), "it launches as soon as a daemon runs");
    assert_eq!(environment.run_line_json("queue list")[0]["queued"], 1);
    environment.run_line("events send void --key a");
    assert_eq!(environment.list_dispatch_outcomes("--trigger placed"), ["started", "skipped discarded"]);
}

#[test]
fn paused_trigger_keeps_held_events_across_apply() {
    let environment = TestEnvironment::new();
    let daemon = environment
        .serve_definitions("source.s.verify = 'none'\ntrigger.t = { source = 's', run = 'true', where = 'n present' }");
    environment.run_line("trigger pause t");
    for index in 0..230 {
        assert_eq!(daemon.post_webhook("s", &format!(r#"{{"n":{index}}}"#)).json["runs"], json!([]));
    }
    drop(daemon);
    environment.run_line("apply flowtrig.toml");
    assert_contains(environment.run_line("events why 1"), "`flowtrig trigger resume t` releases it");
    assert_eq!(environment.run_line_json("trigger resume t")["released"], 230);
    assert_eq!(
        environment.list_field_values("run list", "event"),
        (1..=230).map(|index| format!("evt_{index}")).collect::<Vec<_>>()
    );

    environment.run_line("trigger pause t");
    environment.run_line(r#"events send webhook --source s --data '{"n":0}'"#);
    assert_eq!(environment.run_line_json("trigger resume t --discard")["discarded"], 1);
    assert_eq!(environment.list_dispatch_outcomes("--event 231"), ["skipped discarded"]);

    environment.run_line("trigger create new --source s --run true");
    let replay_response = environment.run_line_json("events replay --source s");
    assert_eq!(replay_response["outcomes"], json!({ "skipped (duplicate)": 230, "started": 232 }));
}

#[test]
fn replay_starts_only_triggers_that_have_not_started_a_run() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "trigger.old = { on = 'e', run = 'true' }\ntrigger.fixed = { on = 'e', run = 'true', where = 'n eq 2' }",
    );
    environment.run_line(r#"events send e --data '{"n":1}'"#);
    environment.run_line("trigger update fixed --where 'n eq 1'");
    assert_eq!(
        environment.run_line_json("events replay 1 --dry-run")["outcomes"],
        json!({ "skipped (duplicate)": 1, "started": 1 })
    );
    assert_eq!(environment.run_line_json("status")["events"], 1);
    environment.run_line("events replay 1");
    assert_eq!(environment.run_line_json("events replay 2")["outcomes"], json!({ "skipped (duplicate)": 2 }));
    environment.run_line("events replay --type e --force --trigger old");
    assert_eq!(environment.list_field_values("run list", "trigger"), ["old", "fixed", "old"]);
    assert_contains(environment.run_line("events why run_2"), "e, a replay of evt_1");
    environment.assert_line_fails("events replay", "no event or filter is specified");
    environment.run_line("run start old");
    environment.assert_line_fails("events replay 5", "cannot be replayed");
}

#[test]
fn retry_respects_trigger_overlap_policy() {
    let environment = TestEnvironment::new();
    environment.apply_definitions("trigger.t = { on = 'e', run = 'true', overlap = 'queue' }");
    for line in ["events send e", "run cancel 1", "events send e"] {
        environment.run_line(line);
    }
    environment.assert_line_fails("run retry 1", "run_2 of t is still queued");
    environment.run_line("run retry 1 --force");
    environment.run_line("events send e");
    assert_eq!(environment.list_dispatch_outcomes("--trigger t"), ["started", "started", "waiting overlap"]);
}

#[test]
fn why_finds_start_among_many_filtered_events() {
    let environment = TestEnvironment::new();
    environment.apply_definitions("trigger.t = { on = 'e', where = 'n eq 0', run = 'true' }");
    for index in 0..12 {
        environment.run_line(&format!(r#"events send e --data '{{"n":{index}}}'"#));
    }
    let event_time = environment.run_line_json("events show 1")["time"].as_str().unwrap().to_owned();
    assert_contains(environment.run_line(&format!("events why t --at {event_time}")), "run_1");
}
