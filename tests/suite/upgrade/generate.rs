//! Generates `tests/fixtures/format-1` with the released binary. The README in that directory has the command.
//!
//! The SQL in this file runs on format 1 only, so it must not follow a rename of tables or columns.

use super::fixture::{
    COMMIT, Cli, Credentials, Manifest, Mocks, build_comment_body, create_environment_with_backup,
    create_environment_with_home, get_fixture_path,
};
use crate::{
    fakes::{
        ci::API_TOKEN,
        sender::{WEBHOOK_SECRET, deliver_webhook},
        server::FakeResponse,
        slack,
        tracker::BOT_LOGIN,
    },
    harness::{TestDaemon, TestEnvironment, wait_until},
};
use flate2::{Compression, write::GzEncoder};
use rusqlite::Connection;
use serde_json::{Map, Value};
use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

/// Removes the dependence on the date and the host: timers that a test waits for have expired, and deadlines
/// with a fixed duration move to 2100-01-01.
const NORMALIZE_SQL: &str = "
    UPDATE runs SET due = created WHERE waiting_for IN ('sleep', 'retry');
    UPDATE dispatches SET due = created WHERE outcome = 'waiting' AND reason = 'debounce';
    UPDATE outbox SET due = queued WHERE due IS NOT NULL;
    UPDATE watches SET next_read = last_read WHERE next_read IS NOT NULL;
    UPDATE dispatches SET due = 4102444800000 WHERE outcome = 'waiting' AND reason = 'no_wait';
    UPDATE deliveries SET expires = 4102444800000 WHERE expires IS NOT NULL;
    UPDATE replies SET expires = 4102444800000;
    UPDATE attempts SET boot = '00000000-0000-4000-8000-000000000000' WHERE boot IS NOT NULL;
    VACUUM;";

#[test]
#[ignore = "overwrites tests/fixtures/format-1, and needs the released binary in FLOWTRIG_RELEASED_BINARY"]
fn generate_format_1_fixture() {
    let binary =
        PathBuf::from(std::env::var_os("FLOWTRIG_RELEASED_BINARY").expect("FLOWTRIG_RELEASED_BINARY is unset"));
    let environment = TestEnvironment::new();
    let cli = Cli { environment: &environment, binary: &binary };
    let mocks = Mocks::start();
    let credentials = create_definitions(&cli, &mocks);

    let daemon = cli.start_daemon();
    let response_ids = create_history(&cli, &daemon, &credentials);
    create_outbox_messages(&cli, &daemon, &mocks);
    create_gates(&cli, &mocks);
    create_waiting_runs(&cli, daemon);
    create_queued_work(&cli);

    environment.open_database().execute_batch(NORMALIZE_SQL).unwrap();
    assert_no_table_is_empty(&environment.open_database());
    cli.run_json("backup backup.db");
    save_files(&environment);

    let home_environment = create_environment_with_home();
    let home_outputs = record_outputs(&Cli { environment: &home_environment, binary: &binary });
    let restored_environment = create_environment_with_backup();
    let restored_cli = Cli { environment: &restored_environment, binary: &binary };
    restored_cli.run_json("restore backup.db");
    let mut restored_outputs = record_outputs(&restored_cli);
    restored_outputs.retain(|line, output| home_outputs[line] != *output);
    // `restore` writes the current time into the attempt that was running.
    let restored_runs = restored_outputs["run list --limit 0"].as_array_mut().unwrap();
    let interrupted_run = restored_runs.iter_mut().find(|run| run["workflow"] == "detached").unwrap();
    interrupted_run["steps"][0].as_object_mut().unwrap().remove("ended");
    let manifest = Manifest { credentials, response_ids, home_outputs, restored_outputs };
    fs::write(get_fixture_path("expected.json"), format_manifest(&manifest)).unwrap();
}

fn create_definitions(cli: &Cli<'_>, mocks: &Mocks) -> Credentials {
    // The first command creates an admin with the name of the OS account.
    let account = cli.run_json("user list")[0]["name"].take();
    if account != "admin" {
        cli.run_json("user add admin --role admin");
        cli.run_json(&format!("user remove {account} --as admin"));
    }
    cli.run_json("user add alice");
    cli.run_with_stdin("secret set USER_SECRET --as alice", "user-value");
    cli.run_with_stdin("secret set SHARED_SECRET --shared", "shared-value");
    cli.run_with_stdin("secret set HOOK", WEBHOOK_SECRET);
    cli.run_with_stdin("secret set API --shared", API_TOKEN);
    for (name, api_url) in mocks.list_api_urls() {
        let flags = match name {
            "ci" => "--kind github --token CI_TOKEN --settle 50ms".into(),
            "tracker" => format!("--kind github --token API --me {BOT_LOGIN}"),
            _ => "--kind slack --token API".into(),
        };
        cli.run_json(&format!("source create {name} --secret HOOK --api-url {api_url} {flags}"));
    }
    cli.run_json("user link alice U1");

    // An event is matched against revisions that the second `apply` supersedes.
    let definitions = fs::read_to_string(get_fixture_path("definitions.toml")).unwrap();
    let superseded = definitions.replace("count gt 0", "count gt 100").replace("run = \"true\"", "run = \":\"");
    cli.environment.write_file(
        "definitions.toml",
        superseded + "[trigger.removed]\nsource = 'by-body'\non = 'other'\nrun = 'true'",
    );
    cli.run_json("apply definitions.toml");
    cli.run_json(r#"events send webhook --source by-body --data '{"count": 50}'"#);
    cli.environment.write_file("definitions.toml", definitions);
    cli.run_json("apply definitions.toml");
    cli.run_json("trigger pause paused");
    cli.run_json("schedule pause suspended");

    let get_string = |line: &str, field: &str| cli.run_json(line)[field].as_str().unwrap().to_owned();
    Credentials {
        full_token: get_string("token create full --expires forever --as alice", "token"),
        read_token: get_string("token create read --expires forever --scope read", "token"),
        source_secret: get_string("source rotate by-id", "secret"),
    }
}

fn wait_until_idle(cli: &Cli<'_>) {
    wait_until("all runs to end", || {
        cli.environment.query_integer("SELECT count(*) FROM runs WHERE ended IS NULL") == 0
    });
}

/// Creates finished work, and returns [`Manifest::response_ids`].
fn create_history(cli: &Cli<'_>, daemon: &TestDaemon, credentials: &Credentials) -> Map<String, Value> {
    cli.run_json("run start fail");
    cli.run_json(r#"run start record --input '{"label": "finished"}'"#);
    cli.run_json("card create Manual --column Ready --assignee alice --description 'Offers a workflow'");
    cli.run_json("card comment card_1 'A comment'");
    cli.run_json("card link card_1 https://github.example/acme/app/pull/1");
    wait_until_idle(cli);
    let response_ids = cli.send_idempotent_requests(daemon, credentials);
    cli.run_json("schedule backfill yearly --from 2019-12-31 --to 2020-01-02");
    cli.run_json("events send test.cooldown");
    assert_eq!(daemon.post_webhook("by-id", "{}").status, 401);

    let tracker_url = format!("{}/hooks/tracker", daemon.hooks_url);
    assert_eq!(deliver_webhook(&tracker_url, "github", "issue_comment", &build_comment_body("ann", 101)).0, 200);
    let mut public_comment = build_comment_body("mallory", 102);
    public_comment["repository"]["private"] = false.into();
    assert_eq!(deliver_webhook(&tracker_url, "github", "issue_comment", &public_comment).0, 200);
    wait_until_idle(cli);
    response_ids
}

fn create_outbox_messages(cli: &Cli<'_>, daemon: &TestDaemon, mocks: &Mocks) {
    for server in [&mocks.tracker.server, &mocks.slack.server] {
        server.set_interceptor(|_| Some(FakeResponse::new(429, "").with_header("retry-after", 3600)));
    }
    cli.run_json("issue comment 'pending comment' --issue acme/app#5 --source tracker --id comment-2");
    let mention = slack::build_mention_event("1.5", "deploy");
    assert_eq!(deliver_webhook(&format!("{}/hooks/chat", daemon.hooks_url), "slack", "", &mention).0, 200);
    wait_until_idle(cli);
}

/// `gate_1` is manual and `gate_2` polls CI. Each holds the start of its card.
fn create_gates(cli: &Cli<'_>, mocks: &Mocks) {
    let ci_flags = format!("--source ci --url {}/acme/app/commit/{COMMIT}", mocks.ci.server.url);
    for (title, flags) in [("manual-gate", ""), ("ci-gate", &ci_flags)] {
        let card = cli.run_json(&format!("card create {title}"))["id"].take();
        cli.run_json(&format!("gate create --card {card} --ttl 36500d {flags}"));
        cli.run_json(&format!("card move {card} Review"));
    }
    wait_until("the first CI poll", || {
        cli.environment.query_integer("SELECT count(*) FROM watches WHERE status IS NOT NULL") == 1
    });
}

/// Kills `daemon` while a command runs, and then lets that command end.
fn create_waiting_runs(cli: &Cli<'_>, daemon: TestDaemon) {
    let environment = cli.environment;
    let count_waiting_runs = || environment.query_integer("SELECT count(*) FROM runs WHERE state = 'waiting'");
    let log_count = environment.list_run_files("log").len();
    cli.run_json("run start detached");
    wait_until("the detached command to start", || environment.list_run_files("log").len() > log_count);
    for arguments in ["sleep", r#"signal --input '{"order": 1}'"#, "approval", "retry"] {
        cli.run_json(&format!("run start {arguments}"));
    }
    wait_until("4 waiting runs", || count_waiting_runs() == 4);
    drop(daemon);
    assert_eq!(count_waiting_runs(), 4, "the retry began before the daemon was killed");
    environment.write_file("unblocked", "");
    let has_ended = |path: &PathBuf| fs::read_to_string(path).unwrap().contains("ended");
    wait_until("the detached command to end", || environment.list_run_files("state").iter().all(has_ended));
}

/// Requires that no daemon runs.
fn create_queued_work(cli: &Cli<'_>) {
    for line in [
        "run start secrets --as alice",
        r#"run start record --input '{"label": "queued"}'"#,
        r#"run follow-up run_2 --in 1s --input '{"label": "follow-up"}'"#,
        r#"run start signal --input '{"order": 2}'"#,
        r#"events send payment.received --data '{"order": 2}'"#,
        r#"events send test.debounce --data '{"label": "debounce 1"}'"#,
        r#"events send test.debounce --data '{"label": "debounce 2"}'"#,
        r#"events send test.overlap --data '{"label": "overlap 1"}'"#,
        r#"events send test.overlap --data '{"label": "overlap 2"}'"#,
        r#"events send test.paused --data '{"label": "paused"}'"#,
        "gate create --card card_1",
        "gate resolve gate_3 --verdict failed --failed lint --reason 'A reason'",
        "card archive card_2",
    ] {
        cli.run_json(line);
    }

    let mut sync = cli.build_command("source sync ci").spawn().unwrap();
    wait_until("the call to be stored", || cli.environment.query_integer("SELECT count(*) FROM relays") == 1);
    sync.kill().unwrap();
    sync.wait().unwrap();
}

fn assert_no_table_is_empty(database: &Connection) {
    let mut statement = database.prepare("SELECT name FROM sqlite_schema WHERE type = 'table'").unwrap();
    for table in statement.query_map([], |row| row.get::<_, String>(0)).unwrap().map(Result::unwrap) {
        let row_count: i64 =
            database.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap();
        assert!(row_count > 0, "table {table} is empty");
    }
}

fn compress_file(source: &Path, destination: &Path) {
    let mut encoder = GzEncoder::new(fs::File::create(destination).unwrap(), Compression::best());
    encoder.write_all(&fs::read(source).unwrap()).unwrap();
    encoder.finish().unwrap();
}

/// Of the run files, only those of the run whose command ended without a daemon are saved.
fn save_files(environment: &TestEnvironment) {
    let run_id = environment.query_integer("SELECT id FROM runs WHERE state = 'running'");
    environment.open_database().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    let home = get_fixture_path("home");
    fs::remove_dir_all(&home).ok();
    fs::create_dir_all(home.join("runs/0")).unwrap();
    compress_file(&environment.resolve_path("home/flowtrig.db"), &home.join("flowtrig.db.gz"));
    compress_file(&environment.resolve_path("backup.db"), &get_fixture_path("backup.db.gz"));
    fs::copy(environment.resolve_path("home/key"), home.join("key")).unwrap();
    for path in ["state", "log"].into_iter().flat_map(|extension| environment.list_run_files(extension)) {
        let name = path.file_name().unwrap().to_str().unwrap();
        if name.starts_with(&format!("run_{run_id}-")) {
            fs::copy(&path, home.join("runs/0").join(name)).unwrap();
        }
    }
}

fn record_outputs(cli: &Cli<'_>) -> Map<String, Value> {
    let mut lines: Vec<String> =
        ["board", "export", "queue list", "user list", "secret list", "secret list --as alice", "token list"]
            .map(Into::into)
            .into();
    for noun in ["workflow", "source", "trigger", "schedule", "events", "dispatch", "run", "card", "gate"] {
        let has_limit = noun != "workflow" && noun != "source";
        lines.push(format!("{noun} list{}", if has_limit { " --limit 0" } else { "" }));
    }
    for (noun, command) in [("events", "events why"), ("card", "card show"), ("gate", "gate show")] {
        for row in cli.run_json(&format!("{noun} list --limit 0")).as_array().unwrap() {
            lines.push(format!("{command} {}", row["id"].as_str().unwrap()));
        }
    }
    lines.extend(["events show evt_1", "run show run_1", "source show by-id", "workflow show noop@1"].map(Into::into));
    let record_output = |line: String| {
        let mut output = cli.run_json(&line);
        remove_time_dependent_fields(&mut output);
        (line, output)
    };
    lines.into_iter().map(record_output).collect()
}

/// The next ticks of a schedule depend on the current time.
fn remove_time_dependent_fields(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_time_dependent_fields),
        Value::Object(fields) => {
            fields.retain(|name, _| name != "next" && name != "next_local");
            fields.values_mut().for_each(remove_time_dependent_fields);
        }
        _ => {}
    }
}

/// JSON with one line for each command's output.
fn format_manifest(manifest: &Manifest) -> String {
    let format_section = |(name, section): (&String, &Value)| {
        let entries = section.as_object().unwrap().iter().map(|(key, value)| format!("    {key:?}: {value}"));
        format!("  {name:?}: {{\n{}\n  }}", entries.collect::<Vec<_>>().join(",\n"))
    };
    let document = serde_json::to_value(manifest).unwrap();
    let sections: Vec<_> = document.as_object().unwrap().iter().map(format_section).collect();
    format!("{{\n{}\n}}\n", sections.join(",\n"))
}
