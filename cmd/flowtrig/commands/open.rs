//! `flowtrig open`.

use crate::context::CliContext;
use flowtrig::{model::Result, operations::accounts::tokens::Open};
use std::{
    io::IsTerminal,
    process::{Command, Stdio},
};

pub async fn execute_open(cli: &CliContext, request: Open) -> Result<()> {
    let mut link = cli.call(request).await?;
    if let Some(url) = cli.remote_url() {
        link.url = format!("{}{}", url.as_str().trim_end_matches('/'), link.path);
    }
    cli.print_response(&link, |link| vec![link.url.clone()])?;
    cli.print_notice("The link works once, for ten minutes.");
    let has_desktop =
        cfg!(target_os = "macos") || ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    if has_desktop && std::io::stdout().is_terminal() {
        let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
        Command::new(opener)
            .arg(&link.url)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .ok();
    }
    Ok(())
}
