//! The daemon's peak memory (`VmHWM`) for each mix of large bodies and of the code that reads them.

use crate::{
    BenchOptions, Result,
    fakes::large_bodies::{compress_gzip, generate_form, generate_json, read_peak_memory},
    harness::{
        create_temp_directory,
        daemon::{self, BenchDaemon, WEBHOOK_TOKEN},
        table::{MarkdownTable, format_number},
        wait_for_value,
    },
};
use reqwest::{
    StatusCode,
    blocking::{Client, RequestBuilder},
};
use std::{net::TcpListener, path::Path, time::Duration};

const MIB: usize = 1 << 20;
/// The largest body that both a hook and the API accept.
const MAX_SIZE: usize = 25 * MIB;
/// With two values each, just within the limit of 2,000,000.
const MAX_ITEM_COUNT: usize = 999_000;
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Returns the peak in MiB.
type Measure = fn(&Fixture<'_>) -> Result<f64>;

const MIXES: [(&str, &str, Measure); 11] = [
    ("gzip", "32 gzip bodies of 4.6 MiB, and a filter on `items[*].id`", measure_gzip),
    ("command", "12 bodies of 14 MiB, a template and a slow `run` step", measure_command),
    ("request", "32 bodies of 14 MiB, a slow `http` step, and a restart", measure_request),
    ("schema", "8 bodies of 25 MiB, a recursive schema and 1,000 filters", measure_schema),
    ("template", "8 bodies of 25 MiB, a loop, `{{ text }}` and `{{ data }}`", measure_template),
    ("formats", "4 forms of 2,000,000 fields and 4 binary bodies of 25 MiB", measure_formats),
    ("vendor", "8 GitLab bodies of 25 MiB, with 50 events each", measure_vendor),
    ("wait", "8 signals of 25 MiB through the API, read as a `wait` step's output", measure_wait),
    ("merged", "12 bodies of 12 MiB, read as `event.merged`", measure_merged),
    ("inspect", "8 each of `events show`, `events why` and `trigger test` on 25 MiB", measure_inspection),
    ("combined", "8 bodies of 25 MiB to each of three sources and to the API", measure_combined),
];

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let mut table = MarkdownTable::new(["Mix", "Peak memory (MiB)"]);
    let client = Client::builder().no_proxy().tls_certs_only([]).timeout(None).build()?;
    for (name, description, measure) in MIXES {
        if options.only.is_empty() || options.only.iter().any(|selected| selected == name) {
            let directory = create_temp_directory()?;
            let peak = measure(&Fixture { directory: directory.path(), client: &client, max_count: options.count })?;
            eprintln!("{name}: {} MiB", format_number(peak));
            table.add_row(description, [format_number(peak)]);
        }
    }
    table.print("Peak memory with large bodies");
    Ok(())
}

struct Fixture<'a> {
    directory: &'a Path,
    client: &'a Client,
    max_count: Option<u64>,
}

impl Fixture<'_> {
    fn limit_count(&self, count: usize) -> usize {
        self.max_count.map_or(count, |max_count| count.min(max_count as usize))
    }

    /// Serves the source `in`, and a trigger on it with `trigger_keys`.
    fn start_daemon(&self, trigger_keys: &str, other_definitions: &str) -> Result<BenchDaemon> {
        BenchDaemon::start(self.directory, &(daemon::format_source_and_trigger("in", trigger_keys) + other_definitions))
    }

    /// A delivery with the id `index`.
    fn build_hook_request(&self, daemon: &BenchDaemon, source: &str, index: usize) -> RequestBuilder {
        let request = self.client.post(format!("http://{}/hooks/{source}", daemon.hooks_address));
        request.bearer_auth(WEBHOOK_TOKEN).header("idempotency-key", index)
    }

    /// Sends the requests concurrently. Each is repeated while the response is 503.
    fn send_all(&self, count: usize, build_request: impl Fn(usize) -> RequestBuilder + Sync) -> Result<()> {
        let send_request = |index| -> Result<()> {
            loop {
                match build_request(index).send() {
                    Ok(response) if response.status() == StatusCode::SERVICE_UNAVAILABLE => {}
                    Ok(mut response) if response.status().is_success() => {
                        response.copy_to(&mut std::io::sink())?;
                        return Ok(());
                    }
                    Ok(response) => return Err(format!("{}: {}", response.status(), response.text()?).into()),
                    // The daemon may respond with 503 and close the connection while the body is being sent.
                    Err(error) if !error.is_connect() => {}
                    Err(error) => return Err(error.into()),
                }
                std::thread::sleep(RETRY_DELAY);
            }
        };
        std::thread::scope(|scope| {
            let senders: Vec<_> =
                (0..self.limit_count(count)).map(|index| scope.spawn(move || send_request(index))).collect();
            for sender in senders {
                sender.join().map_err(|_| "a sender panicked")??;
            }
            Ok(())
        })
    }

    fn send_to_hook(&self, daemon: &BenchDaemon, count: usize, body: impl Into<bytes::Bytes>) -> Result<()> {
        let body = body.into();
        self.send_all(count, |index| self.build_hook_request(daemon, "in", index).body(body.clone()))
    }

    /// Events of type `large`, each with its index as its key.
    fn send_to_api(&self, daemon: &BenchDaemon, count: usize, data: &str) -> Result<()> {
        let token = daemon.get_cli_field(&["token", "create", "sender"], "token")?;
        self.send_all(count, |index| {
            let request = self.client.post(format!("http://{}/api/v1/events", daemon.api_address)).bearer_auth(&token);
            request.body(format!(r#"{{"type":"large","key":"{index}","data":{data}}}"#))
        })
    }
}

fn generate_largest_json() -> String {
    generate_json(1, MAX_ITEM_COUNT, MAX_SIZE)
}

fn get_peak_memory(daemon: &BenchDaemon) -> Result<f64> {
    Ok(read_peak_memory(daemon.process.id()).ok_or("the daemon has exited")?)
}

/// Waits until `count` runs have succeeded, and returns the peak.
fn wait_for_success(daemon: &BenchDaemon, count: usize) -> Result<f64> {
    wait_for_value("the runs to succeed", || {
        if daemon.query_integer("SELECT count(*) FROM runs WHERE state = 'failed'")? > 0 {
            return Err(format!("a run failed: {}", daemon.run_cli_json(&["run", "list", "--state", "failed"])?).into());
        }
        Ok((daemon.query_integer("SELECT count(*) FROM runs WHERE state = 'succeeded'")? >= count as i64).then_some(()))
    })?;
    get_peak_memory(daemon)
}

fn measure_gzip(fixture: &Fixture<'_>) -> Result<f64> {
    let daemon = fixture.start_daemon("where = ['items[*].id eq 1']\nrun = 'true'", "")?;
    let body = compress_gzip(generate_json(1, 536_000, 0).as_bytes());
    fixture.send_all(32, |index| {
        fixture.build_hook_request(&daemon, "in", index).header("content-encoding", "gzip").body(body.clone())
    })?;
    wait_for_success(&daemon, fixture.limit_count(32))
}

fn measure_command(fixture: &Fixture<'_>) -> Result<f64> {
    let daemon = fixture.start_daemon("run = 'echo $ID >> started; sleep 3600'\nenv.ID = '{{ id }}'", "")?;
    fixture.send_to_hook(&daemon, 12, generate_json(1, MAX_ITEM_COUNT, 14 * MIB))?;
    wait_for_value("the commands to start", || {
        let started = std::fs::read_to_string(fixture.directory.join("started")).unwrap_or_default();
        Ok((started.lines().count() == fixture.limit_count(12)).then_some(()))
    })?;
    get_peak_memory(&daemon)
}

fn measure_request(fixture: &Fixture<'_>) -> Result<f64> {
    // It accepts connections and reads nothing.
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let workflow = daemon::format_workflow_definition("w", &format!("http://{}/{{{{ id }}}}", listener.local_addr()?))
        + "timeout = '1h'\n[queue.default]\nlimit = 32";
    let accept_all = || -> Result<Vec<_>> {
        (0..fixture.limit_count(32)).map(|_| wait_for_value("a request", || Ok(listener.accept().ok()))).collect()
    };
    let daemon = fixture.start_daemon("workflow = 'w'", &workflow)?;
    fixture.send_to_hook(&daemon, 32, generate_json(1, MAX_ITEM_COUNT, 14 * MIB))?;
    let _connections = accept_all()?;
    let first_peak = get_peak_memory(&daemon)?;
    drop(daemon);
    let daemon = fixture.start_daemon("workflow = 'w'", &workflow)?;
    let _connections = accept_all()?;
    Ok(first_peak.max(get_peak_memory(&daemon)?))
}

fn measure_schema(fixture: &Fixture<'_>) -> Result<f64> {
    let keys = "run = 'true'\nschema = { items.'$ref' = '#', additionalProperties.'$ref' = '#' }";
    let build_trigger =
        |index| format!("[trigger.t{index}]\nsource = 'in'\nworkflow = 'w'\nwhere = ['items[{index}00].id eq 2']\n");
    let triggers: String = (1..=1000).map(build_trigger).collect();
    let daemon = fixture.start_daemon(keys, &(triggers + "[[workflow.w.step]]\nname = 's'\nrun = 'true'"))?;
    fixture.send_to_hook(&daemon, 8, generate_largest_json())?;
    wait_for_success(&daemon, fixture.limit_count(8))
}

/// The last two renderings of the workflow exceed a limit, which is their most expensive outcome.
fn measure_template(fixture: &Fixture<'_>) -> Result<f64> {
    let workflow = "[workflow.w]\nstep = [
        { name = 'loop', run = ['true', '{% for item in items[:100000] %}{% if item.id %}1{% endif %}{% endfor %}'] },
        { name = 'text', run = ['true', '{{ text }}'], continue_on_error = true },
        { name = 'data', run = ['true', '{{ data }}'], continue_on_error = true }]";
    let daemon = fixture.start_daemon("workflow = 'w'", workflow)?;
    fixture.send_to_hook(&daemon, 8, generate_largest_json())?;
    wait_for_success(&daemon, fixture.limit_count(8))
}

fn measure_formats(fixture: &Fixture<'_>) -> Result<f64> {
    let daemon = fixture.start_daemon("where = ['data present']\nrun = 'true'", "")?;
    let form = bytes::Bytes::from(generate_form(1, 1_999_000));
    let binary = bytes::Bytes::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(MAX_SIZE));
    fixture.send_all(8, |index| {
        let (content_type, body) =
            if index % 2 == 0 { ("application/x-www-form-urlencoded", &form) } else { ("text/plain", &binary) };
        fixture.build_hook_request(&daemon, "in", index).header("content-type", content_type).body(body.clone())
    })?;
    wait_for_success(&daemon, fixture.limit_count(8))
}

fn measure_vendor(fixture: &Fixture<'_>) -> Result<f64> {
    let source = format!("[source.in]\nkind = 'gitlab'\nsecret = '{}'", daemon::SECRET_NAME);
    let daemon = BenchDaemon::start(fixture.directory, &source)?;
    let labels: Vec<_> = (0..50).map(|index| serde_json::json!({ "title": index.to_string() })).collect();
    let body = bytes::Bytes::from(format!(
        r#"{{"large":{},"object_kind":"issue","project":{{"path_with_namespace":"a/b"}},
            "object_attributes":{{"iid":1,"action":"update","description":"{}"}},
            "changes":{{"labels":{{"current":{}}}}}}}"#,
        generate_json(1, MAX_ITEM_COUNT, 0),
        "a".repeat(16 * MIB),
        serde_json::Value::from(labels)
    ));
    fixture.send_all(8, |index| {
        fixture.build_hook_request(&daemon, "in", index).header("x-gitlab-token", WEBHOOK_TOKEN).body(body.clone())
    })?;
    get_peak_memory(&daemon)
}

fn measure_wait(fixture: &Fixture<'_>) -> Result<f64> {
    let definitions = "[trigger.signal]\non = 'large'\nworkflow = 'w'\nanswer = 'signal'\n[workflow.w]\nstep = [
        { name = 'signal', wait = '{{ headers[\"idempotency-key\"] }}' },
        { name = 'read', run = ['true', '{{ id }} {{ steps.signal.output.id }}'] }]";
    let daemon = fixture.start_daemon("workflow = 'w'", definitions)?;
    let body = generate_largest_json();
    fixture.send_to_hook(&daemon, 8, body.clone())?;
    fixture.send_to_api(&daemon, 8, &body)?;
    wait_for_success(&daemon, fixture.limit_count(8))
}

fn measure_merged(fixture: &Fixture<'_>) -> Result<f64> {
    let keys = "debounce = '10s'
        run = ['true', '{% for merged in event.merged %}{{ merged.data.id if merged.data else 0 }}{% endfor %}']";
    let daemon = fixture.start_daemon(keys, "")?;
    fixture.send_to_hook(&daemon, 12, generate_json(1, MAX_ITEM_COUNT / 2, 12 * MIB))?;
    wait_for_success(&daemon, 1)
}

fn measure_inspection(fixture: &Fixture<'_>) -> Result<f64> {
    let daemon = fixture.start_daemon("where = ['items blank']\nrun = 'true'", "")?;
    fixture.send_to_hook(&daemon, 1, generate_largest_json())?;
    let token = daemon.get_cli_field(&["token", "create", "reader"], "token")?;
    fixture.send_all(24, |index| {
        let url = |path| format!("http://{}/api/v1/{path}", daemon.api_address);
        let request = match index % 3 {
            0 => fixture.client.get(url("events/evt_1")),
            1 => fixture.client.get(url("why/evt_1")),
            _ => fixture.client.post(url("trials")).body(r#"{"name":"in"}"#),
        };
        request.bearer_auth(&token)
    })?;
    get_peak_memory(&daemon)
}

fn measure_combined(fixture: &Fixture<'_>) -> Result<f64> {
    const KEYS: &str = "where = ['items[*].id eq 1']\nrun = ['true', '{{ text | length }}']";
    let others =
        [daemon::format_source_and_trigger("second", KEYS), daemon::format_source_and_trigger("third", KEYS)].concat();
    let daemon = fixture.start_daemon(KEYS, &format!("{others}[trigger.api]\non = 'large'\n{KEYS}"))?;
    // Random text, which the daemon cannot compress.
    let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(16 * MIB).collect();
    let data = generate_json(1, MAX_ITEM_COUNT, 0).replace(r#""text":"""#, &format!(r#""text":"{text}""#));
    let body = bytes::Bytes::from(data.clone());
    std::thread::scope(|scope| {
        let api_sender = scope.spawn(|| fixture.send_to_api(&daemon, 8, &data));
        fixture.send_all(24, |index| {
            fixture.build_hook_request(&daemon, ["in", "second", "third"][index % 3], index).body(body.clone())
        })?;
        api_sender.join().map_err(|_| "a sender panicked")?
    })?;
    wait_for_success(&daemon, fixture.limit_count(8) + fixture.limit_count(24))
}
