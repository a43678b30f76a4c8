//! Regression tests for operational edge cases that must not lose, duplicate or stall a start.

use crate::harness::{
    TestEnvironment, assert_contains, find_free_port, get_http_client, send_request, simulate_scenario,
    split_command_line, wait_until,
};
use serde_json::{Value, json};

#[test]
fn hold_behind_dropped_hold_starts() {
    simulate_scenario(
        "trigger.deploy = { column = 'Doing', run = 'x', key = 'prod', overlap = 'queue' }",
        "event = [
             { at = '0s', create = 'A' }, { at = '1s', create = 'B' }, { at = '2s', start = 'deploy', card = 'card_1' },
             { at = '10s', move = 'Doing', card = 'card_1' }, { at = '20s', move = 'Doing', card = 'card_2' },
             { at = '30s', move = 'Backlog', card = 'card_1' },
         ]
         step = [{ workflow = 'deploy', takes = '1h' }]
         expect = [{ workflow = 'deploy', card = 'card_2', at = '30s', count = 1 }]",
    );
}

#[test]
fn resumed_backlog_runs_in_order_with_concurrent_daemon() {
    const EVENT_COUNT: usize = 450;
    let environment = TestEnvironment::new();
    let daemon = environment.serve_definitions(
        "source.s.verify = 'none'
         workflow.w.step = [{ name = 'a', sleep = '0s' }]
         trigger.t = { source = 's', workflow = 'w', key = 'one' }",
    );
    environment.run_line("trigger pause t");
    for number in 0..EVENT_COUNT {
        assert_eq!(daemon.post_webhook("s", &number.to_string()).status, 200);
    }
    assert_eq!(environment.run_line_json("trigger resume t")["released"], EVENT_COUNT);
    daemon.post_webhook("s", "{}");
    wait_until("the runs to end", || {
        environment.query_integer("SELECT count(*) FROM runs WHERE state = 'succeeded'") == 451
    });
    let expected_events: Vec<_> = (1..=EVENT_COUNT + 1).map(|id| format!("evt_{id}")).collect();
    assert_eq!(environment.list_field_values("run list", "event"), expected_events);
    // Each dispatch was held once by the pause and once by overlap.
    assert!(
        environment
            .list_rows("dispatch", &[])
            .iter()
            .all(|dispatch| dispatch["history"].as_array().unwrap().len() <= 2)
    );
}

#[test]
fn discarding_more_holds_than_one_batch_completes_without_daemon() {
    for command in ["trigger resume t --discard", "trigger delete t"] {
        let environment = TestEnvironment::new();
        let daemon =
            environment.serve_definitions("source.s.verify = 'none'\ntrigger.t = { source = 's', run = 'true' }");
        environment.run_line("trigger pause t");
        for number in 0..250 {
            daemon.post_webhook("s", &number.to_string());
        }
        drop(daemon);
        assert_contains(environment.run_line(command), "250");
        assert_eq!(environment.list_dispatch_outcomes(""), ["skipped discarded"; 250]);
    }
}

#[test]
fn holds_of_pruned_trigger_survive_until_grace_period_ends() {
    const OTHER: &str = "workflow.w.step = [{ name = 'a', run = 'true' }]\n";
    let with_trigger = format!("{OTHER}trigger.t = {{ on = 'e', workflow = 'w', key = 'one' }}");
    let environment = TestEnvironment::new();
    let apply_file = |definitions: &str| {
        environment.write_file(TestEnvironment::DEFINITIONS_FILE, definitions);
        environment.run_line("apply flowtrig.toml --prune")
    };
    apply_file(&with_trigger);
    for _ in 0..3 {
        environment.run_line("events send e");
    }
    assert_contains(apply_file(OTHER), "2 held starts will be discarded in 10m");
    environment.run_line("serve --once");
    assert_eq!(environment.list_dispatch_outcomes(""), ["started", "waiting paused", "waiting paused"]);
    assert_contains(environment.run_line("events why evt_2"), "unless the definition returns");
    apply_file(&with_trigger);
    environment.run_line("serve --once");
    assert_eq!(environment.list_field_values("run list", "event"), ["evt_1", "evt_2", "evt_3"]);

    environment.run_line("trigger pause t");
    environment.run_line("events send e");
    apply_file(OTHER);
    environment.open_database().execute_batch("UPDATE hold_discards SET due_at = due_at - 600000").unwrap();
    environment.run_line("serve --once");
    assert_eq!(environment.list_dispatch_outcomes("")[3], "skipped discarded");
}

#[test]
fn late_approval_of_named_step_does_not_approve_next_step() {
    let environment = TestEnvironment::new();
    environment.apply_definitions("workflow.w.step = [{ name = 'staging', approval = 'Staging?' }, { name = 'production', approval = 'Production?' }]");
    environment.run_line("run start w");
    environment.run_line("serve --once");
    environment.assert_line_fails("run approve 1 --step production", "it is pending");
    environment.assert_line_fails("run approve 1 --step other", "has no approval step other");
    environment.run_line("run approve 1 --step staging");
    environment.run_line("serve --once");
    environment.assert_line_fails("run approve 1 --step staging", "already resolved");
    environment.assert_line_fails("run reject 1 --step staging", "already resolved");
    assert_eq!(environment.run_line_json("run show 1")["waiting_on"], "Production?");
    assert_eq!(environment.run_line_json("run approve 1")["state"], "succeeded");
}

#[test]
fn repeated_body_is_new_only_for_key_that_saw_another_body() {
    let environment = TestEnvironment::new();
    let daemon = environment.serve_definitions(
        "source.s.verify = 'none'
         source.forever = { verify = 'none', dedup_window = 'forever' }
         trigger.keyed = { source = ['s', 'forever'], key = '{{ alert }}', overlap = 'allow', run = 'true' }
         trigger.plain = { source = 's', run = 'true' }",
    );
    let post_request = |source: &str, alert: &str, status: &str| {
        daemon.post_webhook(source, &json!({ "alert": alert, "status": status }).to_string()).json["duplicate"] == true
    };
    let duplicates =
        [("a", "firing"), ("b", "firing"), ("a", "firing"), ("a", "resolved"), ("a", "firing"), ("a", "firing")]
            .map(|(alert, status)| post_request("s", alert, status));
    assert_eq!(duplicates, [false, false, true, false, false, true]);
    assert_eq!(environment.list_dispatch_outcomes("--trigger keyed"), ["started"; 4]);
    assert_eq!(
        environment.list_dispatch_outcomes("--trigger plain"),
        ["started", "started", "started", "skipped duplicate"]
    );
    assert_eq!(
        ["firing", "resolved", "firing"].map(|status| post_request("forever", "a", status)),
        [false, false, true]
    );
}

#[test]
fn rate_does_not_block_run_that_continues_after_wait() {
    simulate_scenario(
        "queue.q = { limit = 1, rate = '1/1h' }
         workflow.w = { queue = 'q', step = [{ name = 'a', sleep = '1m' }, { name = 'b', run = 'x' }] }
         trigger = { old = { on = 'old', workflow = 'w' }, new = { on = 'new', workflow = 'w', priority = 9 } }",
        "duration = '5m'
         event = [{ at = '0s', type = 'old' }, { at = '10s', type = 'new' }]
         expect = [{ trigger = 'old', state = 'succeeded' }, { trigger = 'new', state = 'queued' }]",
    );
}

#[test]
fn hung_workflows_leave_default_slots_for_others() {
    let events = ["hung", "stuck"].map(|kind| format!("{{ at = '0s', type = '{kind}' }},").repeat(100)).concat();
    simulate_scenario(
        "trigger = { hung = { on = 'hung', run = 'x', priority = 1 }, stuck = { on = 'stuck', run = 'x' }, quick = { on = 'quick', run = 'x' } }",
        &format!(
            "duration = '2m'
             event = [{events} {{ at = '1m', type = 'quick' }}]
             step = [{{ workflow = 'hung', takes = '5h' }}, {{ workflow = 'stuck', takes = '5h' }}]
             expect = [
                 {{ workflow = 'hung', state = 'running', count = 24 }},
                 {{ workflow = 'stuck', state = 'running', count = 6 }},
                 {{ workflow = 'quick', state = 'succeeded', at = '1m' }},
             ]"
        ),
    );
}

#[test]
fn manual_start_of_shorthand_workflow_uses_its_queue() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "queue.q.limit = 1
         trigger.t = { on = 'e', run = 'true', queue = 'q', priority = 3 }
         schedule.s = { daily = '09:00', run = 'true', queue = 'q' }",
    );
    let run = environment.run_line_json("run start t");
    assert_eq!(run["queue"], json!("q"));
    assert_eq!(run["priority"], json!(3));
    assert_eq!(environment.run_line_json("run start s")["queue"], "q");
}

#[test]
fn apply_names_runs_whose_wait_step_is_renamed() {
    let format_definitions = |step: &str| {
        format!(
            "workflow.w.step = [{{ name = '{step}', wait = 'k' }}]
             trigger.answer = {{ on = 'paid', key = 'k', workflow = 'w', answer = '{step}' }}"
        )
    };
    let environment = TestEnvironment::new();
    environment.apply_definitions(&format_definitions("payment"));
    environment.run_line("run start w");
    environment.run_line("serve --once");
    environment.run_line("run start w");
    assert_eq!(environment.run_line_json("apply flowtrig.toml")["warnings"], json!([]));
    environment.write_file(TestEnvironment::DEFINITIONS_FILE, format_definitions("paid"));
    for flags in ["--dry-run", ""] {
        let warnings = environment.run_line_json(&format!("apply flowtrig.toml {flags}"))["warnings"].to_string();
        assert_contains(warnings, "wait step payment any more, so run_1, run_2 will time out");
    }
}

#[test]
fn idempotency_key_returns_first_response_after_state_has_changed() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "trigger.t = { on = 'e', run = 'true' }\ntrigger.c = { column = 'Doing', mode = 'manual', run = 'true' }",
    );
    let token = environment.issue_token("token create test");
    environment.run_line("card create a --column Doing");
    environment.run_line("trigger pause t");
    environment.run_line("events send e");
    environment.run_line("backup copy");
    environment.run_line("restore copy");
    let daemon = environment.start_daemon();
    let post_request = |path: &str, body: Value| {
        let request = get_http_client().post(format!("{}/api/v1{path}", daemon.api_url)).bearer_auth(&token);
        let response = send_request(request.header("idempotency-key", path).json(&body));
        assert_eq!(response.status, 200, "{path}: {}", response.text);
        response.json
    };
    let post_all = || {
        [
            post_request("/restored", json!({ "discard": false })),
            post_request("/triggers/t/resume", json!({})),
            post_request("/cards/1/run", json!({})),
        ]
    };
    let first_responses = post_all();
    assert_eq!(first_responses[1]["released"], 1);
    environment.run_line("trigger pause t");
    environment.run_line("card move 1 Done");
    assert_eq!(post_all(), first_responses);
    assert_eq!(environment.run_line_json("trigger show t")["paused"], true);
}

#[test]
fn concurrent_commands_succeed_on_new_home() {
    for _ in 0..10 {
        let environment = TestEnvironment::new();
        let children = [(); 4].map(|()| {
            let mut command = environment.build_command(&["card", "create", "a"]);
            command.stdout(std::process::Stdio::null()).spawn().unwrap()
        });
        assert_eq!(children.map(|mut child| child.wait().unwrap().success()), [true; 4]);
        assert_eq!(environment.list_rows("card", &[]).len(), 4);
    }
}

#[test]
fn restore_is_refused_while_mcp_server_is_open() {
    use std::io::{BufRead, BufReader, Write};
    let environment = TestEnvironment::new();
    environment.run_line("backup copy");
    let mut command = environment.build_command(&["mcp"]);
    let mut server = command.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let parameters =
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "t", "version": "1" } });
    let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": parameters });
    writeln!(server.stdin.as_ref().unwrap(), "{request}").unwrap();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let error = environment.run_args_expecting_failure(&["restore", "copy"]);
    server.kill().unwrap();
    server.wait().unwrap();
    assert_contains(&error, "is using this home");
    assert!(!cfg!(target_os = "linux") || error.contains(&format!("process {}", server.id())), "{error}");
    environment.run_line("restore copy");
}

#[test]
fn undecodable_rows_are_reported_and_others_continue() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "workflow.nap.step = [{ name = 'a', sleep = '1h' }]
         trigger.later = { on = 'later', run = 'true', debounce = '1h' }
         trigger.broken = { on = 'later', run = 'true', where = 'a present' }",
    );
    environment.run_line("card create a");
    for key in ["1", "2"] {
        environment.run_line("run start nap");
        environment.run_line(&format!("events send later --key {key}"));
        environment.run_line("gate create --card 1");
    }
    environment.run_line("serve --once");
    environment.run_line("run start later");
    environment.run_line("run start later");
    let corrupt_first_rows = "
        UPDATE runs SET due_at = due_at - 7200000; UPDATE runs SET origin = '?' WHERE id IN (1, 3);
        UPDATE dispatches SET due_at = due_at - 7200000; UPDATE dispatches SET history = '?' WHERE id = 2;
        UPDATE gates SET expires_at = 0; UPDATE gates SET links = '?' WHERE id = 1;
        UPDATE definitions SET spec = '?' WHERE name = 'broken'";
    environment.open_database().execute_batch(corrupt_first_rows).unwrap();
    let log = String::from_utf8(environment.build_command(&["serve", "--once"]).output().unwrap().stderr).unwrap();
    for expected in ["row 1 of table runs", "row 3 of table runs", "row 2 of table dispatches", "row 1 of table gates"]
    {
        assert_contains(&log, expected);
    }
    assert_eq!(
        ["2", "4", "5"].map(|run| environment.run_line_json(&format!("run show {run}"))["state"].clone()),
        ["succeeded"; 3]
    );
    assert_eq!(environment.list_field_values("gate list", "state"), ["stale", "stale"]);
    assert_contains(environment.run_line("events send later"), "later: waiting (debounce)");
    assert_eq!(environment.run_line_json("status")["runs"], json!({ "queued": 0, "running": 0, "waiting": 0 }));
}

#[test]
fn long_card_history_is_paged_and_bounded_in_context() {
    let environment = TestEnvironment::new();
    let daemon =
        environment.serve_definitions("trigger.t = { column = 'Doing', run = 'cp $FLOWTRIG_CONTEXT context.json' }");
    let token = environment.issue_token("token create test");
    environment.run_line("card create a");
    let url = format!("{}/api/v1/cards/1", daemon.api_url);
    for number in 0..250 {
        let text = format!("{number} {}", "x".repeat(2000));
        send_request(
            get_http_client().post(format!("{url}/comments")).bearer_auth(&token).json(&json!({ "text": text })),
        );
    }
    environment.run_line("card move 1 Doing");
    environment.wait_for_run_state("run_1", "succeeded");
    let context: Value = serde_json::from_str(&environment.read_file("context.json")).unwrap();
    let comments = context["card"]["comments"].as_array().unwrap();
    assert_eq!(comments.len(), 100);
    assert_eq!(&comments[99]["text"].as_str().unwrap()[..4], "249 ");

    let first_page = send_request(get_http_client().get(&url).bearer_auth(&token));
    assert!(first_page.text.len() < 200_000 && first_page.json["next"].is_string());
    let activity = environment.run_line_json("card show 1")["activity"].as_array().unwrap().clone();
    let first_words: Vec<_> =
        activity.iter().map(|entry| entry["text"].as_str().unwrap().split(' ').next().unwrap()).collect();
    let numbers: Vec<_> = (0..250).map(|number| number.to_string()).collect();
    assert_eq!(first_words[1..251], numbers);
    assert_eq!(first_words[251..], split_command_line("moved started"));
}

#[test]
fn run_list_omits_step_output() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "workflow.w.step = [{ name = 'a', run = 'echo 1 > $FLOWTRIG_OUTPUT' }, { name = 'b', run = 'true' }]",
    );
    environment.run_line("run start w --wait");
    let steps = environment.run_line_json("run show 1")["steps"].clone();
    assert_eq!([steps[0].get("output"), steps[1].get("output")], [Some(&json!(1)), Some(&Value::Null)]);
    assert_eq!(environment.list_rows("run", &[])[0]["steps"][0].get("output"), None);
}

#[test]
fn undecodable_outbox_message_and_ci_poll_block_no_other() {
    let environment = TestEnvironment::new();
    environment.set_secret("TOKEN", "value");
    // Nothing listens on this port, so each request fails immediately and is recorded.
    let api_url = format!("http://127.0.0.1:{}", find_free_port());
    environment
        .apply_definitions(&format!("source.hub = {{ kind = 'github', token = 'TOKEN', api_url = '{api_url}' }}"));
    environment.run_line("card create a");
    for number in 1..=2 {
        environment.run_line(&format!("gate create --card 1 --kind github-checks --repo acme/app --pr {number}"));
    }
    let corrupt_first_rows = r#"
        UPDATE ci_polls SET target = '?' WHERE gate_id = 1;
        INSERT INTO outbox (source, payload, ordering_key, state, due_at, version, is_daemon_attempt, failure_count,
                            queued_at) VALUES
            ('hub', '?', 'lane', 'queued', 0, 0, 0, 0, 0),
            ('hub', '{"write":[{"id":"acme/app#1"},{"comment":"a"}]}', 'lane', 'queued', NULL, 0, 0, 0, 0)"#;
    environment.open_database().execute_batch(corrupt_first_rows).unwrap();
    let daemon = environment.start_daemon();
    wait_until("the second gate to be polled", || {
        environment.run_line_json("gate show 2")["ci"]["trouble"].is_string()
    });
    wait_until("the second message to be attempted", || {
        environment.query_integer("SELECT failure_count FROM outbox WHERE id = 2") > 0
    });
    assert_contains(daemon.read_output(), "outbox message 1 has failed");
    assert_contains(daemon.read_output(), "gate_1 is no longer polled");
}
