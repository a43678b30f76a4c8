//! The daemon's lifecycle: startup, reload, the embedded daemon, storage failures and shutdown.

use crate::{
    harness::{
        TestDaemon, TestEnvironment, assert_contains, get_http_client, send_request, wait_for_value, wait_until,
    },
    supervision::{Process, wait_for_health},
};
use serde_json::Value;
use std::{os::unix::net::UnixDatagram, process::Stdio};

const UNVERIFIED_SOURCE: &str = "source.in.verify = 'none'\n";

#[test]
fn valid_file_is_reloaded_and_invalid_file_is_ignored() {
    let environment = TestEnvironment::new();
    let daemon = environment.serve_definitions(UNVERIFIED_SOURCE);
    let get_status = |source| send_request(daemon.build_webhook_request(source)).status;
    environment.write_file("next", "source.new.verify = 'none'");
    std::fs::rename(environment.resolve_path("next"), environment.resolve_path(TestEnvironment::DEFINITIONS_FILE))
        .unwrap();
    wait_until("the reload", || get_status("new") == 200);
    assert_eq!(get_status("in"), 404);

    for (invalid_definitions, expected_error) in [("source.new.verfy = 'none'", "verfy"), ("\n", "empty")] {
        environment.write_file(TestEnvironment::DEFINITIONS_FILE, invalid_definitions);
        wait_until("status to report the error", || environment.run_args(&["status"]).contains(expected_error));
        assert_eq!(get_status("new"), 200);
    }
    environment.write_file(TestEnvironment::DEFINITIONS_FILE, UNVERIFIED_SOURCE);
    wait_until("the error to clear", || !environment.run_args(&["status"]).contains("empty"));
    assert_eq!(get_status("in"), 200);
}

#[test]
fn unknown_key_fails_only_first_startup() {
    let environment = TestEnvironment::new();
    environment.write_file(TestEnvironment::DEFINITIONS_FILE, "[source.in]\nverfy = 'none'");
    let output = TestDaemon::try_start(&environment, &mut environment.build_serve_command()).err().unwrap();
    assert!(output.contains("verfy") && output.contains("verify") && output.contains('2'), "{output}");

    drop(environment.serve_definitions(UNVERIFIED_SOURCE));
    let daemon = environment.serve_definitions("[source.in]\nverfy = 'none'");
    assert_eq!(send_request(daemon.build_webhook_request("in")).status, 200);
    assert_contains(environment.run_args(&["status"]), "verfy");
}

#[test]
fn locked_home_or_bound_port_fails_before_apply() {
    let environment = TestEnvironment::new();
    let other_environment = TestEnvironment::new();
    let daemon = environment.serve_definitions(UNVERIFIED_SOURCE);
    assert_contains(
        TestDaemon::try_start(&environment, &mut environment.build_serve_command()).err().unwrap(),
        &daemon.pid().to_string(),
    );
    other_environment.write_file(TestEnvironment::DEFINITIONS_FILE, UNVERIFIED_SOURCE);
    assert_contains(
        other_environment.run_args_expecting_failure(&[
            "serve",
            TestEnvironment::DEFINITIONS_FILE,
            "--listen",
            daemon.hooks_url.trim_prefix("http://"),
        ]),
        "--listen",
    );
    assert_eq!(other_environment.list_rows("source", &[]), [] as [Value; 0]);
}

#[test]
fn daemon_notifies_systemd_and_logs_json() {
    let environment = TestEnvironment::new();
    environment.write_file(
        TestEnvironment::DEFINITIONS_FILE,
        "source.in = {}\nworkflow.w.step = [{ name = 'a', run = 'false' }]",
    );
    let notify_socket = UnixDatagram::bind(environment.resolve_path("notify")).unwrap();
    let mut daemon = TestDaemon::start(
        &environment,
        environment
            .build_serve_command()
            .args(["--log-format", "json"])
            .env("NOTIFY_SOCKET", environment.resolve_path("notify")),
    );
    assert_eq!(send_request(get_http_client().get(format!("{}/healthz", daemon.hooks_url))).status, 200);
    environment.wait_for_run_state(&environment.start_run("w"), "failed");
    assert!(daemon.stop().success());
    for expected_state in ["READY=1", "STOPPING=1"] {
        let mut message = [0; 200];
        let length = notify_socket.recv(&mut message).unwrap();
        assert_contains(String::from_utf8_lossy(&message[..length]), expected_state);
    }
    let lines: Vec<Value> = daemon.read_output().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(
        lines.iter().any(|line| line["run"] == "run_1" && line["error"] == "the command exited with status 1"),
        "{lines:?}"
    );
}

#[test]
fn serve_once_finishes_retries_and_leaves_long_sleep_waiting() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "workflow.flaky.step = [{ name = 'a', run = 'test -e tried || ! touch tried', retries = 1 }, { name = 'b', run = 'true' }]
         workflow.long.step = [{ name = 'a', sleep = '1h' }]",
    );
    let flaky_run_id = environment.start_run("flaky");
    let long_run_id = environment.start_run("long");
    environment.run_args(&["serve", "--once"]);
    assert_eq!(
        [flaky_run_id, long_run_id].map(|run_id| environment.run_args_json(&["run", "show", &run_id])["state"].clone()),
        ["succeeded", "waiting"]
    );
}

#[test]
fn wait_runs_embedded_daemon_and_yields_to_serve() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(
        "workflow.w.step = [{ name = 'a', run = 'echo >> ran; until [ -e go ]; do sleep 0.02; done' }]",
    );
    let mut wait_process = environment
        .build_command(&["run", "start", "w", "--wait"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    environment.wait_for_lines("ran", 1);
    let _daemon = environment.start_daemon();
    environment.write_file("go", "");
    assert!(wait_for_value("the command to exit", || wait_process.try_wait().unwrap()).success());
    assert_eq!(environment.read_lines("ran").len(), 1);
}

#[test]
fn write_ahead_log_shrinks_after_long_read_transaction() {
    let environment = TestEnvironment::new();
    let daemon = environment.serve_definitions(UNVERIFIED_SOURCE);
    let get_wal_size = || environment.resolve_path("home/flowtrig.db-wal").metadata().unwrap().len();
    let reader = environment.open_database();
    reader.execute_batch("BEGIN; SELECT count(*) FROM events").unwrap();
    let mut random_body = vec![0; 2 << 20];
    while get_wal_size() < 40 << 20 {
        getrandom::fill(&mut random_body).unwrap();
        // Restricts the body to ASCII, because a debug build takes seconds to decode 2 MiB of invalid UTF-8.
        for byte in &mut random_body {
            *byte &= 0x7f;
        }
        random_body[0] = b'x';
        assert_eq!(send_request(daemon.build_webhook_request("in").body(random_body.clone())).status, 200);
    }
    drop(reader);
    wait_until("the WAL file to shrink", || get_wal_size() < 25 << 20);
}

/// Simulates a full disk with `RLIMIT_FSIZE`.
#[cfg(target_os = "linux")]
#[test]
fn full_disk_returns_503_and_recovers_without_restart() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let environment = TestEnvironment::new();
    environment.write_file(
        TestEnvironment::DEFINITIONS_FILE,
        format!("{UNVERIFIED_SOURCE}trigger.t = {{ source = 'in', run = 'echo >> ran' }}"),
    );
    let serve_command = environment.build_serve_command();
    let mut command = environment.build_program_command("sh");
    let daemon = TestDaemon::start(
        &environment,
        command
            .args(["-c", r#"trap '' XFSZ; exec "$0" "$@""#])
            .arg(serve_command.get_program())
            .args(serve_command.get_args()),
    );
    environment.wait_for_run_state(&send_request(daemon.build_webhook_request("in")).expect_run_id(), "succeeded");
    let set_file_size_limit = |current| {
        prlimit(Pid::from_raw(daemon.pid() as i32), Resource::Fsize, Rlimit { current, maximum: None }).unwrap()
    };

    set_file_size_limit(Some(environment.resolve_path("home/flowtrig.db-wal").metadata().unwrap().len() + 500_000));
    let responses: Vec<_> = (0..30).map(|_| send_request(daemon.build_webhook_request("in"))).collect();
    let (accepted_responses, rejected_responses): (Vec<_>, Vec<_>) =
        responses.iter().partition(|response| response.status == 200);
    assert!(
        !rejected_responses.is_empty()
            && rejected_responses
                .iter()
                .all(|response| response.status == 503 && response.headers.contains_key("retry-after"))
    );
    assert_contains(&rejected_responses[0].text, "free some space");
    assert_contains(wait_for_health(&daemon, 503), "free some space");

    set_file_size_limit(None);
    wait_for_health(&daemon, 200);
    send_request(daemon.build_webhook_request("in")).expect_run_id();
    wait_until("every run to end", || {
        environment.query_integer("SELECT count(*) FROM runs WHERE state <> 'succeeded'") == 0
    });
    assert_eq!(
        [environment.list_rows("events", &[]).len(), environment.read_lines("ran").len()],
        [accepted_responses.len() + 2; 2]
    );

    // The health check also detects the write failure without any delivery.
    set_file_size_limit(Some(0));
    wait_for_health(&daemon, 503);
    set_file_size_limit(None);
    wait_for_health(&daemon, 200);
}

#[test]
fn generated_secret_is_included_in_json_output() {
    let environment = TestEnvironment::new();
    environment.write_file(TestEnvironment::DEFINITIONS_FILE, "source.s = {}");
    let serve_output = environment.run_line_json("serve flowtrig.toml --once");
    let daemon = environment.start_daemon();
    let response =
        send_request(daemon.build_webhook_request("s").bearer_auth(serve_output["secret"].as_str().unwrap()));
    assert_eq!(response.status, 200);
}

#[test]
fn doctor_lists_users_without_secret_of_column_trigger() {
    let environment = TestEnvironment::new();
    for user in ["ann", "bob", "eve"] {
        environment.run_args(&["user", "add", user]);
    }
    environment.apply_definitions(
        "workflow.w = { secrets = ['KEY'], users = ['ann', 'bob'], step = [{ name = 'a', run = 'true' }] }
         trigger.t = { column = 'Doing', workflow = 'w' }",
    );
    environment.run_args_with_stdin(&["--as", "ann", "secret", "set", "KEY"], "value");
    let report = environment.run_line("doctor");
    assert!(!report.contains("cannot start"), "{report}");
    let finding = report.lines().find(|line| line.contains("secret KEY")).unwrap();
    assert!(finding.contains("bob") && !finding.contains("ann") && !finding.contains("eve"), "{finding}");

    environment.run_args_with_stdin(&["secret", "set", "KEY", "--shared"], "value");
    assert!(!environment.run_line("doctor").contains("KEY"));
}

/// A trigger that is valid without `FILTER_LINE`, in which case it matches every branch.
#[cfg(target_os = "linux")]
const DEPLOY_TRIGGER: &str = "source.in.verify = 'none'\n[trigger.deploy]\nsource = 'in'\nrun = 'true'\n";
#[cfg(target_os = "linux")]
const FILTER_LINE: &str = "where = 'ref eq main'\n";

#[cfg(target_os = "linux")]
#[test]
fn file_is_not_applied_while_a_writer_has_it_open() {
    use std::{fs::File, io::Write};
    let environment = TestEnvironment::new();
    environment.write_file("target.toml", format!("{DEPLOY_TRIGGER}{FILTER_LINE}"));
    std::os::unix::fs::symlink("target.toml", environment.resolve_path(TestEnvironment::DEFINITIONS_FILE)).unwrap();
    let assert_filter_is_active = |daemon: &TestDaemon, branch: &str| {
        wait_until("the writer to be reported", || environment.run_line("status").contains("is open for writing"));
        let response = daemon.post_webhook("in", &format!(r#"{{"ref": "{branch}"}}"#));
        assert_eq!(response.json["runs"], serde_json::json!([]));
    };
    let mut daemon = environment.start_daemon();
    let mut writer = File::create(environment.resolve_path("target.toml")).unwrap();
    writer.write_all(DEPLOY_TRIGGER.as_bytes()).unwrap();
    assert_filter_is_active(&daemon, "topic");

    daemon.stop();
    environment.assert_line_fails("serve flowtrig.toml --once", "is open for writing");
    let daemon = environment.start_daemon();
    assert_filter_is_active(&daemon, "other-topic");

    writer.write_all(format!("{FILTER_LINE}[source.added]\nverify = 'none'").as_bytes()).unwrap();
    drop(writer);
    wait_until("the reload", || send_request(daemon.build_webhook_request("added")).status == 200);

    // A writer of the link's previous target does not delay the reload of the new target.
    let _writer = File::options().append(true).open(environment.resolve_path("target.toml")).unwrap();
    environment.write_file("next.toml", "source.next.verify = 'none'");
    std::os::unix::fs::symlink("next.toml", environment.resolve_path("link")).unwrap();
    std::fs::rename(environment.resolve_path("link"), environment.resolve_path(TestEnvironment::DEFINITIONS_FILE))
        .unwrap();
    wait_until("the reload", || send_request(daemon.build_webhook_request("next")).status == 200);
}

#[test]
fn wait_reports_unresolved_restore() {
    let environment = TestEnvironment::new();
    environment.apply_definitions("workflow.w.step = [{ name = 'a', run = 'true' }]");
    environment.run_line("backup copy");
    environment.run_line("restore copy");
    let mut wait_process =
        Process::spawn(&environment, &mut environment.build_command(&["run", "start", "w", "--wait"]), "log");
    wait_until("the restore notice", || environment.read_file("log").contains("`flowtrig restore --resume`"));
    environment.run_line("restore --resume");
    assert!(wait_process.wait_for_exit().success());
}

#[test]
fn wait_reports_queue_limit_rate_limit_and_approval() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(
        "queue.single.limit = 1
         queue.hourly.rate = '1/1h'
         workflow.slot = { queue = 'single', step = [{ name = 'a', run = 'sleep 600' }] }
         workflow.rate = { queue = 'hourly', step = [{ name = 'a', run = 'true' }] }
         workflow.ask.step = [{ name = 'a', approval = 'Ship?' }]",
    );
    for (workflow, expected) in [
        ("slot", "a slot in queue single, which is at its limit of 1"),
        ("rate", "the rate of queue hourly, which is 1/1h"),
        ("ask", "approval of \"Ship?\""),
    ] {
        environment.start_run(workflow);
        let _wait_process =
            Process::spawn(&environment, &mut environment.build_command(&["run", "start", workflow, "--wait"]), "log");
        wait_until(expected, || environment.read_file("log").contains(expected));
    }
}

#[test]
fn wait_checks_secrets_in_the_environment_of_the_process_that_runs_the_steps() {
    let environment = TestEnvironment::new();
    let mut daemon =
        environment.serve_definitions("workflow.w = { secrets = ['KEY'], step = [{ name = 'a', run = 'true' }] }");
    let start_run =
        || environment.build_command(&["run", "start", "w", "--wait"]).env("KEY", "value").output().unwrap();
    assert_contains(String::from_utf8_lossy(&start_run().stderr), "has no secret KEY");
    assert_eq!(environment.list_rows("run", &[]).len(), 0);
    daemon.stop();
    assert!(start_run().status.success());
}
