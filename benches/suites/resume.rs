//! How long `trigger resume` takes to release held events, beside a serving daemon.

use crate::{
    BenchOptions, Result,
    harness::{
        create_temp_directory,
        daemon::{self, BenchDaemon},
        load::LoadProfile,
        sink::HttpSink,
        table::{MarkdownTable, format_number},
    },
};
use std::time::Instant;

const DEFAULT_EVENT_COUNT: u64 = 20_000;
const KEY_TEMPLATES: [(&str, &str); 2] =
    [("All of one key", "prod"), ("Each of its own key", r#"{{ headers["idempotency-key"] }}"#)];

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let event_count = options.count.unwrap_or(DEFAULT_EVENT_COUNT);
    let mut table =
        MarkdownTable::new(["Held events", "Until the command returns (s)", "Until the last run's step (s)"]);
    for (description, key_template) in KEY_TEMPLATES {
        let directory = create_temp_directory()?;
        let sink = HttpSink::start()?;
        let trigger = daemon::format_source_and_trigger("held", &format!("workflow = 'held'\nkey = '{key_template}'"));
        let daemon =
            BenchDaemon::start(directory.path(), &(trigger + &daemon::format_workflow_definition("held", &sink.url)))?;
        daemon.run_cli(&["trigger", "pause", "held"])?;
        let held_count =
            LoadProfile::with_request_count(event_count).send(&daemon.build_webhook_target("held"))?.acknowledged_count;
        if held_count != event_count || sink.request_count() > 0 {
            return Err(
                format!("{held_count} of {event_count} events were stored, and {} ran", sink.request_count()).into()
            );
        }
        let start_time = Instant::now();
        daemon.run_cli(&["trigger", "resume", "held"])?;
        let durations = [start_time.elapsed(), sink.wait_for_request_count(event_count)? - start_time];
        table.add_row(description, durations.map(|duration| format_number(duration.as_secs_f64())));
    }
    table.print(&format!("Resuming a trigger with {} held events", indicatif::HumanCount(event_count)));
    Ok(())
}
