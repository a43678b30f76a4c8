//! `flowtrig simulate`.

use crate::{context::CliContext, output};
use flowtrig::{
    model::{Error, Result, text},
    simulator::{report, simulation},
};
use std::path::PathBuf;

/// Run a scenario on the real engine, with an in-memory database and a virtual clock. No step is executed.
#[derive(clap::Args)]
pub struct SimulateArgs {
    scenario: PathBuf,
    /// The definitions file to use. Default: the definitions in the scenario.
    #[arg(long)]
    file: Option<PathBuf>,
}

pub fn execute_simulate(cli: &CliContext, args: &SimulateArgs) -> Result<()> {
    let simulation_report = simulation::run_scenario(&args.scenario, args.file.as_deref())?;
    cli.print_response(&simulation_report, |simulation_report| {
        let timeline =
            simulation_report.timeline.iter().map(|entry| format!("{:24}  {}", entry.time.to_string(), entry.text));
        let format_result = |result: &report::ExpectationResult| {
            format!("{}  {}", if result.met { "ok    " } else { "UNMET " }, result.text)
        };
        timeline
            .chain(output::format_section("Expectations", simulation_report.expectations.iter().map(format_result)))
            .collect()
    })?;
    match simulation_report.expectations.iter().filter(|expectation| !expectation.met).count() {
        0 => Ok(()),
        unmet_count => Err(Error::refused(format!("{} not met", text::format_count(unmet_count, "expectation")))),
    }
}
