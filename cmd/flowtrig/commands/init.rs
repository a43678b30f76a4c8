//! The `flowtrig init` command, which writes an example definitions file.

use crate::context::CliContext;
use flowtrig::model::{Error, Result};
use std::{io::Write, path::PathBuf};

const EXAMPLE_DEFINITIONS: &[u8] = include_bytes!("../../../examples/quickstart.toml");

/// Write an example definitions file.
#[derive(clap::Args)]
pub struct InitArgs {
    #[arg(default_value = "flowtrig.toml")]
    file: PathBuf,
}

pub fn execute_init(cli: &CliContext, InitArgs { file: path }: &InitArgs) -> Result<()> {
    let write_result = std::fs::File::create_new(path).and_then(|mut file| file.write_all(EXAMPLE_DEFINITIONS));
    if let Err(error) = write_result {
        return Err(
            Error::refused(format!("cannot write {}: {error}", path.display())).with_hint("specify a different path")
        );
    }

    let message =
        format!("Wrote {0}. `flowtrig serve {0}` runs it, and prints an example curl command.", path.display());
    cli.print_response(&serde_json::json!({ "file": path }), |_| vec![message])
}
