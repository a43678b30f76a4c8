//! The memory that 100,000 pending items use, and their effect on the start latency of an unrelated run.

use crate::{
    BenchOptions, Result,
    harness::{
        bodies::BodySize,
        compute_quantile, create_temp_directory,
        daemon::{self, BenchDaemon},
        load::{LatencyProbe, LoadProfile},
        sink::HttpSink,
        table::{MarkdownTable, format_number},
        wait_for_value,
    },
};

const WAIT_COUNT: u64 = 100_000;
const ROUND_COUNT: u32 = 10;
/// For each kind of item: its label, the keys of the trigger that creates it, and a query that counts it.
const WAIT_CASES: [(&str, &str, &str); 3] = [
    ("Suspended waits", "workflow = 'suspend'", "SELECT count(*) FROM runs WHERE state = 'waiting'"),
    (
        "Open debounce keys",
        "workflow = 'suspend'\nkey = '{{ headers[\"idempotency-key\"] }}'\ndebounce = '1d'",
        "SELECT count(*) FROM dispatches WHERE outcome = 'waiting'",
    ),
    (
        "Runs behind a full queue",
        "run = 'sleep 3600'\nqueue = 'one'",
        "SELECT count(*) + 1 FROM runs WHERE state = 'queued'",
    ),
];
const SHARED_DEFINITIONS: &str =
    "[queue.one]\nlimit = 1\n[[workflow.suspend.step]]\nname = 'wait'\nwait = '{{ event.id }}'\n";

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let mut table =
        MarkdownTable::new(["100,000 of", "Added PSS (MiB)", "Event to step without them (ms)", "With them (ms)"]);
    for (label, trigger_keys, count_sql) in WAIT_CASES {
        let directories = [create_temp_directory()?, create_temp_directory()?];
        let sink = HttpSink::start()?;
        let other_definitions = daemon::format_source_and_trigger("other", "workflow = 'other'")
            + &daemon::format_workflow_definition("other", &sink.url);
        let definitions =
            [SHARED_DEFINITIONS, &daemon::format_source_and_trigger("waits", trigger_keys), &other_definitions]
                .concat();
        let empty_daemon = BenchDaemon::start(directories[0].path(), &definitions)?;
        let full_daemon = BenchDaemon::start(directories[1].path(), &definitions)?;
        LoadProfile::with_request_count(WAIT_COUNT).send(&full_daemon.build_webhook_target("waits"))?;
        wait_for_value(label, || Ok((full_daemon.query_integer(count_sql)? == WAIT_COUNT as i64).then_some(())))?;
        rustix::fs::sync();
        // The daemons alternate, because the machine's speed drifts by more than the measured difference.
        let mut latencies = [Vec::new(), Vec::new()];
        for _ in 0..ROUND_COUNT {
            for (daemon, latencies) in [&empty_daemon, &full_daemon].into_iter().zip(&mut latencies) {
                latencies.extend(
                    LatencyProbe::open(&daemon.build_webhook_target("other"), BodySize::Small)?
                        .measure_latencies(&sink, options.time / ROUND_COUNT)?,
                );
            }
        }
        let added_pss = full_daemon.process.measure_memory().pss - empty_daemon.process.measure_memory().pss;
        table.add_row(
            label,
            [added_pss, compute_quantile(&latencies[0], 0.5), compute_quantile(&latencies[1], 0.5)].map(format_number),
        );
    }
    table.print("Waiting");
    Ok(())
}
