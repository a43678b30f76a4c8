//! `flowtrig issue`.

use crate::{context::CliContext, output::format_optional};
use flowtrig::{
    model::{OutboxMessageView, OutboxState, Result},
    operations::{
        operation::Operation,
        vendors::issues::{AssignIssue, CommentOnIssue, CreateIssue, MoveIssue},
    },
};

#[derive(clap::Subcommand)]
pub enum IssueCommand {
    Comment(CommentOnIssue),
    Move(MoveIssue),
    Assign(AssignIssue),
    Create(CreateIssue),
}

/// Prints the result of a tracker write or a chat reply. `verb` precedes its id.
pub async fn send_and_print(
    cli: &CliContext,
    request: impl Operation<Response = OutboxMessageView>,
    verb: &str,
) -> Result<()> {
    let message = cli.call(request).await?;
    if message.state == OutboxState::Done {
        return cli.print_response(&message, |message| {
            vec![format!("{verb} {}  {}", format_optional(&message.id), format_optional(&message.url))]
        });
    }
    let error_suffix = message.last_error.as_ref().map(|error| format!(": {error}"));
    cli.print_response(&message, |message| {
        vec![format!("queued for {}{}", message.source, format_optional(&error_suffix))]
    })?;
    cli.print_notice("The daemon keeps retrying for a day.");
    cli.warn_if_no_daemon().await
}

pub async fn execute(cli: &CliContext, command: IssueCommand) -> Result<()> {
    match command {
        IssueCommand::Comment(request) => send_and_print(cli, request, "commented on").await,
        IssueCommand::Move(request) => send_and_print(cli, request, "moved").await,
        IssueCommand::Assign(request) => send_and_print(cli, request, "assigned").await,
        IssueCommand::Create(request) => send_and_print(cli, request, "created").await,
    }
}
