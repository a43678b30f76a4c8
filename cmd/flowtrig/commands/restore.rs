//! `flowtrig restore`.

use crate::context::CliContext;
use flowtrig::{
    model::{Error, Result},
    operations::system::backup::{self, SettleRestored},
};
use std::path::PathBuf;

pub const RESTORE_DECISION_HINT: &str = "nothing starts until you run `flowtrig restore --resume` or `--discard`; the pending work may have run since the backup";

/// Replace the home's database with a backup. Then resume or discard the backup's pending work.
#[derive(clap::Args)]
pub struct RestoreArgs {
    #[arg(required_unless_present_any = ["resume", "discard"])]
    file: Option<PathBuf>,
    /// Resume the pending work, although it may have run since the backup.
    #[arg(long, conflicts_with = "discard")]
    resume: bool,
    /// Cancel the pending work, and skip the ticks since the backup.
    #[arg(long)]
    discard: bool,
}

pub async fn execute_restore(cli: &CliContext, args: &RestoreArgs) -> Result<()> {
    if let Some(backup_path) = &args.file {
        if let Some(run_id) = cli.run_id() {
            return Err(Error::forbidden(format!("{run_id} may not restore a backup")));
        }
        let response = backup::restore_backup(&cli.open_home("restore")?, backup_path)?;
        if let Some(directory) = &response.replaced {
            cli.print_notice(&format!("The previous database and key were moved to {}.", directory.display()));
        }
        if !args.resume && !args.discard {
            return cli.print_response(&response, |response| {
                vec![format!("restored {}; {RESTORE_DECISION_HINT}", response.file.display())]
            });
        }
    }

    cli.call_and_print(SettleRestored { discard: args.discard }, |response| {
        vec![format!("runs can start again; {} runs and held starts were discarded", response.discarded)]
    })
    .await
}
