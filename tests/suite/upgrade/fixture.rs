//! The files of `tests/fixtures/format-1`, and the mocks and requests that the generator and the tests share.

use crate::{
    fakes::{
        bodies::{IssueAction, TrackerChange},
        ci::{API_TOKEN, FakeCi},
        sender,
        slack::FakeSlack,
        tracker::{BOT_LOGIN, FakeTracker},
    },
    harness::{TestDaemon, TestEnvironment, get_http_client, send_request, split_command_line},
};
use flate2::read::GzDecoder;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// The commit that the CI gate polls.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// The repository webhook that delivers to the source `ci`.
const HOOK_PATH: &str = "/repos/acme/app/hooks/7";

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1").join(name)
}

/// The content of `expected.json`.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    pub credentials: Credentials,
    /// The id in the response to each request of [`Cli::send_idempotent_requests`].
    pub response_ids: Map<String, Value>,
    /// The `--json` output of the released binary for each command line, on the home.
    pub home_outputs: Map<String, Value>,
    /// The same on the restored backup, only where it differs.
    pub restored_outputs: Map<String, Value>,
}

impl Manifest {
    pub fn load() -> Self {
        serde_json::from_slice(&fs::read(get_fixture_path("expected.json")).unwrap()).unwrap()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Credentials {
    pub full_token: String,
    pub read_token: String,
    /// The generated secret of the source `by-id`.
    pub source_secret: String,
}

/// Copies `source` to `destination` recursively, and decompresses each `.gz` file.
fn extract_recursively(source: &Path, destination: &Path) {
    if source.is_dir() {
        fs::create_dir(destination).unwrap();
        fs::set_permissions(destination, fs::Permissions::from_mode(0o700)).unwrap();
        for entry in fs::read_dir(source).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            extract_recursively(&source.join(&name), &destination.join(name.trim_suffix(".gz")));
        }
        return;
    }
    if source.extension().is_some_and(|extension| extension == "gz") {
        let mut decoder = GzDecoder::new(File::open(source).unwrap());
        io::copy(&mut decoder, &mut File::create(destination).unwrap()).unwrap();
    } else {
        fs::copy(source, destination).unwrap();
    }
    fs::set_permissions(destination, fs::Permissions::from_mode(0o600)).unwrap();
}

/// An environment with a copy of the format-1 home, which no command has opened.
pub fn create_environment_with_home() -> TestEnvironment {
    let environment = TestEnvironment::new();
    extract_recursively(&get_fixture_path("home"), &environment.resolve_path("home"));
    environment
}

/// An environment with no home, and the format-1 backup in `backup.db`.
pub fn create_environment_with_backup() -> TestEnvironment {
    let environment = TestEnvironment::new();
    extract_recursively(&get_fixture_path("backup.db.gz"), &environment.resolve_path("backup.db"));
    environment
}

/// The services behind the sources `ci`, `tracker` and `chat`.
pub struct Mocks {
    pub ci: FakeCi,
    pub tracker: FakeTracker,
    pub slack: FakeSlack,
}

impl Mocks {
    pub fn start() -> Self {
        let ci = FakeCi::start("github");
        ci.put_document(format!("{HOOK_PATH}/deliveries"), json!([]));
        ci.put_checks("acme/app", COMMIT, &[("test", "in_progress")]);
        Self { ci, tracker: FakeTracker::start("github"), slack: FakeSlack::start() }
    }

    /// Each source's name with its `api_url`.
    pub fn list_api_urls(&self) -> [(&str, &str); 3] {
        [("ci", &self.ci.server.url), ("tracker", &self.tracker.server.url), ("chat", &self.slack.server.url)]
    }
}

/// The webhook body for a comment on issue 5 that mentions the bot.
pub fn build_comment_body(actor: &str, comment_id: u64) -> Value {
    TrackerChange::new(5, actor, IssueAction::Comment(format!("@{BOT_LOGIN} please review")), comment_id)
        .build_webhook("github")
        .1
}

/// A flowtrig binary, released or current, that runs in `environment`.
pub struct Cli<'a> {
    pub environment: &'a TestEnvironment,
    pub binary: &'a Path,
}

impl<'a> Cli<'a> {
    pub fn current(environment: &'a TestEnvironment) -> Self {
        Self { environment, binary: Path::new(env!("CARGO_BIN_EXE_flowtrig")) }
    }

    pub fn build_command(&self, line: &str) -> Command {
        let mut command = self.environment.build_program_command(self.binary);
        command.args(split_command_line(line));
        command
    }

    /// Runs `line` with `--json` and `stdin`, and asserts that it succeeds.
    #[track_caller]
    pub fn run_with_stdin(&self, line: &str, stdin: &str) -> Value {
        let mut command = self.build_command(line);
        command.arg("--json").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(stdin.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "flowtrig {line}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    pub fn run_json(&self, line: &str) -> Value {
        self.run_with_stdin(line, "")
    }

    /// The token of the source `ci` is only in the daemon's environment.
    pub fn start_daemon(&self) -> TestDaemon {
        let mut command = self.build_command("serve --listen 127.0.0.1:0 --api-listen 127.0.0.1:0");
        TestDaemon::start(self.environment, command.env("CI_TOKEN", API_TOKEN))
    }

    /// Sends one request for each fingerprint scope and idempotency scope, and returns the id in each response.
    /// Requires that `run_1` has failed and that `card_1` is in the column `Ready`.
    pub fn send_idempotent_requests(&self, daemon: &TestDaemon, credentials: &Credentials) -> Map<String, Value> {
        let mut ids = Map::new();
        let mut insert_id = |name: &str, response: &Value, pointer: &str| {
            let id = response.pointer(pointer).unwrap_or_else(|| panic!("{name}: no {pointer} in {response}"));
            ids.insert(name.into(), id.clone());
        };
        for (line, pointer) in [
            ("events send Test.Sent --id sent-1", "/event"),
            ("run start noop --id start-1", "/id"),
            ("run start noop --id start-1 --card card_1", "/id"),
            ("run retry run_1 --id retry-1", "/id"),
            ("card create Idempotent --id card-1", "/id"),
            ("card create Other --id card-1 --as alice", "/id"),
            ("issue comment 'sent comment' --issue acme/app#5 --source tracker --id comment-1", "/id"),
        ] {
            insert_id(line, &self.run_json(line), pointer);
        }
        // A card accepts one active run of a workflow.
        let card_run = "card run card_1 --id press-1 --force";
        insert_id(card_run, &self.run_json(card_run), "/id");

        let delivery = daemon
            .build_webhook_request("by-id")
            .bearer_auth(&credentials.source_secret)
            .header("idempotency-key", "one");
        insert_id("delivery with an id", &send_request(delivery.json(&json!({"count": 1}))).json, "/event");
        insert_id("delivery without an id", &daemon.post_webhook("by-body", r#"{"count": 2}"#).json, "/event");
        insert_id("delivery with a query", &daemon.post_webhook("by-body?from=test", r#"{"count": 0}"#).json, "/event");

        let body = json!({"ref": "refs/heads/main", "repository": {"full_name": "acme/app"}}).to_string();
        let mut headers = sender::build_signed_headers("github", "push", &body, 0);
        headers.retain(|(name, _)| *name != "x-github-delivery");
        headers.push(("x-github-delivery", "push-1".into()));
        headers.push(("x-github-hook-id", "7".into()));
        headers.push(("x-github-hook-installation-target-type", "repository".into()));
        let (_, response) = sender::post_request(&format!("{}/hooks/ci", daemon.hooks_url), &headers, &body);
        insert_id("signed delivery", &response, "/event");

        let build_post_request = |path: &str| {
            get_http_client().post(format!("{}{path}", daemon.api_url)).bearer_auth(&credentials.full_token)
        };
        let request = build_post_request("/api/v1/cards")
            .header("idempotency-key", "key-1")
            .json(&json!({"title": "From the API"}));
        insert_id("request with an Idempotency-Key", &send_request(request).json, "/id");

        let arguments = json!({"workflow": "noop", "key": "a \"quoted\" key", "input": {"count": 3}});
        let params = json!({"name": "trigger_workflow", "arguments": arguments});
        let request = build_post_request("/mcp").header("accept", "application/json, text/event-stream");
        let response =
            send_request(request.json(&json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})));
        insert_id("MCP start without an id", &response.json, "/result/structuredContent/id");
        ids
    }
}
